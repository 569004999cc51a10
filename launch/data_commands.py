"""The commands that make and examine shards."""

import json as json_module
from pathlib import Path

import yaml

import eventcap


def prepare(
    annotations: list[Path],
    /,
    *,
    features: list[Path],
    out: Path,
    split: str | None = None,
    feature_space: str = "unnamed",
    skip_missing: bool = False,
    videos_per_shard: int = 1000,
) -> None:
    """Turn annotations and features into WebDataset shards.

    Args:
        annotations: ActivityNet or MSR-VTT files. Those about the same videos become several references.
        features: HDF5 files, or folders of .npy files. Several are joined along the width.
        out: The folder for the shards.
        split: Which split of an MSR-VTT file to take.
        feature_space: A name for the features' extractor. A model refuses features of another name.
        skip_missing: Leave out the videos that have no features, and record them.
        videos_per_shard: The most videos in one shard.
    """
    eventcap.prepare(
        annotations,
        features=features,
        out=out,
        split=split,
        feature_space=feature_space,
        skip_missing=skip_missing,
        videos_per_shard=videos_per_shard,
    )


def inspect(path: Path, /, *, json: bool = False) -> None:
    """Describe shards or a model.

    Args:
        path: A folder of shards, a model folder or a run folder.
        json: Print JSON.
    """
    facts = eventcap.inspect(path)
    print(
        json_module.dumps(facts, indent=2)
        if json
        else yaml.safe_dump(facts, sort_keys=False, allow_unicode=True).strip()
    )
