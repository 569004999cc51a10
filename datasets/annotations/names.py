"""What a file's name says: which video it describes, in which language, and what kind of file it is."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.refusals import refuse
from eventcap.datasets.ids import VIDEO_EXTENSIONS

SUBTITLE_SUFFIXES = (".vtt", ".srt", ".ass", ".ssa", ".sbv")

# What may follow the video's name: its sound file's suffix, a language, and a word such as Zoom's.
_ENDINGS = re.compile(
    r"(?P<video>.+?)(\.(wav|mp3|m4a|flac|ogg|opus))?"
    r"(\.(?!cc$|sdh$)(?P<language>[a-z]{2,3}([-_][\w-]+)?))?(\.(transcript|cc|sdh))?",
    re.IGNORECASE | re.DOTALL,
)
# Thousands of three-letter words are some language's code, so only these count beside the two-letter ones.
_OTHER_LANGUAGES = ("fil", "yue", "cmn", "ceb", "haw", "und", "jp", "cn")

_KINDS_NOT_READ = {
    "compressed, or an archive. Unpack it first": ".gz .bz2 .xz .zst .zip .7z .rar .tar .tgz",
    "a workbook of a kind that is not read. Save it as .xlsx or CSV": ".xls .xlsb .ods .numbers",
    "a document. Save its table as CSV, or its lines as plain text": ".doc .docx .odt .pdf .rtf .html",
    "a pickle, which is not read since loading one can run any code. Save it as JSON": ".pkl .pickle .p",
    "an HDF5 file, which is read only for features. Give it with --features": ".h5 .hdf5 .hdf",
    "a file of arrays, which is read only for features": ".npy .npz .pt .pth .safetensors .mat",
    "a database or an Arrow file. Save the table as Parquet or CSV": ".arrow .feather .db .sqlite .sqlite3",
    "XML, which is not read. Export it as a table, or as SRT": ".xml .eaf .ttml .dfxp .srv1 .srv2 .srv3",
    "YAML, which is read only as a --layout. Save it as JSON": ".yaml .yml",
    "in a subtitle format that is not read. Convert it to SRT": ".lrc .smi .sami .sub .sup .scc .stl",
    "a live stream's chat, not its speech. Give the subtitles beside it": ".live_chat.json",
    "a sound file. Transcribe its video with `eventcap extract --speech`": ".wav .mp3 .m4a .flac .ogg .opus",
    "a video. Give it to `eventcap extract` or `eventcap caption`": " ".join(VIDEO_EXTENSIONS),
}


class SubtitleName(NamedTuple):
    video: str
    language: str  # as it is written, or "" if the name has none


def split_language(stem: str) -> SubtitleName:
    """Split a name without its suffix: `talk.en-US` is `talk` in `en-US`, and `Node.js` stays whole."""
    parts = _ENDINGS.fullmatch(stem)
    if not parts or (parts["language"] and not _language(parts["language"])):
        return SubtitleName(stem, "")
    return SubtitleName(parts["video"], parts["language"] or "")


def choose_language(tags: Iterable[str], source: object) -> str:
    """Which of a video's subtitles to take: those without a tag, the English ones, or yt-dlp's `-orig`."""

    def rank(tag: str) -> tuple[bool, ...]:
        return bool(tag), _language(tag) != "en", not tag.endswith("-orig")

    ranked = sorted(sorted(tags), key=rank)
    if all(rank(ranked[0])) and len({_language(tag) or tag for tag in ranked}) > 1:
        refuse(
            "several-languages",
            f"{source} has subtitles in {name_some(ranked)} but not in English, so the first is a guess.",
            "Keep only the language that you want.",
        )
    return ranked[0]


@contextmanager
def refused_by_kind(path: Path) -> Iterator[None]:
    """If a file cannot be parsed and its suffix is of a kind that is never read, give that as the cause."""
    try:
        yield
    except EventcapError:
        for kind, suffixes in _KINDS_NOT_READ.items():
            if path.name.lower().endswith(tuple(suffixes.split())) and path.exists():
                raise EventcapError(f"{path} is {kind}.") from None
        raise


@cache
def _language(tag: str) -> str | None:
    """The language of a tag such as en-US, eng or en-orig, or None if it names none."""
    import langcodes  # slow to import, and seldom needed

    code = re.split("[-_]", tag)[0].lower()
    if code in _OTHER_LANGUAGES:
        return code
    language = langcodes.Language.get(code).language if langcodes.tag_is_valid(code) else None
    return language if language and (len(language) == 2 or language in _OTHER_LANGUAGES) else None
