"""What `caption` is given: perhaps a model, and then video files or feature files."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from eventcap.core.console import track, warn
from eventcap.core.distributed.parts import require_all_parts
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.locations import Location
from eventcap.core.store.addresses import is_address
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.types import Extraction
from eventcap.datasets.annotations.read import Request, read_whole
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.features.files import scan_hdf5
from eventcap.datasets.features.read import FeatureReader
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.features.write import stored_identities
from eventcap.datasets.frames import Features
from eventcap.datasets.identity import fingerprint, place_of
from eventcap.datasets.ids import VIDEO_EXTENSIONS, match_ids, refuse_other_folders
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.speech.read import Transcripts
from eventcap.inference.predictor import Predictor
from eventcap.models.protocol import VideoInput
from eventcap.video.files import UnreadableVideo, find_videos
from eventcap.video.io import opened

_FEATURE_SUFFIXES = (".h5", ".hdf5", ".npy")


class StoredFeatures:
    """An HDF5 file of videos, or a .npy file of one. No annotations say which videos it holds."""

    def __init__(self, path: Path) -> None:
        require_all_parts(path)
        if not path.exists():
            raise EventcapError(f"The features {path} do not exist.")
        self.path, self.ids = path, [path.stem]
        self._extraction: Extraction | None = None
        if path.suffix != ".npy":
            with ExitStack() as files:
                _, self.ids, origin = scan_hdf5(path, files)
            self._extraction = origin.extraction if origin else None
            groups = [name.rpartition("/")[0] for name in self.ids]
            if origin is None and all(groups) and len(set(groups)) == len(groups):
                self.ids = groups  # as in C3D's <id>/c3d_features
        if not self.ids:
            raise EventcapError(f"{path} holds no features.")

    def fingerprint(self, video_id: str, features: Features | None = None) -> str | None:
        """That of the video file, which `extract` stored, or else a hash of the video's features."""
        if features is None or self._extraction:
            return self._fingerprints[video_id]
        return hashlib.sha256(features.tobytes()).hexdigest()[:16]

    @cached_property
    def _fingerprints(self) -> dict[str, str | None]:
        if self._extraction:
            return {name: each.fingerprint for name, each in stored_identities(self.path).items()}
        with FeatureReader([self.path], self.ids) as reader:
            return {name: self.fingerprint(name, reader.read(name, Counter())) for name in self.ids}

    def read(
        self,
        wanted: Collection[str],
        known: Mapping[str, float],
        predictor: Predictor,
        any_name: bool,
        with_transcript: Collection[str],
    ) -> Iterator[tuple[str, VideoInput]]:
        """The wanted videos, checked against the model. `known` has the durations that the file lacks."""
        path, space = self.path, predictor.feature_spaces[0]
        mismatch = f"but {predictor.name} has features from {space}."
        # Shards may have been given a name of the user's own, so the extraction decides where there is one.
        expected = space_name(space.extraction) if space.extraction else space.name
        name = space_name(self._extraction) if self._extraction else None
        if name not in (None, expected) and not (any_name or predictor.uses_only_speech):
            raise EventcapError(
                f"{path} holds features from '{name}', {mismatch} "
                "If the extractor is the same, pass --ignore-feature-space."
            )
        with ExitStack() as files:
            transcripts = Transcripts([path] if predictor.uses_speech and self._extraction else [], files)
            transcribed = set(transcripts.ids)
            lacking = [each for each in self.ids if each not in transcribed and each not in with_transcript]
            holder = f"{name_some(lacking, 3)} in {path}" if transcribed else str(path)
            predictor.check_speech(not lacking, holder, "Extract it with --speech, or give --transcripts.")

            reader = files.enter_context(FeatureReader([path], self.ids))
            durations = {each: reader.duration(each) or known[each] for each in self.ids if each in wanted}
            if unknown := [video_id for video_id, duration in durations.items() if duration <= 0]:
                raise EventcapError(
                    f"{path} does not say how long {name_some(unknown)} lasts. "
                    "Pass --duration SECONDS, or annotations with --references."
                )
            for video_id, duration in track(durations.items(), "caption", len(durations)):
                features = reader.read(video_id, Counter())
                if features.shape[1] != space.width and not predictor.uses_only_speech:
                    raise EventcapError(f"{path} holds features of width {features.shape[1]}, {mismatch}")
                if name != expected and not predictor.uses_only_speech:
                    predictor.check_features(features, f"{video_id} in {path}")
                speech = transcripts.read(video_id) if video_id in transcribed else ()
                yield video_id, VideoInput(features, duration, speech=speech)


class GivenTranscripts:
    """The files of --transcripts, matched to the videos as `prepare` matches them."""

    def __init__(self, paths: list[Path], video_ids: list[str]) -> None:
        self._open_files = ExitStack()
        self._transcripts = Transcripts(paths, self._open_files, "--transcripts")
        self.matches = self._transcripts.match(video_ids, required=bool(paths))
        self.files = self._transcripts.files

    def read(self, video_id: str) -> Speech | None:
        if video_id not in self.matches:
            return None
        if not (speech := self._transcripts.read(self.matches[video_id])):
            warn(f"The transcript of {video_id} in --transcripts is empty, so that video counts as silent.")
        return speech

    def close(self) -> None:
        self._open_files.close()


class Inputs:
    """The videos of one call, in video files and in feature files."""

    def __init__(self, paths: list[Path], out: Path) -> None:
        self.stored = [StoredFeatures(path) for path in paths if path.suffix in _FEATURE_SUFFIXES]
        others = [path for path in paths if path.suffix not in _FEATURE_SUFFIXES]
        self.files = find_videos(others) if others or not self.stored else {}  # by id
        self.ids = [*(video_id for each in self.stored for video_id in each.ids), *self.files]
        if repeated := [video_id for video_id, count in Counter(self.ids).items() if count > 1]:
            raise EventcapError(f"Several inputs hold {name_some(repeated)}. Give each video once.")
        self._holders = {video_id: each for each in self.stored for video_id in each.ids}
        self.places = {video_id: place_of(file, out) for video_id, file in self.files.items()}
        for each in self.stored:
            self.places |= dict.fromkeys(each.ids, place_of(each.path, out))

    def fingerprint(self, video_id: str) -> str | None:
        holder = self._holders.get(video_id)
        return holder.fingerprint(video_id) if holder else fingerprint(self.files[video_id])

    def annotations(self, paths: list[Path], request: Request) -> dict[str, list[RawVideo]]:
        """Each video's annotations, one for each of the files that lists the video."""
        found: dict[str, list[RawVideo]] = {video_id: [] for video_id in self.ids}
        for path in paths:
            annotated = {video.id: video for video in read_whole(path, request)}
            if not (matches := match_ids(self.ids, annotated)):
                raise EventcapError(
                    f"No video of {path} ({name_some(annotated, 3)}) is among those to caption "
                    f"({name_some(self.ids, 3)}). Check the file, or leave it out of --references."
                )
            files = {matches[name]: file for name, file in self.files.items() if name in matches}
            refuse_other_folders(files, annotated)
            for video_id, theirs in matches.items():
                found[video_id].append(annotated[theirs])
        return found


def split_model(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The model, if the first word names one, and the videos.

    A first word that is not clearly one or the other is an error. Taken for a video, a mistyped model would
    start a download, and give captions by another model than the user meant.
    """
    if "" in words:
        raise EventcapError("A model's or a video's name is empty. Is a shell variable not set?")
    if not words:
        return None, []
    for word in words:
        if not is_address(word):
            Location(word).local("caption")
    first, *others = words
    if is_address(first) or _is_model(path := Path(first)):
        if not others:
            raise EventcapError(f"{first} is a model. Give at least one video after it, or a folder of them.")
        return first, others
    if others and path.suffix.lower() not in (*VIDEO_EXTENSIONS, *_FEATURE_SUFFIXES):
        _require_videos(path)
    return None, list(words)


def _is_model(path: Path) -> bool:
    """Whether this is a model folder or a finished run, even a damaged one."""
    if any(path.glob("model/*.safetensors")) or (path / "model" / CONFIG_FILE).is_file():
        return True
    # A folder of videos may have a config.json of its own.
    return any(path.glob("*.safetensors")) or ((path / CONFIG_FILE).is_file() and not _holds_videos(path))


def _require_videos(path: Path) -> None:
    if not path.exists():
        hint = " To name a model on huggingface.co, use --describer." if len(path.parts) == 2 else ""
        raise EventcapError(
            f"{path} does not exist, as a model or as a video. Training writes a model to RUN/model.{hint}"
        )
    if not _holds_videos(path):
        raise EventcapError(
            f"{path} is not a model folder, since it has no {CONFIG_FILE}, and it holds no videos either."
        )
    if inner := next(filter(_is_model, sorted(path.glob("[!.]*/"))), None):
        raise EventcapError(
            f"{path} holds both videos and models, such as {inner}. "
            "Name the model's own folder, or to caption without a model, put another video first."
        )


def _holds_videos(path: Path) -> bool:
    if path.is_dir():
        return any(file.suffix.lower() in VIDEO_EXTENSIONS for file in path.rglob("*"))
    try:
        with opened(path):
            return True
    except UnreadableVideo:
        return False
