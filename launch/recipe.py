"""`train`: pretrain, fine-tune, predict and evaluate, each stage in a run folder of its own."""

from dataclasses import replace
from itertools import count
from pathlib import Path

from eventcap.core.console import say
from eventcap.core.engine import BatchPlan
from eventcap.core.files import json_bytes, write_file
from eventcap.core.run_folder import stored_identity
from eventcap.core.types import AnyPath
from eventcap.core.world import join_world
from eventcap.evaluation.evaluate import evaluate
from eventcap.finetune.settings import Job
from eventcap.finetune.task import choose_job
from eventcap.finetune.validation import make_validator
from eventcap.inference.predict import predict
from eventcap.launch.config import Config
from eventcap.launch.stages import open_data, run_finetuning, run_folder, run_pretraining
from eventcap.launch.starting_model import checksum_of_init
from eventcap.models.folder import load_model

PREDICTIONS_FILE = "predictions.json"
SCORES_FILE = "scores.json"


def run_recipe(config: Config, out: AnyPath) -> Path:
    """Run the whole recipe in the folder `out`, or resume it there. Returns the model folder.

    With validation data, it also writes predictions.json and scores.json, and prints the scores.
    """
    world, data, out = join_world(), open_data(config), Path(out)
    job = choose_job(config.finetune.task, data.train)
    jobs: list[Job] = [job]
    if job == "both" and config.pretrain.detector_lambda is not None:
        jobs = ["detection", "captioning"]

    # Whatever would stop fine-tuning is found now, not after hours of pretraining.
    for settings in (config.pretrain, config.finetune):
        BatchPlan.make(settings, world)
    for each in jobs:
        make_validator(data.val, each, config.finetune)

    run = run_folder(config, data, out, "train", ["pretrain", "finetune"])
    with run.claimed(world):
        world.on_leader(run.write_config)
        models = [_train_for(each, config, out, f"-{each}" if len(jobs) > 1 else "") for each in jobs]
        world.on_leader(lambda: _join(models, run.model))
        world.on_leader(lambda: _score(config, job, run.model, out))
    return run.model


def _train_for(job: Job, config: Config, out: Path, suffix: str) -> Path:
    pretrain = config.pretrain
    if job == "detection" and pretrain.detector_lambda is not None:
        pretrain = pretrain.model_copy(update={"lambda_": pretrain.detector_lambda})
    config = config.model_copy(
        update={"pretrain": pretrain, "finetune": config.finetune.model_copy(update={"task": job})}
    )
    pretrained = run_pretraining(config, out / f"pretrain{suffix}")
    config = config.model_copy(update={"init": pretrained.absolute()})
    join_world().on_leader(lambda: _set_aside_if_stale(out / f"finetune{suffix}", config))
    return run_finetuning(config, out / f"finetune{suffix}")


def _set_aside_if_stale(run: Path, config: Config) -> None:
    """When pretraining has been given more steps, the fine-tuning of its earlier model cannot resume."""
    identity = stored_identity(run)
    if identity and identity["init"] != checksum_of_init(config):
        names = (run.with_name(f"{run.name}.earlier-{number}") for number in count(1))
        aside = run.rename(next(name for name in names if not name.exists()))
        say(f"The pretrained model has changed, so fine-tuning starts again. The earlier one is in {aside}.")


def _join(folders: list[Path], out: Path) -> None:
    models = [load_model(folder) for folder in folders]
    networks = {role: network for model in models for role, network in model.networks.items()}
    replace(models[0], networks=networks).save(out)


def _score(config: Config, job: Job, model: Path, out: Path) -> None:
    if config.val is None:
        say(f"The model is {model}. With --val, it would also be scored.")
        return
    predictions = out / PREDICTIONS_FILE
    predict(
        model,
        config.val,
        out=predictions,
        given_events=job == "captioning",
        ignore_feature_space=config.ignore_feature_space,
    )
    report = evaluate(predictions, references=config.val, train=config.train, meteor=config.finetune.meteor)
    write_file(out / SCORES_FILE, json_bytes(report.to_json(), indent=2))
    report.show()
