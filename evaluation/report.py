"""What an evaluation found, and its tables."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from eventcap.core.errors import EventcapError, counted
from eventcap.core.numbers import format_score
from eventcap.evaluation.baseline import BlindBaseline
from eventcap.evaluation.bootstrap import Difference, Interval
from eventcap.evaluation.folds import FittedOn
from eventcap.evaluation.metrics.detection import DESCRIPTIVE_NAMES, DETECTION_NAMES
from eventcap.evaluation.metrics.localisation import LOCALISATION_THRESHOLDS
from eventcap.evaluation.metrics.specificity import DISTINCT, OWN_VIDEO
from eventcap.evaluation.metrics.tally import Scores
from eventcap.evaluation.metrics.tokenizer import TokenizerName
from eventcap.evaluation.paper_table import TableFormat, render
from eventcap.evaluation.protocols.challenge import Protocol
from eventcap.evaluation.protocols.given import CORPUS_NAMES, REPORTED_THRESHOLD
from eventcap.evaluation.references import ScoredTask

_FEW_VIDEOS = 30
_TASKS = {
    "dense_captioning": "Dense captioning",
    "given_events": "Captioning of given events",
    "detection": "Event detection",
    "clip_captioning": "Clip captioning, as one corpus with many references",
    "localisation": "Sentence localisation, R@1",
}
# The scores that papers report for each task. Only these are printed, unless all are asked for.
_HEADLINE_SCORES = {
    "dense_captioning": (*DETECTION_NAMES, "bleu_4", "meteor", "cider", "soda_c", "soda_c_all"),
    "given_events": ("bleu_4", "meteor", "cider", *CORPUS_NAMES),
    "detection": DETECTION_NAMES,
    "clip_captioning": ("bleu_4", "meteor", "rouge_l", "cider"),
    "localisation": tuple(LOCALISATION_THRESHOLDS),
}
_COLUMNS = {  # as papers write them; a score that is not listed keeps its key
    **{f"bleu_{order}": f"BLEU-{order}" for order in range(1, 5)},
    **{"recall": "Recall", "precision": "Precision", "f1": "F1", "meteor": "METEOR", "rouge_l": "ROUGE-L"},
    **{"cider": "CIDEr", "soda_c": "SODA_c", OWN_VIDEO: "Own video", DISTINCT: "Distinct"},
}
_TOKENIZERS = {"ptb": "PTB tokenizer", "nltk": "NLTK's tokenizer, so not the official numbers"}
_SOURCES = {
    "train": "fitted on the training annotations",
    "train_and_references": "fitted on annotations that include reference videos, which flatters it",
    "held_out_references": "fitted on each half of the references and scored on the other",
}


@dataclass(frozen=True)
class SystemResults:
    """The scores of a system or a rival, and the first system's scores minus them."""

    scores: Scores  # the mean of the runs
    by_tiou: dict[str, Scores]
    intervals: dict[str, Interval]
    differences: dict[str, Difference]
    runs: list[Scores]


@dataclass(frozen=True)
class RivalFit:
    source: FittedOn
    fits: list[dict[str, Any]]  # each fold's fitted values, and their "description"


@dataclass(frozen=True)
class Results:
    """The first system's scores over one set of videos. All but `events_per_video` are times 100."""

    videos: int
    scores: Scores
    by_tiou: dict[str, Scores]
    intervals: dict[str, Interval]  # 95%, by bootstrap over the videos
    systems: dict[str, SystemResults]  # by name, the first included
    rivals: dict[str, SystemResults]  # by name; the next three fields repeat the blind baseline's
    baseline: Scores | None
    baseline_by_tiou: dict[str, Scores] | None
    over_baseline: dict[str, Difference] | None


@dataclass(frozen=True)
class Comparison:
    """Another file's scores over all the videos, and the predictions' scores minus them."""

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
    rival_fits: dict[str, RivalFit]
    absent_rivals: dict[str, str] = field(compare=False)  # why each is missing
    comparison: Comparison | None
    adverse: dict[str, Scores] | None
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        """The scores at the top level, and every other field beside them under its own name."""
        fields = json.loads(json.dumps(asdict(self)))  # tuples become lists
        return fields.pop("scores") | fields

    def show(self, *, all: bool = False) -> None:
        """Print the scores that papers report. `all` adds the others, and what the rivals answer."""
        if len(self.systems) > 1 or any(len(system.runs) > 1 for system in self.systems.values()):
            print(self.table(all=all))
            return
        names = self._names(all)
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 120  # a file or a pipe has room for every rival's columns
        for part in (*_tables(self, names, by_threshold=all), *_notes(self, names, fits=all)):
            console.print(part, soft_wrap=not isinstance(part, Table))

    def table(self, format: TableFormat = "text", *, all: bool = False) -> str:
        """A paper's table, with a row for each system and each rival."""
        if format not in get_args(TableFormat):
            raise EventcapError(f"The format should be text, markdown or latex, not {format!r}.")
        rows = [*self.systems.items(), *((_title(name).capitalize(), it) for name, it in self.rivals.items())]
        # The official SODA scores skip missing videos, so a system that left out hard ones would gain.
        skips = any(it.scores.get("soda_c") != it.scores.get("soda_c_all") for it in self.systems.values())
        shown = self._names(all)
        names = [name for name in shown if all or name != ("soda_c" if skips else "soda_c_all")]
        table = [["System", "Runs", *(_COLUMNS.get(name, name) for name in names)]]
        table += [[title, str(len(it.runs)), *(_cell(it, name) for name in names)] for title, it in rows]
        notes = [
            f"{_heading(self)}; {counted(self.videos, 'video')}, of which a missing one scores 0.",
            "Means over the runs, ± half the 95% interval over both videos and runs.",
            "† is clearly below the first row, by the paired test.",
        ]
        notes += (note.replace("`", "") for note in _notes(self, shown, fits=all))
        return render(table, notes, format)

    def _names(self, all: bool) -> list[str]:
        headline = *_HEADLINE_SCORES[self.task], OWN_VIDEO, DISTINCT
        return [name for name in self.scores if all or name in headline]


def _cell(system: SystemResults, name: str) -> str:
    low, high = system.intervals[name]
    is_beaten = _verdict(system, name) == "yes"
    return f"{format_score(system.scores[name])} ± {format_score((high - low) / 2)}" + "†" * is_beaten


def _verdict(other: SystemResults, name: str) -> str:
    """Whether the first system beats the other. For scores that only describe, there is no verdict."""
    low, high = other.differences[name].interval
    return (
        ""
        if name in (*DESCRIPTIVE_NAMES, DISTINCT)
        else "yes"
        if low > 0
        else "NO"
        if high <= 0
        else "unclear"
    )


def _heading(report: Report) -> str:
    protocol = report.protocol and f"ActivityNet challenge {report.protocol} protocol"
    parts = _TASKS[report.task], protocol, report.tokenizer and _TOKENIZERS[report.tokenizer]
    return "; ".join(filter(None, parts))


def _tables(report: Report, names: list[str], by_threshold: bool) -> Iterator[RenderableType]:
    yield Text(_heading(report), style="bold")
    # The official SODA scores skip missing videos, and soda_c_all counts them as 0.
    official = [name for name in names if name != "soda_c_all"]
    if report.covered:
        coverage = f"{report.covered_videos:,} of {report.videos:,} videos"
        yield Text(f"INCOMPLETE COVERAGE: predictions for only {coverage}", style="bold red")
        unskipped = [name for name in names if name == "soda_c_all" or not name.startswith("soda")]
        yield from _scores(f"All {report.videos:,} videos, the missing ones scoring 0", report, unskipped)
        covered = f"Only the {counted(report.covered_videos, 'covered video')}"
        yield from _scores(covered, report.covered, official)
    else:
        title = f"All {report.videos:,} videos" if report.videos > 1 else "The one video"
        yield from _scores(title, report, official)
    if by_threshold and report.by_tiou:
        yield from _by_threshold(report)
    if report.comparison:
        yield from _comparison(report.scores, report.comparison, names)
    if report.adverse:
        columns = {"original": report.scores, **report.adverse}
        rows = ([name, *(format_score(scores[name]) for scores in columns.values())] for name in official)
        yield from _table("After operations that make the predictions worse", list(columns), rows)


def _notes(report: Report, names: list[str], fits: bool) -> Iterator[str]:
    """What a reader needs to judge the tables."""
    unit = "Scores are times 100" + (", apart from events_per_video." if "events_per_video" in names else ".")
    yield unit + (" `eventcap evaluate --all` prints more." if len(names) < len(report.scores) else "")
    if report.task == "given_events":
        yield f"They are the mean of the reference files, each on its own spans at tIoU {REPORTED_THRESHOLD}."
        yield "The corpus scores take all of a file's segments as one corpus."
    if report.covered_videos < _FEW_VIDEOS:
        yield f"With fewer than {_FEW_VIDEOS} videos, the intervals are too narrow to trust."
    for name, rival in report.rival_fits.items():
        lacking = "given" if name == BlindBaseline.name else "shards of other videos like them"
        why = f" (no --train {lacking})" if rival.source == "held_out_references" else ""
        yield f"{_title(name).capitalize()}, {_SOURCES[rival.source]}{why}."
        if fits:
            yield from dict.fromkeys(f"  {fit['description']}" for fit in rival.fits)
    for reason in dict.fromkeys(report.absent_rivals.values()):
        absent = " or ".join(_title(name) for name, its in report.absent_rivals.items() if its == reason)
        yield f"No {absent} to compare with. {reason}"


def _title(rival: str) -> str:
    return rival.replace("_", " ")


def _scores(title: str, results: Results, names: list[str]) -> Iterator[RenderableType]:
    rows = []
    for name in names:
        row = [name, format_score(results.scores[name]), _span(results.intervals[name])]
        for rival in results.rivals.values():
            row += [format_score(rival.scores[name]), _verdict(rival, name)]
        rows.append(row)
    rivals = [column for name in results.rivals for column in (_title(name), "beats it")]
    if len(results.rivals) > 1:  # headings of two lines keep the table narrow
        rivals = [column.replace(" ", "\n") for column in rivals]
    yield from _table(title, ["score", "95% interval", *rivals], rows)


def _by_threshold(results: Results) -> Iterator[RenderableType]:
    def cell(threshold: str, name: str) -> str:
        score = format_score(results.by_tiou[threshold][name])
        rivals = [rival.by_tiou[threshold][name] for rival in results.rivals.values()]
        return f"{score} {f'({format_score(max(rivals))})':>8}" if rivals else score

    names = next(iter(results.by_tiou.values()))
    rows = ([name, *(cell(threshold, name) for threshold in results.by_tiou)] for name in names)
    bracketed = "the best rival's score" if len(results.rivals) > 1 else "".join(map(_title, results.rivals))
    title = "All videos, by tIoU" + (f" ({bracketed} in brackets)" if bracketed else "")
    yield from _table(title, list(results.by_tiou), rows)


def _comparison(scores: Scores, other: Comparison, names: list[str]) -> Iterator[RenderableType]:
    rows = []
    for name in names:
        gap = other.differences[name]
        both = format_score(scores[name]), format_score(other.scores[name])
        difference = format_score(gap.difference, signed=True)
        rows.append([name, *both, difference, _span(gap.interval), f"{gap.p_value:.3f}"])
    columns = ["this", "other", "difference", "95% interval", "p"]
    yield from _table(f"Paired comparison with {other.file}", columns, rows)


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[RenderableType]:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    yield Text(f"\n{title}", style="bold")
    yield table


def _span(interval: Interval) -> str:
    return " to ".join(map(format_score, interval))
