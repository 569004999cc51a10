"""`eventcap evaluate`."""

from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, UseAppendAction, arg

import eventcap
from eventcap.core.errors import EventcapError
from eventcap.launch.cli.shared import Accept, Flat, Layout, keywords


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags:
    predictions: Positional[tuple[str, ...]] = ()
    """A file in the ActivityNet challenge's layout or near it, or a run folder of `train`.
    Several are several systems, and give a table with a row for each."""
    system: Annotated[UseAppendAction[tuple[tuple[str, ...], ...]], arg(metavar="NAME RUN...")] = ()
    """A system's name, and its predictions from each seed. Repeat the flag for each row of the table."""
    references: list[str]
    """Annotation files to score against, or shards on disk or at a URL.
    With shards, change points and nearest neighbours are scored too, beside the blind baseline."""
    train: tuple[str, ...] = ()
    """Annotations or shards to fit those rivals on, in place of held-out references."""
    all: bool = False
    """Print every score, also at each tIoU threshold, and what the rivals answer."""
    json: bool = False
    """Print JSON, which has all the scores, in place of the tables."""
    format: Literal["text", "markdown", "latex"] | None = None
    """Print a paper's table, with a row for each system and each rival."""
    own_video: bool = False
    """Also score how much nearer in meaning a caption is to its own video's references than to others'."""
    embedder: Annotated[str | None, arg(metavar="NAME")] = None
    """The name or folder of the sentence embedder for --own-video. By default, all-MiniLM-L6-v2."""
    no_meteor: bool = False
    """Leave out METEOR and SODA, which take most of the time."""
    split: str | None = None
    """The split to take from reference files that have several."""
    train_split: str | None = None
    """The split to take from training files that have several."""
    protocol: Literal[2018, 2021] = 2018
    """The year of the ActivityNet challenge whose caption scores to give."""
    given_events: bool = False
    """Score captions of the annotated spans, each reference file on its own spans."""
    localisation: bool = False
    """Give R@1, for predictions that place the references' own sentences in time."""
    compare: Path | None = None
    """A second predictions file or run folder, for a paired comparison."""
    adverse: bool = False
    """Also score the predictions after each of four operations that make them worse."""
    seed: int = 0
    """For the bootstrap, the adverse operations and the 2021 protocol's random words."""
    layout: Layout = None
    accept: Accept = ()


def evaluate(flags: Flat[EvaluateFlags]) -> None:
    """Score predictions by the official protocols, with confidence intervals and simple rivals' scores."""
    if flags.json and flags.format:
        raise EventcapError("--json and --format are two kinds of output. Leave out either.")
    systems: dict[str, list[str]] = {}
    for words in (*((path, path) for path in flags.predictions), *flags.system):
        systems.setdefault(words[0] if words else "", []).extend(words[1:])
    is_lone_file = len(flags.predictions) == 1 and not flags.system
    options = keywords(flags)
    options["predictions"] = flags.predictions[0] if is_lone_file else systems
    del options["all"], options["json"], options["format"], options["system"]
    report = eventcap.evaluate(meteor=not options.pop("no_meteor"), **options)
    if flags.json:
        print(dumps(report.to_json(), indent=2))
    elif flags.format:
        print(report.table(flags.format, all=flags.all))
    else:
        report.show(all=flags.all)
