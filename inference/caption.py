"""`caption`: from videos, with or without a trained model, to JSON, subtitles, chapters and a report."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.distributed.parts import find_part, require_settings_of_parts, working_on
from eventcap.core.distributed.world import share_cores
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.locations import Location
from eventcap.core.refusals import Case, accepting
from eventcap.core.store.contents import model_files
from eventcap.core.types import AnyPath, InferencePrecision, Prediction, Predictions, as_paths
from eventcap.datasets.annotations.read import Request
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.frames import Seconds
from eventcap.datasets.identity import Identity
from eventcap.inference.caption_folder import CAPTIONS_FILE, REPORT_FILE, CaptionFolder
from eventcap.inference.html_report import Section
from eventcap.inference.inputs import Inputs
from eventcap.inference.pipeline import Pipeline, check_span
from eventcap.models.files import external_data
from eventcap.models.protocol import VideoInput
from eventcap.video.files import Attempts, OnProgress, UnreadableVideo, identify_video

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
    spoken_language: str | None = None,
    precision: InferencePrecision = "auto",
    part: str | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
    accept: Sequence[Case] = (),
) -> Predictions:
    """Caption video files, folders of them, or feature files. Returns the events by video id.

    `caption(model, videos, out=...)` uses a trained model, and `caption(videos, out=...)` needs none. The
    keywords are the flags of `eventcap caption`.

    The folder `out` gets captions.json, subtitles, chapters and report.html. Videos that earlier calls
    captioned there are kept, and those whose file, model and settings are unchanged are not captioned again.
    If some videos are unreadable, the rest are written, and then the call fails.
    """
    if videos is None:
        model, videos = None, model or ()
    if isinstance(model, Sequence) and not isinstance(model, str):
        raise EventcapError("Give one model and then the videos, or only the videos, as one list.")
    out, mine = Location(out).local("--out"), find_part(part)
    with accepting(accept):
        given = Inputs([Location(path).local("caption") for path in as_paths(videos)], out)
    files, stored, ids, places = given.files, given.stored, given.ids, given.places
    if stored and model is None:
        raise EventcapError(
            f"{stored[0].path} holds features, which only a trained model reads. Name one first."
        )
    if duration is not None and not (stored and 0 < duration < math.inf):
        raise EventcapError("--duration is for feature files, and is a number of seconds above 0.")
    if spoken_language is not None and not files:
        raise EventcapError(
            "--spoken-language is for video files. Give it to extract, which transcribes them."
        )
    check_span(span, clip)
    inputs = [*as_paths(references), *files.values(), *(each.path for each in stored)]
    if model is not None:
        inputs += model_files(Path(model)) + model_files(Path(model, "model"))
    folder = CaptionFolder(out, ids, inputs, overwrite)
    with accepting(accept):
        folder.refuse_namesakes(places, given.fingerprint)
        annotations = given.annotations(
            as_paths(references), Request(split, layout=layout, layout_is_optional=True)
        )
    durations = {
        name: duration or next((each.duration for each in annotations[name] if each.duration), 0)
        for name in ids
    }

    if mine.count > 1:
        share_cores()
    pipeline = Pipeline.load(
        model,
        backbone=backbone,
        describer=describer,
        detail=detail,
        speech=speech,
        transcriber=transcriber,
        spoken_language=spoken_language,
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
    if pipeline.language:
        settings["--spoken-language"] = pipeline.language
    outside_data = external_data(predictor.model.trained_on)
    if model is None:
        outside_data = {"used": True, "details": f"Described by the pretrained model {predictor.name}."}

    captioner = _FolderCaptioner(pipeline, folder, annotations, span, clip, _digest(settings))
    attempts = Attempts("caption", is_only_video=len(ids) == 1)

    def results(wanted: set[str]) -> Iterator[tuple[str, list[Prediction]]]:
        for each in stored:
            for name, video in each.read(wanted, durations, predictor, ignore_feature_space):
                source = Identity(place=places[name], fingerprint=each.fingerprint(name, video.features))
                yield name, captioner.from_features(name, video, source)
        for video_id in attempts.track([video_id for video_id in files if video_id in wanted]):
            with attempts.at(video_id, files[video_id]) as on_progress:
                yield video_id, captioner.from_file(video_id, files[video_id], places[video_id], on_progress)

    def publish() -> None:
        if len(attempts.unreadable) == len(ids):
            raise attempts.none_readable()
        held = folder.publish(outside_data)
        say(
            f"{out} now holds {counted(sum(map(len, held.values())), 'event')} "
            f"of {counted(len(held), 'video')}. Open {out / REPORT_FILE} in a browser."
        )

    def join(parts: list[Path]) -> None:
        """Redo the videos that have changed since their own parts captioned them, and publish all."""
        attempts.load(parts)
        list(results(set(ids) - own - set(attempts.unreadable)))
        publish()

    own = {video_id for video_id in ids if mine.owns(video_id)}
    plan = settings | {"--duration": duration}
    found: Predictions = {}
    with accepting(accept), ExitStack() as stack:
        if mine.count > 1:
            work = stack.enter_context(
                working_on(out / CAPTIONS_FILE, mine, plan, overwrite=overwrite, inputs=_digest(sorted(ids)))
            )
        else:
            require_settings_of_parts(out / CAPTIONS_FILE, plan, overwrite)
        published_at = time.monotonic()
        for video_id, events in results(own):
            found[video_id] = events
            captioner.say_time_left(len(found), len(own))
            if mine.count == 1 and time.monotonic() > published_at + _PUBLISH_EVERY:
                publish()
                published_at = time.monotonic()
        if empty := [video_id for video_id, events in found.items() if not events]:
            floor = f" above --min-confidence {min_confidence:g}" if min_confidence else ""
            warn(
                f"The model found no event{floor} in {len(empty):,} of {counted(len(found), 'video')}: "
                f"{name_some(empty)}."
            )
        if captioner.reused:
            say(f"{captioner.reused:,} of {counted(len(found), 'video')} had these captions already.")
        if mine.count == 1:
            publish()
        else:
            attempts.save(work.folder)
            if not work.finish(join):
                return found
        attempts.refuse_unreadable(out)
    return found


@dataclass
class _FolderCaptioner:
    """Captions one video after another into the folder, skipping those that it holds already."""

    pipeline: Pipeline
    folder: CaptionFolder
    annotations: dict[str, list[RawVideo]]
    span: Seconds | None
    clip: bool
    settings: str  # a digest of all that decides the captions, apart from the video
    reused: int = 0

    def __post_init__(self) -> None:
        self._started_at = self._said_at = time.monotonic()

    def from_file(self, video_id: str, file: Path, place: str, on_progress: OnProgress) -> list[Prediction]:
        source = identify_video(file, place, self.folder.source_of(video_id))
        read = partial(self.pipeline.read_file, file, on_progress)
        return self._caption(video_id, file, source, str(source.fingerprint), read)

    def from_features(self, video_id: str, video: VideoInput, source: Identity) -> list[Prediction]:
        content = f"{hashlib.sha256(video.features.tobytes()).hexdigest()} {video.duration} {video.speech}"
        return self._caption(video_id, None, source, content, lambda: video)

    def say_time_left(self, done: int, total: int) -> None:
        """A line for log files, which show no progress bar. Skipped videos don't count towards the speed."""
        now = time.monotonic()
        if now > self._said_at + _SAY_EVERY and self.reused < done < total:
            left = (now - self._started_at) / (done - self.reused) * (total - done)
            say(f"Captioned {done:,} of {total:,} videos. About {timedelta(seconds=round(left))} left.")
            self._said_at = now

    def _caption(
        self, video_id: str, file: Path | None, source: Identity, content: str, read: Callable[[], VideoInput]
    ) -> list[Prediction]:
        key = _digest([self.settings, content])
        if earlier := self.folder.find(video_id, key, source):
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
        annotated = [each.video(duration).events for each in self.annotations[video_id]]
        self.folder.add(
            Section(video_id, duration, events, annotated), file, self.pipeline.predictor.name, key, source
        )
        return events


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
