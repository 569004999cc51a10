"""`prepare`: from annotations, and features or videos, to WebDataset shards."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

from eventcap.core.console import say, track
from eventcap.core.distributed.parts import PARTS, find_part, require_all_parts, working_on
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import file_checksum
from eventcap.core.locations import Location
from eventcap.core.outputs import check_folder, refuse_inputs, user_files, writing
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import AnyPath, as_paths
from eventcap.datasets.annotations.read import Format, Language, Records, Request, read_videos
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.repair import REPAIRS
from eventcap.datasets.annotations.splits import refuse_mixing, split_name
from eventcap.datasets.assemble import Assembler, Reader
from eventcap.datasets.collect import Collected
from eventcap.datasets.features.read import FeatureReader, ids_in
from eventcap.datasets.features.write import is_extracted, stored_text
from eventcap.datasets.ids import VIDEO_EXTENSIONS
from eventcap.datasets.shards.join import join_shards
from eventcap.datasets.shards.manifest import INDEX_FILE, MANIFEST_FILE, Manifest, shard_files
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.write import ShardWriter
from eventcap.datasets.speech.read import Transcripts
from eventcap.datasets.tar_text import read_text_files
from eventcap.datasets.tars import find_tars, local_tar, read_samples
from eventcap.video.files import find_videos

_FEATURE_SUFFIXES = (".npy", ".npz", ".pt", ".pth")


def prepare(
    annotations: AnyPath | Sequence[AnyPath] | Records = (),
    *,
    features: AnyPath | Sequence[AnyPath] = (),
    speech: AnyPath | Sequence[AnyPath] = (),
    videos: AnyPath | Sequence[AnyPath] = (),
    backbone: AnyPath | None = None,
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
    accept: Sequence[Case] = (),
) -> Path:
    """Write shards to the folder `out`, and return it. Earlier shards there are replaced at the end.

    Annotation files that describe the same videos become several references. Without annotations, the text
    that came with the features is used. Several feature paths are joined along the width. `split` is a
    split's name, or a file that lists its videos.

    `speech` names timed transcripts, as files or folders, and makes `features` optional. By default it is the
    speech that `extract` stored with the features. Without annotations, its sentences become the events.

    `videos` takes the place of both, for `adapt`. The shards then hold pictures of the events that people
    have captioned. `backbone` is a copy of the model that finds their scenes.

    With `append`, the videos are added to the shards in `out`. `part` is "I/N", as for the command, and under
    a launcher the ranks share it out. After a kill, the same call resumes. `accept` names refusals to waive.
    """
    mine, sources, locations = find_part(part), _listed(annotations), _listed(features)
    out, spoken = Location(out).local("--out"), [Location(each).local("--speech") for each in _listed(speech)]
    for path in spoken:
        require_all_parts(path)
    if (videos := as_paths(videos)) and (locations or spoken or not sources):
        raise EventcapError("--videos needs annotations, and takes the place of --features and --speech.")
    if not (locations or spoken or videos):
        raise EventcapError("Give at least one path with --features, --speech or --videos.")
    if backbone and not videos:
        raise EventcapError("--backbone finds the scenes of --videos. Give those too, or leave it out.")
    if feature_space and not locations:
        raise EventcapError("--feature-space names the features. Give --features too, or leave it out.")
    if videos_per_shard < 1:
        raise EventcapError(f"--videos-per-shard must be at least 1, not {videos_per_shard}.")
    earlier = _check_out(out, [*sources, *locations, *spoken, split, layout], append, overwrite)
    request = Request(split, format, language, layout)

    with accepting(accept), writing(out), ExitStack() as files:
        inputs = _Inputs(files)
        paths = [path for location in locations for path in inputs.local(location)]
        # The annotations wait on the output's disk, since /tmp may be small, or may be memory.
        disk = next(each for each in (out, *out.absolute().parents) if each.is_dir())
        collected = Collected(files.enter_context(tempfile.TemporaryFile(dir=disk)), mine)
        extracted = [path for path in paths if path.suffix != ".tar" and is_extracted(path)]
        transcripts = Transcripts(spoken or extracted, files)
        if spoken and not (sources or extracted or any(path.suffix == ".tar" for path in paths)):
            _refuse_reading_flags(request, spoken[0])
            transcripts.name_after(ids_in(paths))
            collected.add_source(str(spoken[0]), map(RawVideo, transcripts.ids))
        else:
            request = replace(
                request, known_ids=partial(find_videos, videos) if videos else partial(ids_in, paths)
            )
            for name, pieces in inputs.annotations(sources or locations, request, from_features=not sources):
                collected.add_source(name, _teachable(pieces, name) if videos else pieces)
        if split is None and len(collected.sources) > 1:
            splits = sorted(set(map(split_name, collected.splits)))
            refuse_mixing(" with ".join(collected.sources), splits, "Prepare each split's files apart.")
        if not (ids := list(collected.last_piece)):
            raise EventcapError(f"{name_some(collected.sources)} lists no videos.")

        # Under --append, stored videos' ids are matched too, or a similar new id could get their features.
        reader: Reader | None = files.enter_context(FeatureReader(paths, ids)) if paths else None
        if videos:
            from eventcap.video.pictures import VideoReader  # importing torch takes seconds

            reader = VideoReader(videos, ids, backbone)
        assembler = Assembler(collected, reader, transcripts, feature_space, needs_speech=bool(spoken))
        if earlier:
            ids = assembler.new_to(earlier)
        missing = assembler.check_features(ids, skip_missing)
        if len(missing) == len(ids):
            say(f"{out} has all of {'the other' if missing else 'these'} videos already.")
            return out
        ids = [name for name in ids if collected.is_mine(name) and name not in missing]
        settings = {
            "annotations": collected.digest.hexdigest(),
            "features": inputs.fingerprint(videos, VIDEO_EXTENSIONS) if videos else inputs.fingerprint(paths),
            "--speech": transcripts.digest.hexdigest(),
            "--feature-space": feature_space,
            "--skip-missing": bool(missing),  # without it, the videos that have only speech are kept
            "--videos-per-shard": videos_per_shard,
            "--append": earlier and earlier.checksum,
        }
        assembler.check_labels(ids)

        with working_on(out, mine, settings, is_folder=True, overwrite=overwrite) as work:
            writer = ShardWriter(work.folder, videos_per_shard)
            if writer.videos_done:
                say(f"Resuming after {writer.videos_done:,} of {counted(len(ids), 'video')}.")
            remaining = track(ids[writer.videos_done :], "prepare", len(ids) - writer.videos_done)
            samples = (assembler.sample(name, earlier) for name in remaining)
            writer.write(samples, (len(earlier) if earlier else 0) + mine.number - 1, mine.count)
            # Free the readers' memory, which the join needs for the table.
            files.close()
            collected.last_piece.clear()

            def join(parts: list[Path]) -> None:
                if earlier and Shards([out], check_parts=False).checksum != earlier.checksum:
                    raise EventcapError(
                        f"Another command has changed {out} meanwhile. Run this command again."
                    )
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
                if (origin := str(Location(tar)).rpartition("/")[0]) not in self._scratch:
                    self._scratch[origin] = Path(self._files.enter_context(tempfile.TemporaryDirectory()))
                with local_tar(tar, self._scratch[origin]) as path:
                    self._tars[tar] = path
        return [self._tars[tar] for tar in tars] or [Path(location)]

    def annotations(
        self, sources: list[Any], request: Request, from_features: bool
    ) -> Iterator[tuple[str, Iterator[RawVideo]]]:
        """Each source's name and videos. All the tars together are one source, which comes last."""
        tars: list[Path] = []
        for source in sources:
            if not isinstance(source, str | os.PathLike):
                yield "The records", read_videos(source, request)
            elif (paths := self.local(source))[0].suffix == ".tar":
                tars += paths
            elif is_extracted(paths[0]):
                _refuse_reading_flags(request, source)
                yield str(source), stored_text(paths[0])
            elif from_features and paths[0].exists():
                raise EventcapError(
                    f"{source} holds no captions of its own. Give an annotation file as well."
                )
            else:
                yield str(paths[0]), read_videos(paths[0], request)
        if tars:
            _refuse_reading_flags(request, tars[0])
            yield str(tars[0]), _text_in_tars(tars)

    def fingerprint(self, paths: list[Path], suffixes: Sequence[str] = _FEATURE_SUFFIXES) -> str:
        """A digest of the files' sizes and times. A tar's copy has a new time, so it is hashed."""
        digest, copies = hashlib.sha256(), set(self._scratch.values())
        for path in paths:
            inside = (each for each in path.rglob("*") if each.suffix.lower() in suffixes)
            for file in sorted(inside, key=str) if path.is_dir() else [path]:
                status = file.stat() if file.exists() else file.lstat()
                changed = file_checksum(file) if file.parent in copies else status.st_mtime_ns
                digest.update(ascii((file.name, status.st_size, changed)).encode())
        return digest.hexdigest()


def _teachable(pieces: Iterable[RawVideo], source: str) -> Iterator[RawVideo]:
    """Only what can teach a describer: the captions that people wrote for known stretches of video."""
    left_out, kept, unread = set[str](), set[str](), 0
    for piece in pieces:
        captioned = [event for event in piece.events if "".join(event.captions).strip()]
        events = tuple(event for event in captioned if "".join(event.captions).strip() not in piece.drafts)
        unread += len(captioned) - len(events)
        if (events or "".join(piece.captions or ()).strip()) and not (piece.model_labelled or piece.untimed):
            kept.add(piece.id)
            yield replace(piece, events=events)
        else:
            left_out.add(piece.id)
    what = "only uncorrected drafts, sentences without times or no captions"
    if not kept:
        raise EventcapError(f"{source} has {what}. Correct or check some videos in the report first.")
    if names := sorted(left_out - kept):
        say(f"Left out {counted(len(names), 'video')} of {source}, with {what}: {name_some(names, 3)}.")
    if unread:
        say(f"Left out {counted(unread, 'unchanged draft')} in the videos of {source} that are not checked.")


def _text_in_tars(tars: list[Path]) -> Iterator[RawVideo]:
    """Several kinds of features may each carry a copy of a video's text, which counts only once."""
    seen: set[int] = set()
    for tar in tars:
        for sample in read_samples(tar, str(tar), [".npy"]):
            video = read_text_files(sample.texts, f"{sample.id} in {tar}").as_annotations(sample.id)
            if (text := hash((video.id, video.events, video.captions))) not in seen:
                seen.add(text)
                yield video


def _refuse_reading_flags(request: Request, source: object) -> None:
    if given := [flag for flag in ("split", "format", "language", "layout") if getattr(request, flag)]:
        raise EventcapError(f"--{given[0]} is for annotation files, and {source} is not one. Leave it out.")


def _listed(given: AnyPath | Sequence[AnyPath] | Records) -> list[Any]:
    """Several paths are several sources. One path, or any number of records, is one."""
    if isinstance(given, str | os.PathLike):
        return [given]
    items = iter(cast(Iterable[Any], given))
    if (first := next(items, None)) is None:
        return []
    return [chain([first], items)] if isinstance(first, Mapping) else [first, *items]


def _check_out(out: Path, sources: list[Any], append: bool, overwrite: bool) -> Shards | None:
    """Refuse an unfit `out`. Returns the shards that are there, if the new videos are to be added to them."""
    given = [each for each in sources if isinstance(each, str | os.PathLike)]
    files = [each for each in map(Location, given) if not (each.is_url and find_tars(each))]
    paths = [each.local("Apart from tars, `prepare`") for each in files]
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


def _report(manifest: Manifest, out: Path, earlier: Shards | None) -> None:
    videos, events = counted(manifest.videos, "video"), counted(manifest.events, "event")
    totals = f"{videos}, {events} and {counted(manifest.captions, 'caption')}"
    if earlier:
        say(f"Added {counted(manifest.videos - len(earlier), 'video')}. {out} now holds {totals}.")
    else:
        space = manifest.feature_space
        features = f"with features from {space}" if space.width else "without features"
        say(f"Wrote {totals} to {out}, {features}.")
    for kind, meaning in REPAIRS.items():
        if kind in manifest.repairs:
            say(f"  {meaning[0].upper()}{meaning[1:]}: {manifest.repairs[kind]:,}")
