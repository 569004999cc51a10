"""`caption`: from videos, with or without a trained model, to JSON, subtitles, chapters and a report."""

import hashlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain
from pathlib import Path

from eventcap.core.console import say, track, warn
from eventcap.core.distributed.parts import find_part, working_on
from eventcap.core.distributed.world import share_cores
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.store.contents import model_files
from eventcap.core.types import AnyPath, Event, Prediction, Predictions, Video, as_paths
from eventcap.datasets.annotations.read import read_annotations
from eventcap.datasets.features import unannotated as stored_features
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.features.unannotated import StoredFeatures
from eventcap.datasets.frames import Seconds
from eventcap.datasets.ids import match_ids
from eventcap.datasets.speech.read import Transcripts
from eventcap.inference.caption_folder import CAPTIONS_FILE, REPORT_FILE, CaptionFolder
from eventcap.inference.html_report import Section
from eventcap.inference.pipeline import Pipeline, check_span
from eventcap.inference.predictor import Predictor
from eventcap.models.decoding.settings import InferencePrecision
from eventcap.models.files import external_data
from eventcap.models.protocol import VideoInput
from eventcap.video.files import OnProgress, UnreadableVideo, each_readable, find_videos, fingerprint

_SAY_EVERY = 60  # seconds between two lines about the time left
_PUBLISH_EVERY = 300  # seconds between two updates of the folder, while a long run goes on


def caption(
    model: AnyPath | Sequence[AnyPath] | None = None,
    videos: AnyPath | Sequence[AnyPath] | None = None,
    *,
    out: AnyPath,
    references: AnyPath | Sequence[AnyPath] = (),
    split: str | None = None,
    layout: AnyPath | None = None,
    span: tuple[float, float] | None = None,
    clip: bool = False,
    duration: float | None = None,
    backbone: AnyPath | None = None,
    beam_size: int | None = None,
    windows: bool | None = None,
    min_confidence: float = 0.0,
    describer: AnyPath | None = None,
    detail: float | None = None,
    speech: bool = False,
    transcriber: AnyPath | None = None,
    precision: InferencePrecision = "auto",
    part: str | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> Predictions:
    """Caption video files, folders of them, or feature files. Returns the events by video id.

    `caption(model, videos, out=...)` uses a trained model, and `caption(videos, out=...)` needs none. The
    keywords are the flags of `eventcap caption`.

    The folder `out` gets captions.json, subtitles, chapters and report.html. Videos that earlier calls
    captioned there are kept, and those whose file, model and settings are unchanged are not captioned again.
    """
    if videos is None:
        model, videos = None, model or ()
    if isinstance(model, Sequence) and not isinstance(model, str):
        raise EventcapError("Give one model and then the videos, or only the videos, as one list.")
    out, mine = Path(out), find_part(part)
    files, stored, ids = _find_inputs(as_paths(videos))
    if stored and model is None:
        raise EventcapError(
            f"{stored[0].path} holds features, which only a trained model reads. Name one first."
        )
    if duration is not None and not (stored and 0 < duration < math.inf):
        raise EventcapError("--duration is for feature files, and is a number of seconds above 0.")
    check_span(span, clip)
    inputs = [*as_paths(references), *files.values(), *(each.path for each in stored)]
    if model is not None:
        inputs += model_files(Path(model)) + model_files(Path(model, "model"))
    folder = CaptionFolder(out, ids, inputs, overwrite)
    truth = _read_references(as_paths(references), split, layout, ids)
    durations = {name: duration or truth[name][0].duration for name in ids if duration or truth[name]}

    if mine.count > 1:
        share_cores()
    pipeline = Pipeline.load(
        model,
        backbone=backbone,
        describer=describer,
        detail=detail,
        speech=speech,
        transcriber=transcriber,
        beam_size=beam_size,
        windows=windows,
        min_confidence=min_confidence,
        precision=precision,
    )
    if span is None and not clip:
        pipeline.require_detection()
    predictor = pipeline.predictor
    settings = {
        "model": pipeline.checksum(transcribing=bool(files)),
        "span": span and [float(seconds) for seconds in span],
        "clip": clip,
        "detail": float(detail or 1),
        "decoding": predictor.settings.model_dump(),
    }
    declared = external_data(predictor.model.trained_on)
    if model is None:
        declared = {"used": True, "details": f"Described by the pretrained model {predictor.name}."}

    job = _Job(pipeline, folder, truth, span, clip, _digest(settings))
    own = {video_id for video_id in ids if mine.owns(video_id)}
    rows = chain(*(_read_stored(each, own, durations, predictor, ignore_feature_space) for each in stored))
    results = chain(
        (job.from_features(*video) for video in rows),
        job.from_files(files, own),
    )

    def publish() -> None:
        held = folder.publish(declared)
        say(
            f"{out} now holds {sum(map(len, held.values())):,} events of {len(held):,} videos. "
            f"Open {out / REPORT_FILE} in a browser."
        )

    found: Predictions = {}
    with ExitStack() as stack:
        if mine.count > 1:
            work = stack.enter_context(
                working_on(
                    out / CAPTIONS_FILE, mine, settings, overwrite=overwrite, inputs=_digest(sorted(ids))
                )
            )
        published_at = time.monotonic()
        for video_id, events in results:
            found[video_id] = events
            job.say_time_left(len(found), len(own))
            if mine.count == 1 and time.monotonic() > published_at + _PUBLISH_EVERY:
                publish()
                published_at = time.monotonic()
        if empty := [video_id for video_id, events in found.items() if not events]:
            floor = f" above --min-confidence {min_confidence:g}" if min_confidence else ""
            warn(
                f"The model found no event{floor} in {len(empty):,} of {len(found):,} videos: "
                f"{name_some(empty)}."
            )
        if job.reused:
            say(f"{job.reused:,} of {len(found):,} videos had these captions already.")
        if mine.count == 1:
            publish()
        else:
            work.finish(lambda _: publish())
    return found


@dataclass
class _Job:
    """Captions one video after another into the folder, skipping those that it holds already."""

    pipeline: Pipeline
    folder: CaptionFolder
    truth: dict[str, list[Video]]
    span: Seconds | None
    clip: bool
    settings: str  # a digest of all that decides the captions, apart from the video
    reused: int = 0

    def __post_init__(self) -> None:
        self._started_at = self._said_at = time.monotonic()

    def from_files(self, files: dict[str, Path], own: set[str]) -> Iterator[tuple[str, list[Prediction]]]:
        def from_file(video_id: str, on_progress: OnProgress) -> list[Prediction] | None:
            if video_id not in own:
                return None
            file = files[video_id]
            return self._caption(
                video_id, file, fingerprint(file), lambda: self.pipeline.read_file(file, on_progress)
            )

        # A part goes through all the files, since it has not failed if its own few are all unreadable.
        for video_id, events in each_readable(files, "caption", from_file) if files else ():
            if events is not None:
                yield video_id, events

    def from_features(self, video_id: str, video: VideoInput) -> tuple[str, list[Prediction]]:
        content = f"{hashlib.sha256(video.features.tobytes()).hexdigest()} {video.duration} {video.speech}"
        return video_id, self._caption(video_id, None, content, lambda: video)

    def say_time_left(self, done: int, total: int) -> None:
        """A line for log files, which show no progress bar. Skipped videos don't count towards the speed."""
        now = time.monotonic()
        if now > self._said_at + _SAY_EVERY and self.reused < done < total:
            left = (now - self._started_at) / (done - self.reused) * (total - done)
            say(f"Captioned {done:,} of {total:,} videos. About {timedelta(seconds=round(left))} left.")
            self._said_at = now

    def _caption(
        self, video_id: str, file: Path | None, content: str, read: Callable[[], VideoInput]
    ) -> list[Prediction]:
        key = _digest([self.settings, content])
        if earlier := self.folder.find(video_id, key):
            duration, events = earlier
            self.reused += 1
        else:
            video = read()
            try:
                duration, events = video.duration, self.pipeline.events(video, self.span, self.clip)
            except UnreadableVideo:
                raise
            except EventcapError as error:
                raise EventcapError(f"{video_id}: {error}") from None
        annotated = [_events_of(each, duration) for each in self.truth[video_id]]
        self.folder.add(
            Section(video_id, duration, events, annotated), file, self.pipeline.predictor.name, key
        )
        return events


def _find_inputs(paths: list[Path]) -> tuple[dict[str, Path], list[StoredFeatures], list[str]]:
    """The video files by id, the feature files, and the ids of all the videos in both."""
    stored = [StoredFeatures(path) for path in paths if path.suffix in stored_features.EXTENSIONS]
    others = [path for path in paths if path.suffix not in stored_features.EXTENSIONS]
    files = find_videos(others) if others or not stored else {}
    ids = [*(video_id for each in stored for video_id in each.ids), *files]
    if repeated := [video_id for video_id, count in Counter(ids).items() if count > 1]:
        raise EventcapError(f"Several inputs hold {name_some(repeated)}. Give each video once.")
    return files, stored, ids


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _read_references(
    paths: list[Path], split: str | None, layout: AnyPath | None, ids: list[str]
) -> dict[str, list[Video]]:
    """Each video's annotations, one for each of the files that lists the video."""
    truth: dict[str, list[Video]] = {video_id: [] for video_id in ids}
    for path in paths:
        annotations = read_annotations(path, split, layout=None if layout is None else Path(layout))
        if not (matches := match_ids(ids, annotations)):
            raise EventcapError(
                f"No video of {path} ({name_some(annotations, 3)}) is among those to caption "
                f"({name_some(ids, 3)}). Check the file, or leave it out of --references."
            )
        for video_id, theirs in matches.items():
            truth[video_id].append(annotations[theirs])
    return truth


def _events_of(video: Video, duration: float) -> list[Event]:
    """The annotated events. A clip's one event gets the real duration, which annotations may lack."""
    return [replace(event, end=duration) if video.clip else event for event in video.events]


def _read_stored(
    stored: StoredFeatures, own: set[str], durations: dict[str, float], predictor: Predictor, any_name: bool
) -> Iterator[tuple[str, VideoInput]]:
    space = predictor.feature_spaces[0]
    mismatch = f"but {predictor.name} has features from {space}."
    # Shards may have been given a name of the user's own, so the extraction decides where there is one.
    expected = space_name(space.extraction) if space.extraction else space.name
    if stored.extraction is None and not predictor.only_hears:
        say(f"{stored.path} does not name its extractor, so only its width is checked against {space}.")
    elif (
        stored.extraction
        and (name := space_name(stored.extraction)) != expected
        and not (any_name or predictor.only_hears)
    ):
        raise EventcapError(
            f"{stored.path} holds features from '{name}', {mismatch} "
            "If the extractor is the same, pass --ignore-feature-space."
        )
    with ExitStack() as files:
        transcripts = Transcripts([stored.path] if predictor.hears and stored.extraction else [], files)
        transcribed = set(transcripts.ids)
        predictor.check_speech(bool(transcribed), str(stored.path), "Extract it with --speech.")
        ids = [video_id for video_id in stored.ids if video_id in own]
        for video_id, features, duration in track(stored.read(ids, durations), "caption", len(ids)):
            if features.shape[1] != space.width and not predictor.only_hears:
                raise EventcapError(f"{stored.path} holds features of width {features.shape[1]}, {mismatch}")
            speech = transcripts.read(video_id) if video_id in transcribed else ()
            yield video_id, VideoInput(features, duration, speech=speech)
