"""The public API. The modules behind these names are not public, and may change."""

from .core.errors import EventcapError as EventcapError
from .core.errors import RunStopped as RunStopped
from .core.types import Prediction as Prediction
from .datasets.prepare import prepare as prepare
from .evaluation.evaluate import evaluate as evaluate
from .inference.align import align as align
from .inference.caption import caption as caption
from .inference.captioner import Captioner as Captioner
from .inference.predict import predict as predict
from .launch.config import Config as Config
from .launch.config import load_config as load_config
from .launch.demo.run import run_demo as run_demo
from .launch.inspection import inspect as inspect
from .launch.recipe import run_recipe as run_recipe
from .launch.run_sweep import run_sweep as run_sweep
from .launch.training import run_concepts as run_concepts
from .launch.training import run_finetuning as run_finetuning
from .launch.training import run_pretraining as run_pretraining
from .launch.training import run_task as run_task
from .launch.training import run_weakly as run_weakly
from .pretrain.own_task import Sample as Sample
from .registry.register import register as register
from .training.extra_losses import Loss as Loss
from .tune.space import Sweep as Sweep
from .tune.space import load_sweep as load_sweep
from .video.extract import extract as extract
