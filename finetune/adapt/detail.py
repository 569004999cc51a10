"""Learning how finely a user cuts: the describer's `detail` whose events best match the labelled ones."""

from collections.abc import Sequence

from eventcap.core.console import say
from eventcap.core.types import Prediction
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation.scorer import Scorer

Videos = Sequence[tuple[Shards, int]]


def learn_detail(train: Videos, held_out: Videos) -> float:
    """The best detail for the `train` videos, unless it finds the events of `held_out` less well than 1."""
    if not (scores := _f1_by_detail(train)):
        return 1.0
    best = max(scores, key=lambda detail: (scores[detail], -max(detail, 1 / detail)))  # or the nearest to 1
    checked = _f1_by_detail(held_out)
    shown, videos = (checked, "held-out") if best in checked else (scores, "labelled")
    change = f"the F1 of the {videos} videos' events from {shown[1]:.1f} to {shown[best]:.1f}"
    if best == 1:
        say("Your events are cut about as finely as the describer's, so --detail stays 1.")
    elif shown[best] < shown[1]:
        say(f"--detail stays 1, since {best:g} would take {change}.")
        return 1.0
    else:
        say(f"Your boundaries give --detail {best:g}, which takes {change}.")
    return best


def _f1_by_detail(videos: Videos) -> dict[float, float]:
    """It is empty if the videos are all clips, or hold drafts whose boundaries nobody has checked."""
    timed = [(shards, video) for shards, video in videos if shards.cuts(video)]
    if not timed:
        return {}
    truth = {str(n): shards.references(video)[0].video for n, (shards, video) in enumerate(timed)}
    cuts, scorer = [shards.cuts(video) for shards, video in timed], Scorer([truth], captions=False)

    def f1(detail: float) -> float:
        found = {str(n): [Prediction(*span, "") for span in each[detail]] for n, each in enumerate(cuts)}
        return scorer.score(found)["f1"]

    return {detail: f1(detail) for detail in cuts[0] if all(detail in each for each in cuts)}
