"""`extract`: from video files and tars of videos to an HDF5 file of features."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from eventcap.core.console import say, warn
from eventcap.core.distributed.journal import Journal, read_journal
from eventcap.core.distributed.parts import Part, find_part, unfinished_hints, working_on
from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError, counted
from eventcap.core.files import read_text
from eventcap.core.locations import Location
from eventcap.core.outputs import check_file
from eventcap.core.precision import check_precision
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import AnyPath, InferencePrecision
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.features.write import (
    TRANSCRIBED_BY,
    Extracted,
    FeatureFile,
    Transcript,
    Unchanged,
    check_nesting,
    is_extracted,
    shared_id,
    stored_extraction,
)
from eventcap.datasets.identity import fingerprint, place_of, refuse_namesakes, stamp_of
from eventcap.datasets.ids import VIDEO_EXTENSIONS
from eventcap.datasets.speech.phrases import as_stored
from eventcap.datasets.tar_text import read_text_files
from eventcap.datasets.tars import find_tars, local_tar, read_samples
from eventcap.models.hub import DEFAULT_TRANSCRIBER
from eventcap.video.backbone import DEFAULT_BACKBONE, Extractor
from eventcap.video.files import Attempts, OnProgress, UnreadableVideo, find_videos, identify_video

if TYPE_CHECKING:
    from eventcap.video.speech import Transcriber

_MAX_FRAME_RATE = 120
_LIST_SUFFIXES = (".txt", ".list")


@dataclass(frozen=True)
class _Video:
    id: str
    file: Path  # for a video from a tar, a temporary copy
    label: str  # what messages call it
    place: str  # from `place_of`
    tar: str | None = None
    texts: dict[str, bytes] = field(default_factory=dict)  # the text files beside it in its tar


def extract(
    videos: AnyPath | Sequence[AnyPath],
    *,
    out: AnyPath,
    backbone: AnyPath = DEFAULT_BACKBONE,
    frame_rate: float = 2.0,
    batch_size: int = 32,
    precision: InferencePrecision = "auto",
    speech: bool = False,
    transcriber: AnyPath | None = None,
    spoken_language: str | None = None,
    part: str | None = None,
    overwrite: bool = False,
    accept: Sequence[Case] = (),
) -> Path:
    """Add the features of videos to the HDF5 file `out`, and return it.

    `videos` are files, folders, .txt files that list paths, or WebDataset tars by path, URL or brace pattern.
    Videos that are there already are skipped, so the same call resumes. If some are unreadable, the
    rest are written, and then the call fails.
    `backbone` is an image model's name on the Hugging Face hub, its folder, or "builtin".
    `precision` "auto" is bf16 where that is faster. Features of either precision can share a file.
    With `speech`, Whisper also transcribes each video. `transcriber` names a Whisper model, and
    `spoken_language` the language, which is otherwise detected. Both imply `speech`.
    `part` is "I/N", as for the command, and under a launcher the ranks share it out.
    """
    mine, out = find_part(part), Location(out).local("--out")
    if not 0 < frame_rate <= _MAX_FRAME_RATE:
        raise EventcapError(f"--frame-rate must be above 0 and at most {_MAX_FRAME_RATE}, not {frame_rate}.")
    if batch_size < 1:
        raise EventcapError(f"--batch-size must be at least 1, not {batch_size}.")
    check_precision(precision, default_device())
    files, tars, lists = _find_inputs([videos] if isinstance(videos, str | os.PathLike) else videos)
    weights = Path(backbone).glob("*") if Path(backbone).is_dir() else ()
    read = [*files.values(), *map(Path, tars), *lists, *(file for file in weights if not is_extracted(file))]
    check_file(out, is_extracted, inputs=read, overwrite=overwrite)
    whisper = None
    if speech or transcriber or spoken_language is not None:
        from eventcap.video.speech import Transcriber  # importing transformers takes seconds

        whisper = Transcriber(str(transcriber or DEFAULT_TRANSCRIBER), precision, spoken_language)
    revision = None if overwrite else _earlier_revision(out, str(backbone))
    extractor = Extractor(str(backbone), frame_rate, batch_size, revision, precision)
    extraction, space = extractor.extraction, space_name(extractor.extraction)
    inputs = hashlib.sha256(ascii((sorted(files), list(tars), _settings_of(whisper))).encode()).hexdigest()

    settings = {"--backbone or --frame-rate": space}
    hints = {extraction.backbone: extraction.preprocessing.get("revision")}
    attempts = Attempts("extract", is_only_video=len(files) == 1 and not tars)
    with (
        accepting(accept),
        working_on(
            out, mine, settings, overwrite=overwrite, keep_partial_work=True, inputs=inputs, hints=hints
        ) as work,
    ):
        features = FeatureFile(out, extraction, overwrite)
        writer = _JournalWriter(extractor, whisper, features, attempts, files, tars, inputs)
        with Journal(work.folder) as journal:
            features.take_in_journals([work.folder])
            check_nesting({*files, *features.identities})
            writer.do_part(mine, journal, work.folder)
        if mine.count > 1:
            attempts.save(work.folder)
        elif not features.identities:
            raise attempts.none_readable()

        def join(parts: list[Path]) -> None:
            check_file(out, is_extracted, overwrite=overwrite)  # a file may have been put there meanwhile
            if mine.count > 1:
                writer.catch_up(parts)
            added, total = features.join(parts, tars)
            if not total:
                raise attempts.none_readable()
            say(
                f"Extracted {counted(added, 'video')}. "
                f"{out} now holds {total:,}, in the feature space '{space}'."
            )

        if work.finish(join):
            attempts.refuse_unreadable(out)
    return out


def _earlier_revision(out: Path, backbone: str) -> str | None:
    """The revision of a hub backbone that `out`, or the unfinished work on it, was begun with."""
    earlier = stored_extraction(out)
    if earlier and earlier.backbone == backbone:
        return earlier.preprocessing.get("revision")
    return unfinished_hints(out).get(backbone)


def _settings_of(whisper: "Transcriber | None") -> str | None:
    """All that decides a transcript, apart from the video."""
    if whisper is None:
        return None
    return whisper.checksum + (f" in {whisper.language}" if whisper.language else "")


@dataclass
class _JournalWriter:
    """Goes through the videos, and adds to a journal those that are new or have changed."""

    extractor: Extractor
    whisper: "Transcriber | None"
    features: FeatureFile
    attempts: Attempts
    files: dict[str, Path]
    tars: dict[str, str]
    inputs: str  # a digest of the list of videos, and of the transcriber's settings
    labels: dict[str, str] = field(default_factory=dict)  # of the videos met so far, by id

    def __post_init__(self) -> None:
        self._places = {name: place_of(file, self.features.folder) for name, file in self.files.items()}

    def do_part(self, part: Part, journal: Journal, folder: Path) -> None:
        # Videos are dealt out in turn, which gives the parts more even shares than `Part.owns` would.
        files = sorted(self.files)[part.number - 1 :: part.count]
        # With a tar or more for each part, each reads only its own. With fewer, each takes some of every tar.
        whole_tars = len(self.tars) >= part.count
        tars = list(self.tars)[part.number - 1 :: part.count] if whole_tars else list(self.tars)
        finished = {tar for tar, state in self._tars_in(folder).items() if state == "finished"}
        unfinished = [tar for tar in tars if tar not in finished]
        self._run(journal, files, unfinished, Part() if whole_tars else part)

    def catch_up(self, parts: list[Path]) -> None:
        """Before the join, redo the files and tars that have changed since their own parts read them."""
        self.features.take_in_journals(parts)
        self.attempts.load(parts)
        self.labels.clear()
        files = sorted(self.files.keys() - self.attempts.unreadable)
        tars = {tar for part in parts for tar, state in self._tars_in(part).items() if state == "changed"}
        with Journal(parts[-1]) as journal:  # its records are stored last, and so replace the stale ones
            self._run(journal, files, sorted(tars), Part())

    def _tars_in(self, folder: Path) -> dict[str, str]:
        """Whether each tar in a part's journal is "finished", "tried" with faults, or "changed" since."""
        states = {}
        for record, _ in read_journal(folder):
            if record.get("inputs") == self.inputs:
                tar = record[state := "finished" if "finished" in record else "tried"]
                states[tar] = state if record.get("stamp") in (None, stamp_of(self.tars[tar])) else "changed"
        return states

    def _run(self, journal: Journal, files: list[str], tars: list[str], share: Part) -> None:
        features, attempts = self.features, self.attempts
        refuse_namesakes(
            features.folder, features.identities, self._places, lambda name: fingerprint(self.files[name])
        )

        def attempt(video: _Video) -> None:
            with attempts.at(video.id, video.file, video.label) as on_progress:
                self._add(video, journal, on_progress)

        for name in attempts.track(files):
            attempt(_Video(name, self.files[name], str(self.files[name]), self._places[name]))
        for tar in attempts.track(tars):
            faults, stamp = len(attempts.unreadable), stamp_of(self.tars[tar])
            place = place_of(self.tars[tar], features.folder)
            for video in _videos_in(self.tars[tar], place, share, attempts):
                attempt(video)
            state = "finished" if len(attempts.unreadable) == faults else "tried"
            if features.identities:  # or else a run that read nothing would leave a work folder behind
                journal.append({state: tar, "inputs": self.inputs, "stamp": stamp})

    def _add(self, video: _Video, journal: Journal, on_progress: OnProgress) -> None:
        if video.id in self.labels:
            raise shared_id(self.labels[video.id], video.label, video.id)
        self.labels[video.id] = video.label
        features, text = self.features, None
        earlier = features.identities.get(video.id)
        source = identify_video(video.file, video.place, None if video.tar else earlier)
        if video.tar:
            refuse_namesakes(
                features.folder, features.identities, {video.id: video.place}, lambda _: source.fingerprint
            )
            try:
                text = read_text_files(video.texts, video.label) if video.texts else None
            except EventcapError as error:
                raise UnreadableVideo(video.file, str(error).rstrip(".")) from None
            digest = text and hashlib.sha256(text.model_dump_json().encode()).hexdigest()[:16]
            # The stamp is dropped, since it describes the temporary copy.
            source = source.model_copy(update={"stamp": None, "text": digest})

        settings = _settings_of(self.whisper)
        if earlier and not earlier.has_content_of(source):
            say(f"{video.label} has changed since it was extracted, and replaces the earlier {video.id}.")
        elif earlier and settings in (None, features.transcribers[video.id]):
            if source != earlier:
                features.add(journal, Unchanged(unchanged=video.id, source=source, text=text))
            return
        rows, duration = self.extractor.from_file(video.file, on_progress)
        speech = None
        if whisper := self.whisper:
            speech = Transcript(transcriber=whisper.name, phrases=tuple(as_stored(whisper(video.file))))
        record = Extracted(
            id=video.id,
            duration=duration,
            fingerprint=f"{source.fingerprint}{TRANSCRIBED_BY}{settings}" if settings else source.fingerprint,
            source=source,
            tar=video.tar,
            text=text,
            speech=speech,
        )
        features.add(journal, record, rows)


def _find_inputs(given: Sequence[AnyPath]) -> tuple[dict[str, Path], dict[str, str], list[Path]]:
    """The video files by id, the tars' locations by their names without secrets, and the lists of paths."""
    is_file = os.path.isfile  # Path.is_file raises on a long URL
    lists = [Path(each) for each in given if str(each).endswith(_LIST_SUFFIXES) and is_file(each)]
    listed = [location for file in lists for location in _read_list(file)]
    paths, found = [], []
    for location in (*(each for each in given if Path(each) not in lists), *listed):
        if its_tars := find_tars(location, unless=VIDEO_EXTENSIONS):
            found += its_tars
        elif Location(location).is_url:
            raise EventcapError(f"{Location(location)} is not a tar. Download single videos first.")
        else:
            paths.append(Path(location))
    tars: dict[str, str] = {}
    for tar in sorted(found):
        if tars.setdefault(name := str(Location(tar)), tar) != tar:
            raise EventcapError(
                f"Two URLs of {name} differ only in their query or login. Give one, or download both."
            )
    return find_videos(paths) if paths or not tars else {}, tars, lists


def _read_list(file: Path) -> list[str]:
    """Read a path from each line. A relative one is looked for beside the list, then from here."""
    lines = [line.strip() for line in read_text(file).split("\n") if line.strip()]
    if not lines:
        raise EventcapError(f"{file} lists no videos. Give it a path on each line.")
    return [str(file.parent / line) if os.path.lexists(file.parent / line) else line for line in lines]


def _videos_in(location: str, place: str, part: Part, attempts: Attempts) -> Iterator[_Video]:
    """The part's share of a tar's videos. Each one's file lasts until the next is asked for."""
    label = str(Location(location))
    with local_tar(location) as tar, tempfile.TemporaryDirectory(prefix="eventcap-") as folder:
        number = -1
        for number, sample in enumerate(read_samples(tar, label, VIDEO_EXTENSIONS)):
            if number % part.count == part.number - 1:
                (file := Path(folder, f"video{sample.suffix}")).write_bytes(sample.content)
                name = f"{sample.id}{sample.suffix} in {label}"
                yield _Video(sample.id, file, name, place, label, sample.texts)
        if number < 0:
            attempts.unreadable.append(label)
            warn(f"{label} holds no videos. Their names should end in {', '.join(VIDEO_EXTENSIONS)}.")
