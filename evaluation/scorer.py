"""Scoring predictions against fixed references, once for `evaluate` or repeatedly during training."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache
from itertools import chain
from typing import Self, get_args

import numpy as np

from eventcap.core.errors import EventcapError
from eventcap.core.types import Annotations, Predictions
from eventcap.evaluation.metrics.detection import DESCRIPTIVE_NAMES, DETECTION_NAMES, detection_tallies
from eventcap.evaluation.metrics.java import java_available
from eventcap.evaluation.metrics.meteor import Meteor
from eventcap.evaluation.metrics.ngrams import BLEU_NAMES
from eventcap.evaluation.metrics.overlap import line_up
from eventcap.evaluation.metrics.soda import soda_names
from eventcap.evaluation.metrics.tally import Scores, Tallies, scores_of
from eventcap.evaluation.metrics.tokenizer import TokenizerName, tokenize
from eventcap.evaluation.protocols.challenge import PLACEHOLDER, DenseScorer, Protocol
from eventcap.evaluation.protocols.corpus import CorpusScorer, clip_corpus
from eventcap.evaluation.protocols.given import CORPUS_NAMES, GivenEventScorer
from eventcap.evaluation.references import References

_SENTENCE = "a man opens a door"


class Scorer:
    """Scores predictions, reusing METEOR's process and the tokenised references between calls.

    Args:
        references: One or more annotations of the videos.
        meteor: Whether to compute METEOR and SODA, which need Java and take most of the time.
        captions: Whether to score sentences at all. Without them, or if the references have none, Java
            is never started.
        given_events: The predictions describe the annotated spans, so there is no detection to score.
            Clips are always described whole, and their scores stay the same.
        protocol: The year of the ActivityNet challenge whose caption scores to give.
        seed: For the 2021 protocol's random words.
    """

    def __init__(
        self,
        references: Sequence[Annotations],
        *,
        meteor: bool = True,
        captions: bool = True,
        given_events: bool = False,
        protocol: Protocol = 2018,
        seed: int = 0,
    ) -> None:
        if protocol not in get_args(Protocol):
            raise EventcapError(f"The protocol should be 2018 or 2021, not {protocol!r}.")
        self.references = References(references)
        if self.references.clips and not captions:
            raise EventcapError("Clips have no events to detect, so only captions can be scored on them.")
        self.scores_captions = captions and self.references.has_captions
        if given_events and not self.scores_captions:
            raise EventcapError("Given events are scored by their captions, and the references have none.")
        self._captioned = self.references.captioned() if self.scores_captions else self.references
        self._given_events = given_events and not self.references.clips
        self._detects = not (given_events or self.references.clips)
        self.tokenizer: TokenizerName = "ptb" if java_available() else "nltk"
        self._meteor = Meteor() if meteor and self.scores_captions and java_available() else None
        self._protocol, self._seed = protocol, seed
        self._reference_words: dict[str, str] = {}

    @property
    def score_names(self) -> list[str]:
        """The keys that `score` returns."""
        meteor = ["meteor"] if self._meteor else []
        captions = [*BLEU_NAMES, *meteor, "rouge_l", "cider"] if self.scores_captions else []
        if self.references.clips:
            return captions
        soda = soda_names(len(self._captioned.files)) if self._meteor else ()
        if self._given_events:
            corpus = [name for name in CORPUS_NAMES if name.removeprefix("corpus_") in captions]
            return [*captions, *soda, *corpus]
        return [*DETECTION_NAMES, *captions, *soda, *DESCRIPTIVE_NAMES]

    def score(self, predictions: Predictions) -> Scores:
        """The scores in `score_names` over all the reference videos, as percentages."""
        [tallies] = self.tally([self.references.match(predictions)])
        return scores_of(
            {name: tallies[name] for name in self.score_names}, np.ones(len(self.references.ids))
        )

    def tally(self, systems: Sequence[Predictions]) -> list[Tallies]:
        """Every score, video by video, of several sets of predictions that use the references' ids.

        A pair of sentences that the sets share goes to METEOR once.
        """
        references = self.references
        tallies = [detection_tallies(line_up(references, each)) if self._detects else {} for each in systems]
        if self.scores_captions:
            places, videos = references.places(self._captioned.ids), len(references.ids)
            for ours, captions in zip(tallies, self._caption_tallies(systems), strict=True):
                ours |= {name: tally.regrouped(places, videos) for name, tally in captions.items()}
        return tallies

    def close(self) -> None:
        """End METEOR's process. A later call starts another."""
        if self._meteor:
            self._meteor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _caption_tallies(self, systems: Sequence[Predictions]) -> list[Tallies]:
        """Each system's caption tallies, with a row for each video of the files that have captions."""
        if self._meteor:
            self._meteor.start()  # METEOR loads in the background while the sentences are tokenised
        words = self._tokenize(systems)
        scorers = [self._scorer(predictions, words) for predictions in systems]
        if not self._meteor:
            return [scorer.quick_tallies() for scorer in scorers]
        pairs = chain.from_iterable(scorer.meteor_pairs() for scorer in scorers)
        with self._meteor.aligning(pairs) as wait_for_alignments:
            quick = [scorer.quick_tallies() for scorer in scorers]
            alignments = wait_for_alignments()
        return [
            tallies | scorer.meteor_tallies(alignments)
            for tallies, scorer in zip(quick, scorers, strict=True)
        ]

    def _scorer(
        self, predictions: Predictions, words: Mapping[str, str]
    ) -> CorpusScorer | DenseScorer | GivenEventScorer:
        if self.references.clips:
            return CorpusScorer(clip_corpus(self._captioned, predictions, words))
        scorer = GivenEventScorer if self._given_events else DenseScorer
        return scorer(self._captioned, predictions, words, self._protocol, self._seed)

    def _tokenize(self, systems: Sequence[Predictions]) -> dict[str, str]:
        annotated = [] if self._reference_words else [PLACEHOLDER, "", *self._captioned.sentences()]
        predicted = (event.sentence for system in systems for events in system.values() for event in events)
        words = tokenize(chain(annotated, predicted), self.tokenizer)
        self._reference_words |= {sentence: words[sentence] for sentence in annotated}
        return self._reference_words | words


def check_java(meteor: bool) -> None:
    """Check that Java works, before training relies on it. No Java at all is fine: scoring can do without."""
    if java := shutil.which("java"):
        _try_java(java, meteor)


@cache
def _try_java(java: str, meteor: bool) -> None:
    """Score one sentence. That loads METEOR's paraphrase table, which may be missing or not fit in memory."""
    try:
        tokenize([_SENTENCE], "ptb")
        if meteor:
            with closing(Meteor()) as scorer, scorer.aligning([(_SENTENCE, (_SENTENCE,))]) as wait:
                wait()
    except EventcapError as error:
        tasks = "METEOR and the tokenizer" if meteor else "the tokenizer"
        raise EventcapError(f"Validation needs {java} to run {tasks}. {error}") from None
