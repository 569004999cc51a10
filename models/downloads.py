"""Fetching a model's files from the Hugging Face hub into its cache, and naming the cause of a failure."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from eventcap.core.console import progress_bar, say
from eventcap.core.errors import EventcapError


def cached_folder(name: str, revision: str | None, flag: str) -> Path | None:
    with _hub_errors(name, flag):
        config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def fetch_settings(name: str, revision: str | None, flag: str, patterns: Sequence[str]) -> Path:
    """Download small files, and return their folder. Those of a cached commit need no network."""
    # Subfolders hold copies for other runtimes.
    wanted: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}
    with _hub_errors(name, flag):
        return Path(hub.snapshot_download(name, revision=revision, tqdm_class=_Silent, **wanted))


def fetch_weights(name: str, folder: Path, flag: str, shards: Collection[str]) -> None:
    """Add the weights to a folder of `fetch_settings`, after a message that gives their size."""
    with _hub_errors(name, flag):
        megabytes = {
            file.path: file.size / 1e6
            for file in hub.list_repo_tree(name, revision=folder.name)
            if isinstance(file, hub.RepoFile)
            if file.path in ("model.safetensors", *shards) or fnmatch(file.path, "model-*.safetensors")
            if not (folder / file.path).exists()
        }
        if not (total := sum(megabytes.values())):
            return
        say(f"Downloading {name} ({total:,.0f} MB) to {constants.HF_HUB_CACHE}.")
        with progress_bar() as bar:
            task = bar.add_task("download", total=total, status="MB")

            class Counter(_Silent):
                def update(self, n: float | None = 1) -> None:
                    bar.advance(task, (n or 0) / 1e6)

            for file in megabytes:
                hub.hf_hub_download(name, file, revision=folder.name, tqdm_class=Counter)


class _Silent(tqdm):
    """Takes the place of the hub's progress bars."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})

    def update_transfer(self, *_: Any, **__: Any) -> None:
        """Without this method, a download by Xet would make a second bar, and count each byte twice."""

    set_transfer_postfix_str = update_transfer


@contextmanager
def _hub_errors(name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's, the network's and the disk's errors share no base class
        # The hub reports many causes as a file that its cache lacks.
        cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        match cause:
            case errors.GatedRepoError():
                why = f"it is gated. Accept its terms at huggingface.co/{name}, and run `hf auth login`"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                why = "there is no such folder or public model. Check the name, or run `hf auth login`"
            case errors.RevisionNotFoundError():
                why = "the hub does not have that revision. Check it"
            case errors.OfflineModeIsEnabled():
                why = "it is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE"
            case errors.HfHubHTTPError():
                why = f"the hub answers with the status {cause.response.status_code}. Try again later"
            case OSError(errno=int()):
                why = f"{cause.strerror} in {constants.HF_HUB_CACHE}. Set HF_HOME to another place"
            case _:
                why = f"{constants.ENDPOINT} cannot be reached ({cause!s:.100}). Go online once"
        raise EventcapError(
            f"Cannot download {name}: {why}, or give {flag} a folder that holds a copy."
        ) from None
