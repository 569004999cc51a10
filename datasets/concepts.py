"""Concepts: the noun and verb lemmas of English captions."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from eventcap.datasets.vocabulary import tokenize

# The dictionary lists these as nouns or verbs too, which in a caption they seldom are.
_STOP_WORDS = frozenset(
    """be have do can may will must he she it they we you i me him her his hers its them their theirs this
    that these those who what which there here while up down out off back over around near past then now
    other another one ones some any each both all many few several more most well like still even""".split()  # noqa: SIM905
)


@cache
def concept_of(word: str) -> str | None:
    """A word that can be either goes by its verb, so that "dance", "dances" and "dancing" are one."""
    from lemminflect import getAllLemmas  # it loads a dictionary

    lemmas = getAllLemmas(word)
    lemma = next(iter(lemmas.get("VERB") or lemmas.get("NOUN") or ()), None)
    return None if word in _STOP_WORDS or lemma in _STOP_WORDS else lemma


def concept_shares(captions: Iterable[str], fewest: int) -> dict[str, float]:
    """Each concept that is in `fewest` captions or more, with its share of them, commonest first."""
    counts: Counter[str] = Counter()
    total = 0
    for caption in captions:
        counts.update({concept for word in tokenize(caption) if (concept := concept_of(word))})
        total += 1
    ranked = sorted(counts, key=lambda concept: (-counts[concept], concept))
    return {concept: counts[concept] / total for concept in ranked if counts[concept] >= fewest}
