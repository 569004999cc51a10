"""Bringing together what all annotation files say about each video. It is kept on disk, so any size fits."""

import hashlib
import pickle
import struct
from collections.abc import Iterable
from typing import IO

from eventcap.core.distributed.parts import Part
from eventcap.core.errors import EventcapError
from eventcap.datasets.annotations.record import RawVideo, merge_pieces
from eventcap.datasets.annotations.sources import naming

_NOWHERE = -1
_HEADER = struct.Struct("<qII")  # where the same video's previous piece starts, its source, and its size


class Collected:
    """The pieces of this part's videos, in a scratch file. Memory holds only an id and an offset a video."""

    def __init__(self, scratch: IO[bytes], part: Part) -> None:
        self.sources: list[str] = []  # the annotation files' names, for messages
        self.last_piece: dict[str, int] = {}  # for every part's videos, in the order of their first mention
        self.digest = hashlib.sha256()  # of everything that was read, which all parts must agree on
        self.splits: set[str] = set()  # as the sources name them
        self._scratch, self._part, self._size = scratch, part, 0
        self._described: list[bool] = []

    def add_source(self, name: str, pieces: Iterable[RawVideo]) -> None:
        described = False
        self.digest.update(b"source")
        for piece in pieces:
            described = described or bool(piece.events or piece.captions)
            self.splits.update([piece.split] if piece.split else [])
            self.digest.update(content := pickle.dumps(piece))
            previous = self.last_piece.setdefault(piece.id, _NOWHERE)
            if self._part.owns(piece.id):
                self.last_piece[piece.id] = self._size
                header = _HEADER.pack(previous, len(self.sources), len(content))
                self._size += self._scratch.write(header + content)
        self.sources.append(name)
        self._described.append(described)
        if any(self._described) and not all(self._described):
            bare = self.sources[self._described.index(False)]
            raise EventcapError(f"{bare} only lists videos. To take those alone, give it with --split.")

    @property
    def only_lists_videos(self) -> bool:
        return not any(self._described)

    def is_mine(self, video_id: str) -> bool:
        return self.last_piece[video_id] != _NOWHERE

    def video(self, video_id: str) -> dict[int, RawVideo]:
        """The video as each source describes it, by the number of the source."""
        pieces: dict[int, list[RawVideo]] = {}
        start = self.last_piece[video_id]
        while start != _NOWHERE:
            self._scratch.seek(start)
            start, source, size = _HEADER.unpack(self._scratch.read(_HEADER.size))
            pieces.setdefault(source, []).append(pickle.loads(self._scratch.read(size)))  # our own bytes
        merged = {}
        for source in sorted(pieces):
            with naming(self.sources[source]):
                merged[source] = merge_pieces(pieces[source][::-1])
        # Training draws any one reference, and would take a clip's whole length for a timed event.
        kinds = {each.captions is None: self.sources[source] for source, each in merged.items()}
        if len(kinds) > 1:
            raise EventcapError(
                f"Video {video_id} has times in {kinds[True]} and none in {kinds[False]}. "
                "Prepare the two apart."
            )
        return merged
