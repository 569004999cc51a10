"""`extract`: from video files and tars of videos to an HDF5 file of features."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from eventcap.core.console import progress_bar, say, warn
from eventcap.core.distributed.journal import Journal, read_journal
from eventcap.core.distributed.parts import Part, find_part, working_on
from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import read_text
from eventcap.core.outputs import check_file
from eventcap.core.types import AnyPath
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.features.write import (
    Extracted,
    FeatureFile,
    Transcript,
    check_nesting,
    is_extracted,
    shared_id,
)
from eventcap.datasets.shards.locations import is_url, without_secrets
from eventcap.datasets.speech.phrases import as_stored
from eventcap.datasets.tars import find_tars, local_tar, read_samples, read_text_files
from eventcap.models.decoding.precision import check_precision
from eventcap.models.decoding.settings import InferencePrecision
from eventcap.models.hub import DEFAULT_TRANSCRIBER, weights_checksum
from eventcap.video.backbone import Extractor
from eventcap.video.files import EXTENSIONS, OnProgress, UnreadableVideo, find_videos, fingerprint

_MAX_FRAME_RATE = 120
_HEARD_BY = ", transcribed by "
_LIST_SUFFIXES = (".txt", ".list")


@dataclass(frozen=True)
class _Video:
    id: str
    file: Path  # for a video from a tar, a temporary copy
    label: str
    tar: str | None = None
    texts: dict[str, bytes] = field(default_factory=dict)


def extract(
    videos: AnyPath | Sequence[AnyPath],
    *,
    out: AnyPath,
    backbone: AnyPath = "google/siglip-base-patch16-224",
    frame_rate: float = 2.0,
    batch_size: int = 32,
    precision: InferencePrecision = "auto",
    speech: bool = False,
    transcriber: AnyPath | None = None,
    part: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Add the features of videos to the HDF5 file `out`, and return it.

    `videos` are files, folders, .txt files that list paths, or WebDataset tars by path, URL or brace pattern.
    Videos that are there already are skipped, so the same call resumes. Unreadable ones draw a warning.
    `backbone` is an image model's name on the Hugging Face hub, its folder, or "builtin".
    `precision` "auto" is bf16 where that is faster. Features of either precision can share a file.
    With `speech`, Whisper also transcribes each video. `transcriber` names a Whisper model, and implies it.
    `part` is "I/N", as for the command, and under a launcher the ranks share it out.
    """
    mine, out = find_part(part), Path(out)
    if not 0 < frame_rate <= _MAX_FRAME_RATE:
        raise EventcapError(f"--frame-rate must be above 0 and at most {_MAX_FRAME_RATE}, not {frame_rate}.")
    if batch_size < 1:
        raise EventcapError(f"--batch-size must be at least 1, not {batch_size}.")
    check_precision(precision, default_device())
    files, tars, lists = _find_inputs([videos] if isinstance(videos, str | PathLike) else videos)
    weights = Path(backbone).glob("*") if Path(backbone).is_dir() else ()
    read = [*files.values(), *map(Path, tars), *lists, *(file for file in weights if not is_extracted(file))]
    check_file(out, is_extracted, inputs=read, overwrite=overwrite)
    extractor = Extractor(str(backbone), frame_rate, batch_size, precision=precision)
    whisper = _Whisper(str(transcriber or DEFAULT_TRANSCRIBER), precision) if speech or transcriber else None
    space = space_name(extractor.extraction)
    inputs = hashlib.sha256(
        ascii((sorted(files), list(tars), whisper and whisper.checksum)).encode()
    ).hexdigest()

    settings = {"--backbone or --frame-rate": space}
    with working_on(out, mine, settings, overwrite=overwrite, precious=True, inputs=inputs) as work:
        features = FeatureFile(out, extractor.extraction, overwrite)
        with Journal(work.folder) as journal:
            features.resume(journal, work.folder, overwrite)
            check_nesting({*files, *features.fingerprints})
            job = _Job(extractor, whisper, features, journal, mine)
            job.run(files, tars, _finished_tars(work.folder, inputs), inputs)

        def join(parts: list[Path]) -> None:
            check_file(out, is_extracted, overwrite=overwrite)  # a file may have been put there meanwhile
            added, total = features.join(parts, tars)
            if not total:
                raise EventcapError("None of the videos can be read.")
            say(f"Extracted {added:,} videos. {out} now holds {total:,}, in the feature space '{space}'.")

        work.finish(join)
    return out


class _Whisper:
    """A transcriber, and what a feature file records about it."""

    def __init__(self, source: str, precision: InferencePrecision) -> None:
        from eventcap.video.speech import Transcriber  # importing transformers takes seconds

        self._transcriber = Transcriber(source, precision)
        self._source = str(Path(source).resolve()) if Path(source).is_dir() else source
        self.checksum = weights_checksum(self._transcriber.folder)[:16]

    def transcribe(self, file: Path) -> Transcript:
        return Transcript(transcriber=self._source, phrases=tuple(as_stored(self._transcriber(file))))


class _Job:
    """Goes through one part's videos. An unreadable video is reported, and does not stop the others."""

    def __init__(
        self,
        extractor: Extractor,
        whisper: _Whisper | None,
        features: FeatureFile,
        journal: Journal,
        part: Part,
    ) -> None:
        self._whisper = whisper
        self._extractor, self._features, self._journal, self._part = extractor, features, journal, part
        self._labels: dict[str, str] = {}  # of the videos met so far, by id
        self._unreadable: list[str] = []

    def run(self, files: dict[str, Path], tars: dict[str, str], finished: set[str], inputs: str) -> None:
        """`finished` names the tars that an earlier job got through, which need not be read again."""
        part = self._part
        # Videos are dealt out in turn, which gives the parts more even shares than `Part.owns` would.
        my_files = sorted(files)[part.number - 1 :: part.count]
        # With a tar or more for each part, each reads only its own. With fewer, each takes some of every tar.
        whole_tars = len(tars) >= part.count
        my_tars = list(tars)[part.number - 1 :: part.count] if whole_tars else list(tars)
        is_only_video = len(files) == 1 and not tars

        with progress_bar() as bar:
            task = bar.add_task("extract", total=len(my_files) + len(my_tars), status="")

            def attempt(video: _Video) -> None:
                def show(seconds: float) -> None:
                    bar.update(task, status=f"{video.id:.30} {seconds // 60:.0f}:{int(seconds % 60):02d}")

                try:
                    self._add(video, show)
                except UnreadableVideo as fault:
                    if is_only_video:
                        raise
                    self._unreadable.append(video.id)
                    warn(str(fault).replace(str(video.file), video.label))

            for video_id in my_files:
                attempt(_Video(video_id, files[video_id], str(files[video_id])))
                bar.advance(task)
            for tar in my_tars:
                if tar not in finished:
                    faults = len(self._unreadable)
                    for video in _videos_in(tars[tar], tar, Part() if whole_tars else part):
                        attempt(video)
                    if len(self._unreadable) == faults:
                        self._journal.append({"finished": tar, "inputs": inputs})
                bar.advance(task)

        if faults := len(self._unreadable):
            if faults == len(self._labels) and part.count == 1 and not finished:
                raise EventcapError(f"None of the {faults:,} videos can be read.")
            warn(
                f"{faults:,} of {len(self._labels):,} videos are unreadable, and left out: "
                f"{name_some(self._unreadable)}."
            )

    def _add(self, video: _Video, on_progress: OnProgress) -> None:
        if video.id in self._labels:
            raise shared_id(self._labels[video.id], video.label, video.id)
        self._labels[video.id] = video.label
        done, identity = self._features.fingerprints, fingerprint(video.file)
        # A transcribed video's fingerprint also names its transcriber, so that adding --speech does it again.
        earlier, _, heard_by = (done.get(video.id) or "").partition(_HEARD_BY)
        if earlier == identity and (self._whisper is None or heard_by == self._whisper.checksum):
            return
        if video.id in done and earlier != identity:
            say(f"{video.label} is not the file that {video.id} came from before, and replaces it.")
        try:
            text = read_text_files(video.texts, video.label) if video.texts else None
        except EventcapError as error:
            raise UnreadableVideo(video.file, str(error).rstrip(".")) from None
        rows, duration = self._extractor.from_file(video.file, on_progress)
        speech = None
        if self._whisper:
            speech, identity = (
                self._whisper.transcribe(video.file),
                identity + _HEARD_BY + self._whisper.checksum,
            )
        record = Extracted(
            id=video.id, duration=duration, fingerprint=identity, tar=video.tar, text=text, speech=speech
        )
        self._features.add(self._journal, record, rows)


def _find_inputs(given: Sequence[AnyPath]) -> tuple[dict[str, Path], dict[str, str], list[Path]]:
    """The video files by id, the tars' locations by their names without secrets, and the lists of paths."""
    lists = [Path(each) for each in given if str(each).endswith(_LIST_SUFFIXES) and Path(each).is_file()]
    listed = [location for file in lists for location in _read_list(file)]
    paths, tars = [], []
    for location in (*(each for each in given if not lists or Path(each) not in lists), *listed):
        if found := find_tars(location, unless=EXTENSIONS):
            tars += found
        elif is_url(location):
            raise EventcapError(f"{without_secrets(location)} is not a tar. Download single videos first.")
        else:
            paths.append(Path(location))
    files = find_videos(paths) if paths or not tars else {}
    return files, {without_secrets(tar): tar for tar in sorted(tars)}, lists


def _read_list(file: Path) -> list[str]:
    """Read a path from each line. A relative one is looked for beside the list, then from here."""
    lines = [line.strip() for line in read_text(file).split("\n") if line.strip()]
    if not lines:
        raise EventcapError(f"{file} lists no videos. Give it a path on each line.")
    return [str(file.parent / line) if (file.parent / line).exists() else line for line in lines]


def _finished_tars(folder: Path, inputs: str) -> set[str]:
    return {record["finished"] for record, _ in read_journal(folder) if record.get("inputs") == inputs}


def _videos_in(location: str, label: str, part: Part) -> Iterator[_Video]:
    """The part's share of a tar's videos. Each one's file lasts until the next is asked for."""
    with local_tar(location) as tar, tempfile.TemporaryDirectory(prefix="eventcap-") as folder:
        number = -1
        for number, sample in enumerate(read_samples(tar, label, EXTENSIONS)):
            if number % part.count == part.number - 1:
                (file := Path(folder, f"video{sample.suffix}")).write_bytes(sample.content)
                yield _Video(sample.id, file, f"{sample.id}{sample.suffix} in {label}", label, sample.texts)
        if number < 0:
            warn(f"{label} holds no videos. Their names should end in {', '.join(EXTENSIONS)}.")
