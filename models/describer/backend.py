"""What the describer needs of a vision-language model, whether that runs here or behind a server."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from PIL.Image import Image

from eventcap.core.errors import EventcapError


class Prompt(NamedTuple):
    pictures: list[Image]  # of one event, in the order of time
    text: str


class Answer(NamedTuple):
    text: str
    confidence: float = 1.0  # 1 stands for no estimate


class Undescribed(EventcapError):
    """One video cannot be captioned, as when the model refuses a picture. Other videos may still be."""


class DescriberBackend(Protocol):
    pictures_per_event: int
    longest_side: int  # of a picture, in pixels

    def generate(self, prompts: Iterable[Prompt]) -> list[Answer]:
        """A whole answer to each prompt, or else `Undescribed`.

        Taking a prompt decodes its pictures, so take only as many as can be worked on.
        """
