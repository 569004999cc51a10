"""The commands that make and examine features and shards."""

import os
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Annotated

import tyro
import yaml
from tyro.conf import Positional

import eventcap
from eventcap.datasets.annotations.read import Format, Language
from eventcap.launch.cli.shared import (
    Accept,
    ClusterFlags,
    Flat,
    Group,
    Layout,
    Precision,
    SpeechFlags,
    keywords,
)


@dataclass(frozen=True, kw_only=True)
class ExtractFlags:
    videos: Annotated[Positional[list[str]], tyro.conf.arg(metavar="VIDEO...")]
    """Files or folders of mp4, mkv, webm, avi, mov and gif, or a .txt file that lists paths.
    Also WebDataset tars by path, URL or brace pattern, such as 'videos/{00000..00099}.tar'."""
    out: Path
    """The HDF5 file. Videos that it holds already are skipped, so the same command resumes."""
    backbone: str = "google/siglip-base-patch16-224"
    """An image model's name on the Hugging Face hub, its folder, or builtin, which has no weights."""
    frame_rate: float = 2.0
    """Rows of features for each second of video."""
    batch_size: int = 32
    """Frames that go through the backbone together. A CPU takes at most 8."""
    precision: Precision = "auto"
    overwrite: bool = False
    """Replace a file at --out that is another tool's, or holds another backbone's features."""
    accept: Accept = ()
    speech: Group[SpeechFlags]
    cluster: Group[ClusterFlags]


def extract(flags: Flat[ExtractFlags]) -> None:
    """Turn video files into features, with a pretrained image model."""
    # torch's idle threads would spin on the cores that the decoder needs. torch reads this as it is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    eventcap.extract(**keywords(flags))


@dataclass(frozen=True, kw_only=True)
class PrepareFlags:
    annotations: Annotated[Positional[tuple[str, ...]], tyro.conf.arg(metavar="ANNOTATIONS...")] = ()
    """JSON, JSON Lines, CSV, .xlsx, Parquet, subtitles, or a folder of them.
    Those about the same videos become several references.
    Without any, the text that came with the features is used."""
    features: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH...")] = ()
    """HDF5 or .npz files, folders of .npy, .npz, .pt or .pth files, or WebDataset tars of .npy.
    Tars can be URLs or brace patterns. Several kinds of features are joined along the width."""
    speech: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH...")] = ()
    """Timed transcripts, as JSON, TSV or subtitles, or folders of them. They make --features optional.
    By default, the speech that `extract --speech` stored with the features."""
    videos: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="PATH...")] = ()
    """Video files or folders of them, in place of --features. The shards then hold pictures, for `adapt`."""
    backbone: str | None = None
    """With --videos, a copy of facebook/dinov2-small, which finds their scenes."""
    out: Path
    """The folder for the shards."""
    split: str | None = None
    """The split to take: its name, or a file that lists its videos."""
    format: Format | None = None
    """The annotations' format. By default it is detected from the content."""
    language: Language | None = None
    """Which of VATEX's captions to take. By default, the English ones if there are any."""
    layout: Layout = None
    feature_space: str | None = None
    """A name for the features' extractor. A model refuses features of another name."""
    skip_missing: bool = False
    """Leave out the videos that have no features, and record them."""
    videos_per_shard: int = 1000
    """The most videos in one shard."""
    append: bool = False
    """Add the videos to the shards in --out, and leave those shards as they are."""
    overwrite: bool = False
    """Use a folder that holds other files. Those that share a name with a shard are replaced."""
    accept: Accept = ()
    cluster: Group[ClusterFlags]


def prepare(flags: Flat[PrepareFlags]) -> None:
    """Turn annotations, features and speech into WebDataset shards."""
    eventcap.prepare(**keywords(flags))


def inspect(path: str, /, *, verify: bool = False, json: bool = False) -> None:
    """Describe shards or a model.

    Args:
        path: A folder of shards or its URL, a model folder, a run folder or a model's address.
        verify: Read every byte of the shards, and name those that are truncated or altered.
        json: Print JSON.
    """
    facts = eventcap.inspect(path, verify=verify)
    text = dumps(facts, indent=2) if json else yaml.safe_dump(facts, sort_keys=False, allow_unicode=True)
    print(text.strip())
