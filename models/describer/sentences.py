"""Shortening a model's answer to a caption. Models dwell on clothes and backgrounds, and readers do not."""

import re

MAX_WORDS = 9

_FEWEST_WORDS = 5
# A comma ends the clause, unless it stands between two adjectives, as in "a small, white dog".
_END_OF_CLAUSE = re.compile(
    r"[.;:!?](?!\d)|\n|,(?=\s*$| (?:an?|the|and|as|but|in|on|which|while|who|with|\w+(?:ing|ly|ed))\b)"
)
_PREAMBLE = re.compile(
    r"^an? (close[- ]up|screenshot|photo|picture|image|view|video) of (?=\w)", re.IGNORECASE
)
# The words between the subject and its verb in "A man in a white shirt is cooking".
_LOOKS = re.compile(
    r"^(\w+ (?:(?!is |are |\w+ing )\w+ ){1,3}?)(?:in|wearing|with) .*? (?=(?:is|are) \w+ing\b)"
)
# A caption may be cut before one of these words, and must not end in one.
_LINKS = {"and", "as", "at", "by", "for", "from", "in", "into", "near", "on", "onto", "over", "through"}
_LINKS |= {"behind", "inside", "that", "to", "under", "wearing", "which", "while", "who", "with"}
_DANGLING = _LINKS | {"a", "an", "are", "her", "his", "is", "its", "next", "of", "or", "says", "the", "their"}
_PARTICLES = {"behind", "by", "her", "in", "inside", "on", "over"}  # a whole clause may end in these


def to_caption(answer: str) -> str:
    """The answer's first clause as a sentence. One of more than MAX_WORDS words loses its last phrases."""
    clause = " ".join(_END_OF_CLAUSE.split(answer.strip())[0].split())
    clause = _LOOKS.sub(r"\1", _PREAMBLE.sub("", clause))
    words = (clause if clause.count('"') % 2 == 0 else clause.replace('"', "")).split()
    if was_cut := len(words) > MAX_WORDS:
        cuts = [place for place in range(_FEWEST_WORDS, len(words)) if words[place] in _LINKS]
        words = words[: max((cut for cut in cuts if cut <= MAX_WORDS), default=min(cuts, default=len(words)))]
    while len(words) > 1 and words[-1] in _DANGLING and (was_cut or words[-1] not in _PARTICLES):
        words, was_cut = words[:-1], True
    caption = " ".join(words).rstrip(",")
    return f"{caption[:1].upper()}{caption[1:]}."
