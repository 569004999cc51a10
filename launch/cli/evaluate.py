"""`eventcap evaluate`."""

from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

import eventcap
from eventcap.launch.cli.shared import Accept, Flat, Layout, keywords


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags:
    predictions: Positional[Path]
    """A file in the ActivityNet challenge's layout or near it, or a run folder of `train`."""
    references: list[str]
    """Annotation files to score against, or shards on disk or at a URL.
    With shards, change points or nearest neighbours are scored too, beside the blind baseline."""
    train: tuple[str, ...] = ()
    """Annotations or shards to fit those rivals on, in place of held-out references."""
    all: bool = False
    """Print every score, also at each tIoU threshold, and what the rivals answer."""
    json: bool = False
    """Print JSON, which has all the scores, in place of the tables."""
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
    options = keywords(flags)
    del options["all"], options["json"]
    report = eventcap.evaluate(meteor=not options.pop("no_meteor"), **options)
    if flags.json:
        print(dumps(report.to_json(), indent=2))
    else:
        report.show(all=flags.all)
