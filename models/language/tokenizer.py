"""A pretrained model's subword tokenizer, which keeps case and punctuation and can spell any word."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from eventcap.core.errors import EventcapError
from eventcap.core.files import read_text
from eventcap.datasets.text import Tokenizer


class Subwords(Tokenizer):
    def __init__(self, definition: str, end: int, outputs: int) -> None:
        """`definition` is a tokenizer.json. The model has `outputs` logits, often more than tokens."""
        import tokenizers  # imported here, since models of other methods are served without it

        self._definition, self._tokenizer = definition, tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # a "</s>" in a user's text is only text
        added = self._tokenizer.get_added_tokens_decoder()
        self._markers = {end, *(number for number, token in added.items() if token.special)}
        self.end = end
        self.special = [n for n in (*sorted(self._markers), *range(len(self), outputs)) if end != n < outputs]

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def encode(self, caption: str) -> list[int]:
        """The tokens of a text, without those for characters that the model does not know."""
        return [token for token in self._all_tokens(caption) if token not in self._markers]

    def can_write(self, caption: str) -> bool:
        return self._markers.isdisjoint(self._all_tokens(caption))

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self._tokenizer.decode(list(ids)).split())

    def rarity(self, token: int) -> float:
        """Subwords are numbered from the commonest down, so by Zipf's law this is a log inverse frequency."""
        return math.log(token + 2)

    def save(self, stem: Path) -> None:
        Path(f"{stem}.tokenizer.json").write_bytes(self._definition.encode())

    @classmethod
    def load(cls, stem: Path, end: int, outputs: int) -> Self:
        definition = read_text(file := Path(f"{stem}.tokenizer.json"))
        try:
            return cls(definition, end, outputs)
        except Exception:  # the library raises nothing more specific
            raise EventcapError(f"{file} is not a tokenizer. Copy the model again.") from None

    def _all_tokens(self, text: str) -> list[int]:
        valid = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        return self._tokenizer.encode(valid, add_special_tokens=False).ids
