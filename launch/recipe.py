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
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.inputs import PREDICTIONS_FILE
from eventcap.finetune.settings import Goal
from eventcap.finetune.stage import merge_models
from eventcap.finetune.task import choose_goal
from eventcap.finetune.validation import make_validator
from eventcap.inference.predict import predict
from eventcap.launch.config import Config
from eventcap.launch.resolve import Setup, for_target_sources, resolve
from eventcap.launch.training import model_identities, run_folder, tracked, train_stage
from eventcap.models.start import load_start
from eventcap.registry.provenance import SCORES_FILE
from eventcap.training.loader import BatchPlan
from eventcap.training.loop import require_validation
from eventcap.training.reporter import as_stage
from eventcap.training.run_folder import RunFolder, StoredRun, set_aside, stored_run
from eventcap.training.tracking import Tracker, under_run

_STAGE_FOLDERS = [
    "concepts",
    *(stage + goal for stage in ("pretrain", "finetune") for goal in ("", "-detection", "-captioning")),
]


def run_recipe(config: Config, out: AnyPath, *, register: str | None = None, overwrite: bool = False) -> Path:
    """Run the whole recipe in the folder `out`, or resume it there. Returns the model folder.

    With validation data, it also writes predictions.json and scores.json, and prints the scores.
    """
    with tracked(Path(out), register), resolve("train", config, Path(out), overwrite) as setup:
        return _run_stages(setup)


def _run_stages(setup: Setup) -> Path:
    config, out, overwrite, world = setup.config, setup.out, setup.overwrite, join_world()
    goal = choose_goal(config.finetune.task, setup.target.train)
    goals: list[Goal] = [goal]
    if goal == "both" and config.pretrain.detector_lambda is not None and not config.language_model:
        goals = ["detection", "captioning"]

    # Check now for whatever would stop fine-tuning, and not after hours of pretraining.
    for settings in (config.pretrain, config.finetune):
        BatchPlan.make(settings, world)
        require_validation(settings, setup.data.val is not None)
    for each in goals:
        make_validator(setup.data.val, each, config.finetune)
    for line in setup.news:
        say(line)
    if setup.target is not setup.data:
        others = "All the sources are pretrained on" if config.pretrain.steps else "Pretraining is skipped"
        say(f"{others}. Fine-tuning is on {setup.target.train.label}.")

    run = replace(run_folder(setup, "train"), more_outputs=[PREDICTIONS_FILE, SCORES_FILE, *_STAGE_FOLDERS])
    target = replace(setup, config=for_target_sources(config, setup.data), data=setup.target)
    with run.claimed(world):
        world.on_leader(lambda: _check_result_files(config, out, overwrite))
        world.on_leader(run.write_config)
        with _parent_run(run, world) as tracker:
            if config.train_concepts:
                concepts = _run_stage("concepts", target, out / "concepts")
                setup = _changed(setup, concept_model=concepts, train_concepts=False)
                target = _changed(target, concept_model=concepts, train_concepts=False)
            models = [_train_for(each, goals, setup, target) for each in goals]
            world.on_leader(lambda: merge_models(models, run.model))
            # A user may have put such a file there while the stages ran.
            world.on_leader(lambda: _check_result_files(config, out, overwrite))
            scores = _score(target.config, goal, run.model, out, overwrite)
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


def _train_for(goal: Goal, goals: list[Goal], setup: Setup, target: Setup) -> Path:
    """Pretrain by `setup` and fine-tune by `target`, for `goal`, which is one of the recipe's `goals`."""
    pretrain, finetune = setup.config.pretrain, setup.config.finetune
    suffix = f"-{goal}" if len(goals) > 1 else ""
    pretrain_rows, finetune_rows = (each.steps * each.batch_size for each in (pretrain, finetune))
    later_rows = (len(goals) - 1 - goals.index(goal)) * (pretrain_rows + finetune_rows)
    if goal == "detection" and (share := pretrain.detector_lambda) is not None:
        say(f"The detector is pretrained at pretrain.detector_lambda, {share:.3g}, not at --lambda.")
        setup = _changed(setup, pretrain=pretrain.model_copy(update={"lambda_": share}))
    if pretrain.steps:
        folder = setup.out / f"pretrain{suffix}"
        with as_stage(folder.name, finetune_rows + later_rows):
            model = _run_stage("pretrain", setup, folder)
        target = replace(_changed(target, init=model, concept_model=None), start=load_start(model))
    folder = setup.out / f"finetune{suffix}"
    with as_stage(folder.name, later_rows):
        target = _changed(target, finetune=finetune.model_copy(update={"task": goal}))
        return _run_stage("finetune", target, folder)


def _changed(setup: Setup, **settings: object) -> Setup:
    return replace(setup, config=setup.config.model_copy(update=settings))


def _run_stage(stage: str, setup: Setup, folder: Path) -> Path:
    earlier = join_world().on_leader(lambda: _resumable_run(folder, setup.config))
    with tracked(folder):
        return train_stage(replace(setup, stages=(stage,), out=folder, earlier=earlier, news=())).absolute()


def _resumable_run(folder: Path, config: Config) -> StoredRun:
    """The run in a stage's folder. If the model that it started from has changed, it is set aside."""
    earlier = stored_run(folder)
    if earlier.identity and not model_identities(config, earlier).items() <= earlier.identity.items():
        aside = set_aside(folder)
        say(
            f"The model that {folder} starts from has changed, so it starts again. "
            f"The earlier run is {aside}."
        )
        return StoredRun({}, {})
    return earlier


def _score(config: Config, goal: Goal, model: Path, out: Path, overwrite: bool) -> dict[str, float]:
    if (val := config.val) is None:
        say(f"The model is {model}. With --val, it would also be scored.")
        return {}
    predict(
        model,
        val,
        out=out / PREDICTIONS_FILE,
        given_events=goal == "captioning",
        ignore_feature_space=config.ignore_feature_space,
        overwrite=overwrite,
    )
    return join_world().on_leader(lambda: _evaluate(config, val, out, goal == "captioning", overwrite))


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
