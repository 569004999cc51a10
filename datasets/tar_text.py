"""The labels that lie beside a video in a tar: its .txt, its subtitles, and video2dataset's .json."""

import html
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import inf
from typing import Any

from eventcap.core.errors import EventcapError
from eventcap.core.files import decode, parse_json
from eventcap.core.settings import Settings
from eventcap.core.types import Event
from eventcap.datasets.annotations.cues import has_cues
from eventcap.datasets.annotations.names import SUBTITLE_SUFFIXES, choose_language, split_language
from eventcap.datasets.annotations.read import read_content, read_videos
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.times import read_seconds
from eventcap.datasets.speech.phrases import StoredPhrase

_STARTS_WITH_TIME = re.compile(r"\d+:\d\d|[\d.]+\t[\d.]+\t")  # as chapters and Audacity's labels do
_CAPTION_KEYS = ("caption", "captions", "sentence", "sentences", "events")
_SCROLL = 0.02  # seconds; a shorter cue only marks the end of its line
_LONGEST_LINE = 5.0  # seconds, that such a line is taken to last


class Text(Settings):
    """What a tar says about a video. Times are seconds from the start of the video that the tar holds."""

    events: tuple[tuple[float, float | None, tuple[str, ...]], ...] = ()  # an end may be left open
    captions: tuple[str, ...] = ()
    subtitles: tuple[StoredPhrase, ...] = ()
    duration: float | None = None

    def as_annotations(self, video_id: str, measured: float | None = None) -> RawVideo:
        """Timed events win over a clip's captions, and both over subtitles."""
        duration = measured or self.duration
        if self.events:
            events = (Event(start, inf if end is None else end, texts) for start, end, texts in self.events)
            return RawVideo(video_id, duration, tuple(events))
        if self.captions:
            return RawVideo(video_id, duration, captions=self.captions)
        # Subtitles often run past the end, and a clip may carry those of the whole video that it is cut from.
        spans = [(max(start, 0), min(end, duration or end), text) for start, end, text in self.subtitles]
        events = (Event(start, end, (text,)) for start, end, text in spans if start < end)
        return RawVideo(video_id, duration, tuple(events), unannotated=True)


def read_text_files(texts: Mapping[str, bytes], where: str) -> Text:
    """Read a sample's .txt, its .json as video2dataset and Panda-70M write it, and its subtitle files."""
    with _metadata_in(texts.get(".json", b"{}"), where) as metadata:
        labels, duration = _labels(texts.get(".txt", b""), metadata, where), _duration(metadata, where)
        if timed := next((each.events for each in labels if each.events), None):
            events = ((each.start, None if each.end == inf else each.end, each.captions) for each in timed)
            return Text(events=tuple(events), duration=duration)
        captions, cut = next((each.captions for each in labels if each.captions), ()), _cut(metadata, where)
        of_upload = (metadata.get("yt_meta_dict") or {}).get("subtitles")
        if captions and (cut or not of_upload):  # the caption of an uncut upload is only its title
            return Text(captions=captions, duration=duration)
        cues = metadata.get("clip_subtitles") or metadata.get("subtitles") or of_upload or []
        subtitles = _json_subtitles(cues, cut[0] if cut else 0, where) or _subtitle_file(texts, where)
        return Text(captions=() if subtitles else captions, subtitles=tuple(subtitles), duration=duration)


def read_duration(content: bytes, where: str) -> float | None:
    """The duration that a sample's .json gives."""
    with _metadata_in(content, where) as metadata:
        return Text(duration=_duration(metadata, where)).duration


@contextmanager
def _metadata_in(content: bytes, where: str) -> Iterator[dict[str, Any]]:
    """Parse a sample's .json, and blame it if the block finds a value of another type than it expects."""
    metadata = parse_json(decode(content, name := f"The JSON of {where}"), name)
    try:
        yield {"captions": metadata} if isinstance(metadata, list) else metadata
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EventcapError(f"{name} is not laid out as video2dataset's is. See docs/data.md.") from None


def _cut(metadata: dict[str, Any], where: str) -> list[float]:
    """A clip's start and end in the video that it was cut from. Panda-70M writes them as a string."""
    times = re.findall(r"\d[\d:.e-]*", str(metadata.get("clips")))
    return [read_seconds(time, f"A time of {where}") for time in times] if len(times) == 2 else []


def _duration(metadata: dict[str, Any], where: str) -> Any:
    if cut := _cut(metadata, where):  # the other lengths are those of the uncut video
        return cut[1] - cut[0]
    lengths = (
        ((metadata.get("video_metadata") or {}).get("format") or {}).get("duration"),
        metadata.get("duration") if isinstance(metadata.get("duration"), int | float) else None,
        ((metadata.get("yt_meta_dict") or {}).get("info") or {}).get("duration"),
    )
    return next(filter(None, lengths), None)


def _labels(txt: bytes, metadata: dict[str, Any], where: str) -> list[RawVideo]:
    """The labels in the .txt, then those under each key of the JSON, with lists before single texts."""
    plain = decode(txt, name := f"The .txt of {where}").strip()
    lines = tuple(line.strip() for line in plain.split("\n") if line.strip())
    # video2dataset fills the .txt with Python's text of the caption, or of the clip's first subtitle.
    copies = (metadata.get("caption"), (metadata.get("clip_subtitles") or [{}])[0].get("lines"))
    if plain in map(str, filter(None, copies)):
        labels = []
    elif has_cues(plain) or (len(lines) > 1 and all(map(_STARTS_WITH_TIME.match, lines))):
        labels = read_content(txt, name, where)
    else:
        labels = [RawVideo(where, captions=lines)]
    for key in sorted(filter(metadata.get, _CAPTION_KEYS), key=lambda key: isinstance(metadata[key], str)):
        record = {"video": where, key: metadata[key]}
        if "timestamps" in metadata and not isinstance(metadata[key], str):
            record["timestamps"] = metadata["timestamps"]
        labels += read_videos([record])
    return labels


def _json_subtitles(cues: Any, origin: float, where: str) -> list[StoredPhrase]:
    """The cues are timed by the uncut video, in which the clip starts at `origin`. They are moved."""
    if isinstance(cues, dict):
        cues = cues[choose_language(filter(cues.get, cues), where)] if any(cues.values()) else []
    cues = [cue for cue in cues if isinstance(cue, dict)]
    languages = {name for cue in cues if isinstance(cue.get("lines"), dict) for name in cue["lines"]}
    language, subtitles, latest = languages and choose_language(languages, where), [], 0.0
    for cue in cues:
        start, end = (read_seconds(cue[edge], f"A subtitle's time in {where}") for edge in ("start", "end"))
        # Of YouTube's automatic subtitles, video2dataset keeps only the instant at which a line scrolls up.
        if end - start < _SCROLL:
            start = max(latest, end - _LONGEST_LINE)
        latest = end
        lines = cue["lines"] if "lines" in cue else cue["text"]
        if lines := lines.get(language) if isinstance(lines, dict) else lines:
            text = lines if isinstance(lines, str) else " ".join(lines)
            subtitles.append((start - origin, end - origin, html.unescape(text)))
    return subtitles


def _subtitle_file(texts: Mapping[str, bytes], where: str) -> list[StoredPhrase]:
    # An ending such as .en.vtt shows its language only behind some video's name.
    stems = {
        ending: f"a{ending}".rpartition(".")[0] for ending in texts if ending.endswith(SUBTITLE_SUFFIXES)
    }
    endings = {split_language(stem).language: ending for ending, stem in stems.items()}
    if not endings:
        return []
    ending = endings[choose_language(endings, where)]
    videos = read_content(texts[ending], f"The {ending} file of {where}", where)
    return [(each.start, each.end, " ".join(each.captions)) for video in videos for each in video.events]
