"""What an evaluation found."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from eventcap.evaluation.baseline import BlindBaseline, FittedOn
from eventcap.evaluation.bootstrap import Difference, Interval
from eventcap.evaluation.metrics.tally import Scores
from eventcap.evaluation.metrics.tokenizer import TokenizerName
from eventcap.evaluation.protocols.challenge import Protocol

ScoredTask = Literal["dense_captioning", "given_events", "detection", "clip_captioning", "localisation"]


@dataclass(frozen=True)
class Results:
    """Scores over one set of videos. They are multiplied by 100, apart from `events_per_video`."""

    videos: int
    scores: Scores
    by_tiou: dict[str, Scores]
    intervals: dict[str, Interval]  # 95%, by bootstrap over the videos
    baseline: Scores | None
    baseline_by_tiou: dict[str, Scores] | None
    over_baseline: dict[str, Difference] | None


@dataclass(frozen=True)
class Comparison:
    """Another file's scores over all the videos, and ours minus them."""

    file: str
    scores: Scores
    differences: dict[str, Difference]


@dataclass(frozen=True)
class Report(Results):
    """Scores over all the reference videos, and what is needed to judge them."""

    task: ScoredTask
    protocol: Protocol | None  # None unless the task is the challenge's
    tokenizer: TokenizerName | None  # None unless sentences were scored
    covered_videos: int
    covered: Results | None  # over the videos that the predictions list, if those are not all
    baseline_source: FittedOn | None
    baseline_fits: list[BlindBaseline]
    comparison: Comparison | None
    adverse: dict[str, Scores] | None
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        """The scores at the top level, and every other field beside them under its own name."""
        fields = json.loads(json.dumps(asdict(self)))  # tuples become lists
        return fields.pop("scores") | fields

    def show(self) -> None:
        """Print the tables to standard output."""
        from eventcap.evaluation.tables import show_report  # which imports this module

        show_report(self)
