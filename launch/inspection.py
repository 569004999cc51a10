"""`inspect`: what a folder of shards or a model folder holds."""

from pathlib import Path
from typing import Any

from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath
from eventcap.datasets.manifest import MANIFEST_FILE, read_manifest
from eventcap.datasets.shards import Shards


def inspect(path: AnyPath) -> dict[str, Any]:
    """Describe shards or a model, in values that JSON can hold."""
    path = Path(path)
    if (path / MANIFEST_FILE).exists():
        return _describe_shards(path)
    if not path.exists():
        raise EventcapError(f"{path} does not exist.")
    return _describe_model(path)


def _describe_shards(path: Path) -> dict[str, Any]:
    manifest = read_manifest(path)
    return {
        "kind": "shards",
        "format_version": manifest.format_version,
        "videos": manifest.videos,
        "events": manifest.events,
        "captions": manifest.captions,
        "feature_space": manifest.feature_space.name,
        "feature_width": manifest.feature_space.width,
        "references": manifest.references,
        "shards": len(manifest.shards),
        "bytes": sum(shard.size for shard in manifest.shards),
        "checksum": Shards([path]).checksum,  # opening them also finds a missing or truncated shard
        "repairs": manifest.repairs,
        "skipped": manifest.skipped,
    }


def _describe_model(path: Path) -> dict[str, Any]:
    from eventcap.models.folder import find_model, load_model, read_model_config  # torch is slow to import

    try:
        folder = find_model(path)
    except EventcapError:
        raise EventcapError(
            f"{path} holds neither shards ({MANIFEST_FILE}) nor a model (config.json)."
        ) from None
    model = load_model(folder)
    return {
        "kind": "model",
        "format_version": read_model_config(folder).format_version,
        "preset": model.preset,
        "feature_space": model.feature_space.name,
        "feature_width": model.feature_space.width,
        "networks": {
            role: {
                "parameters": sum(weight.numel() for weight in network.module.parameters()),
                "vocabulary": len(network.vocabulary),
                "settings": network.module.settings.model_dump(),
            }
            for role, network in model.networks.items()
        },
    }
