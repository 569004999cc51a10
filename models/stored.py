"""Looking up a model's address in an MLflow store, and downloading the model to a local cache.

A cached copy is named by its checksum, so it cannot go stale when an alias moves or a run trains further.
"""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import cache_folder
from eventcap.core.outputs import new_folder
from eventcap.core.store.addresses import RUN_ARTIFACT, Address, RunAddress, VersionAddress, parse_address
from eventcap.core.store.client import Store, find_run, if_exists
from eventcap.core.store.contents import content_checksum, model_files
from eventcap.core.types import AnyPath

CHECKSUM_TAG = "model_checksum"  # tags a version, and a run once its model is fully uploaded
# The model folder's name among a pyfunc model's artifacts. Registered versions import it from this module.
PYFUNC_ARTIFACT = "model"


@dataclass(frozen=True)
class StoredModel:
    store: Store
    address: Address  # an alias is resolved to its fixed version
    run_id: str | None
    source: str  # the URI of the version's pyfunc model, or of the run's artifacts
    tags: dict[str, str]

    @property
    def checksum(self) -> str:
        return self.tags[CHECKSUM_TAG]

    @property
    def public_tags(self) -> dict[str, str]:
        return {name: value for name, value in sorted(self.tags.items()) if not name.startswith("mlflow.")}

    def folder(self) -> Path:
        """The model's folder in the cache. It is verified at every use, as /tmp cleaners delete files."""
        cache = cache_folder()
        copy = cache / "models" / self.checksum
        try:
            cache.mkdir(mode=0o700, exist_ok=True)
            if hasattr(os, "getuid") and cache.lstat().st_uid != os.getuid():
                raise PermissionError(None, "another user owns it")
            with FileLock(f"{copy}.lock"):  # one rank downloads, and the others wait for it
                if content_checksum(copy) != self.checksum:
                    with new_folder(copy) as staging:
                        self._download(staging)
        except OSError as error:
            raise EventcapError(
                f"Cannot keep {self.address} in {cache}: {error.strerror}. Point TMPDIR at another disk."
            ) from None
        return copy

    def download(self, artifact: str, into: Path) -> Path:
        from mlflow.artifacts import download_artifacts

        uri, tracking_uri = f"{self.source}/{artifact}", self.store.tracking_uri
        with self.store.explained(f"download {self.address}"):
            return Path(download_artifacts(uri, dst_path=str(into), tracking_uri=tracking_uri))

    def _download(self, staging: Path) -> None:
        artifact = RUN_ARTIFACT if isinstance(self.address, RunAddress) else f"artifacts/{PYFUNC_ARTIFACT}"
        for file in model_files(self.download(artifact, staging / "download")):
            file.rename(staging / file.name)
        shutil.rmtree(staging / "download")
        if content_checksum(staging) != self.checksum:
            raise EventcapError(
                f"The files of {self.address} in {self.store.label} are missing or altered. "
                "Put the store's artifacts back, or use the model's run folder."
            )


def look_up(model: AnyPath) -> StoredModel:
    address, store = parse_address(model), Store.find()
    only_registry = os.environ.get("MLFLOW_REGISTRY_URI") and not os.environ.get("MLFLOW_TRACKING_URI")
    if only_registry and isinstance(address, VersionAddress):
        store = Store(store.registry_uri, store.registry_uri)  # a version needs no default store beside it
    with store.explained(f"look up {address}"):
        client = store.open()
        if isinstance(address, RunAddress):
            return _of_run(store, client, address)
        return _of_version(store, client, address)


def _of_run(store: Store, client: Any, address: RunAddress) -> StoredModel:
    if (run := find_run(client, address.run_id)) is None:
        raise EventcapError(
            f"The MLflow store {store.label} has no run {address.run_id}. "
            "A run folder's mlflow.json has its id, and MLFLOW_TRACKING_URI names the store."
        )
    if not _has_checksum(run.data.tags):
        raise EventcapError(
            f"The run {address.run_id} holds no eventcap model. A training run gets one when it finishes: "
            "run its command again, or give its run folder."
        )
    return StoredModel(store, address, address.run_id, run.info.artifact_uri, run.data.tags)


def _of_version(store: Store, client: Any, address: VersionAddress) -> StoredModel:
    name = address.name
    if (registered := if_exists(client.get_registered_model, name)) is None:
        known = name_some(each.name for each in client.search_registered_models()) or "none"
        raise EventcapError(
            f"The MLflow store {store.label} has no model named {name}. It has {known}. "
            "`eventcap register` adds one, and MLFLOW_TRACKING_URI names the store."
        )
    if address.alias and address.alias not in registered.aliases:
        raise EventcapError(
            f"The model {name} has no alias {address.alias}. It has {name_some(registered.aliases) or 'none'}"
            f". To set it: eventcap register models:/{name}/VERSION --name {name} --alias {address.alias}"
        )
    latest = max((int(each.version) for each in registered.latest_versions or ()), default=None)
    if latest is None:
        raise EventcapError(f"The model {name} has no versions. `eventcap register` adds one.")
    number = int(registered.aliases[address.alias]) if address.alias else address.version or latest
    if (version := if_exists(client.get_model_version, name, str(number))) is None:
        raise EventcapError(f"The model {name} has no version {number}. Its latest is {latest}.")
    fixed = VersionAddress(name, number)
    if not _has_checksum(version.tags):
        raise EventcapError(f"{fixed} is not an eventcap model: `eventcap register` did not make it.")
    source = client.get_model_version_download_uri(name, str(number))
    return StoredModel(store, fixed, version.run_id or None, source, version.tags)


def _has_checksum(tags: dict[str, str]) -> bool:
    """Whether the tags hold a valid checksum. The check is strict, since the value names a cache folder."""
    return bool(re.fullmatch("[0-9a-f]{64}", tags.get(CHECKSUM_TAG, "")))
