"""What the describer asks about each event, and whether an answer will do as a caption."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from eventcap.core.errors import EventcapError

# This was chosen on other MSR-VTT clips than those that docs/results.md scores.
ONE_PICTURE = "Provide a one-sentence caption for the provided image."
_SEVERAL_PICTURES = "Say in one short sentence what happens. Do not mention the frames or the video."
_MOST_SPOKEN_WORDS = 60
_REFUSAL = re.compile(
    r"(?:(?:(?:I['’]m |I am )?sorry|I apologi[sz]e|unfortunately|as an AI[\w ]*)\W+(?:but )?)?"
    r"I(?: can['’]t| cannot| won['’]t| don['’]t| do not|(?:['’]m| am) (?:unable|not able) to) "
    # "I cannot see a title" is an answer, and "I cannot see the image" is none.
    r"(?:help|assist|comply|describe|identify|provide|process|do that|"
    r"(?:see|view) (?:\w+ )?(?:image|picture)s?)\b",
    re.IGNORECASE,
)
_QUOTATION = re.compile(r'["“„«「][^"“”«»「」]*["“”»」]')  # which may be in any language
_LEAST_EVIDENCE = 10  # the log-odds for another language that a name or a short title doesn't reach


@dataclass(frozen=True)
class Question:
    prompt: str | None = None  # the user's own, in place of ours
    language: str | None = None  # of the answers, as a tag such as de or pt-BR

    @classmethod
    def parse(cls, prompt: str | None, language: str | None) -> Self:
        if prompt is not None and not prompt.strip():
            raise EventcapError("--prompt is empty. Is a shell variable not set?")
        return cls(prompt, None if language is None else _language_tag(language))

    @property
    def is_default(self) -> bool:
        """Only then is the answer known to be one English sentence."""
        return self.prompt is None and self.language in (None, "en")

    def text(self, pictures: int, speech: str) -> str:
        """The question about an event with so many pictures, during which `speech` is said."""
        # Without brackets, nothing that is said can be read as one of the model's control tokens.
        words = " ".join(re.sub(r'[<>\[\]"]', " ", speech).split()[:_MOST_SPOKEN_WORDS])
        lines = [
            pictures > 1 and "These are frames of one scene of a video, in order.",
            words and f'Someone in this video says: "{words}"',
            self.prompt or (_SEVERAL_PICTURES if pictures > 1 else ONE_PICTURE),
            self.language and f"Answer in {_language_name(self.language)}.",
        ]
        return "\n".join(line for line in lines if line)

    def fault(self, answer: str, is_cut_off: bool) -> str | None:
        """Why the answer is no caption, in words that follow the model's name."""
        if is_cut_off:
            return "did not finish its answer. Ask for a shorter one with --prompt"
        if not any(map(str.isalnum, answer)):
            return "gave an empty answer"
        if _REFUSAL.match(answer):
            return "refused to answer"
        if self.language and (other := _other_language(_QUOTATION.sub("", answer), self.language)):
            return (
                f"does not write {_language_name(self.language)}: it answered {answer!r:.80} in "
                f"{_language_name(other)}. Choose a --describer that does"
            )
        return None


def _language_tag(language: str) -> str:
    import langcodes  # imported late, since a served model's environment may lack it

    if langcodes.tag_is_valid(language) and langcodes.get(language).language:
        return langcodes.standardize_tag(language)
    with suppress(LookupError):
        if len(language) > 2:  # a wrong code, such as ua, would match some rare language's name
            return langcodes.find(language).to_tag()
    raise EventcapError(f"--language {language!r} is unknown. Give a code such as de or pt-BR.")


def _language_name(tag: str) -> str:
    import langcodes

    return langcodes.get(tag).display_name()


def _other_language(text: str, tag: str) -> str | None:
    """The text's language, if that is clearly not the wanted one."""
    import py3langid

    scores: dict[str, float] = dict(py3langid.rank(text))
    likeliest = max(scores, key=scores.__getitem__)
    # Of a language that the classifier lacks, it can only tell that a text is English instead.
    wanted = scores.get(tag.partition("-")[0], max(scores[code] for code in scores if code != "en"))
    # The bar rises with the length, so that close relatives such as Malay and Indonesian pass for each other.
    return likeliest if scores[likeliest] - wanted > max(_LEAST_EVIDENCE, len(text) / 2) else None
