"""`train`: pretrain, fine-tune, predict and evaluate, each stage in a run folder of its own."""

from dataclasses import replace
from pathlib import Path

from eventcap.core.console import say
from eventcap.core.distributed.world import join_world
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import check_file, write_file
from eventcap.core.types import AnyPath
from eventcap.datasets.annotations.predictions import is_own_predictions
from eventcap.datasets.features.spaces import find_space
from eventcap.datasets.sampling.mixture import Data
from eventcap.evaluation.evaluate import evaluate
from eventcap.finetune.settings import Job
from eventcap.finetune.task import choose_job
from eventcap.finetune.validation import make_validator
from eventcap.inference.predict import predict
from eventcap.launch.config import Config
from eventcap.launch.training import model_identity, open_data, run_folder, run_stage, training
from eventcap.models.folder import load_as, save_model
from eventcap.models.uedvc.model import UedvcModel
from eventcap.registry.provenance import SCORES_FILE
from eventcap.training.engine import BatchPlan
from eventcap.training.run_folder import set_aside, stored_identity

PREDICTIONS_FILE = "predictions.json"
_STAGE_FOLDERS = [
    "concepts",
    *(stage + job for stage in ("pretrain", "finetune") for job in ("", "-detection", "-captioning")),
]


def run_recipe(config: Config, out: AnyPath, *, register: str | None = None, overwrite: bool = False) -> Path:
    """Run the whole recipe in the folder `out`, or resume it there. Returns the model folder.

    With validation data, it also writes predictions.json and scores.json, and prints the scores.
    """
    with training(config, Path(out), register, overwrite) as config:
        return _run_stages(config, Path(out), overwrite)


def _run_stages(config: Config, out: Path, overwrite: bool) -> Path:
    world, data = join_world(), open_data(config)
    target = for_target_sources(config, data)
    job = choose_job(config.finetune.task, open_data(target).train)
    jobs: list[Job] = [job]
    if job == "both" and config.pretrain.detector_lambda is not None:
        jobs = ["detection", "captioning"]

    # Check now for whatever would stop fine-tuning, and not after hours of pretraining.
    for settings in (config.pretrain, config.finetune):
        BatchPlan.make(settings, world)
    for each in jobs:
        make_validator(data.val, each, config.finetune)

    stages = ["concepts"] * config.train_concepts + ["pretrain", "finetune"]
    run = run_folder(config, data, out, "train", stages, overwrite)
    run = replace(run, more_outputs=[PREDICTIONS_FILE, SCORES_FILE, *_STAGE_FOLDERS])
    with run.claimed(world):
        world.on_leader(lambda: _check_result_files(config, out, overwrite))
        world.on_leader(run.write_config)
        if config.train_concepts:
            concepts = run_stage("concepts", target, out / "concepts", overwrite=overwrite).absolute()
            config = config.model_copy(update={"concept_model": concepts, "train_concepts": False})
        suffixes = {each: f"-{each}" if len(jobs) > 1 else "" for each in jobs}
        models = [_train_for(each, config, target, out, suffixes[each], overwrite) for each in jobs]
        world.on_leader(lambda: _merge_models(models, run.model))
        world.on_leader(lambda: _check_result_files(config, out, overwrite))  # one may have come since
        _score(target, job, run.model, out)
    return run.model


def _check_result_files(config: Config, out: Path, overwrite: bool) -> None:
    """Refuse to replace a user's own predictions.json or scores.json in the run folder."""
    if config.val:
        check_file(out / PREDICTIONS_FILE, is_own_predictions, overwrite=overwrite)
        check_file(out / SCORES_FILE, lambda file: "baseline_fits" in read_json(file), overwrite=overwrite)


def for_target_sources(config: Config, data: Data) -> Config:
    """The config with only the sources to fine-tune on (section 4.4): those like the validation data.

    Without validation data, they are the sources like the first one that has timed events.
    """
    sources = data.train.sources
    example = data.val or next((s.shards for s in sources if s.shards.has_timed_events), sources[0].shards)
    space = find_space(example.feature_space, data.train.feature_spaces, config.ignore_feature_space)
    same_features = [number for number, source in enumerate(sources) if source.space == space]
    alike = [n for n in same_features if sources[n].shards.has_timed_events == example.has_timed_events]
    chosen = alike or same_features
    if len(chosen) < len(sources):
        names = ", ".join(sources[number].shards.label for number in chosen)
        say(f"All the sources are pretrained on. Fine-tuning is on {names}.")
    return config.model_copy(
        update={
            "train": [config.train[number] for number in chosen],
            "weights": config.weights and [config.weights[number] for number in chosen],
        }
    )


def _train_for(job: Job, config: Config, target: Config, out: Path, suffix: str, overwrite: bool) -> Path:
    if job == "detection" and (share := config.pretrain.detector_lambda) is not None:
        say(f"The detector is pretrained at pretrain.detector_lambda, {share:.3g}, not at --lambda.")
        config = config.model_copy(update={"pretrain": config.pretrain.model_copy(update={"lambda_": share})})
    pretrained = _run_stage("pretrain", config, out / f"pretrain{suffix}", overwrite)
    finetune = target.finetune.model_copy(update={"task": job})
    start = {"init": pretrained.absolute(), "concept_model": None, "train_concepts": False}
    config = target.model_copy(update={"finetune": finetune, **start})
    return _run_stage("finetune", config, out / f"finetune{suffix}", overwrite)


def _run_stage(stage: str, config: Config, run: Path, overwrite: bool) -> Path:
    join_world().on_leader(lambda: _set_aside_if_stale(run, config))
    return run_stage(stage, config, run, overwrite=overwrite)


def _set_aside_if_stale(run: Path, config: Config) -> None:
    """Set a stage's folder aside if the model that it started from has changed, as it then cannot resume."""
    identity = stored_identity(run)
    models = {"init": config.init, "concept_model": config.concept_model}
    if identity and any(
        identity[key] != model_identity(model, identity[key]) for key, model in models.items()
    ):
        aside = set_aside(run)
        say(f"The model that {run} starts from has changed, so it starts again. The earlier run is {aside}.")


def _merge_models(folders: list[Path], out: Path) -> None:
    models = [load_as(UedvcModel, folder) for folder in folders]
    networks = {role: network for model in models for role, network in model.networks.items()}
    save_model(replace(models[0], networks=networks), out)


def _score(config: Config, job: Job, model: Path, out: Path) -> None:
    if (val := config.val) is None:
        say(f"The model is {model}. With --val, it would also be scored.")
        return
    predict(
        model,
        val,
        out=out / PREDICTIONS_FILE,
        given_events=job == "captioning",
        ignore_feature_space=config.ignore_feature_space,
        overwrite=True,  # `_check_result_files` has just checked this path
    )
    join_world().on_leader(lambda: _evaluate(config, val, out, given_events=job == "captioning"))


def _evaluate(config: Config, val: str, out: Path, given_events: bool) -> None:
    report = evaluate(
        out / PREDICTIONS_FILE,
        references=val,
        train=config.train,
        meteor=config.finetune.meteor,
        given_events=given_events,
    )
    write_file(out / SCORES_FILE, json_bytes(report.to_json(), indent=2))
    report.show()
