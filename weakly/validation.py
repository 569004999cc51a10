"""Scoring EC-SL as it trains, where the validation data have timestamps."""

import numpy as np

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation.metrics.java import INSTALL_JAVA, java_available
from eventcap.evaluation.metrics.localisation import LOCALISATION_THRESHOLDS, localisation_tallies
from eventcap.evaluation.metrics.tally import scores_of
from eventcap.evaluation.references import References
from eventcap.finetune.validation import Validator
from eventcap.inference.align import find_captions
from eventcap.inference.predictor import Predictor
from eventcap.models.protocol import TrainedModel
from eventcap.weakly.settings import WeaklySettings


class WeakValidator(Validator):
    """Computes fine-tuning's dense scores, and the R@1 of sentence localisation (Table 2)."""

    def __init__(self, val: Shards, settings: WeaklySettings) -> None:
        self._references = References(val.annotations())
        own_scores = [*LOCALISATION_THRESHOLDS] if self._references.has_captions else []
        super().__init__(val, "both", settings.meteor, settings.best_by, own_scores)

    def scores(self, model: TrainedModel, world: World) -> dict[str, float]:
        scores, references = super().scores(model, world), self._references
        if references.has_captions:
            found = find_captions(Predictor(model), self._val, world)
            scores |= scores_of(localisation_tallies(references, found), np.ones(len(references.ids)))
        return scores


def make_weak_validator(val: Shards | None, settings: WeaklySettings) -> WeakValidator | None:
    captioned = val is not None and val.entries.captions.any()
    if val is not None and not captioned and (settings.best_by == "loss" or not val.has_timed_events):
        remedy = "Pass --best-by f1" if val.has_timed_events else "Prepare it from annotated videos"
        raise EventcapError(f"--val {val.label} has no captions to compute a loss on. {remedy}.")
    if val is None or not val.has_timed_events:
        if settings.best_by != "loss":
            raise EventcapError(
                f"--best-by {settings.best_by} needs validation data with timestamps in --val."
            )
        return None
    validator = WeakValidator(val, settings)
    validator.check_java()
    if captioned and settings.meteor and not java_available():
        warn(f"Without Java, validation has no METEOR or SODA. {INSTALL_JAVA}")
    if settings.best_by != "loss":
        say(f"The model is picked by {settings.best_by}, which uses the timestamps of {val.label}.")
    return validator
