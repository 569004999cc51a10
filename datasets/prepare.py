"""`prepare`: from annotations and features to WebDataset shards."""

import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

from eventcap.core.console import say, track, warn
from eventcap.core.distributed.parts import PARTS, find_part, working_on
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.outputs import check_folder, refuse_inputs, user_files
from eventcap.core.types import AnyPath
from eventcap.datasets.annotations.read import Format, Language, read_videos
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.repair import REPAIRS, repair
from eventcap.datasets.collect import Collected
from eventcap.datasets.features.read import FeatureReader
from eventcap.datasets.features.write import is_extracted, stored_text
from eventcap.datasets.shards.join import join_shards
from eventcap.datasets.shards.locations import is_url, without_secrets
from eventcap.datasets.shards.manifest import INDEX_FILE, MANIFEST_FILE, Manifest, shard_files
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.samples import Reference
from eventcap.datasets.shards.write import Sample, ShardWriter
from eventcap.datasets.tars import find_tars, local_tar, read_samples, read_text_files

Records = Iterable[Mapping[str, Any]]  # such as {"video": ..., "start": ..., "end": ..., "caption": ...}

_FEATURE_SUFFIXES = (".npy", ".npz", ".pt", ".pth")


def prepare(
    annotations: AnyPath | Sequence[AnyPath] | Records = (),
    *,
    features: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    split: str | None = None,
    format: Format | None = None,
    language: Language | None = None,
    layout: AnyPath | None = None,
    feature_space: str | None = None,
    skip_missing: bool = False,
    videos_per_shard: int = 1000,
    part: str | None = None,
    append: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write shards to the folder `out`, and return it. Earlier shards there are replaced at the end.

    Annotation files that describe the same videos become several references. Without annotations, the text
    that came with the features is used. Several feature paths are joined along the width. `split` is a
    split's name, or a file that lists its videos.

    With `append`, the videos are added to the shards in `out`. `part` is "I/N", as for the command, and under
    a launcher the ranks share it out. After a kill, the same call resumes.
    """
    mine, out, sources, locations = find_part(part), Path(out), _listed(annotations), _listed(features)
    if not locations:
        raise EventcapError("Give at least one path with --features.")
    if videos_per_shard < 1:
        raise EventcapError(f"--videos-per-shard must be at least 1, not {videos_per_shard}.")
    earlier = _check_out(out, [*sources, *locations, split, layout], append, overwrite)
    read = partial(read_videos, split=split, format=format, language=language, layout=_optional_path(layout))

    with ExitStack() as files:
        inputs = _Inputs(files)
        paths = [path for location in locations for path in inputs.local(location)]
        # The annotations wait on the output's disk, since /tmp may be small, or may be memory.
        disk = next(each for each in (out, *out.absolute().parents) if each.is_dir())
        collected = Collected(files.enter_context(tempfile.TemporaryFile(dir=disk)), mine)
        for name, pieces in inputs.annotations(sources or locations, read, from_features=not sources):
            collected.add_source(name, pieces)
        if not (ids := _new_videos(collected, earlier)):
            say(f"{out} has all of these videos already.")
            return out

        reader = files.enter_context(FeatureReader(paths, ids))
        missing = reader.missing()
        _report_matching(missing, reader.respelled(), len(ids), skip_missing)
        ids = [name for name in ids if collected.is_mine(name) and name not in missing]
        settings = {
            "annotations": collected.digest.hexdigest(),
            "features": inputs.fingerprint(paths),
            "--feature-space": feature_space,
            "--videos-per-shard": videos_per_shard,
            "--append": earlier and earlier.checksum,
        }
        # Every annotation is checked before the first feature is read, which may be hours before the last.
        for name in ids:
            _references(collected, name, reader, Counter())

        with working_on(out, mine, settings, is_folder=True, overwrite=overwrite) as work:
            writer = ShardWriter(work.folder, videos_per_shard)
            if writer.videos_done:
                say(f"Resuming after {writer.videos_done:,} of {len(ids):,} videos.")
            remaining = track(ids[writer.videos_done :], "prepare", len(ids) - writer.videos_done)
            samples = (_sample(collected, name, reader, feature_space, earlier) for name in remaining)
            writer.write(samples, (len(earlier) if earlier else 0) + mine.number - 1, mine.count)
            files.close()

            def join(parts: list[Path]) -> None:
                if earlier and Shards([out], check_parts=False).checksum != earlier.checksum:
                    raise EventcapError(f"Another job has changed {out} meanwhile. Run this command again.")
                _report(join_shards(parts, out, earlier, len(collected.sources), list(missing)), out, earlier)

            work.finish(join)
    return out


class _Inputs:
    """Turns the locations that the user gave into local files. Copies of tars last as long as `files`."""

    def __init__(self, files: ExitStack) -> None:
        self._files = files
        self._tars: dict[str, Path] = {}
        self._scratch: dict[str, Path] = {}  # a temporary folder for each folder that tars are copied from

    def local(self, location: AnyPath) -> list[Path]:
        tars = find_tars(location, unless=_FEATURE_SUFFIXES)
        for tar in tars:
            if tar not in self._tars:
                if (origin := without_secrets(tar).rpartition("/")[0]) not in self._scratch:
                    self._scratch[origin] = Path(self._files.enter_context(tempfile.TemporaryDirectory()))
                with local_tar(tar, self._scratch[origin]) as path:
                    self._tars[tar] = path
        return [self._tars[tar] for tar in tars] or [Path(location)]

    def annotations(
        self, sources: list[Any], read: partial[Iterator[RawVideo]], from_features: bool
    ) -> Iterator[tuple[str, Iterator[RawVideo]]]:
        """Each source's name and videos. All the tars together are one source, which comes last."""
        tars: list[Path] = []
        for source in sources:
            if not isinstance(source, str | os.PathLike):
                yield "The records", read(source)
            elif (paths := self.local(source))[0].suffix == ".tar":
                tars += paths
            elif is_extracted(paths[0]):
                yield str(source), _unsplit(stored_text(paths[0]), source, read)
            elif from_features and paths[0].exists():
                raise EventcapError(
                    f"{source} holds no captions of its own. Give an annotation file as well."
                )
            else:
                yield str(paths[0]), read(paths[0])
        if tars:
            yield str(tars[0]), _unsplit(chain.from_iterable(map(_text_in_tar, tars)), tars[0], read)

    def fingerprint(self, paths: list[Path]) -> str:
        """A digest that changes when a file of features does, without reading the features."""
        digest, copies = hashlib.sha256(), set(self._scratch.values())
        for path in paths:
            inside = (each for each in path.rglob("*") if each.suffix in _FEATURE_SUFFIXES)
            for file in sorted(inside, key=str) if path.is_dir() else [path]:
                status = file.stat() if file.exists() else file.lstat()
                changed = 0 if file.parent in copies else status.st_mtime_ns
                digest.update(ascii((file.name, status.st_size, changed)).encode())
        return digest.hexdigest()


def _text_in_tar(tar: Path) -> Iterator[RawVideo]:
    for sample in read_samples(tar, str(tar), [".npy"]):
        yield read_text_files(sample.texts, f"{sample.id} in {tar}").as_annotations(sample.id)


def _unsplit(videos: Iterator[RawVideo], source: object, read: partial[Any]) -> Iterator[RawVideo]:
    if given := [name for name, value in read.keywords.items() if value is not None]:
        raise EventcapError(f"--{given[0]} is for annotation files, and the text in {source} is none.")
    return videos


def _listed(given: AnyPath | Sequence[AnyPath] | Records) -> list[Any]:
    """Several paths are several sources. One path, or any number of records, is one."""
    if isinstance(given, str | os.PathLike):
        return [given]
    items = iter(cast(Iterable[Any], given))
    if (first := next(items, None)) is None:
        return []
    return [chain([first], items)] if isinstance(first, Mapping) else [first, *items]


def _optional_path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)


def _check_out(out: Path, sources: list[Any], append: bool, overwrite: bool) -> Shards | None:
    """Refuse an unfit `out`. Returns the shards that are there, if the new videos are to be added to them."""
    given = [each for each in sources if isinstance(each, str | os.PathLike)]
    paths = [Path(each) for each in given if not (is_url(each) and find_tars(each))]
    if any(re.match(r"(https?|s3):/", path.as_posix()) for path in (*paths, out)):
        raise EventcapError(
            "Apart from tars, `prepare` reads and writes local files, not URLs. Upload the shards afterwards."
        )
    check_folder(out)
    tars = [Path(tar) for path in paths for tar in find_tars(path, unless=_FEATURE_SUFFIXES)]
    refuse_inputs([out / MANIFEST_FILE, out / INDEX_FILE, *out.glob("shard-*.tar")], paths + tars)
    if append and (out / MANIFEST_FILE).exists():
        return Shards([out], check_parts=False)
    others = sorted(file.name for file in user_files(out) - {*shard_files(out), out / PARTS})
    if others and not overwrite:
        raise EventcapError(
            f"{out} holds more than readable shards: {name_some(others, 3)}. "
            "Give --out a new or empty folder, or pass --overwrite to write the shards there all the same."
        )
    return None


def _new_videos(collected: Collected, earlier: Shards | None) -> list[str]:
    if not collected.last_piece:
        raise EventcapError(f"{name_some(collected.sources)} lists no videos.")
    if earlier is None:
        return list(collected.last_piece)
    known = [name for name in map(earlier.entries.id, range(len(earlier))) if name in collected.last_piece]
    if known:
        warn(
            f"{earlier.label} already has {len(known):,} of the videos, which stay as they are: "
            f"{name_some(known)}."
        )
    left_out = set(known)
    return [name for name in collected.last_piece if name not in left_out]


def _sample(
    collected: Collected, name: str, reader: FeatureReader, space_name: str | None, earlier: Shards | None
) -> Sample:
    repairs: Counter[str] = Counter()
    references, features = _references(collected, name, reader, repairs), reader.read(name, repairs)
    space = reader.feature_space(space_name)
    if earlier and space != earlier.feature_space:
        raise EventcapError(
            f"{earlier.label} holds features from {earlier.feature_space}, and the new ones are from "
            f"{space}. --append needs the same features, and the same --feature-space."
        )
    return Sample(references, features, space, repairs)


def _references(
    collected: Collected, name: str, reader: FeatureReader, repairs: Counter[str]
) -> list[Reference]:
    by_source = collected.video(name)
    duration = next((each.duration for each in by_source.values() if each.duration is not None), None)
    if duration is None and (duration := reader.duration(name)) is None:
        duration = max(each.video().duration for each in by_source.values())
        timed = any(each.events for each in by_source.values())
        repairs["durations_from_events" if timed else "durations_unknown"] += 1
    repairs["videos_untimed"] += any(each.untimed for each in by_source.values())
    repairs["videos_model_labelled"] += any(each.model_labelled for each in by_source.values())

    references = []
    for number, raw in by_source.items():
        try:
            original = raw.video(duration)
            references.append(Reference(number, repair(original, repairs), original, raw.untimed))
        except EventcapError as error:
            raise EventcapError(f"{collected.sources[number]}: {error}.") from None
    return references


def _report_matching(missing: dict[str, str], respelled: dict[str, str], total: int, skip: bool) -> None:
    if missing:
        sources = name_some(sorted(set(missing.values())))
        fault = f"{len(missing):,} of {total:,} videos are missing from {sources}: {name_some(missing, 10)}."
        if len(missing) == total:
            raise EventcapError(f"{fault} Are these the features of these annotations?")
        if not skip:
            raise EventcapError(f"{fault} Add their features, or leave them out with --skip-missing.")
        warn(f"{fault} They are left out, and listed in the manifest.")
    if respelled:
        ours, theirs = next(iter(respelled.items()))
        say(
            f"Matched {len(respelled):,} ids that the features spell differently, such as {ours} to {theirs}."
        )


def _report(manifest: Manifest, out: Path, earlier: Shards | None) -> None:
    totals = f"{manifest.videos:,} videos, {manifest.events:,} events and {manifest.captions:,} captions"
    if earlier:
        say(f"Added {manifest.videos - len(earlier):,} videos. {out} now holds {totals}.")
    else:
        say(f"Wrote {totals} to {out}, with features from {manifest.feature_space}.")
    for kind, meaning in REPAIRS.items():
        if kind in manifest.repairs:
            say(f"  {manifest.repairs[kind]:,} {meaning}")
    if "durations_from_events" in manifest.repairs:
        warn(
            "Where a video runs on after its last event, its events now lie on the wrong frames. "
            "Give each video's duration in the annotations."
        )
