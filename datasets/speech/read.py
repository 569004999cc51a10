"""Reading timed transcripts: `{id: [{start, end, text}]}`, Whisper's JSON, subtitles, or `extract`'s file."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from eventcap.core.errors import EventcapError
from eventcap.core.files import parse_json, read_text
from eventcap.core.types import Prediction
from eventcap.datasets.annotations.cues import has_cues, read_cues
from eventcap.datasets.annotations.times import read_seconds
from eventcap.datasets.features.files import scan_hdf5
from eventcap.datasets.features.write import Transcript, is_extracted
from eventcap.datasets.speech.phrases import Speech, StoredPhrase, as_speech, as_stored, spoken_words

# Whisper writes each transcript in several formats. Of the files with one name, the first kind here is read.
_SUFFIXES = (".json", ".vtt", ".srt")
# The key of the phrases in Whisper's own JSON, in that of transformers' pipeline, and in whisper.cpp's.
_PHRASE_LISTS = ("segments", "chunks", "transcription")
_AFTER_ID = re.compile(r"(\.(wav|mp3|m4a|flac|ogg|opus))?(\.[a-z]{2}(-\w+)*)?$")  # sound, language
_LAYOUTS = 'Give {"VIDEO": [{"start": 1.5, "end": 4, "text": "..."}]}, Whisper\'s JSON, SRT or WebVTT'
_SECONDS_A_WORD = 0.4  # of a phrase whose end Whisper did not predict


class Transcripts:
    """The speech of many videos, by id. Opening checks it all, and keeps only a many-video JSON in memory."""

    def __init__(self, paths: Sequence[Path], files: ExitStack) -> None:
        """`files` keeps the HDF5 files among `paths` open."""
        self.transcriber: str | None = None  # the Whisper model, if `extract` wrote the transcripts
        self.digest = hashlib.sha256()
        self._readers: dict[str, tuple[Path, Callable[[], Speech]]] = {}
        for path in paths:
            if is_extracted(path):
                self._add_extracted(path, files)
            else:
                for file, name in _files_in(path) if path.is_dir() else [(path, Path(path.name))]:
                    self._add_file(file, _AFTER_ID.sub("", name.with_suffix("").as_posix(), count=1))

    @property
    def ids(self) -> list[str]:
        return list(self._readers)

    def read(self, video_id: str) -> Speech:
        return self._readers[video_id][1]()

    def _add_file(self, file: Path, own_id: str) -> None:
        videos = _read_file(file)
        for video_id, speech in videos.items():
            if video_id is None:
                self._add(own_id, file, speech, lambda: _read_file(file)[None])
            else:
                self._add(video_id, file, speech, partial(videos.__getitem__, video_id))

    def _add_extracted(self, path: Path, files: ExitStack) -> None:
        file, video_ids, _ = scan_hdf5(path, files)

        def transcript(video_id: str) -> Transcript:
            return Transcript.parse(parse_json(file[video_id].attrs["speech"], path), path)

        def read(video_id: str) -> Speech:
            return as_speech(transcript(video_id).phrases)

        for video_id in video_ids:
            if "speech" in file[video_id].attrs:
                self.transcriber = self.transcriber or transcript(video_id).transcriber
                self._add(video_id, path, read(video_id), partial(read, video_id))

    def _add(self, video_id: str, file: Path, speech: Speech, read: Callable[[], Speech]) -> None:
        if video_id in self._readers:
            raise EventcapError(
                f"{self._readers[video_id][0]} and {file} both hold the speech of {video_id}. "
                "Give --speech one of them."
            )
        self._readers[video_id] = file, read
        self.digest.update(ascii((video_id, as_stored(speech))).encode())


def _files_in(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each transcript in a folder, with its path from there. Other files may lie beside them."""
    chosen: dict[Path, Path] = {}
    for file in sorted(folder.rglob("*")):
        name, suffix = file.relative_to(folder), file.suffix.lower()
        if suffix in _SUFFIXES and not re.search(r"(^|/)\.|\.info\.json$", name.as_posix()):
            rival = chosen.setdefault(stem := name.with_suffix(""), name)
            chosen[stem] = min(rival, name, key=lambda each: _SUFFIXES.index(each.suffix.lower()))
    if not chosen:
        raise EventcapError(f"--speech {folder} holds no {', '.join(_SUFFIXES)} files.")
    return ((folder / name, name) for name in chosen.values())


def _read_file(file: Path) -> dict[str | None, list[Prediction]]:
    """The speech in a file, by video id. The id is None in a file that is named after its one video."""
    text = read_text(file)
    is_json = file.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
    content = parse_json(text, file) if is_json else None
    try:
        if _phrase_list(content) is not None:
            return {None: read_phrases(content, "")}
        if isinstance(content, dict) and content:
            return {name: read_phrases(each, f" of video {name}") for name, each in content.items()}
        if is_json or (text.strip() and not has_cues(text)):
            raise EventcapError(f"it holds no timed phrases. {_LAYOUTS}")
        cues = ((cue.start, cue.end, cue.captions[0]) for cue in read_cues(text))
        return {None: as_speech(_cleaned(cue, f"the cue {cue[2]!r:.40}") for cue in cues)}
    except EventcapError as error:
        raise EventcapError(f"{file}: {error}.") from None


def _phrase_list(transcript: Any) -> list[Any] | None:
    if isinstance(transcript, dict):
        transcript = next((transcript[key] for key in _PHRASE_LISTS if key in transcript), None)
    return transcript if isinstance(transcript, list) else None


def read_phrases(transcript: Any, of_video: str) -> list[Prediction]:
    """One video's speech from parsed JSON. `of_video` says whose it is in messages, as " of video a" does."""
    if (phrases := [] if transcript is None else _phrase_list(transcript)) is None:
        raise EventcapError(f"the speech{of_video} is not a list of timed phrases. {_LAYOUTS}")
    return as_speech(_read_phrase(each, f"phrase {n}{of_video}") for n, each in enumerate(phrases, 1))


def _read_phrase(phrase: Any, where: str) -> StoredPhrase:
    match phrase:
        case {"text": str(text), "timestamp": [start, None]}:
            end = read_seconds(start, f"the start of {where}") + _SECONDS_A_WORD * len(text.split())
        case (
            {"text": str(text), "start": start, "end": end}
            | {"text": str(text), "timestamp": [start, end]}
            | {"text": str(text), "timestamps": {"from": start, "to": end}}
        ):
            pass
        case _:
            raise EventcapError(f"{where} should have a start, an end and a text, and is {phrase!r:.60}")
    times = read_seconds(start, f"the start of {where}"), read_seconds(end, f"the end of {where}")
    return _cleaned((*times, text), where)


def _cleaned(phrase: StoredPhrase, where: str) -> StoredPhrase:
    """The phrase with only its spoken words, if its times are in order."""
    start, end, text = phrase
    if end < start:
        raise EventcapError(
            f"{where} ends at {end:g} seconds, before its start at {start:g}. Correct its times"
        )
    return start, end, spoken_words(text)
