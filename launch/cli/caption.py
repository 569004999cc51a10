"""`eventcap caption`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from tyro.conf import Positional

import eventcap
from eventcap.launch.cli.shared import (
    Accept,
    ClusterFlags,
    DecodingFlags,
    Flat,
    Group,
    Layout,
    SpeechFlags,
    keywords,
)


@dataclass(frozen=True, kw_only=True)
class CaptionFlags:
    inputs: Annotated[Positional[list[str]], tyro.conf.arg(metavar="[MODEL] VIDEO...")]
    """Video files or folders of them, or for a trained model also feature files (.h5, .hdf5 or .npy).
    A trained model comes first: its folder, its run folder, or an address such as models:/NAME@champion."""
    out: Path
    """The folder to write to. Videos that it holds already are skipped, so the same command resumes."""
    describer: str | None = None
    """The vision-language model that describes the events, or for an adapted run a copy of its own.
    It is a name on huggingface.co, or a folder. The default is SmolVLM2-500M, a 2 GB download.
    With --server, it is the server's name for the model."""
    server: Annotated[str | None, tyro.conf.arg(metavar="URL")] = None
    """Send the pictures to this OpenAI-compatible server, such as http://localhost:8000/v1.
    A key is read from OPENAI_API_KEY."""
    concurrency: int | None = None
    """How many requests the server gets at once. The default is 16."""
    prompt: Annotated[str | None, tyro.conf.arg(metavar="TEXT")] = None
    """Without a model, what to ask about each event, such as "What is the slide's title?"."""
    language: Annotated[str | None, tyro.conf.arg(metavar="CODE")] = None
    """Without a model, the language of the captions and chapter titles, such as de."""
    detail: float | None = None
    """How finely a describer cuts: 2 gives more and shorter events than 1, and 0.5 fewer."""
    transcripts: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="PATH...")] = ()
    """Timed transcripts that you have, such as subtitles or Whisper's JSON: files named after their videos,
    or folders of them. With --speech, Whisper transcribes only the other videos."""
    embedder: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The name or folder of the sentence-transformers model that compares captions and topics of speech.
    The default is paraphrase-multilingual-MiniLM-L12-v2 (471 MB), or for our captions all-MiniLM-L6-v2."""
    span: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="START END")] = None
    """Describe these seconds of each video, instead of detecting events."""
    clip: bool = False
    """The videos are trimmed: describe each as one event."""
    references: tuple[Path, ...] = ()
    """Annotation files, whose events the report shows beside the model's."""
    given_events: bool = False
    """Describe the spans of --references, instead of detecting events."""
    corrections: Path | None = None
    """A file that the report downloaded. It rewrites those videos' captions, subtitles and chapters for good.
    To do only that, or to take in edits to captions.json, name no video."""
    split: str | None = None
    """The split to take from references that have several, or else from --corrections."""
    layout: Layout = None
    duration: float | None = None
    """The seconds that each video of a feature file lasts, where the file does not say."""
    backbone: str | None = None
    """A copy of the model's backbone, or for a describer, of facebook/dinov2-small, which finds scenes."""
    overwrite: bool = False
    """Replace edited subtitles in --out, and other tools' files, keeping copies. Corrections stay."""
    accept: Accept = ()
    speech: Group[SpeechFlags]
    decoding: Group[DecodingFlags]
    cluster: Group[ClusterFlags]


def caption(flags: Flat[CaptionFlags]) -> None:
    """Caption videos, with or without a trained model, into JSON, subtitles, chapters and a report."""
    from eventcap.inference.inputs import split_model  # imported late, since --help needs no video library

    options = keywords(flags)
    eventcap.caption(*split_model(options.pop("inputs")), **options)
