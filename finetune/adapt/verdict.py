"""Whether an adapter helps: its captions of the held-out events, beside the unadapted describer's.

A few dozen events give noisy scores. So an adapter need not win on each, but it must not lose on any by
more than chance would explain, nor in wording and meaning at once.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import regex

from eventcap.core.console import say, warn
from eventcap.evaluation.metrics.ngrams import cider, rouge_l
from eventcap.evaluation.metrics.tally import Array
from eventcap.models.sentence_embedder import TextEmbedder

TITLES = {
    "cider": "wording, CIDEr",
    "rouge_l": "wording, ROUGE-L",
    "meaning": "meaning, cosine to the label",
    "own_event": "meaning, own event (50 is blind)",
}
UNADAPTED, REJECTED = 0.0, -1.0  # the merits that stand for these; an adapter that helps has one above both

Scores = Mapping[str, Array]  # each held-out event's, by name

_ENOUGH_GAIN = 0.5  # a weaker adapter is preferred if it keeps this share of the best one's gain
_CLEAR_FALL = 1.5  # standard errors
_LEAST_EVIDENCE = 3.0  # standard errors by which captions must be nearer to their own labels than to others
_TIE = 1e-5
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\w+")  # these scripts have no spaces


class Judge:
    """Scores a caption for each held-out event. `others` are labels of further events, to tell them from."""

    def __init__(
        self, labels: Sequence[Sequence[str]], others: Sequence[Sequence[str]], embedder: TextEmbedder
    ) -> None:
        self._embedder, self._words = embedder, [tuple(map(_words, each)) for each in (*labels, *others)]
        vectors = embedder.embed([text for each in (*labels, *others) for text in each])
        sums = np.add.reduceat(vectors, np.cumsum([0, *map(len, self._words)])[:-1])
        self._labels = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)

    def scores(self, captions: Sequence[str]) -> dict[str, Array]:
        """Each event's scores: those of `TITLES`, and how far its own label stands out from the others."""
        written = [*map(_words, captions), *[""] * (len(self._words) - len(captions))]
        pairs = list(zip(written, self._words, strict=True))  # the other labels only weigh CIDEr's n-grams
        cosines = self._embedder.embed(captions).astype(float) @ self._labels.T
        own = cosines.diagonal()[:, None]
        lead = (cosines < own - _TIE).sum(axis=1) - (cosines > own + _TIE).sum(axis=1)
        return {
            "cider": np.array(cider(pairs)[: len(captions)]),
            "rouge_l": np.array([rouge_l(pair) if pair[0] else 0.0 for pair in pairs[: len(captions)]]),
            "meaning": 100 * own[:, 0],
            "own_event": 50 + 50 * lead / (len(self._labels) - 1),
            "standing": (own[:, 0] - cosines.mean(axis=1)) / cosines.std(axis=1).clip(min=_TIE),
        }


def objection(before: Scores, after: Scores) -> str | None:
    """Why the adapter is not to be used, if it is not."""
    # If labels have nothing to do with their videos, each standing has a mean of 0 and a variance of 1.
    if after["standing"].sum() < _LEAST_EVIDENCE * math.sqrt(len(after["standing"])):
        return (
            "its captions fit other events' labels about as well as their own. Check that each label is "
            "with the right video, or correct more videos"
        )
    changes = {name: after[name] - before[name] for name in TITLES}
    for name, change in changes.items():
        if change.mean() < -_CLEAR_FALL * change.std() / math.sqrt(max(len(change) - 1, 1)):
            return f"its captions are clearly worse in {TITLES[name]}. Correct more videos"
    if all(changes[name].mean() <= 0 for name in ("rouge_l", "meaning")):
        return "its captions are no better in wording or in meaning. Correct more videos"
    return None


def merit(before: Scores, after: Scores) -> float:
    """The score that picks the run's model, and ranks a sweep's trials."""
    if objection(before, after):
        return REJECTED
    return max(_wording_and_meaning(after), _TIE)


def weakest_that_will_do(before: Scores, by_strength: Mapping[float, Scores]) -> float:
    """The strength to keep. Held-out videos share the labels' topics, so they flatter a strong adapter."""
    unadapted = _wording_and_meaning(before)
    merits = {strength: merit(before, after) for strength, after in by_strength.items()}
    best = max(merits.values())
    enough = min(best, unadapted + _ENOUGH_GAIN * (best - unadapted))
    return min(strength for strength in merits if merits[strength] >= enough)


def _wording_and_meaning(scores: Scores) -> float:
    return float(scores["rouge_l"].mean() + scores["meaning"].mean()) / 2


def show_scores(before: Mapping[str, float], after: Mapping[str, float], is_kept: bool) -> None:
    width = max(map(len, TITLES.values()))
    say(f"  {'':{width}}  before   after")
    for name, title in TITLES.items():
        say(f"  {title:{width}}  {before[name]:6.1f}  {after[name]:6.1f}")
    if is_kept and (fallen := [title for name, title in TITLES.items() if after[name] < before[name]]):
        warn(f"The adapter scores lower in {' and in '.join(fallen)}. Read some of its captions.")


def _words(sentence: str) -> str:
    """Unlike the benchmarks' tokenizer, this needs no Java and keeps every alphabet."""
    return " ".join(_WORD.findall(sentence.casefold()))
