"""A picture of a sweep: its scores against each swept setting."""

import io
from collections.abc import Sequence
from fractions import Fraction
from statistics import mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eventcap.tune.results import Standing, headline_scores
from eventcap.tune.trial import shown

_MOST_SCORES = 3
_MOST_TICKS = 8
_LOG_SPAN = 8  # values that differ by this factor go on a logarithmic axis


def as_png(standings: Sequence[Standing]) -> bytes:
    settings, scores = list(standings[0].point), headline_scores(standings)[:_MOST_SCORES]
    figure = Figure(figsize=(3.8 * len(scores), 3 * len(settings)), layout="constrained")
    panels = figure.subplots(len(settings), len(scores), squeeze=False)
    for row, setting in zip(panels, settings, strict=True):
        for panel, score in zip(row, scores, strict=True):
            _draw(panel, standings, setting, score)
    panels[0, 0].legend(frameon=False, fontsize="small")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _draw(panel: Axes, standings: Sequence[Standing], setting: str, score: str) -> None:
    places = _lay_out_axis(panel, [standing.point[setting] for standing in standings])
    dots = [
        (place, result.scores[score], result.finished)
        for place, standing in zip(places, standings, strict=True)
        for result in standing.results
        if score in result.scores
    ]
    for finished, label, face in ((True, "trial", "C0"), (False, "stopped early", "none")):
        if chosen := [(x, y) for x, y, done in dots if done == finished]:
            panel.plot(*zip(*chosen, strict=True), "o", color="C0", markerfacecolor=face, label=label)
    if len(standings[0].point) == 1:  # with several swept settings, a line along one would mislead
        xs = sorted({x for x, _, done in dots if done})
        panel.plot(xs, [mean(y for x, y, done in dots if done and x == at) for at in xs], color="C0")
    if best := standings[0].score(score):
        panel.plot(places[0], mean(best), "*", color="C1", markersize=14, label="best")
    panel.set(xlabel=setting, ylabel=f"validation {score}")
    panel.grid(alpha=0.3)


def _lay_out_axis(panel: Axes, values: list[Any]) -> list[float]:
    """Set up the x axis and return each value's position. Non-numeric values are spaced evenly."""
    labels = [shown(value).replace("$", r"\$") for value in values]
    if all(type(value) in (int, float) for value in values):
        places, fractions = values, [Fraction(value).limit_denominator(10) for value in values]
        if all(float(fraction) == value for fraction, value in zip(fractions, values, strict=True)):
            labels = list(map(str, fractions)) if max(map(len, labels)) > 4 else labels  # 1/3, not 0.3333
        if 0 < _LOG_SPAN * min(values) <= max(values):
            panel.set_xscale("log")
    else:
        places = [sorted(set(labels)).index(label) for label in labels]
    ticks = dict(zip(places, labels, strict=True))
    if places is not values or len(ticks) <= _MOST_TICKS:
        panel.set_xticks(list(ticks), list(ticks.values()), fontsize="small")
        panel.minorticks_off()
    return places
