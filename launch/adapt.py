"""`adapt`: from corrections and their videos to an adapted describer."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from eventcap.core.distributed.world import join_world
from eventcap.core.errors import EventcapError
from eventcap.core.outputs import check_folder
from eventcap.core.refusals import Case
from eventcap.core.types import AnyPath, as_paths
from eventcap.datasets.files import visible_files
from eventcap.datasets.identity import stamp_of
from eventcap.datasets.ids import VIDEO_EXTENSIONS
from eventcap.datasets.shards.manifest import MANIFEST_FILE
from eventcap.datasets.shards.read import Shards
from eventcap.inference.caption_folder import CAPTIONS_FILE, has_edits
from eventcap.launch.config import load_config
from eventcap.launch.prepare import prepare
from eventcap.launch.resolve import CACHE
from eventcap.launch.training import run_stage
from eventcap.models.describer.model import Describer
from eventcap.training.extra_losses import Loss


def adapt(
    labels: AnyPath | Sequence[AnyPath] = (),
    *,
    videos: AnyPath | Sequence[AnyPath] = (),
    backbone: AnyPath | None = None,
    out: AnyPath,
    split: str | None = None,
    layout: AnyPath | None = None,
    skip_missing: bool = False,
    train: AnyPath | Sequence[AnyPath] = (),
    val: AnyPath | None = None,
    config: AnyPath | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    register: str | None = None,
    overwrite: bool = False,
    accept: Sequence[Case] = (),
    losses: Sequence[Loss] = (),
    **flags: object,
) -> Path:
    """Teach the describer people's captions in the run folder `out`, or resume. Returns the model folder.

    `labels` are annotations of `videos`, which `prepare` reads with `backbone`, `split`, `layout` and
    `skip_missing`. `train` gives shards that hold pictures, in place of both. Without `val`, some videos are
    held out. `flags` are settings under `adapt.`, such as `describer`, `prompt` and `epochs`. The other
    arguments are as in `load_config`, where `config` is `file`, and in `run_pretraining`.
    """
    out, labels, videos, world = Path(out), as_paths(labels), as_paths(videos), join_world()
    if bool(labels) != bool(videos) or (labels and train) or not (labels or train or config or out.exists()):
        raise EventcapError("Give either LABELS with --videos, or --train with shards that hold pictures.")
    for folder in (file.parent for file in labels if file.name == CAPTIONS_FILE):
        if has_edits(folder):
            raise EventcapError(
                f"{folder / CAPTIONS_FILE} has new edits. Run `eventcap caption --out {folder}` first."
            )
    given = {f"adapt.{name}": value for name, value in flags.items()} | {"seed": seed}
    given = {name: str(v) if isinstance(v, Path) else v for name, v in given.items() if v is not None}
    shards = out / CACHE / f"labels-{world.on_leader(lambda: _digest(labels, videos, split, layout))}"
    chosen = load_config(
        train=shards if labels else train,
        val=val,
        file=config,
        settings={**(settings or {}), **given},
        out=None if overwrite else out,
        accept=accept,
    )

    def store_pictures() -> None:
        check_folder(out)
        if not (shards / MANIFEST_FILE).exists():
            # Decoding may take hours, so a mistake in these two flags must show before it.
            if chosen.val and not Shards([chosen.val]).has_pictures:
                raise EventcapError(f"--val {chosen.val} has no pictures. Prepare it with --videos.")
            _ = Describer(chosen.adapt.describer).folder
            reading = {"split": split, "layout": layout, "skip_missing": skip_missing, "accept": accept}
            prepare(labels, videos=videos, backbone=backbone, out=shards, **reading)  # type: ignore[arg-type]

    if labels:
        world.on_leader(store_pictures)  # parts would give another order of videos for each number of ranks
    model = run_stage("adapt", chosen, out, register, overwrite, losses)
    for earlier in set(shards.parent.glob("labels-*")) - {shards} if labels and world.leads else ():
        shutil.rmtree(earlier, ignore_errors=True)
    return model


def _digest(labels: list[Path], videos: list[Path], split: str | None, layout: AnyPath | None) -> str:
    """Names the shards by their inputs, so that a rerun decodes nothing, and other labels replace nothing."""
    files = _files([*labels, *map(Path, filter(None, (split, layout)))])
    files += [file for file in _files(videos) if file in videos or file.suffix.lower() in VIDEO_EXTENSIONS]
    return hashlib.sha256(ascii([(str(f), stamp_of(f)) for f in files]).encode()).hexdigest()[:12]


def _files(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in (visible_files(path).values() if path.is_dir() else [path])]
