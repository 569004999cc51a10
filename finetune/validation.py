"""Scoring a model as it is fine-tuned: predict on all ranks, and evaluate on the first."""

from collections.abc import Sequence

from eventcap.core.console import warn
from eventcap.core.distributed.world import World, join_world
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.refusals import refuse
from eventcap.core.types import Annotations, Event, Prediction, Predictions
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation.cautions import check_alphabet
from eventcap.evaluation.metrics.detection import DESCRIPTIVE_NAMES, DETECTION_NAMES
from eventcap.evaluation.metrics.java import INSTALL_JAVA, java_available
from eventcap.evaluation.metrics.overlap import spans, tiou
from eventcap.evaluation.references import References
from eventcap.evaluation.scorer import Scorer, check_java
from eventcap.finetune.settings import FinetuneSettings, Goal
from eventcap.inference.predict import predict_shards
from eventcap.inference.predictor import Predictor
from eventcap.models.protocol import TrainedModel
from eventcap.training.task import CaptionPair

_VIDEOS_SHOWN, _EVENTS_SHOWN = 8, 6


class Validator:
    """Scores a model on the validation videos. Creating one only checks the settings, and starts no Java."""

    def __init__(
        self, val: Shards, goal: Goal, meteor: bool, best_by: str | None, other_scores: Sequence[str] = ()
    ) -> None:
        """`other_scores` names scores that the caller computes itself, which `best_by` may also name."""
        if val.is_narrated:
            raise EventcapError(
                f"--val {val.label} has only speech to score against. Prepare it from annotations."
            )
        if goal != "captioning" and not val.has_timed_events:
            raise EventcapError(
                f"--val {val.label} has no timed events, so detection cannot be scored on it. "
                "To score captions alone, pass --task captioning."
            )
        if goal == "captioning" and not val.entries.captions.any():
            raise EventcapError(
                f"--val {val.label} has no captions, so a captioner cannot be scored on it. "
                "Prepare it from captioned videos, or pass --task detection."
            )
        self._val, self._given_events, self._meteor = val, goal == "captioning", meteor
        files = val.annotations()
        self._shown = _evenly_spaced(files[0])
        self.captions: list[CaptionPair] = []  # of the latest validation, on rank 0
        self._evaluator = Scorer(
            files, meteor=meteor, captions=goal != "detection", given_events=self._given_events
        )
        self.scores_captions = self._evaluator.scores_captions
        # Detection scores are constant when the spans are given, so they are left out. If `best_by` names one
        # all the same (--accept constant-score), a second scorer computes that one.
        self.picks_by_constant = self._given_events and val.has_timed_events and best_by in DETECTION_NAMES
        self._detection = Scorer(files, captions=False) if self.picks_by_constant else None
        also_accepted = DETECTION_NAMES if self.picks_by_constant else ()
        self.best_by = self._choose_score(best_by, goal, [*other_scores, *also_accepted])

    def check_java(self) -> None:
        """Find a broken Java now, not at the first validation. All ranks call this, and the first runs it."""
        if self.scores_captions:
            join_world().on_leader(lambda: check_java(self._meteor))

    def scores(self, model: TrainedModel, world: World) -> dict[str, float]:
        predictions = predict_shards(Predictor(model), self._val, world, self._given_events)
        return world.on_leader(lambda: self._score(predictions))

    def close(self) -> None:
        self._evaluator.close()

    def _score(self, predictions: Predictions) -> dict[str, float]:
        self.captions = [
            _beside_prediction(video.id, event, predictions.get(video.id, []))
            for video in self._shown.values()
            for event in video.events[:_EVENTS_SHOWN]
        ]
        scores = self._evaluator.score(predictions)
        if self._detection:
            scores[self.best_by] = self._detection.score(predictions)[self.best_by]
        return scores

    def _choose_score(self, asked: str | None, goal: Goal, others: Sequence[str]) -> str:
        ours = [name for name in self._evaluator.score_names if name not in DESCRIPTIVE_NAMES]
        names = ["loss", *ours, *others]
        if asked is None:
            preferred = {"detection": ["f1"], "captioning": ["cider"], "both": ["soda_c", "cider", "f1"]}
            score = next(name for name in preferred[goal] if name in names)
            return score if score == "f1" or _protocol_reads(self._val) else "loss"
        if asked not in names:
            needs_java = asked.startswith(("meteor", "soda", "corpus_meteor")) and not java_available()
            hint = f"It needs Java. {INSTALL_JAVA}" if needs_java else f"Choose from {name_some(names, 20)}."
            raise EventcapError(f"--best-by {asked} is not among this run's validation scores. {hint}")
        return asked


def _protocol_reads(val: Shards) -> bool:
    """Whether caption scores mean anything. They do not for Chinese, say, which the protocol blanks."""
    try:
        check_alphabet(References(val.annotations()))
    except EventcapError:
        return False
    return True


def _evenly_spaced(videos: Annotations) -> Annotations:
    names = [name for name, video in videos.items() if video.events]
    return {name: videos[name] for name in names[:: max(1, len(names) // _VIDEOS_SHOWN)][:_VIDEOS_SHOWN]}


def _beside_prediction(video: str, event: Event, predictions: list[Prediction]) -> CaptionPair:
    true = f"{event.start:.1f}-{event.end:.1f} s", next(iter(event.captions), "")
    overlaps = tiou(spans([event]), spans(predictions))[0]
    if not overlaps.any():
        return CaptionPair(video, *true, "none", "")
    closest = predictions[overlaps.argmax()]
    return CaptionPair(video, *true, f"{closest.start:.1f}-{closest.end:.1f} s", closest.sentence)


def make_validator(val: Shards | None, goal: Goal, settings: FinetuneSettings) -> Validator | None:
    if val is None:
        if settings.best_by:
            raise EventcapError(f"--best-by {settings.best_by} needs validation data. Pass --val.")
        return None
    validator = Validator(val, goal, settings.meteor, settings.best_by)
    validator.check_java()
    if validator.picks_by_constant:
        refuse(
            "constant-score",
            f"--best-by {validator.best_by} is the same at every step when the spans are given, so only "
            "the loss picks the model.",
            "Choose a caption score such as cider.",
        )
    if goal == "both" and not validator.scores_captions:
        warn(f"--val {val.label} has no captions, so only detection is scored on it.")
    if validator.scores_captions and not java_available():
        warn(
            f"Without Java there is no METEOR or SODA, and the best model goes by {validator.best_by}. "
            f"{INSTALL_JAVA}"
        )
    return validator
