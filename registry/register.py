"""`register`: from a trained model to a version in the MLflow model registry."""

import re
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError
from eventcap.core.store.addresses import RUN_ARTIFACT, VersionAddress, is_address
from eventcap.core.store.client import Store, find_run, if_exists, read_note
from eventcap.core.store.contents import content_checksum, model_files
from eventcap.core.types import AnyPath
from eventcap.models.describer.model import Describer
from eventcap.models.folder import find_model, load_model, read_config, save_model
from eventcap.models.stored import CHECKSUM_TAG, PYFUNC_ARTIFACT, StoredModel, look_up
from eventcap.registry.package import save_pyfunc
from eventcap.registry.provenance import (
    SETTINGS_FILE,
    TAG_PREFIXES,
    Provenance,
    read_provenance,
    run_folder_of,
)


def register(
    model: AnyPath | None = None,
    name: str = "",
    *,
    describer: AnyPath | None = None,
    alias: str | None = None,
) -> str:
    """Register a model folder, a run folder or an address as `name`. Returns models:/NAME/VERSION.

    In place of `model`, `describer` names an unadapted one, as for `caption`. A model that is already a
    version of that name gets no new version, only the alias.
    """
    check_name(name)
    _check_alias(alias)
    if bool(model) == bool(describer):
        raise EventcapError("Give either a MODEL, or --describer with the name of a pretrained describer.")
    if not model:
        with TemporaryDirectory() as scratch:
            save_model(Describer(str(describer)), folder := Path(scratch, "describer"))
            return register(folder, name, alias=alias)
    stored = look_up(model) if is_address(model) else None
    folder = stored.folder() if stored else find_model(Path(model))
    load_model(folder)  # a damaged model, or another library's, is refused before a store is made
    run = run_folder_of(folder)
    store = stored.store if stored else Store.find(run)
    checksum = content_checksum(folder)
    with store.explained(f"register {name}"):
        client, experiment_id = store.open_for_models()
        same = client.search_model_versions(f"name = '{name}' and tags.{CHECKSUM_TAG} = '{checksum}'")
        if same:
            number = max(int(version.version) for version in same)
        elif stored and isinstance(stored.address, VersionAddress):
            number = _add_version(client, name, stored.source, stored.run_id, stored.tags)
        else:
            origin = _stored_provenance(stored) if stored else read_provenance(folder)
            number = _add_version(client, name, *_upload(client, experiment_id, folder, origin))
            if run:
                _upload_run_model(client, run)  # a sweep's parent run has not been sent its model before
        if alias:
            client.set_registered_model_alias(name, alias, str(number))
    address = str(VersionAddress(name, number))
    also = f", and {VersionAddress(name, alias=alias)}" if alias else ""
    say(f"{'The model is already' if same else 'Registered as'} {address}{also}, in {store.label}.")
    return address


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise EventcapError(
            f"{name!r:.60} cannot name a registered model. Use up to 128 of A-Z, a-z, 0-9, _ and, "
            "after the first, . and -."
        )


def check_registration(name: str, run: Path | None = None) -> None:
    """Check the name and the store before training in `run`, so that `register` cannot fail on them later."""
    check_name(name)
    store = Store.find(run)
    with store.explained(f"register {name}"):
        store.open_for_models()


def keep_model(run: Path) -> None:
    """Upload a finished run's model to its MLflow run, as runs:/RUN_ID/model. A failure only warns."""
    if "run_id" not in read_note(run):
        return
    store = Store.find(run)
    try:
        with store.explained("keep the model"):
            _upload_run_model(store.open_for_runs()[0], run)
    except EventcapError as error:
        warn(f"{error}\nThe model is safe in {run}. Run the same command again later to send it.")


def _check_alias(alias: str | None) -> None:
    if alias is not None and not re.fullmatch(r"(?!(latest|v\d+)$)[\w-]{1,128}", alias, re.ASCII | re.I):
        raise EventcapError(
            f"{alias!r:.60} cannot be an alias. Use up to 128 of A-Z, a-z, 0-9, _ and -. "
            "MLflow keeps latest, v1, v2 and so on for itself."
        )


def _upload_run_model(client: Any, run: Path) -> None:
    from mlflow.entities import RunTag
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    found, checksum = find_run(client, read_note(run).get("run_id")), content_checksum(run / "model")
    if found is None or found.data.tags.get(CHECKSUM_TAG) == checksum:
        return
    run_id, origin = found.info.run_id, read_provenance(run / "model")
    # Remove the checksum tag first and set it last, so that a half-uploaded model is never used.
    if CHECKSUM_TAG in found.data.tags:
        client.delete_tag(run_id, CHECKSUM_TAG)
    files = model_files(run / "model")
    for earlier in client.list_artifacts(run_id, RUN_ARTIFACT):
        if Path(earlier.path).name not in {file.name for file in files}:
            get_artifact_repository(found.info.artifact_uri, client.tracking_uri).delete_artifacts(
                earlier.path
            )
    for file in files:
        client.log_artifact(run_id, str(file), RUN_ARTIFACT)
    client.log_text(run_id, origin.config or "", SETTINGS_FILE)
    client.log_batch(run_id, tags=[RunTag(*tag) for tag in origin.tags.items()])
    client.set_tag(run_id, CHECKSUM_TAG, checksum)


def _stored_provenance(stored: StoredModel) -> Provenance:
    with TemporaryDirectory() as scratch:
        config = stored.download(SETTINGS_FILE, Path(scratch)).read_text("utf-8")
    tags = {name: value for name, value in stored.tags.items() if name.startswith(TAG_PREFIXES)}
    return Provenance(stored.run_id, config, tags)


def _upload(
    client: Any, experiment_id: str, folder: Path, origin: Provenance
) -> tuple[str, str, dict[str, str]]:
    """Put the pyfunc model among its run's artifacts. Returns the version's source, run and tags."""
    tags = origin.tags | {"method": read_config(folder)[1].method}
    tags |= {"parent_run": origin.run_id} if origin.run_id else {}
    # A version gets its own folder, since it must never change and the run's model/ may.
    place = f"versions/{uuid.uuid4().hex[:12]}"
    with TemporaryDirectory() as scratch:
        pyfunc = Path(scratch, "pyfunc")
        save_pyfunc(folder, pyfunc)
        # Checksum the copy, since a run that is still training may replace its model at any time.
        tags[CHECKSUM_TAG] = content_checksum(pyfunc / "artifacts" / PYFUNC_ARTIFACT)
        if origin.config:
            (pyfunc / SETTINGS_FILE).write_text(origin.config, "utf-8")
        if (run := find_run(client, origin.run_id)) is None:
            say("This store has no run that trained the model, so a new run holds its files.")
            run = client.create_run(experiment_id, run_name="register", tags={"stage": "register"})
            client.set_terminated(run.info.run_id)
        client.log_artifacts(run.info.run_id, str(pyfunc), place)
    return f"{run.info.artifact_uri}/{place}", run.info.run_id, tags


def _add_version(client: Any, name: str, source: str, run_id: str | None, tags: dict[str, str]) -> int:
    from mlflow.exceptions import MlflowException

    try:
        if if_exists(client.get_registered_model, name) is None:
            client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process has just created it
            raise
    return int(client.create_model_version(name, source, run_id, tags).version)
