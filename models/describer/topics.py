"""Where speech changes its topic, and what each topic is called.

The sentences are divided into the runs that hold together best, less a penalty for each run. A run holds
together if its sentences' embeddings are alike, as in kernel temporal segmentation, and if it repeats its own
words (Eisenstein and Barzilay 2008). A pause that is unusually long for the speaker counts for a change.
"""

import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from eventcap.core.types import Prediction
from eventcap.datasets.frames import Features
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.speech.words import key_phrases, language_of, words_of
from eventcap.models.sentence_embedder import SentenceEmbedder

MULTILINGUAL_EMBEDDER = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2@e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
)

# These were chosen on joined transcripts of YouCook2's training videos, and on short talks. The penalty grows
# with the root of the text's length, since a short talk's topic is only a step in a long one.
_PENALTY = 0.042
_LEAST_PENALTY, _MOST_PENALTY = 1.1, 6.5
_WORDS_WEIGHT, _PAUSE_WEIGHT = 0.05, 0.5
_PRIOR = 0.2  # how often a run is taken to have used each word before it starts

_SHORTEST_TOPIC = 8.0  # seconds
_LONGEST_TOPIC = 12_000  # characters, or about a quarter of an hour
_FEWEST_SENTENCES = 4
_LONGEST_SENTENCE = 100  # characters, after which text without punctuation starts a new sentence
_PAUSE = 1.0  # seconds of silence that end a sentence too
_SENTENCE = re.compile(r"\S.*?(?:(?<!\d)[.?!।؟](?=\s)|[。？！]|$)")
_ENDS = tuple(".?!।؟。？！")
_CANDIDATES = 60  # key phrases that are embedded to name one topic
_MOST_KEPT = 20_000  # vectors
_FORBIDDEN = 1e6  # a penalty, and not infinite, so that any transcript has some division

_embedding = threading.Lock()  # a server's videos are worked on in threads, which must not share a tokenizer

Scores = NDArray[np.float64]


def topic_changes(
    speech: Speech, duration: float, detail: float = 1.0, embedder: str = MULTILINGUAL_EMBEDDER
) -> list[float]:
    """The seconds at which a new topic starts, in order. A higher `detail` gives more of them."""
    sentences = sentences_of([phrase for phrase in speech if phrase.start < duration])
    if len(sentences) < _FEWEST_SENTENCES or duration < 2 * _SHORTEST_TOPIC:
        return []
    vectors = _embedded([each.sentence for each in sentences], embedder)
    middles = [(min(one.end, other.start) + other.start) / 2 for one, other in pairwise(sentences)]
    times = np.array([0, *middles, duration])
    return [round(float(times[first]), 3) for first in _divide(sentences, vectors, times, detail)]


def topic_names(topics: Sequence[Sequence[str]], embedder: str = MULTILINGUAL_EMBEDDER) -> list[str]:
    """For the sentences of each topic, a few words of them that name it and no earlier one, or else "".

    The best key phrase is near the topic's meaning and far from the others', short, and said at the start.
    """
    means = {n: _embedded(texts, embedder).mean(axis=0) for n, texts in enumerate(topics) if texts}
    names = [""] * len(topics)
    for number, mean in means.items():
        texts, taken = topics[number], {name.casefold() for name in names}
        phrases = key_phrases(texts, language_of(" ".join(texts))).items()
        if scores := dict(islice((each for each in phrases if each[0].casefold() not in taken), _CANDIDATES)):
            own = mean - np.mean(list(means.values()), axis=0) / 2
            bonuses = [
                0.15 * math.log(score) + 0.2 * (phrase in texts[0]) - 0.1 * max(len(phrase.split()) - 2, 0)
                for phrase, score in scores.items()
            ]
            nearness = _embedded(list(scores), embedder) @ own / np.linalg.norm(own)
            names[number] = list(scores)[np.argmax(nearness + bonuses)]
    return names


def sentences_of(speech: Speech) -> list[Prediction]:
    """The speech in sentences, whether its phrases are single words, lines of subtitles or paragraphs."""
    sentences: list[Prediction] = []
    for phrase in speech:
        pace = (phrase.end - phrase.start) / max(len(phrase.sentence), 1)
        for part in _SENTENCE.finditer(phrase.sentence):
            start, end, text = phrase.start + pace * part.start(), phrase.start + pace * part.end(), part[0]
            if sentences and _goes_on(last := sentences[-1], start):
                start, text = sentences.pop().start, f"{last.sentence} {text}"
            sentences.append(Prediction(start, end, text))
    return sorted(sentences, key=lambda sentence: sentence.start)  # phrases may overlap


def _goes_on(last: Prediction, time: float) -> bool:
    is_whole = last.sentence.endswith(_ENDS) or len(last.sentence) >= _LONGEST_SENTENCE
    return not is_whole and time - last.end < _PAUSE


def _embedded(texts: Sequence[str], source: str) -> Features:
    """Recent vectors are kept, since a video's events, chapters and titles all need the same."""
    with _embedding:
        embedder, known = _embedder(source)
        if len(known) > _MOST_KEPT:
            known.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            known.update(zip(new, embedder.embed(new), strict=True))
        return np.array([known[text] for text in texts])


@lru_cache(maxsize=1)
def _embedder(source: str) -> tuple[SentenceEmbedder, dict[str, Features]]:
    return SentenceEmbedder(source), {}


def _divide(sentences: Speech, vectors: Features, times: Scores, detail: float) -> list[int]:
    """The first sentence of each run after the first, by dynamic programming."""
    texts = [each.sentence for each in sentences]
    lengths = np.cumsum([0, *map(len, texts)])
    penalty = np.clip(_PENALTY * math.sqrt(lengths[-1]), _LEAST_PENALTY, _MOST_PENALTY) / math.sqrt(detail)
    earliest = np.searchsorted(lengths, lengths[1:] - _LONGEST_TOPIC)
    windows = [np.arange(min(first, last), last + 1) for last, first in enumerate(earliest)]
    pauses = _PAUSE_WEIGHT * _pause_surprise(sentences)

    best, firsts = np.zeros(len(times)), np.zeros(len(times), int)  # for the sentences before each number
    runs = zip(windows, _likeness(vectors, np.diff(lengths), windows), _cohesion(texts, windows), strict=True)
    for end, (starts, likeness, cohesion) in enumerate(runs, 1):
        too_short = times[end] - times[starts] < _SHORTEST_TOPIC
        totals = best[starts] + pauses[starts] + likeness + _WORDS_WEIGHT * cohesion - _FORBIDDEN * too_short
        best[end], firsts[end] = totals.max() - penalty, starts[totals.argmax()]
    found = [len(texts)]
    while first := int(firsts[found[-1]]):
        found.append(first)
    return found[:0:-1]


def _likeness(vectors: Features, lengths: Scores, windows: Sequence[NDArray[np.int64]]) -> Iterator[Scores]:
    """For each sentence, and each start in its window, the variance that the run's own mean explains.

    The unit is the variance of one sentence, so a run of unrelated sentences gets about 1.
    """
    weights = np.sqrt(lengths) / np.sqrt(lengths).mean()
    centred = vectors - np.average(vectors, axis=0, weights=weights)
    variance = max(weights @ np.square(centred).sum(axis=1) / (len(weights) - 1), 1e-6)
    sums = np.pad(np.cumsum(weights[:, None] * centred, axis=0), ((1, 0), (0, 0)))
    sizes = np.cumsum([0, *weights])
    for end, starts in enumerate(windows, 1):
        yield np.square(sums[end] - sums[starts]).sum(axis=1) / (sizes[end] - sizes[starts]) / variance


def _cohesion(texts: Sequence[str], windows: Sequence[NDArray[np.int64]]) -> Iterator[Scores]:
    """Likewise, the log-probability of the run's words, where each use of a word makes the next likelier."""
    language = language_of(" ".join(texts))
    stems = [[word.stem for word in words_of(text, language) if not word.is_common] for text in texts]
    all_priors = _PRIOR * len({stem for each in stems for stem in each})
    scores, sizes = np.zeros((2, len(texts)))  # of the run from each start
    uses = defaultdict(list)  # the sentences in which a word was used
    for last, starts in enumerate(windows):
        for stem in stems[last]:
            repeats = len(uses[stem]) - np.searchsorted(uses[stem], starts)
            scores[starts] += np.log((repeats + _PRIOR) / (sizes[starts] + all_priors))
            sizes[starts] += 1
            uses[stem].append(last)
        yield scores[starts]


def _pause_surprise(sentences: Speech) -> Scores:
    """For each sentence, minus the log of the share of pauses that are as long as the one before it."""
    halves = np.round([2 * max(other.start - one.end, 0) for one, other in pairwise(sentences)])
    as_long = len(halves) - np.searchsorted(np.sort(halves), halves)
    return np.pad(-np.log(as_long / len(halves)), (1, 0))
