"""Sentences as the official protocols see them: ASCII, in lower case, split into words, unpunctuated."""

import re
from collections.abc import Iterable
from contextlib import closing
from typing import Literal

from eventcap.evaluation.metrics.java import JavaProcess, jar

TokenizerName = Literal["ptb", "nltk"]

_NON_ASCII_OR_LINE_BREAK = re.compile(r"[^\x00-\x7f]|[\n\r\v\f]")
# The PTB tokenizer looks past the end of a line, after "plan B." or inside a quoted attribute. With this
# line after each sentence, it always sees a new sentence start there, and never an attribute go on.
_FENCE = "The \"'("


def tokenize(sentences: Iterable[str], tokenizer: TokenizerName) -> dict[str, str]:
    """Map each sentence to its words, joined by spaces. No sentence affects another."""
    from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS

    distinct = list(dict.fromkeys(sentences))
    if not distinct:
        return {}
    lines = [_NON_ASCII_OR_LINE_BREAK.sub(" ", sentence) for sentence in distinct]
    split_lines = _split_with_ptb(lines) if tokenizer == "ptb" else _split_with_nltk(lines)
    return {
        sentence: " ".join(word for word in line.rstrip().split(" ") if word not in PUNCTUATIONS)
        for sentence, line in zip(distinct, split_lines, strict=True)
    }


def _split_with_ptb(lines: list[str]) -> list[str]:
    from pycocoevalcap.tokenizer.ptbtokenizer import STANFORD_CORENLP_3_4_1_JAR

    # pycocoevalcap's own wrapper writes into its install folder, so its jar is run directly.
    program = ["-cp", jar("tokenizer", STANFORD_CORENLP_3_4_1_JAR), "edu.stanford.nlp.process.PTBTokenizer"]
    quick_start = ["-XX:TieredStopAtLevel=1", "-Xmx256m"]
    arguments = [*quick_start, *program, "-preserveLines", "-lowerCase"]
    with closing(JavaProcess("the PTB tokenizer", arguments)) as java:
        return java.ask([fenced for line in lines for fenced in (line, _FENCE)], last=True)[::2]


def _split_with_nltk(lines: list[str]) -> list[str]:
    from nltk.tokenize import TreebankWordTokenizer  # takes a second, and only those without Java need it

    treebank = TreebankWordTokenizer()
    # NLTK splits off a full stop only at the end of its text, so it is given one sentence at a time.
    return [
        " ".join(
            word.lower()
            for sentence in re.split(r"(?<=\.)\s+", line)
            for word in treebank.tokenize(sentence, convert_parentheses=True)
        )
        for line in lines
    ]
