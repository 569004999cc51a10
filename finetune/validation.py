"""Scoring a model as it is fine-tuned: predict on all ranks, and evaluate on the first."""

from collections.abc import Sequence

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.world import World
from eventcap.datasets.shards import Shards
from eventcap.evaluation.detection import DESCRIPTIVE_NAMES
from eventcap.evaluation.evaluator import Evaluator
from eventcap.evaluation.java import INSTALL_JAVA, java_available
from eventcap.finetune.settings import FinetuneSettings, Job
from eventcap.inference.pipeline import predict_videos
from eventcap.inference.settings import DecodingSettings
from eventcap.models.model import Model, WeakModel


class Validator:
    """Making one checks the settings and starts nothing."""

    def __init__(
        self, val: Shards, job: Job, meteor: bool, best_by: str | None, other_scores: Sequence[str] = ()
    ) -> None:
        """`other_scores` are computed by the caller, and may pick the model too."""
        if job != "captioning" and not val.has_timed_events:
            raise EventcapError(
                f"--val {val.label} has no timed events, so detection cannot be scored on it. "
                "To score captions alone, pass --task captioning."
            )
        self._val, self._given_events = val, job == "captioning"
        self._evaluator = Evaluator(val.annotations(), meteor=meteor, captions=job != "detection")
        self.best_by = self._choose_score(best_by, job, other_scores)

    def scores(self, model: Model | WeakModel, world: World) -> dict[str, float]:
        videos = world.share(len(self._val))
        ours = dict(predict_videos(model, self._val, videos, DecodingSettings(), self._given_events))
        predictions = {video_id: events for part in world.gather(ours) for video_id, events in part.items()}
        return world.on_leader(lambda: self._evaluator.score(predictions))

    def close(self) -> None:
        self._evaluator.close()

    def _choose_score(self, asked: str | None, job: Job, others: Sequence[str]) -> str:
        ours = [name for name in self._evaluator.score_names if name not in DESCRIPTIVE_NAMES]
        names = ["loss", *ours, *others]
        if asked is None:
            preferred = {"detection": ["f1"], "captioning": ["cider"], "both": ["soda_c", "cider"]}[job]
            return next(name for name in preferred if name in names)
        if asked not in names:
            needs_java = asked.startswith(("meteor", "soda")) and not java_available()
            hint = f"It needs Java. {INSTALL_JAVA}" if needs_java else f"Choose from {name_some(names, 20)}."
            raise EventcapError(f"--best-by {asked} is not among this run's validation scores. {hint}")
        return asked


def make_validator(val: Shards | None, job: Job, settings: FinetuneSettings) -> Validator | None:
    if val is None:
        if settings.best_by:
            raise EventcapError(f"--best-by {settings.best_by} needs validation data. Pass --val.")
        return None
    validator = Validator(val, job, settings.meteor, settings.best_by)
    if job != "detection" and not java_available():
        warn(
            f"Without Java there is no METEOR or SODA, and the best model goes by {validator.best_by}. "
            f"{INSTALL_JAVA}"
        )
    return validator
