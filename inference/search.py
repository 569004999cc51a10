"""`search`: finding a moment in a caption folder, by its pictures, its caption and its speech.

The index is a cache, with one file of vectors for each video. A vector's name is a digest of the model and of
what it embeds, so whatever has changed is simply missing, and is embedded then.
"""

import hashlib
import os
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from eventcap.core.console import say, track, warn
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import read_text
from eventcap.core.locations import Location
from eventcap.core.outputs import publish_or_keep, write_file, writing
from eventcap.core.refusals import accepting
from eventcap.core.types import AnyPath, Prediction
from eventcap.datasets.annotations.cues import read_cues
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.datasets.annotations.sources import naming
from eventcap.datasets.frames import Features
from eventcap.datasets.identity import file_at, fingerprint, stamp_of
from eventcap.datasets.speech.cleaning import cleaned
from eventcap.datasets.speech.phrases import Speech, indexed, words_between
from eventcap.inference.caption_folder import (
    CAPTIONS_FILE,
    RECORDS_FILE,
    TRANSCRIPT_FILE,
    file_stem,
    read_records,
)
from eventcap.models.sentence_embedder import DEFAULT_EMBEDDER, SentenceEmbedder
from eventcap.video.backbone import DEFAULT_BACKBONE
from eventcap.video.cut import cut_clip
from eventcap.video.files import UnreadableVideo
from eventcap.video.io import SampledVideo, samples_before
from eventcap.video.pretrained import ImageTextBackbone

PICTURE_WEIGHT = 24.0  # of the pictures' cosine, beside the caption's; chosen on MSR-VTT

# A text that the pictures cannot confirm weighs more, so that a good match still outranks their chance ones.
_LONE_TEXT_WEIGHT = 8.0
_CHANCE = 0.12  # by which the cosine of speech on another topic often passes the mean
_CLOSE = 0.4  # the same for a draft, which has to match closely to outweigh its pictures
_LITERAL = 1.5  # the bonus for saying the very words, since an embedder hardly knows names and jargon
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\w")  # in Chinese and Japanese, each character
_CACHE = ".search"
_PICTURES_AT = (0.1, 0.5, 0.9)  # shares of an event's length
_FRAME_RATE = 100  # so fine that a picture's time falls inside even a short event
_PASSAGE = 200  # characters of speech in one vector, since a topic would be lost in the mean of many

Vectors = dict[str, NDArray[np.float16]]  # by name


@dataclass(frozen=True)
class Hit:
    video: str  # its id
    start: float
    end: float
    sentence: str
    score: float  # higher is better, among the hits of one search


def search(
    folder: AnyPath,
    text: str,
    *,
    top: int = 10,
    cut: AnyPath | None = None,
    backbone: AnyPath | None = None,
    embedder: AnyPath | None = None,
) -> list[Hit]:
    """The `top` events of a folder of `caption` that match a text, the best first.

    The folder `cut` gets them as clips. The models and the index stay in memory for the next call.
    """
    if not (text := text.encode(errors="replace").decode().strip()):
        raise EventcapError("The text to search for is empty. Say in a few words what to find.")
    if top < 1:
        raise EventcapError(f"--top {top} leaves no hits. Give 1 or more.")
    clips = None if cut is None else Location(cut).local("--cut")
    if clips and clips.exists() and not clips.is_dir():
        raise EventcapError(f"--cut {clips} is a file. Give a folder for the clips.")
    # `caption` has accepted any damage in these videos already.
    with accepting(["damaged-frames", "damaged-sound"]):
        index = open_index(Location(folder).local("search"), backbone, embedder)
        hits = index.best(text, top)
        if clips:
            _write_clips(hits, index, clips)
    return hits


def open_index(folder: Path, backbone: AnyPath | None = None, embedder: AnyPath | None = None) -> "Index":
    if not (folder / CAPTIONS_FILE).is_file():
        raise EventcapError(
            f"{folder} has no {CAPTIONS_FILE}. Give the folder that `eventcap caption` wrote."
        )
    key = folder.resolve(), _models(str(backbone or DEFAULT_BACKBONE), str(embedder or DEFAULT_EMBEDDER))
    if _index(*key).is_stale():
        _index.cache_clear()
    index = _index(*key)
    if index.lost:
        warn(
            f"{counted(len(index.lost), 'video has', 'videos have')} moved: "
            f"{name_some(index.lost, 3)}. The captions and speech are still searched. To use a file again, "
            "run `eventcap caption` on it where it is now, with the same --out."
        )
    return index


def cache_file(folder: Path, video_id: str) -> Path:
    return folder / _CACHE / f"{_digest(video_id)}.safetensors"


class _Models:
    """The backbone loads on first use, since a folder that was captioned from features has no pictures."""

    def __init__(self, backbone: str, embedder: str) -> None:
        self._backbone, self.embedder = backbone, SentenceEmbedder(embedder)

    @cached_property
    def backbone(self) -> ImageTextBackbone:
        return ImageTextBackbone(self._backbone, batch_size=32, revision=None, precision="auto")


@dataclass(frozen=True)
class _VideoFile:
    path: Path
    fingerprint: str | None  # as it was captioned
    duration: float

    def require_unchanged(self) -> None:
        if self.fingerprint not in (None, fingerprint(self.path)):
            raise UnreadableVideo(self.path, "it has moved or changed since it was captioned")

    def rows(self, event: Prediction) -> list[int]:
        """The numbers of the pictures that stand for an event."""
        times = (event.start + share * (event.end - event.start) for share in _PICTURES_AT)
        last = samples_before(self.duration, _FRAME_RATE) - 1
        return [max(min(int(time * _FRAME_RATE), last), 0) for time in times]


class Index:
    """The vectors of a folder's events: one for its caption, for each passage of speech, and for pictures."""

    def __init__(self, folder: Path, models: _Models) -> None:
        self._folder, self._models = folder, models
        self._stamps: dict[Path, str | None] = {}
        self._can_save = True
        self._said: list[str] = []  # the words of each event's passages
        with suppress(OSError):  # now, since making it later would change the folder's stamp
            (folder / _CACHE).mkdir(exist_ok=True)
        captions = read_predictions(self._watched(folder / CAPTIONS_FILE))
        self.events = [(video_id, event) for video_id, events in captions.items() for event in events]
        records = read_records(self._watched(folder / RECORDS_FILE))
        self._drafts = {event.sentence for record in records.values() for event in record.events}
        self.files = {
            video_id: _VideoFile(file_at(source.place, folder), source.fingerprint, record.duration)
            for video_id, record in records.items()
            if record.address and (source := record.source) and source.place  # features have no address
        }
        self.lost = [
            f"{name} (was {file.path})" for name, file in self.files.items() if not self._has(file.path)
        ]

        embedded = [
            vectors
            for video_id, events in track(captions.items(), "index", len(captions))
            for vectors in self._embed(video_id, events)
        ]
        # The rows of the captions, each of which is its event's first text.
        self._captions = np.cumsum([0, *(len(texts) for texts, _ in embedded)])[:-1]
        self._texts = np.array([vector for texts, _ in embedded for vector in texts], np.float32)
        self._has_pictures = np.array([picture is not None for _, picture in embedded], bool)
        self._pictures = np.array([picture for _, picture in embedded if picture is not None], np.float32)

    def is_stale(self) -> bool:
        return any(stamp_of(path) != stamp for path, stamp in self._stamps.items())

    def best(self, text: str, top: int) -> list[Hit]:
        if not self.events:
            return []
        scores = self.scores(text)
        lowest = np.partition(scores, rank := max(len(scores) - top, 0))[rank]
        return [
            Hit(video_id, event.start, event.end, event.sentence, round(float(scores[number]), 4))
            for number in sorted(np.flatnonzero(scores >= lowest), key=lambda each: -scores[each])[:top]
            for video_id, event in [self.events[number]]
        ]

    def scores(self, text: str) -> Features:
        caption, pictures, speech = self.similarities(text)
        seen = np.where(self._has_pictures, caption + PICTURE_WEIGHT * pictures, _LONE_TEXT_WEIGHT * caption)
        scores = seen + _LONE_TEXT_WEIGHT * np.maximum(speech - _CHANCE, caption - _CLOSE).clip(min=0)
        if (words := _words(text)).strip():
            scores += _LITERAL * np.array([words in said for said in self._said])
        return scores

    def similarities(self, text: str) -> tuple[Features, Features, Features]:
        """Each event's cosines to the text, less the mean: of its caption, pictures and nearest speech."""
        by_text = self._texts @ self._models.embedder.embed([text])[0]
        by_text -= by_text[self._captions].mean()
        by_caption, by_pictures = by_text[self._captions], np.zeros(len(self.events), np.float32)
        by_text[self._captions] = 0  # which leaves each event's speech
        if len(self._pictures):
            cosines = self._pictures @ _unit(self._models.backbone.embed_text(text))
            by_pictures[self._has_pictures] = cosines - cosines.mean()
        return by_caption, by_pictures, np.maximum.reduceat(by_text, self._captions)

    def _embed(
        self, video_id: str, events: list[Prediction]
    ) -> list[tuple[list[NDArray[np.float16]], NDArray[np.float16] | None]]:
        """For each event, the vectors of its texts and that of its pictures, from the cache if possible."""
        cache = cache_file(self._folder, video_id)
        vectors: Vectors = {}
        with suppress(OSError, safetensors.SafetensorError):
            vectors = safetensors.numpy.load(cache.read_bytes())
        cached = set(vectors)
        texts = self._add_texts(events, self._speech(video_id), vectors)
        pictures = self._add_pictures(events, self.files.get(video_id), vectors)
        if self._can_save and vectors.keys() != cached:
            used = vectors.keys() & {*pictures, *(name for names in texts for name in names)}
            try:
                write_file(cache, safetensors.numpy.save({name: vectors[name] for name in used}))
            except EventcapError as error:
                self._can_save = False
                warn(f"The index is not kept, so the next search builds it again. {error}")
        return [
            ([vectors[name] for name in names], vectors.get(picture))
            for names, picture in zip(texts, pictures, strict=True)
        ]

    def _add_texts(self, events: list[Prediction], speech: Speech, vectors: Vectors) -> list[list[str]]:
        """Embed the texts that `vectors` lacks. Returns the names of each event's.

        A person's caption also counts as speech, since it may tell what no picture shows, such as a name.
        """
        embedder, named = self._models.embedder, []
        for event in events:
            passages = textwrap.wrap(words_between(speech, event.start, event.end), _PASSAGE)
            passages += [event.sentence] * (event.sentence not in self._drafts)
            self._said.append(_words(" ".join(passages)))
            named.append([(_digest(embedder.identity, text), text) for text in (event.sentence, *passages)])
        if new := {name: text for texts in named for name, text in texts if name not in vectors}:
            vectors.update(zip(new, embedder.embed(list(new.values())).astype(np.float16), strict=True))
        return [[name for name, _ in texts] for texts in named]

    def _add_pictures(self, events: list[Prediction], file: _VideoFile | None, vectors: Vectors) -> list[str]:
        """Embed the pictures that `vectors` lacks, if the video can be read. Returns each event's name."""
        if file is None:
            return [""] * len(events)
        backbone, rows = self._models.backbone, list(map(file.rows, events))
        names = [_digest(backbone.identity, file.fingerprint, each) for each in rows]
        new = {name: each for name, each in zip(names, rows, strict=True) if name not in vectors}
        if new and self._has(file.path):
            wanted = sorted({row for each in new.values() for row in each})
            try:
                file.require_unchanged()
                batches = list(backbone.embed(SampledVideo(file.path, _FRAME_RATE, wanted)))
            except UnreadableVideo as error:
                warn(f"{error} Its text is still searched.")
                return names
            seen = dict(zip(wanted, (_unit(vector) for batch in batches for vector in batch), strict=False))
            for name, each in new.items():
                if found := [seen[row] for row in each if row in seen]:
                    vectors[name] = _unit(np.sum(found, axis=0)).astype(np.float16)
        return names

    def _speech(self, video_id: str) -> Speech:
        if not self._has(file := self._folder / TRANSCRIPT_FILE.format(file_stem(video_id))):
            return indexed(())
        text = read_text(self._watched(file))
        with naming(file):
            return indexed(cleaned((cue.start, cue.end, cue.captions[0]) for cue in read_cues(text))[0])

    def _has(self, file: Path) -> bool:
        """Whether a file exists. Its folder's stamp tells when that changes, for all files in it at once."""
        self._watched(file.parent)
        return os.path.isfile(file)  # noqa: PTH113 - Path.is_file raises on a name that is too long

    def _watched(self, path: Path) -> Path:
        """Note a path that is about to be read, so that `is_stale` notices when it changes."""
        if path not in self._stamps:
            self._stamps[path] = stamp_of(path)
        return path


_models = lru_cache(maxsize=1)(_Models)
_index = lru_cache(maxsize=1)(Index)


def _write_clips(hits: list[Hit], index: Index, folder: Path) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    written = 0
    for hit in track(hits, "cut", len(hits)):
        if (file := index.files.get(hit.video)) is None:
            warn(f"{hit.video} is not cut, since the folder does not know its video file.")
            continue
        try:
            file.require_unchanged()
            publish_or_keep(folder / _clip_name(hit), cut_clip(file.path, hit.start, hit.end, file.duration))
            written += 1
        except UnreadableVideo as error:
            warn(f"{error} Its hit is not cut.")
    say(f"Cut {written:,} of {counted(len(hits), 'hit')} into {folder}.")


def _clip_name(hit: Hit) -> str:
    """A name that is safe in every file system and shell. If that alters the id, a digest keeps it unique."""
    name = re.sub(r"^-|[^\w-]+", "_", hit.video[-50:])
    mark = "" if name == hit.video else f"_{_digest(hit.video)[:6]}"
    return f"{name}{mark}_{hit.start:.2f}-{hit.end:.2f}.mp4"


def _words(text: str) -> str:
    """The words in lower case, with a space on both sides of each."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def _unit(vector: Features) -> Features:
    return vector / np.linalg.norm(vector)


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]
