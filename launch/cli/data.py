"""The commands that make and examine features and shards."""

import json as json_module
from pathlib import Path
from typing import Annotated, Literal

import tyro
import yaml

import eventcap
from eventcap.core.refusals import Case
from eventcap.datasets.annotations.read import Format, Language

PrecisionFlag = Literal["auto", "float32", "bf16"]
Videos = Annotated[list[Path], tyro.conf.arg(metavar="VIDEO...")]
AcceptFlag = Annotated[
    tuple[Case, ...],
    tyro.conf.arg(metavar="CASE...", help="Go on despite these faults. Each refusal names its case."),
]
PartFlag = Annotated[
    str,
    tyro.conf.arg(
        metavar="I/N",
        help="Do only part I of N, such as 2/8, as a task of a job array. All parts take the same --out. "
        "A launcher's ranks share out the work without this flag.",
    ),
]


def prepare(
    annotations: Annotated[tuple[str, ...], tyro.conf.arg(metavar="ANNOTATIONS...")] = (),
    /,
    *,
    features: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH...")] = (),
    speech: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH...")] = (),
    out: Path,
    split: str | None = None,
    format: Format | None = None,
    language: Language | None = None,
    layout: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None,
    feature_space: str | None = None,
    skip_missing: bool = False,
    videos_per_shard: int = 1000,
    part: PartFlag = "1/1",
    append: bool = False,
    overwrite: bool = False,
    accept: AcceptFlag = (),
) -> None:
    """Turn annotations, features and speech into WebDataset shards.

    Args:
        annotations: JSON, JSON Lines, CSV, .xlsx, Parquet, subtitles, or a folder of them. Those about the
            same videos become several references. Without any, the text that came with the features is used.
        features: HDF5 or .npz files, folders of .npy, .npz, .pt or .pth files, or WebDataset tars of .npy by
            path, URL or brace pattern. Several kinds of features are joined along the width.
        speech: Timed transcripts, as JSON, TSV or subtitles, or folders of them. They make --features
            optional. By default, the speech that `extract --speech` stored with the features.
        out: The folder for the shards.
        split: The split to take: its name, or a file that lists its videos.
        format: The annotations' format. By default it is detected from the content.
        language: Which of VATEX's captions to take. By default, the English ones if there are any.
        layout: A YAML file that says where the ids, times and captions are, for annotations in a layout of
            your own. See docs/data.md.
        feature_space: A name for the features' extractor. A model refuses features of another name.
        skip_missing: Leave out the videos that have no features, and record them.
        videos_per_shard: The most videos in one shard.
        append: Add the videos to the shards in --out, and leave those shards as they are.
        overwrite: Use a folder that holds other files. Those that share a name with a shard are replaced.
    """
    eventcap.prepare(
        annotations,
        features=features,
        speech=speech,
        out=out,
        split=split,
        format=format,
        language=language,
        layout=layout,
        feature_space=feature_space,
        skip_missing=skip_missing,
        videos_per_shard=videos_per_shard,
        part=part,
        append=append,
        overwrite=overwrite,
        accept=accept,
    )


def inspect(path: str, /, *, verify: bool = False, json: bool = False) -> None:
    """Describe shards or a model.

    Args:
        path: A folder of shards or its URL, a model folder, a run folder or a model's address.
        verify: Read every byte of the shards, and name those that are truncated or altered.
        json: Print JSON.
    """
    facts = eventcap.inspect(path, verify=verify)
    print(
        json_module.dumps(facts, indent=2)
        if json
        else yaml.safe_dump(facts, sort_keys=False, allow_unicode=True).strip()
    )
