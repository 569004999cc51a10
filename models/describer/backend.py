"""What the describer needs of a vision-language model, whether that runs here or behind a server."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

from PIL.Image import Image

from eventcap.core.errors import EventcapError
from eventcap.models.describer.question import Question


class Prompt(NamedTuple):
    pictures: list[Image]  # of one event, in the order of time
    text: str
    start: str = ""  # the answer's first words, which only a local model can be given


class Answer(NamedTuple):
    text: str
    confidence: float = 1.0  # 1 stands for no estimate


class Undescribed(EventcapError):
    """One video cannot be captioned, as when the model refuses a picture. Other videos may still be."""


class DescriberBackend(Protocol):
    longest_side: int  # of a picture, in pixels

    def pictures_for(self, seconds: float) -> int:
        """How many pictures it is shown of an event that lasts so long."""

    def asking(self, question: Question) -> Self:
        """The same model, which takes its answers to be those to another question."""

    def generate(self, prompts: Iterable[Prompt]) -> list[Answer]:
        """A whole answer to each prompt, or else `Undescribed`.

        Taking a prompt decodes its pictures, so take only as many as can be worked on.
        """
