"""`train`: pretrain, fine-tune, predict and evaluate, each stage in a run folder of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from eventcap.core.console import say
from eventcap.core.distributed.world import World, join_world
from eventcap.core.errors import RunStopped
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import check_file, publish
from eventcap.core.types import AnyPath
from eventcap.datasets.annotations.predictions import is_own_predictions
from eventcap.datasets.features.spaces import find_space
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.inputs import PREDICTIONS_FILE
from eventcap.finetune.settings import Job
from eventcap.finetune.task import choose_job
from eventcap.finetune.validation import make_validator
from eventcap.inference.predict import predict
from eventcap.launch.auto_precision import with_precision
from eventcap.launch.config import Config, with_settings
from eventcap.launch.schedule import fitted_settings
from eventcap.launch.training import model_identity, open_data, run_folder, run_stage, training
from eventcap.models.folder import load_as, load_model, save_model
from eventcap.models.uedvc.model import UedvcModel
from eventcap.registry.provenance import SCORES_FILE
from eventcap.training.engine import BatchPlan
from eventcap.training.loop import require_validation
from eventcap.training.reporter import as_stage
from eventcap.training.run_folder import RunFolder, set_aside, stored_identity
from eventcap.training.tracking import Tracker, under_run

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
    sources = sources_by_stage(config, data)
    if sources["finetune"].checksum != data.train.checksum:
        others = "All the sources are pretrained on" if config.pretrain.steps else "Pretraining is skipped"
        say(f"{others}. Fine-tuning is on {sources['finetune'].label}.")
    job = choose_job(config.finetune.task, sources["finetune"])
    jobs: list[Job] = [job]
    if job == "both" and config.pretrain.detector_lambda is not None and not config.language_model:
        jobs = ["detection", "captioning"]

    stages = ["concepts"] * config.train_concepts + ["pretrain", "finetune"]
    news: list[str] = []
    config = with_precision(config, stages, world, out, tell=news.append)

    # Check now for whatever would stop fine-tuning, and not after hours of pretraining.
    for settings in (config.pretrain, config.finetune):
        BatchPlan.make(settings, world)
        require_validation(settings, data.val is not None)
    for each in jobs:
        make_validator(data.val, each, config.finetune)
    for line in news:
        say(line)

    # The result counts as the user's choice, so that no stage fits its schedule a second time.
    config = with_settings(config, fitted_settings(config, sources, val=data.val), "The schedule")
    target = for_target_sources(config, data)
    run = run_folder(config, data, out, "train", stages, overwrite)
    run = replace(run, more_outputs=[PREDICTIONS_FILE, SCORES_FILE, *_STAGE_FOLDERS])
    with run.claimed(world):
        world.on_leader(lambda: _check_result_files(config, out, overwrite))
        world.on_leader(run.write_config)
        with _parent_run(run, world) as tracker:
            if config.train_concepts:
                concepts = run_stage("concepts", target, out / "concepts", overwrite=overwrite).absolute()
                config = config.model_copy(update={"concept_model": concepts, "train_concepts": False})
            models = [_train_for(each, jobs, config, target, out, overwrite) for each in jobs]
            world.on_leader(lambda: _merge_models(models, run.model))
            world.on_leader(lambda: _check_result_files(config, out, overwrite))  # one may have come since
            scores = _score(target, job, run.model, out, overwrite)
            if tracker and scores:
                tracker.sum_up({f"val_{name}": scores[name] for name in scores}, {}, [out / SCORES_FILE])
    return run.model


@contextmanager
def _parent_run(run: RunFolder, world: World) -> Iterator[Tracker | None]:
    """Open the recipe's MLflow run, whose children the stages become. Only rank 0 gets its tracker."""
    try:
        if world.leads:
            with Tracker(run, []) as tracker, under_run(tracker.run_id):
                yield tracker
        else:
            yield None
    except RunStopped:
        world.wait_for_all()  # a launcher kills rank 0 when another rank exits, perhaps as it closes the run
        raise


def _check_result_files(config: Config, out: Path, overwrite: bool) -> None:
    """Refuse to replace a user's own predictions.json or scores.json in the run folder."""
    if config.val:
        check_file(out / PREDICTIONS_FILE, is_own_predictions, overwrite=overwrite)
        check_file(out / SCORES_FILE, _holds_scores, overwrite=overwrite)


def _holds_scores(file: Path) -> bool:
    return "baseline_fits" in read_json(file)


def sources_by_stage(config: Config, data: Data) -> dict[str, Mixture]:
    """The data that each stage of the recipe trains on."""
    target = for_target_sources(config, data)
    chosen = data.train if target.train == config.train else open_data(target).train
    return {"concepts": chosen, "pretrain": data.train, "finetune": chosen}


def for_target_sources(config: Config, data: Data) -> Config:
    """The config with only the sources to fine-tune on (section 4.4): those like the validation data.

    Without validation data, they are the sources like the first one that has timed events.
    Narration is fine-tuned on only if no such source has annotations.
    """
    sources = data.train.sources
    by_merit = sorted(
        (s.shards for s in sources), key=lambda each: (each.is_narrated, not each.has_timed_events)
    )
    example = data.val or by_merit[0]
    space = find_space(example.feature_space, data.train.feature_spaces, config.ignore_feature_space)
    same_features = [number for number, source in enumerate(sources) if source.space == space]
    same_features = [n for n in same_features if not sources[n].shards.is_narrated] or same_features
    alike = [n for n in same_features if sources[n].shards.has_timed_events == example.has_timed_events]
    chosen = alike or same_features
    return config.model_copy(
        update={
            "train": [config.train[number] for number in chosen],
            "weights": config.weights and [config.weights[number] for number in chosen],
        }
    )


def _train_for(job: Job, jobs: list[Job], config: Config, target: Config, out: Path, overwrite: bool) -> Path:
    """Pretrain and fine-tune the network for `job`, which is one of the recipe's `jobs`."""
    suffix = f"-{job}" if len(jobs) > 1 else ""
    pretrain_rows, finetune_rows = (
        each.steps * each.batch_size for each in (config.pretrain, config.finetune)
    )
    later_rows = (len(jobs) - 1 - jobs.index(job)) * (pretrain_rows + finetune_rows)
    if job == "detection" and (share := config.pretrain.detector_lambda) is not None:
        say(f"The detector is pretrained at pretrain.detector_lambda, {share:.3g}, not at --lambda.")
        config = config.model_copy(update={"pretrain": config.pretrain.model_copy(update={"lambda_": share})})
    start = {"init": config.init, "concept_model": config.concept_model, "train_concepts": False}
    if config.pretrain.steps:
        model = _run_stage(
            "pretrain", config, out / f"pretrain{suffix}", finetune_rows + later_rows, overwrite
        )
        start |= {"init": model.absolute(), "concept_model": None}
    finetune = target.finetune.model_copy(update={"task": job})
    config = target.model_copy(update={"finetune": finetune, **start})
    return _run_stage("finetune", config, out / f"finetune{suffix}", later_rows, overwrite)


def _run_stage(stage: str, config: Config, run: Path, later_rows: int, overwrite: bool) -> Path:
    join_world().on_leader(lambda: _set_aside_if_stale(run, config))
    with as_stage(run.name, later_rows):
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
    if len(folders) == 1:
        save_model(load_model(folders[0]), out)
        return
    models = [load_as(UedvcModel, folder) for folder in folders]
    networks = {role: network for model in models for role, network in model.networks.items()}
    save_model(replace(models[0], networks=networks), out)


def _score(config: Config, job: Job, model: Path, out: Path, overwrite: bool) -> dict[str, float]:
    if (val := config.val) is None:
        say(f"The model is {model}. With --val, it would also be scored.")
        return {}
    predict(
        model,
        val,
        out=out / PREDICTIONS_FILE,
        given_events=job == "captioning",
        ignore_feature_space=config.ignore_feature_space,
        overwrite=overwrite,
    )
    return join_world().on_leader(lambda: _evaluate(config, val, out, job == "captioning", overwrite))


def _evaluate(config: Config, val: str, out: Path, given_events: bool, overwrite: bool) -> dict[str, float]:
    report = evaluate(
        out / PREDICTIONS_FILE,
        references=val,
        train=config.train,
        meteor=config.finetune.meteor,
        given_events=given_events,
        accept=["non-ascii-references"],  # validation has picked the model by a score that holds for them
    )
    publish(out / SCORES_FILE, json_bytes(report.to_json(), indent=2), _holds_scores, overwrite=overwrite)
    report.show()
    return dict(report.scores)
