"""The one way to read shards: any video by its number, checked against the manifest."""

import copy
import hashlib
import json
import math
import mmap
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from eventcap.core.distributed.parts import require_all_parts
from eventcap.core.errors import EventcapError, counted
from eventcap.core.locations import Location
from eventcap.core.types import Annotations, AnyPath, FeatureSpace
from eventcap.datasets.frames import Features, resample
from eventcap.datasets.ids import Spellings
from eventcap.datasets.shards.index import Entries, Entry, Extent, describe
from eventcap.datasets.shards.manifest import MANIFEST_FILE, Manifest, read_manifest
from eventcap.datasets.shards.prefetch import Prefetched
from eventcap.datasets.shards.samples import (
    BYTES_A_VALUE,
    Cuts,
    Reference,
    annotations_in,
    decode_cuts,
    decode_features,
    decode_pictures,
    decode_references,
)
from eventcap.datasets.shards.storage import DamagedFile, Folder, LocalFolder, StoredFile
from eventcap.datasets.shards.summary import Summary
from eventcap.datasets.speech.features import NO_FEATURES, append_speech, with_speech
from eventcap.datasets.text import CaptionCounts

# An index up to this size is checked whole on opening, and downloaded if it is remote. A larger one would
# make every start slow, so its lines are checked as they are read, and remote annotations come with the
# features, from the same request.
_SMALL_INDEX_BYTES = 32 * 2**20
_FEATURE_ROUNDING = 0.05  # the share by which two extractions of one video may differ, as in bf16
_FEW_VIDEOS = 1000  # up to this many samples are a smaller download than a large index


class _Place(NamedTuple):
    """Where the videos of one shard are."""

    folder: Folder
    shard: StoredFile
    index_file: StoredFile
    index_is_local: bool  # the index is on disk or in the cache, so reading a line costs no request


class Shards:
    """The videos of one or more shard folders, on disk or at a URL, numbered from 0.

    Only the bytes asked for are read.
    """

    def __init__(self, locations: Sequence[AnyPath], check_parts: bool = True) -> None:
        """`check_parts` is off only for `prepare --append`, which is itself writing the parts."""
        for location in locations if check_parts else ():
            require_all_parts(Path(location))
        self._folders = folders = [open_folder(location) for location in locations]
        self.label = ", ".join(folder.label for folder in folders)
        self.is_remote = not all(isinstance(folder, LocalFolder) for folder in folders)
        self.manifests = [read_manifest(folder) for folder in folders]
        self.stored_space: FeatureSpace = self.manifests[0].feature_space
        # The space of what `features` returns. Shards without features always give their speech.
        self.feature_space = self.stored_space if self.stored_space.width else with_speech(self.stored_space)
        self._places: list[_Place] = []  # for each shard
        self._prefetched = Prefetched()
        self._latest: tuple[int, bytes] | None = None  # the sample that `references` had to fetch last

        tables = [
            self._open(folder, manifest) for folder, manifest in zip(folders, self.manifests, strict=True)
        ]
        self.entries = Entries.joined(tables)
        videos = [shard.videos for manifest in self.manifests for shard in manifest.shards]
        self.shard_of = np.repeat(np.arange(len(videos), dtype=np.int32), videos)  # for each video
        digests = "".join(place.shard.sha256 for place in self._places)
        self.checksum = hashlib.sha256(digests.encode()).hexdigest()[:16]
        # Reading a video checks the stated width. At a URL, that could download a whole shard.
        for folder, first in zip(folders, np.cumsum([0, *map(len, tables)]).tolist(), strict=False):
            if isinstance(folder, LocalFolder):
                with suppress(DamagedFile):  # a damaged video stops only the work that needs it
                    self.stored_features(first)

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def has_timed_events(self) -> bool:
        return bool(((self.entries.events > 0) & ~self.entries.clip).any())

    def with_speech_features(self, wanted: bool = True) -> Self:
        """The same shards, whose `features` end in columns for the speech, or do not."""
        shards = copy.copy(self)
        shards.feature_space = with_speech(self.stored_space) if wanted else self.stored_space
        return shards

    @property
    def has_speech(self) -> bool:
        return self._count("videos_with_speech") > 0

    @property
    def has_pictures(self) -> bool:
        return self._count("videos_with_pictures") == len(self)

    @property
    def untranscribed(self) -> int:
        """How many videos came without a transcript. An empty transcript is one, and means silence."""
        return len(self) - self._count("videos_with_speech") - self._count("videos_silent")

    @property
    def is_narrated(self) -> bool:
        """Whether most of the videos that have events took them from their speech."""
        narrated = self._count("videos_narrated")
        return narrated > 0 and 2 * narrated > int(np.count_nonzero(self.entries.events))

    @property
    def has_only_narration(self) -> bool:
        """Whether the videos have no input at all, once the speech that is their target is hidden."""
        return self.is_narrated and not self.stored_space.width

    @property
    def unknown_durations(self) -> int:
        """How many videos count their time from 0 to 1, for lack of a duration."""
        return self._count("durations_unknown")

    @property
    def drafts(self) -> int:
        """How many videos have captions that a model wrote, and that no person has corrected."""
        return self._count("videos_model_labelled")

    def ids(self) -> Iterator[str]:
        return map(self.entries.id, range(len(self)))

    def shared_with(self, other: "Shards") -> list[str]:
        """The ids of our videos that `other` has too, in any spelling. Memory follows our size, not its."""
        numbers = {name: number for number, name in enumerate(self.ids())}
        if self.checksum == other.checksum:
            return sorted(numbers)
        spellings = Spellings(numbers)
        pairs = (
            (ours, theirs) for theirs, name in enumerate(other.ids()) for ours in spellings.closest(name)
        )
        return sorted({ours for ours, theirs in pairs if self._is_same_video(numbers[ours], other, theirs)})

    def _is_same_video(self, ours: int, other: "Shards", theirs: int) -> bool:
        """Two data sets may both number their videos from 0, so the labels or the features must agree too."""
        durations = self.entries[ours].duration, other.entries[theirs].duration
        if not (math.isclose(*durations, rel_tol=0.1, abs_tol=2) or 1 in durations):  # 1 stands for unknown
            return False
        our_labels = {each.video.events for each in self.references(ours)}
        if any(each.video.events in our_labels for each in other.references(theirs)):
            return True
        if self.stored_space != other.stored_space or not self.stored_space.width:
            return math.isclose(*durations, abs_tol=0.1)  # nothing else can be compared
        first, second = resample(self.stored_features(ours), 8), resample(other.stored_features(theirs), 8)
        return bool(np.linalg.norm(first - second) <= _FEATURE_ROUNDING * np.linalg.norm(first))

    @cached_property
    def summary(self) -> Summary | None:
        """The stored summary, if this is a single folder and its manifest lists one."""
        if len(self.manifests) > 1 or not (file := self.manifests[0].summary):
            return None
        folder = self._folders[0]
        with folder.open(file) as opened:
            content = opened.read()
        folder.check_digest(file, hashlib.sha256(content).hexdigest())
        return Summary.parse(json.loads(content), folder.where(file.name))

    @property
    def counts(self) -> CaptionCounts:
        return self.summary.counts if self.summary else CaptionCounts.of(self.captions())

    def prefetch(self, videos: Iterable[int]) -> None:
        """Say that `features` will soon be called for these videos, so that remote ones are requested now."""
        for video in videos if self.is_remote else ():
            place, (offset, size, _) = self._places[self.shard_of[video]], self.entries[video].features
            self._prefetched.ask(video, partial(place.folder.start_reading, place.shard, offset, size))

    def features(self, index: int) -> Features:
        """What a network trains on. A narrated video's speech is its target, so it is left out."""
        if not self.feature_space.uses_speech:
            return self.stored_features(index)
        first = self.references(index)[0]
        speech = () if first.narrated else first.speech
        return append_speech(self.stored_features(index), speech, first.video.duration)

    def stored_features(self, index: int) -> Features:
        features = decode_features(self._sample(index, last_use=True))
        if features.shape[1] != self.stored_space.width:
            raise _altered(
                self._places[self.shard_of[index]].folder,
                f"it gives a width of {self.stored_space.width}, and the features have {features.shape[1]}",
            )
        return features

    def pictures(self, index: int, event: int) -> list[bytes]:
        """The JPEG files of one of a video's `pictured_events`."""
        return decode_pictures(self._sample(index, last_use=True), event)

    def cuts(self, index: int) -> Cuts:
        return decode_cuts(self._sample(index, last_use=True))

    def references(self, index: int) -> list[Reference]:
        if self._places[self.shard_of[index]].index_is_local:
            [references] = self._from_index([index])
            return references
        self._latest = index, self._sample(index, last_use=False)
        return decode_references(annotations_in(self._latest[1]))

    def all_references(self, videos: Sequence[int] | None = None) -> Iterator[list[Reference]]:
        """The references of these videos, or of all, in one pass over the index."""
        if videos is None or len(videos) > _FEW_VIDEOS or all(place.index_is_local for place in self._places):
            return self._from_index(range(len(self)) if videos is None else videos)
        self.prefetch(videos)
        return (decode_references(annotations_in(self._sample(video, last_use=True))) for video in videos)

    def captions(self) -> Iterator[str]:
        for references in self.all_references():
            for reference in references:
                for event in reference.video.events:
                    yield from event.captions

    def annotations(self) -> list[Annotations]:
        """The annotation files that the shards were prepared from, unrepaired."""
        files: dict[int, Annotations] = {}
        for references in self.all_references():
            for reference in references:
                files.setdefault(reference.file, {})[reference.original.id] = reference.original
        return [files[number] for number in sorted(files)]

    def verify_manifest(self) -> None:
        """Check those facts of a single folder's manifest that take a pass over the content."""
        [manifest], [folder] = self.manifests, self._folders
        files, repairs, skipped = set[int](), Counter[str](), set(manifest.skipped)
        for index, (entry, references) in enumerate(zip(self.entries, self.all_references(), strict=True)):
            if entry.features.offset == 0:  # reading a shard's first video checks its width and its place
                self.stored_features(index)
            if entry.id in skipped:
                raise _altered(folder, f"it lists video {entry.id} as skipped, and the index has it")
            repairs["videos_untimed"] += entry.untimed
            for reference in references:
                files.add(reference.file)
                for event in reference.original.events:
                    repairs["events_past_end"] += event.end > reference.original.duration
                    repairs["events_before_start"] += event.start < 0
        counts = {kind: (manifest.repairs.get(kind, 0), count) for kind, count in repairs.items()}
        # An annotation file leaves no trace in the index if all of its videos were skipped.
        traced = max(max(files, default=0) + 1, manifest.references if manifest.skipped else 0)
        _require_counts(folder, counts | {"references": (manifest.references, traced)})

    def _count(self, repair: str) -> int:
        return sum(manifest.repairs.get(repair, 0) for manifest in self.manifests)

    def _open(self, folder: Folder, manifest: Manifest) -> Entries:
        """Check one folder, note where its shards are, and return its table."""
        if manifest.feature_space != self.stored_space:
            raise EventcapError(
                f"{folder.label} holds features from {manifest.feature_space}, and {self._folders[0].label} "
                f"from {self.stored_space}. Shards used together need the same features."
            )
        if any(shard.index >= len(manifest.indexes) for shard in manifest.shards):
            raise _altered(folder, "it gives a shard an index that it does not list")
        with ThreadPoolExecutor(16) as pool:  # over a network, each is a round trip
            list(pool.map(folder.check_size, manifest.files))
        whole = not manifest.table or sum(file.size for file in manifest.indexes) <= _SMALL_INDEX_BYTES
        for file in manifest.indexes if whole else ():
            with folder.open(file) as lines:
                folder.check_digest(file, hashlib.file_digest(lines, "sha256").hexdigest())  # type: ignore[call-overload]
        if manifest.table:
            entries = _map_table(folder, manifest.table, manifest.videos)
        else:  # migrated shards may have no table, so make one from the index
            try:
                entries = Entries.of(_entries_in_index(folder, manifest.indexes[0]))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
                raise folder.damaged(manifest.indexes[0].name, "malformed") from None
        _check_against_table(folder, manifest, entries)
        is_local = whole or isinstance(folder, LocalFolder)
        for shard in manifest.shards:
            self._places.append(_Place(folder, shard, manifest.indexes[shard.index], is_local))
        return entries

    def _sample(self, index: int, last_use: bool) -> bytes:
        place, entry = self._places[self.shard_of[index]], self.entries[index]
        sample = self._prefetched.get(index, last_use)
        if self._latest and self._latest[0] == index:
            return self._latest[1]
        # `read` retries, and explains a failure, which a request in the background does not.
        sample = sample or place.folder.read(place.shard, entry.features.offset, entry.features.size)
        _check(entry, sample, entry.features, place.folder, place.shard)
        return sample

    def _from_index(self, videos: Iterable[int]) -> Iterator[list[Reference]]:
        for shard, group in groupby(videos, self.shard_of.item):
            folder, _, file, _ = self._places[shard]
            with folder.open(file) as lines:
                for entry in map(self.entries.__getitem__, group):
                    lines.seek(entry.annotations.offset)
                    line = lines.read(entry.annotations.size)
                    _check(entry, line, entry.annotations, folder, file)
                    yield decode_references(line)


def open_folder(place: AnyPath) -> Folder:
    """A folder on disk or at a URL."""
    location = Location(place)
    if not location.is_url or (location.url.scheme == "file" and not location.url.netloc):
        if not (path := Path(unquote(location.url.path) if location.is_url else location)).exists():
            raise EventcapError(f"The shards {path} do not exist. `eventcap prepare` makes them.")
        return LocalFolder(path)
    if location.url.scheme not in ("http", "https", "s3") or not location.url.hostname:
        raise EventcapError(
            f"Cannot read {location}: a URL should start with http://HOST, https://HOST or s3://BUCKET."
        )
    from eventcap.datasets.shards.remote import HttpFolder, S3Folder  # aiohttp is slow to import

    return S3Folder(location) if location.url.scheme == "s3" else HttpFolder(location)


def _map_table(folder: Folder, file: StoredFile, videos: int) -> Entries:
    """Map the table into memory, where all ranks and workers of a node share one copy of it."""
    with folder.open(file) as opened:
        content = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    folder.check_digest(file, hashlib.sha256(content).hexdigest())
    try:
        return Entries.from_bytes(content, videos)
    except ValueError:
        raise _altered(folder, "its counts of videos are not the index's") from None


def _entries_in_index(folder: Folder, file: StoredFile) -> Iterator[Entry]:
    offset = 0
    with folder.open(file) as lines:
        for line in lines:
            video = json.loads(line)
            yield describe(video, Extent(*map(video.get, Extent._fields)), line, offset)
            offset += len(line)


def _check_against_table(folder: Folder, manifest: Manifest, entries: Entries) -> None:
    """The manifest has no checksum of its own, so its facts are compared with the table, which has one."""
    ends = np.cumsum([shard.videos for shard in manifest.shards])
    if not len(entries) == manifest.videos == ends[-1]:
        raise _altered(folder, "its counts of videos are not the index's")
    width, smallest = manifest.feature_space.width, entries[int(entries.records["features"]["size"].argmin())]
    if manifest.feature_space != NO_FEATURES and not 0 < width * BYTES_A_VALUE <= smallest.features.size:
        raise _altered(folder, f"its width of {width} cannot be that of video {smallest.id}")
    events, captions = (int(entries.records[name].sum()) for name in ("events", "captions"))
    _require_counts(folder, {"events": (manifest.events, events), "captions": (manifest.captions, captions)})
    if not 0 <= manifest.repairs.get("durations_unknown", 0) <= manifest.videos:
        raise _altered(folder, "its count of unknown durations does not fit its count of videos")
    for shard, end in zip(manifest.shards, ends, strict=True):
        last = entries[end - 1].features
        if last.offset + last.size != shard.size:
            raise _altered(folder, f"the videos that it gives {shard.name} do not end with that file")


def _check(entry: Entry, content: bytes, extent: Extent, folder: Folder, file: StoredFile) -> None:
    if zlib.crc32(content) != extent.crc32:
        raise folder.damaged(file.name, f"damaged: video {entry.id} fails its checksum")


def _require_counts(folder: Folder, counts: dict[str, tuple[int, int]]) -> None:
    """`counts` holds what the manifest states and what was found, by name."""
    for name, (stated, found) in counts.items():
        if stated != found:
            count = counted(stated, name.removesuffix("s"), name)
            raise _altered(folder, f"it counts {count}, and the index has {found:,}")


def _altered(folder: Folder, fault: str) -> EventcapError:
    return EventcapError(
        f"{folder.where(MANIFEST_FILE)} is altered: {fault}. Copy or prepare the shards again."
    )
