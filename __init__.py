"""Dense video captioning: find the events in an untrimmed video, and describe each."""

from importlib import import_module
from typing import TYPE_CHECKING

# These names are the public API. The modules behind them are not, and may change.
__all__ = [
    "Captioner",
    "Config",
    "EventcapError",
    "Loss",
    "Prediction",
    "RunStopped",
    "Sample",
    "Sweep",
    "align",
    "caption",
    "evaluate",
    "extract",
    "inspect",
    "load_config",
    "load_sweep",
    "predict",
    "prepare",
    "register",
    "run_concepts",
    "run_demo",
    "run_finetuning",
    "run_pretraining",
    "run_recipe",
    "run_sweep",
    "run_task",
    "run_weakly",
]

if TYPE_CHECKING:
    from eventcap.core.errors import EventcapError, RunStopped
    from eventcap.core.types import Prediction
    from eventcap.datasets.prepare import prepare
    from eventcap.evaluation.evaluate import evaluate
    from eventcap.inference.align import align
    from eventcap.inference.caption import caption
    from eventcap.inference.captioner import Captioner
    from eventcap.inference.predict import predict
    from eventcap.launch.config import Config, load_config
    from eventcap.launch.demo.run import run_demo
    from eventcap.launch.inspection import inspect
    from eventcap.launch.recipe import run_recipe
    from eventcap.launch.run_sweep import run_sweep
    from eventcap.launch.training import run_concepts, run_finetuning, run_pretraining, run_task, run_weakly
    from eventcap.pretrain.own_task import Sample
    from eventcap.registry.register import register
    from eventcap.training.extra_losses import Loss
    from eventcap.tune.space import Sweep, load_sweep
    from eventcap.video.extract import extract
else:
    _HOMES = {
        "Captioner": "inference.captioner",
        "Config": "launch.config",
        "EventcapError": "core.errors",
        "Loss": "training.extra_losses",
        "Prediction": "core.types",
        "RunStopped": "core.errors",
        "Sample": "pretrain.own_task",
        "Sweep": "tune.space",
        "align": "inference.align",
        "caption": "inference.caption",
        "evaluate": "evaluation.evaluate",
        "extract": "video.extract",
        "inspect": "launch.inspection",
        "load_config": "launch.config",
        "load_sweep": "tune.space",
        "predict": "inference.predict",
        "prepare": "datasets.prepare",
        "register": "registry.register",
        "run_concepts": "launch.training",
        "run_demo": "launch.demo.run",
        "run_finetuning": "launch.training",
        "run_pretraining": "launch.training",
        "run_recipe": "launch.recipe",
        "run_sweep": "launch.run_sweep",
        "run_task": "launch.training",
        "run_weakly": "launch.training",
    }

    def __getattr__(name: str) -> object:
        """Import on first use, since torch alone takes seconds."""
        if name not in _HOMES:
            raise AttributeError(f"module 'eventcap' has no attribute '{name}'")
        return getattr(import_module(f"eventcap.{_HOMES[name]}"), name)
