"""WebDataset tars of .npy features, from which `prepare` reads any video in the annotations' order."""

import io
from array import array
from collections.abc import Sequence
from pathlib import Path

from eventcap.core.errors import EventcapError, counted
from eventcap.datasets.tar_text import read_duration
from eventcap.datasets.tars import Member, group_texts, list_members


class NpyTars:
    """Notes where each video's .npy and JSON files lie. No tar stays open, since there may be thousands."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.label = str(paths[0]) + (f" and {counted(len(paths) - 1, 'more tar')}" if len(paths) > 1 else "")
        self.places: dict[str, int] = {}  # each video's number
        self._members = array("q")  # for each video: its tar's number, then its .npy's and its JSON's extent
        for number, path in enumerate(paths):
            self._add(number, path)
        if not self.places:
            raise EventcapError(
                f"There is no .npy file in {self.label}. For tars of videos, run extract first."
            )

    def open(self, place: int) -> io.BytesIO:
        tar, offset, size = self._members[5 * place : 5 * place + 3]
        return io.BytesIO(Member(offset, size).read(self._paths[tar]))

    def duration(self, place: int) -> float | None:
        tar, _, _, offset, size = self._members[5 * place : 5 * place + 5]
        where = f"the sample at byte {offset:,} of {self._paths[tar]}"
        return read_duration(Member(offset, size).read(self._paths[tar]), where) if size else None

    def _add(self, number: int, path: Path) -> None:
        members = list_members(path, str(path))
        texts, _ = group_texts(members, [".npy"])
        for (name, suffix), member in members.items():
            if suffix == ".npy":
                if name in self.places:
                    first = self._paths[self._members[5 * self.places[name]]]
                    raise EventcapError(f"{first} and {path} both hold {name}.npy. Give each video one key.")
                self.places[name] = len(self.places)
                self._members.extend((number, *member, *texts.get(name, {}).get(".json", (0, 0))))
