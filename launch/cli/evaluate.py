"""`eventcap evaluate`."""

from json import dumps
from pathlib import Path
from typing import Literal

from eventcap.launch.cli.data import AcceptFlag


def evaluate_command(
    predictions: Path,
    /,
    *,
    references: list[str],
    train: tuple[str, ...] = (),
    split: str | None = None,
    train_split: str | None = None,
    protocol: Literal[2018, 2021] = 2018,
    no_meteor: bool = False,
    given_events: bool = False,
    localisation: bool = False,
    compare: Path | None = None,
    adverse: bool = False,
    seed: int = 0,
    layout: Path | None = None,
    json: bool = False,
    accept: AcceptFlag = (),
) -> None:
    """Score predictions by the official protocols, with confidence intervals and simple rivals' scores.

    Args:
        predictions: A file in the ActivityNet challenge's layout or near it, or a run folder of `train`.
        references: Annotation files to score against, or shards on disk or at a URL. With shards, change
            points or nearest neighbours are scored too, beside the blind baseline.
        train: Annotations or shards to fit those rivals on, in place of held-out references.
        split: The split to take from reference files that have several.
        train_split: The split to take from training files that have several.
        protocol: The year of the ActivityNet challenge whose caption scores to give.
        no_meteor: Leave out METEOR and SODA, which take most of the time.
        given_events: Score captions of the annotated spans, each reference file on its own spans.
        localisation: Give R@1, for predictions that place the references' own sentences in time.
        compare: A second predictions file or run folder, for a paired comparison.
        adverse: Also score the predictions after each of four operations that make them worse.
        seed: For the bootstrap, the adverse operations and the 2021 protocol's random words.
        layout: A YAML file that says where the ids, times and captions are, for files in a layout of your
            own. See docs/data.md.
        json: Print JSON in place of the tables.
    """
    from eventcap.evaluation.evaluate import evaluate

    report = evaluate(
        predictions,
        references=references,
        train=train,
        split=split,
        train_split=train_split,
        protocol=protocol,
        meteor=not no_meteor,
        given_events=given_events,
        localisation=localisation,
        compare=compare,
        adverse=adverse,
        seed=seed,
        layout=layout,
        accept=accept,
    )
    if json:
        print(dumps(report.to_json(), indent=2))
    else:
        report.show()
