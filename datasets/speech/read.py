"""Reading timed transcripts: JSON, subtitles, tables, or `extract`'s file."""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import parse_json, read_bytes, read_text
from eventcap.core.outputs import was_published
from eventcap.core.types import Event, Prediction
from eventcap.datasets.annotations.cues import SUBTITLED_VIDEOS, has_cues, read_cues, read_subtitle_track
from eventcap.datasets.annotations.names import (
    SUBTITLE_SUFFIXES,
    choose_language,
    refused_by_kind,
    split_language,
)
from eventcap.datasets.annotations.read import Request, read_content
from eventcap.datasets.annotations.sources import JSON_LINES, naming
from eventcap.datasets.annotations.times import read_seconds
from eventcap.datasets.features.files import scan_hdf5
from eventcap.datasets.features.write import Transcript, is_extracted
from eventcap.datasets.files import visible_files
from eventcap.datasets.ids import match_ids
from eventcap.datasets.speech.cleaning import cleaned
from eventcap.datasets.speech.phrases import Speech, StoredPhrase, as_speech, as_stored

# Whisper writes each transcript in several formats. Of files with one name, the first kind here wins.
_SUFFIXES = (".json", ".json3", *SUBTITLE_SUFFIXES, ".tsv")
_TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".xlsx", ".parquet")
_NO_TRANSCRIPT = (".info.json", ".live_chat.json")  # yt-dlp saves these beside the subtitles
_OURS = ".transcript"  # `caption` writes ID.transcript.vtt
_ID_IN_BRACKETS = re.compile(r".*\[([^\[\]/]+)\]")  # yt-dlp names a file "Title [id]"
# The key of the phrases in the JSON of Whisper, transformers' pipeline, whisper.cpp and YouTube (json3).
_PHRASE_LISTS = ("segments", "chunks", "transcription", "events")
_LAYOUTS = 'Give {"VIDEO": [{"start": 1.5, "end": 4, "text": "..."}]}, Whisper\'s JSON or TSV, or subtitles'
_SECONDS_A_WORD = 0.4  # of a phrase whose end Whisper did not predict
_ROUNDING = 2.0  # seconds by which a transcript's clock may differ from its video's
_UNNAMED = "/"  # the id of a video that its file does not name, until the file's own name replaces it


class _Source(NamedTuple):
    name: str  # the video's id in the file, or else the file's whole name without its suffix
    file: Path
    read: Callable[[], Speech]


class Transcripts:
    """The speech of many videos, by id. Opening checks it all, and keeps only many-video files in memory."""

    def __init__(self, paths: Sequence[Path], files: ExitStack, flag: str = "--speech") -> None:
        """`files` keeps the HDF5 files among `paths` open. `flag` is the option that named the paths."""
        self._flag = flag
        self.transcriber: str | None = None  # the Whisper model, if `extract` wrote the transcripts
        self.digest = hashlib.sha256()
        self._sources: dict[str, dict[str, _Source]] = {}  # by video, and then by language
        self._loops: dict[str, int] = {}
        for path in paths:
            if is_extracted(path):
                self._add_extracted(path, files)
            else:
                for file, name in _files_in(path, flag) if path.is_dir() else [(path, Path(path.name))]:
                    self._add_file(file, name.with_suffix("").as_posix().removesuffix(_OURS))
        if self._loops:
            say(
                f"Left out {counted(sum(self._loops.values()), 'phrase')} in which the transcriber was stuck "
                f"on one line, from {name_some(self._loops)}."
            )

    @property
    def ids(self) -> list[str]:
        return list(self._sources)

    @property
    def files(self) -> set[Path]:
        return {source.file for sources in self._sources.values() for source in sources.values()}

    def match(self, video_ids: Collection[str], required: bool) -> dict[str, str]:
        """The id of each video's transcript. If they are `required`, it is a mistake that none fits."""
        self.name_after(video_ids)
        matches = match_ids(video_ids, self.ids)
        if required and not matches:
            held = f"those of {name_some(self.ids, 3)}" if self.ids else "none"
            raise EventcapError(
                f"{self._flag} has no transcript of {name_some(video_ids, 3)}: it has {held}. "
                "Name each transcript after its video, or run `eventcap extract --speech`."
            )
        if matches and (lacking := [name for name in video_ids if name not in matches]):
            share = f"{len(lacking):,} of {counted(len(video_ids), 'video')}"
            spare = sorted(set(self.ids) - set(matches.values()))
            hint = f" These transcripts match no video: {name_some(spare)}." if spare else ""
            say(f"There is no transcript for {share}: {name_some(lacking)}.{hint}")
        return matches

    def name_after(self, video_ids: Collection[str]) -> None:
        """Settle what the files' names mean, now that the videos are known.

        `tour.uk.srt` is Ukrainian for `tour`, unless a video is called `tour.uk`. `Title [id].srt` is for the
        video `id`, unless a video is called `Title [id]`.
        """
        shortened = {
            source.name: (video, language)
            for video, sources in self._sources.items()
            for language, source in sources.items()
            if source.name != video and language
        }
        for name in match_ids(video_ids, shortened).values():
            self._move(*shortened[name], name, "")
        if titled := [video for video in self._sources if _ID_IN_BRACKETS.fullmatch(video)]:
            taken = set(match_ids(video_ids, titled).values())
            bare = {video: _ID_IN_BRACKETS.sub(r"\1", video) for video in titled if video not in taken}
            wanted = set(match_ids(video_ids, bare.values()).values())
            for video in (video for video in bare if bare[video] in wanted):
                for language in list(self._sources[video]):
                    self._move(video, language, bare[video], language)

    def read(self, video_id: str) -> Speech:
        sources = self._sources[video_id]
        language = choose_language(sources, f"Video {video_id}")
        self._sources[video_id] = {language: sources[language]}  # so that an accepted choice warns only once
        return sources[language].read()

    def _add_file(self, file: Path, stem: str) -> None:
        for video_id, phrases in _read_file(file).items():
            speech, loops = cleaned(phrases)
            if video_id == _UNNAMED:
                source = _Source(stem, file, lambda: cleaned(_read_file(file)[_UNNAMED])[0])
                self._add(*split_language(stem), source, speech)
            else:
                self._add(video_id, "", source := _Source(video_id, file, speech.copy), speech)
            if loops:
                self._loops[source.name] = loops

    def _add_extracted(self, path: Path, files: ExitStack) -> None:
        file, video_ids, _ = scan_hdf5(path, files)

        def transcript(video_id: str) -> Transcript:
            return Transcript.parse(parse_json(file[video_id].attrs["speech"], path), path)

        def read(video_id: str) -> Speech:
            return as_speech(transcript(video_id).phrases)

        for video_id in video_ids:
            if "speech" in file[video_id].attrs:
                self.transcriber = self.transcriber or transcript(video_id).transcriber
                self._add(video_id, "", _Source(video_id, path, partial(read, video_id)), read(video_id))

    def _add(self, video_id: str, language: str, source: _Source, speech: Speech) -> None:
        self._place(video_id, language, source)
        self.digest.update(ascii((video_id, as_stored(speech))).encode())

    def _move(self, video_id: str, language: str, new_id: str, new_language: str) -> None:
        self._place(new_id, new_language, self._sources[video_id].pop(language))
        if not self._sources[video_id]:
            del self._sources[video_id]

    def _place(self, video_id: str, language: str, source: _Source) -> None:
        if (other := self._sources.setdefault(video_id, {}).setdefault(language, source)) is not source:
            raise EventcapError(
                f"{other.file} and {source.file} both hold the speech of {video_id}. "
                f"Give {self._flag} one of them."
            )


def within(speech: Speech, video_id: str, duration: float, flag: str = "--speech") -> list[Prediction]:
    """The phrases that start before the video ends. If most do not, the transcript is not this video's."""
    if 2 * sum(phrase.start > duration + _ROUNDING for phrase in speech) > max(len(speech), 2):
        raise EventcapError(
            f"The speech of video {video_id} runs to {speech[-1].end:g} s, far past its {duration:g} s. "
            f"Give {flag} its times in seconds, from the start of this video."
        )
    return [phrase for phrase in speech if phrase.start < duration]


def _files_in(folder: Path, flag: str) -> Iterator[tuple[Path, Path]]:
    """Each transcript in a folder, with its path from there. Other files may lie beside them.

    So may the output of `caption`, whose copies of transcripts count only where there are no others.
    """
    chosen: dict[Path, Path] = {}
    copies: dict[Path, Path] = {}
    for name, file in visible_files(folder).items():
        suffix = file.suffix.lower()
        if suffix in _SUFFIXES and was_published(file):
            copies |= {name: name} if name.stem.endswith(_OURS) else {}
        elif suffix in _SUFFIXES and not file.name.endswith(_NO_TRANSCRIPT) and not _is_other_table(file):
            rival = chosen.setdefault(stem := name.with_suffix(""), name)
            chosen[stem] = min(rival, name, key=lambda each: _SUFFIXES.index(each.suffix.lower()))
    if not (chosen := chosen or copies):
        raise EventcapError(f"{flag} {folder} holds no {', '.join(_SUFFIXES)} files.")
    return ((folder / name, name) for name in chosen.values())


def _is_other_table(file: Path) -> bool:
    """Whether a .tsv lacks Whisper's header, and so may well hold annotations."""
    return file.suffix.lower() == ".tsv" and not re.match(r"start\tend\ttext$", read_text(file), re.MULTILINE)


def _read_file(file: Path) -> dict[str, list[StoredPhrase]]:
    """The phrases in a file, by video id."""
    suffix = file.suffix.lower()
    if suffix in SUBTITLED_VIDEOS and file.is_file():
        with naming(file):
            return {_UNNAMED: _as_phrases(read_subtitle_track(file))}
    if suffix in _TABLE_SUFFIXES:
        return _read_table(file)
    with refused_by_kind(file):
        if JSON_LINES.match(text := read_text(file)):
            return _read_table(file)
        is_json = suffix.startswith(".json") or (text.lstrip().startswith(("{", "[")) and not has_cues(text))
        content = parse_json(text, file) if is_json else None
        with naming(file):
            if _phrase_list(content) is not None:
                return {_UNNAMED: _json_phrases(content, "")}
            if isinstance(content, dict) and content:
                return {name: _json_phrases(each, f" of video {name}") for name, each in content.items()}
            if is_json or (text.strip() and not has_cues(text)):
                raise EventcapError(f"it holds no timed phrases. {_LAYOUTS}")
            return {_UNNAMED: _as_phrases(read_cues(text))}


def _read_table(file: Path) -> dict[str, list[StoredPhrase]]:
    """A table is read as annotations are. As with predictions, its rows are not limited in number."""
    videos = read_content(read_bytes(file), str(file), _UNNAMED, Request(predictions=True))
    events = [event for video in videos for event in video.events]
    with naming(file):
        if videos and (not events or not all(event.captions and event.end < math.inf for event in events)):
            raise EventcapError(f"each row should have a start, an end and a text. {_LAYOUTS}")
        # Whisper's TSV has milliseconds, and no unit. Assume them if a letter would take over 10 seconds.
        is_whole = all(time.is_integer() for event in events for time in (event.start, event.end))
        letters = sum(len(event.captions[0]) for event in events)
        unit = 1000 if is_whole and sum(event.end - event.start for event in events) > 10 * letters else 1
        return {video.id: _as_phrases(video.events, unit) for video in videos} or {_UNNAMED: []}


def _as_phrases(events: Iterable[Event], unit: int = 1) -> list[StoredPhrase]:
    phrases = ((event.start / unit, event.end / unit, " ".join(event.captions)) for event in events)
    return [_in_order(phrase, f"the phrase {phrase[2]!r:.40}") for phrase in phrases]


def read_phrases(transcript: Any, of_video: str) -> list[Prediction]:
    """One video's speech from parsed JSON. `of_video` says whose it is in messages, as " of video a" does."""
    return cleaned(_json_phrases(transcript, of_video))[0]


def _json_phrases(transcript: Any, of_video: str) -> list[StoredPhrase]:
    if (phrases := [] if transcript is None else _phrase_list(transcript)) is None:
        raise EventcapError(
            f"the speech{of_video} is not a list of timed phrases, but {transcript!r:.60}. {_LAYOUTS}"
        )
    return [_read_phrase(each, f"phrase {n}{of_video}") for n, each in enumerate(phrases, 1)]


def _phrase_list(transcript: Any) -> list[Any] | None:
    match transcript:
        case list():
            return transcript
        case {"start": [*starts], "end": [*ends], "text": [*texts]}:  # HowTo100M
            return list(zip_longest(starts, ends, texts))
        case {"segments": dict(numbered)} if all(map(str.isdigit, numbered)):  # SoccerNet-Echoes
            return list(numbered.values())
        case dict():
            return next(
                (transcript[key] for key in _PHRASE_LISTS if isinstance(transcript.get(key), list)), None
            )
    return None


def _read_phrase(phrase: Any, where: str) -> StoredPhrase:
    def seconds(value: object, what: str) -> float:
        return read_seconds(value, f"the {what} of {where}")

    match phrase:
        case {"text": str(text), "timestamp": [start, None]}:
            end = seconds(start, "start") + _SECONDS_A_WORD * len(text.split())
        case (
            {"text": str(text), "start": start, "end": end}
            | {"text": str(text), "timestamp": [start, end]}
            | {"text": str(text), "timestamps": {"from": start, "to": end}}
            | [start, end, str(text)]
        ):
            pass
        case {"text": str(text), "start": start, "duration": length}:  # youtube-transcript-api
            end = round(seconds(start, "start") + seconds(length, "duration"), 6)
        case {"tStartMs": first, "segs": [*pieces]} if all(isinstance(each, dict) for each in pieces):
            text = "".join(str(piece.get("utf8", "")) for piece in pieces)
            last = seconds(first, "start") + seconds(phrase.get("dDurationMs", 0), "duration")
            start, end = seconds(first, "start") / 1000, last / 1000
        case {"tStartMs": _} if "segs" not in phrase:  # json3 only opens a window for the text
            start, end, text = 0, 0, ""
        case _:
            raise EventcapError(f"{where} should have a start, an end and a text, and is {phrase!r:.60}")
    return _in_order((seconds(start, "start"), seconds(end, "end"), text), where)


def _in_order(phrase: StoredPhrase, where: str) -> StoredPhrase:
    start, end, _ = phrase
    if end < start:
        raise EventcapError(
            f"{where} ends at {end:g} seconds, before its start at {start:g}. Correct its times"
        )
    return phrase
