"""`caption`: from videos, with or without a trained model, to JSON, subtitles, chapters and a report."""

import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.distributed.parts import find_part, require_settings_of_parts, working_on
from eventcap.core.distributed.world import share_cores
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.locations import Location
from eventcap.core.outputs import delete
from eventcap.core.refusals import Case, accepting
from eventcap.core.store.contents import model_files
from eventcap.core.types import AnyPath, InferencePrecision, Prediction, Predictions, as_paths
from eventcap.datasets.annotations.read import Request
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.frames import Seconds
from eventcap.datasets.identity import Identity
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.speech.read import within
from eventcap.inference.caption_folder import CAPTIONS_FILE, REPORT_FILE, CaptionFolder, correct
from eventcap.inference.html_report import Section
from eventcap.inference.inputs import GivenTranscripts, Inputs
from eventcap.inference.pipeline import Pipeline, check_span
from eventcap.models.describer.backend import Undescribed
from eventcap.models.describer.model import Describer
from eventcap.models.describer.server import ChatServer, keeping_answers
from eventcap.models.files import external_data
from eventcap.models.protocol import VideoInput
from eventcap.models.sentence_embedder import SentenceEmbedder
from eventcap.video.files import Attempts, OnProgress, UnreadableVideo, identify_video

_SAY_EVERY = 60  # seconds between two lines about the time left
_PUBLISH_EVERY = 300  # seconds between two updates of the folder, while a long run goes on
_MOST_SECONDS_HELD = 4 * 3600  # of video that waits for a server. An hour's thumbnails take 60 MB.
_MOST_FAILURES = 20  # a run stops once the model has failed on this many videos, and described none
_ANSWERS = ".answers"  # in --out: what a server has said about the videos that are not finished

_Draft = tuple[list[Prediction], list[Prediction]]  # a video's events and chapters
_Finish = Callable[[], list[Prediction]]  # waits for one video's events, and adds them to the folder


def caption(
    model: AnyPath | Sequence[AnyPath] | None = None,
    videos: AnyPath | Sequence[AnyPath] | None = None,
    *,
    out: AnyPath,
    references: AnyPath | Sequence[AnyPath] = (),
    corrections: AnyPath | None = None,
    split: str | None = None,
    layout: AnyPath | None = None,
    span: tuple[float, float] | None = None,
    clip: bool = False,
    given_events: bool = False,
    duration: float | None = None,
    backbone: AnyPath | None = None,
    beam_size: int | None = None,
    windows: bool | None = None,
    min_confidence: float = 0.0,
    describer: AnyPath | None = None,
    detail: float | None = None,
    prompt: str | None = None,
    language: str | None = None,
    server: str | None = None,
    concurrency: int | None = None,
    speech: bool = False,
    transcriber: AnyPath | None = None,
    spoken_language: str | None = None,
    transcripts: AnyPath | Sequence[AnyPath] = (),
    embedder: AnyPath | None = None,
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
    If some videos are unreadable, or get no usable answer, the rest are written, and then the call fails.
    """
    if videos is None:
        model, videos = None, model or ()
    if isinstance(model, Sequence) and not isinstance(model, str):
        raise EventcapError("Give one model and then the videos, or only the videos, as one list.")
    out, mine = Location(out).local("--out"), find_part(part)
    reading = Request(split, layout=layout, layout_is_optional=True)
    # Beside references, --split is theirs, since a download has no splits.
    request = replace(reading, split=None) if references else reading
    if not videos and (corrections is not None or (out / CAPTIONS_FILE).exists()):
        with accepting(accept):
            return correct(out, corrections, request, overwrite)
    with accepting(accept):
        given = Inputs([Location(path).local("caption") for path in as_paths(videos)], out)
        spoken = GivenTranscripts(
            [Location(path).local("--transcripts") for path in as_paths(transcripts)], given.ids
        )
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
    if given_events and (span or clip or not references):
        raise EventcapError(
            "--given-events describes the spans of --references. Give that, and no --span or --clip."
        )
    inputs = [*as_paths(references), *spoken.files, *files.values(), *(each.path for each in stored)]
    if model is not None:
        inputs += model_files(Path(model)) + model_files(Path(model, "model"))
    with accepting(accept):
        folder = CaptionFolder(out, ids, inputs, overwrite, corrections, request)
        folder.take_corrections()
        folder.refuse_namesakes(places, given.fingerprint)
        annotations = given.annotations(as_paths(references), reading)
    if given_events and (lacking := [name for name in ids if not _given_spans(annotations[name])]):
        raise EventcapError(
            f"--references has no timed events for {name_some(lacking)}, so --given-events has nothing to "
            "describe there. Add their events, or leave those videos out."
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
        prompt=prompt,
        language=language,
        server=server,
        concurrency=concurrency,
        speech=speech,
        transcriber=transcriber,
        spoken_language=spoken_language,
        embedder=embedder,
        beam_size=beam_size,
        windows=windows,
        min_confidence=min_confidence,
        precision=precision,
    )
    if span is None and not clip and not given_events:
        pipeline.require_detection()
    predictor = pipeline.predictor
    settings: dict[str, object] = {
        "model": pipeline.checksum(transcribing=bool(files)),
        "span": span and [float(seconds) for seconds in span],
        "clip": clip,
        "detail": float(detail or 1),
        "decoding": predictor.settings.model_dump(),
    }
    optional: dict[str, object] = {
        "--spoken-language": pipeline.spoken_language,
        "--given-events": given_events,
    }
    optional["--embedder"] = embedder and SentenceEmbedder(str(embedder)).identity
    if isinstance(predictor.model, Describer):
        optional |= {"--prompt": prompt, "--language": predictor.model.question.language}
        if model is not None:  # the flags replace what its folder says
            optional |= {"--describer": describer and str(describer), "--detail": detail}
    settings |= {flag: value for flag, value in optional.items() if value}  # an unused flag changes no key
    outside_data = external_data(predictor.model.trained_on)
    if model is None:
        outside_data = {"used": True, "details": f"Described by the pretrained model {predictor.name}."}

    captioner = _FolderCaptioner(
        pipeline, folder, annotations, spoken, span, clip, given_events, _digest(settings)
    )
    attempts = Attempts("caption", is_only_video=len(ids) == 1)
    found: Predictions = {}
    undescribed: dict[str, str] = {}  # the cause, by video

    def started(wanted: set[str]) -> Iterator[tuple[str, _Finish]]:
        for each in stored:
            for name, video in each.read(wanted, durations, predictor, ignore_feature_space, spoken.matches):
                source = Identity(place=places[name], fingerprint=each.fingerprint(name, video.features))
                yield name, captioner.from_features(name, video, source)
        for video_id in attempts.track([video_id for video_id in files if video_id in wanted]):
            with attempts.at(video_id, files[video_id]) as on_progress:
                yield video_id, captioner.from_file(video_id, files[video_id], places[video_id], on_progress)

    def results(wanted: set[str]) -> Iterator[tuple[str, list[Prediction]]]:
        for video_id, finish in _read_ahead(started(wanted), captioner.has_room):
            with attempts.at(video_id, files.get(video_id, out)):
                try:
                    yield video_id, finish()
                except Undescribed as fault:
                    undescribed[video_id] = f"{video_id}: {fault}"
                    if not found and len(undescribed) == min(len(ids), _MOST_FAILURES):
                        raise EventcapError(undescribed[video_id]) from None
                    warn(undescribed[video_id])

    def publish() -> None:
        if len(attempts.unreadable) + len(undescribed) == len(ids):
            raise EventcapError(min(undescribed.values())) if undescribed else attempts.none_readable()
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
    with accepting(accept), closing(captioner), closing(spoken), ExitStack() as stack:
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
        if undescribed:
            raise EventcapError(
                f"{counted(len(undescribed), 'video is', 'videos are')} left out: {name_some(undescribed)}. "
                f"The others are in {out}, and the next run tries again. {next(iter(undescribed.values()))}"
            )
        attempts.refuse_unreadable(out)
    return found | {name: events for name, events in folder.corrected().items() if name in found}


@dataclass
class _FolderCaptioner:
    """Captions videos into the folder, skipping those that it holds already.

    With a server, threads wait for the answers about several videos, while the caller reads the next ones.
    """

    pipeline: Pipeline
    folder: CaptionFolder
    annotations: dict[str, list[RawVideo]]
    transcripts: GivenTranscripts
    span: Seconds | None
    clip: bool
    given_events: bool
    settings: str  # a digest of all that decides the captions, apart from the video
    reused: int = 0

    def __post_init__(self) -> None:
        self._started_at = self._said_at = time.monotonic()
        self._server = source if isinstance(source := self.pipeline.source, ChatServer) else None
        self._threads = self._server and ThreadPoolExecutor(self._server.concurrency)
        self._seconds_held = 0.0  # of the videos that are decoded and not yet stored

    def has_room(self, videos_held: int) -> bool:
        most = 2 * self._server.concurrency if self._server else 0
        return videos_held <= most and self._seconds_held < _MOST_SECONDS_HELD

    def close(self) -> None:
        if self._server and self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._server.close()

    def from_file(self, video_id: str, file: Path, place: str, on_progress: OnProgress) -> _Finish:
        source = identify_video(file, place, self.folder.source_of(video_id))
        read = partial(self.pipeline.read_file, file, on_progress)
        return self._caption(video_id, file, source, str(source.fingerprint), read)

    def from_features(self, video_id: str, video: VideoInput, source: Identity) -> _Finish:
        content = f"{hashlib.sha256(video.features.tobytes()).hexdigest()} {video.duration} {video.speech}"
        return self._caption(video_id, None, source, content, partial(replace, video))

    def say_time_left(self, done: int, total: int) -> None:
        """A line for log files, which show no progress bar. Skipped videos don't count towards the speed."""
        now = time.monotonic()
        if now > self._said_at + _SAY_EVERY and self.reused < done < total:
            left = (now - self._started_at) / (done - self.reused) * (total - done)
            say(f"Captioned {done:,} of {total:,} videos. About {timedelta(seconds=round(left))} left.")
            self._said_at = now

    def _caption(
        self,
        video_id: str,
        file: Path | None,
        source: Identity,
        content: str,
        read: Callable[..., VideoInput],
    ) -> _Finish:
        spans = _given_spans(self.annotations[video_id]) if self.given_events else []
        given = self.transcripts.read(video_id)
        key = _digest([self.settings, content, *spans, *([] if given is None else [given])])
        answers = self.folder.path / _ANSWERS / _digest(video_id)

        def store(
            duration: float, speech: Speech, events: list[Prediction], chapters: Sequence[Prediction] = ()
        ) -> list[Prediction]:
            annotated = [each.video(duration).events for each in self.annotations[video_id]]
            section = Section(video_id, duration, events, annotated)
            self.folder.add(section, file, self.pipeline.predictor.name, key, source, speech, chapters)
            delete(answers)
            return events

        def reuse(duration: float, events: list[Prediction]) -> list[Prediction]:
            self.reused += 1
            return store(duration, within(given or (), video_id, duration, "--transcripts"), events)

        if earlier := self.folder.find(video_id, key, source):
            return partial(reuse, *earlier)
        video = read() if given is None else read(speech=given)
        if given:
            video = replace(video, speech=within(given, video_id, video.duration, "--transcripts"))
        draft: Callable[[], _Draft] = partial(self._draft, video_id, video, answers)
        if self._threads:
            draft = self._threads.submit(copy_context().run, draft).result
        self._seconds_held += video.duration

        def finish() -> list[Prediction]:
            self._seconds_held -= video.duration
            return store(video.duration, video.speech, *draft())

        return finish

    def _draft(self, video_id: str, video: VideoInput, answers: Path) -> _Draft:
        try:
            with keeping_answers(answers):
                if self.given_events:
                    spans = _given_spans(self.annotations[video_id], video.duration)
                    events = self.pipeline.describe(video, spans)
                else:
                    events = self.pipeline.events(video, self.span, self.clip)
                return events, self.pipeline.chapters(video, events)
        except (UnreadableVideo, Undescribed):
            raise
        except EventcapError as error:
            raise EventcapError(f"{video_id}: {error}") from None


def _given_spans(annotations: list[RawVideo], duration: float | None = None) -> list[Seconds]:
    """The spans of all the files, in the order of time. One that several files share comes once."""
    timed = (each.video(duration) for each in annotations if each.events)
    return sorted({(event.start, event.end) for video in timed for event in video.events})


def _read_ahead(
    started: Iterable[tuple[str, _Finish]], has_room: Callable[[int], bool]
) -> Iterator[tuple[str, _Finish]]:
    """Hand on each video only when there is no room to start another."""
    waiting: deque[tuple[str, _Finish]] = deque()
    for video in started:
        waiting.append(video)
        while waiting and not has_room(len(waiting)):
            yield waiting.popleft()
    yield from waiting


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
