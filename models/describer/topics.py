"""Where speech changes its topic, and what each topic is called.

The sentences are divided into the runs that hold together best, less a penalty for each run. A run holds
together if its sentences' embeddings are alike, as in kernel temporal segmentation, and if it repeats its own
words (Eisenstein and Barzilay 2008). A greeting counts for a change, and so does an unusually long pause.
"""

import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from heapq import nlargest
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from eventcap.core.types import Prediction
from eventcap.datasets.frames import Features
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.speech.words import key_phrases, language_of, topic_words, words_of
from eventcap.models.sentence_embedder import SentenceEmbedder

MULTILINGUAL_EMBEDDER = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2@e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
)

# These were chosen on joined transcripts of YouCook2's training videos, and on short talks. The penalty grows
# with the root of the text's length, since a short talk's topic is only a step in a long one.
_PENALTY = 0.042
_LEAST_PENALTY, _MOST_PENALTY = 1.1, 6.5
_WORDS_WEIGHT, _PAUSE_WEIGHT, _GREETING_WEIGHT = 0.05, 0.5, 10.0
_PRIOR = 0.2  # how often a run is taken to have used each word before it starts

_SHORTEST_TOPIC = 8.0  # seconds
_LONGEST_TOPIC = 12_000  # characters, or about a quarter of an hour
_FEWEST_SENTENCES = 4
_LONGEST_SENTENCE = 100  # characters, after which text without punctuation starts a new sentence
_FEWEST_PIECES = 32  # into which a short text without punctuation is cut, so that a topic has several
_PAUSE = 1.0  # seconds of silence that end a sentence too
_SENTENCE = re.compile(r"\S.*?(?:(?<!\d)[.?!।؟](?=\s)|[。？！]|$)")
_ENDS = tuple(".?!।؟。？！")
_LONG_TOPIC = 1000  # characters, from which one word is too little for a name
_CANDIDATES = 40  # key phrases that are embedded to name one topic
_MOST_KEPT = 20_000  # vectors
_FORBIDDEN = 1e6  # a penalty, and not infinite, so that any transcript has some division

# The embedder finds the like of these in other words, and in other languages.
_ANNOUNCEMENTS = (
    "Now let's talk about the next topic.",
    "Our first subject is this.",
    "In this section we will discuss",
    "Next we come to",
)
_SMALL_TALK = (
    *("hello", "hey", "guys", "everyone", "welcome", "thanks", "okay", "yeah", "nice", "a bit"),
    *("thing", "stuff", "next", "first", "topic", "question", "video", "dot com"),
)
_GREETINGS = (
    "Hello everyone, and welcome.",
    "Hi, my name is Alex.",
    "Hi guys, today we're making something.",
)
_GOING_ON = (
    "Now I'm going to put this in here.",
    "And then we're going to do that for a minute.",
    "You can see it looks really good.",
    "All right, so there we go.",
    "Okay.",
)


_embedding = threading.Lock()  # a server's videos are worked on in threads, which must not share a tokenizer

Scores = NDArray[np.float64]


def topic_changes(
    speech: Speech, duration: float, detail: float = 1.0, embedder: str = MULTILINGUAL_EMBEDDER
) -> list[float]:
    """The seconds at which a new topic starts, in order. A higher `detail` gives more of them."""
    sentences = sentences_of([phrase for phrase in speech if phrase.start < duration])
    if len(sentences) < _FEWEST_SENTENCES or duration < 2 * _SHORTEST_TOPIC:
        return []
    vectors = embedded([each.sentence for each in sentences], embedder)
    middles = [(min(one.end, other.start) + other.start) / 2 for one, other in pairwise(sentences)]
    times = np.array([0, *middles, duration])
    greeting = embedded(_GREETINGS, embedder).mean(axis=0) - embedded(_GOING_ON, embedder).mean(axis=0)
    signs = _PAUSE_WEIGHT * _pause_surprise(sentences)
    signs += _GREETING_WEIGHT * np.maximum(vectors @ greeting - 0.05, 0)
    return [round(float(times[first]), 3) for first in _divide(sentences, vectors, times, signs, detail)]


def topic_names(topics: Sequence[Sequence[str]], embedder: str = MULTILINGUAL_EMBEDDER) -> list[str]:
    """For the sentences of each topic, a few words of them that name it and no earlier one, or else "".

    The best key phrase is near the topic's meaning, and far from small talk and from what all topics share.
    """
    means = {n: embedded(texts, embedder).mean(axis=0) for n, texts in enumerate(topics) if texts}
    uses = Counter(word for texts in topics for word in set(" ".join(texts).split()))  # in how many topics
    names = [""] * len(topics)
    for number, mean in means.items():
        taken = {name.casefold() for name in names}
        merits = {
            phrase: merit - 0.3 * (max(1, *(uses[word] for word in phrase.split())) - 1) / len(means)
            for phrase, merit in _merits(topics[number], embedder).items()
            if phrase.casefold() not in taken
        }
        if phrases := nlargest(_CANDIDATES, merits, key=merits.__getitem__):
            own = mean - np.mean(list(means.values()), axis=0) / 2
            vectors = embedded(phrases, embedder)
            idle = np.maximum((vectors @ embedded(_SMALL_TALK, embedder).T).max(axis=1) - 0.5, 0)
            scores = vectors @ own / np.linalg.norm(own) - 2 * idle + [merits[phrase] for phrase in phrases]
            names[number] = _listed([phrases[n] for n in np.argsort(-scores)], topics[number])
    return names


def _listed(phrases: Sequence[str], texts: Sequence[str]) -> str:
    """The first phrase. A long topic also gets the next ones that say something else, up to three words."""
    chosen = [phrases[0]]
    for phrase in phrases if sum(map(len, texts)) > _LONG_TOPIC else ():
        name = " ".join(chosen).casefold()
        if len(name.split()) < 3 and not any(word[:4] in name for word in phrase.casefold().split()):
            chosen.append(phrase)
    return ", ".join(chosen)


def translated_name(name: str, texts: Sequence[str], language: str, embedder: str) -> str:
    """The word of a language that is nearest to a topic's name and sentences. Without a list, the name."""
    words, vectors = _dictionary(language, embedder)
    meaning = embedded([name], embedder)[0] / 2 + embedded(texts or [name], embedder).mean(axis=0)
    return words[np.argmax(vectors @ meaning)] if words else name


@lru_cache(maxsize=1)
def _dictionary(language: str, embedder: str) -> tuple[list[str], Features]:
    words = topic_words(language)
    return words, embedded(words or [""], embedder)


def _merits(texts: Sequence[str], embedder: str) -> dict[str, float]:
    """A good name is a short key phrase that is said early, and ends a clause or an announcement."""
    whole, first = " ".join(texts), [text.rstrip("".join(_ENDS)) for text in texts[:3]]
    announces = (embedded(texts[:3], embedder) @ embedded(_ANNOUNCEMENTS, embedder).T).max(axis=1)
    lowered, merits = whole.casefold(), {}
    for phrase, score in key_phrases(texts, language_of(whole)).items():
        words, said = len(phrase.split()), phrase.casefold()
        merits[phrase] = (
            0.3 * math.log(score / math.sqrt(words))
            + 0.8 * math.exp(-lowered.find(said) / (80 + len(whole) / 10))
            + 0.2 * any(said + end in lowered for end in (",", *_ENDS))
            + 0.5 * max(announces * [text.endswith(phrase) for text in first])
            - 0.4 * max(words - 2, 0)
        )
    return merits


def sentences_of(speech: Speech) -> list[Prediction]:
    """The speech in sentences, whether its phrases are single words, lines of subtitles or paragraphs."""
    whole = " ".join(phrase.sentence for phrase in speech)
    longest = _LONGEST_SENTENCE
    if len(whole) > 2 * longest * len(_SENTENCE.findall(whole)):  # as in automatic subtitles
        longest = min(max(len(whole) // _FEWEST_PIECES, longest // 3), longest)
    sentences: list[Prediction] = []
    for phrase in speech:
        pace = (phrase.end - phrase.start) / max(len(phrase.sentence), 1)
        for part in _SENTENCE.finditer(phrase.sentence):
            start, end, text = phrase.start + pace * part.start(), phrase.start + pace * part.end(), part[0]
            if sentences and _goes_on(last := sentences[-1], start, longest):
                start, text = sentences.pop().start, f"{last.sentence} {text}"
            sentences.append(Prediction(start, end, text))
    return sorted(sentences, key=lambda sentence: sentence.start)  # phrases may overlap


def _goes_on(last: Prediction, time: float, longest: int) -> bool:
    is_whole = last.sentence.endswith(_ENDS) or len(last.sentence) >= longest
    return not is_whole and time - last.end < _PAUSE


def embedded(texts: Sequence[str], source: str) -> Features:
    """Recent vectors are kept, since a video's events, chapters and titles all need the same."""
    with _embedding:
        embedder, known = _embedder(source)
        if len(known) > _MOST_KEPT:
            known.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            known.update(zip(new, embedder.embed(new), strict=True))
        return np.array([known[text] for text in texts])


@lru_cache(maxsize=2)
def _embedder(source: str) -> tuple[SentenceEmbedder, dict[str, Features]]:
    return SentenceEmbedder(source), {}


def _divide(sentences: Speech, vectors: Features, times: Scores, signs: Scores, detail: float) -> list[int]:
    """The first sentence of each run after the first. A run gains the `signs` of its first sentence."""
    texts = [each.sentence for each in sentences]
    lengths = np.cumsum([0, *map(len, texts)])
    penalty = np.clip(_PENALTY * math.sqrt(lengths[-1]), _LEAST_PENALTY, _MOST_PENALTY) / math.sqrt(detail)
    earliest = np.searchsorted(lengths, lengths[1:] - _LONGEST_TOPIC)
    windows = [np.arange(min(first, last), last + 1) for last, first in enumerate(earliest)]

    best, firsts = np.zeros(len(times)), np.zeros(len(times), int)  # for the sentences before each number
    runs = zip(windows, _likeness(vectors, np.diff(lengths), windows), _cohesion(texts, windows), strict=True)
    for end, (starts, likeness, cohesion) in enumerate(runs, 1):
        too_short = times[end] - times[starts] < _SHORTEST_TOPIC
        totals = best[starts] + signs[starts] + likeness + _WORDS_WEIGHT * cohesion - _FORBIDDEN * too_short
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
    uses: dict[str, list[int]] = defaultdict(list)  # the sentences in which a word was used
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
