"""`inspect`: what a folder of shards or a model folder holds."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from eventcap.core.console import say, track
from eventcap.core.distributed.parts import require_all_parts
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import read_json
from eventcap.core.locations import Location
from eventcap.core.store.addresses import is_address
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.types import AnyPath
from eventcap.datasets.shards.manifest import MANIFEST_FILE, read_manifest
from eventcap.datasets.shards.read import Shards, open_folder
from eventcap.datasets.shards.storage import DamagedFile, Folder


def inspect(path: AnyPath, *, verify: bool = False) -> dict[str, Any]:
    """Describe shards, on disk or at a URL, or a model, in values that JSON can hold.

    With `verify`, every byte of the shards is checked first.
    """
    if not is_address(path) and (Location(path).is_url or (Path(path) / MANIFEST_FILE).exists()):
        if verify:
            _verify_files(open_folder(path))
        shards = Shards([path])  # opening them finds a missing or truncated shard
        if verify:
            shards.verify_manifest()
            say(f"Every file of {shards.label} matches its checksum, and the manifest matches the content.")
        return _describe_shards(shards)
    require_all_parts(Path(path))
    if not is_address(path) and not Path(path).exists():
        raise EventcapError(f"{path} does not exist.")
    if verify:
        raise EventcapError(f"--verify is for shards, and {path} has no {MANIFEST_FILE}.")
    return _describe_model(Path(path))


def _verify_files(folder: Folder) -> None:
    files, faults = read_manifest(folder).files, {}
    for file in track(files, "verify", len(files)):
        try:
            folder.check_size(file)
            folder.check_content(file)
        except DamagedFile as fault:
            faults[file.name] = fault
    if faults:
        first, *others = faults
        also = f" Also damaged: {name_some(others, 50)}." if others else ""
        raise EventcapError(f"{faults[first]}{also}")


def _describe_shards(shards: Shards) -> dict[str, Any]:
    [manifest] = shards.manifests
    extraction = manifest.feature_space.extraction
    return {
        "kind": "shards",
        "format_version": manifest.format_version,
        "videos": manifest.videos,
        "clips": int(shards.entries.clip.sum()),
        "model_labelled": shards.drafts,
        "with_speech": manifest.repairs.get("videos_with_speech", 0),
        "with_pictures": manifest.repairs.get("videos_with_pictures", 0),
        "events": manifest.events,
        "captions": manifest.captions,
        "feature_space": manifest.feature_space.name,
        "feature_width": manifest.feature_space.width,
        "extraction": asdict(extraction) if extraction else None,
        "references": manifest.references,
        "shards": len(manifest.shards),
        "bytes": sum(file.size for file in manifest.files),
        "checksum": shards.checksum,
        "repairs": manifest.repairs,
        "skipped": manifest.skipped,
    }


def _describe_model(path: Path) -> dict[str, Any]:
    from eventcap.models.folder import find_model, load_model
    from eventcap.models.stored import look_up

    origin: dict[str, Any] = {}
    if is_address(path):
        stored = look_up(path)
        path = stored.folder()
        origin = {"address": str(stored.address), "run": stored.run_id, "tags": stored.public_tags}
    try:
        folder = find_model(path)
    except EventcapError:
        raise EventcapError(
            f"{path} holds neither shards ({MANIFEST_FILE}) nor a model (config.json)."
        ) from None
    model = load_model(folder)
    return {
        "kind": "model",
        "format_version": read_json(folder / CONFIG_FILE)["format_version"],
        "method": model.method,
        "feature_space": model.feature_spaces[0].name,
        "feature_width": model.feature_spaces[0].width,
        **model.describe(),
        **origin,
    }
