"""From annotation files and features to WebDataset shards."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from eventcap.core.console import say, track, warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import json_bytes
from eventcap.core.outputs import check_folder, new_folder, refuse_inputs, user_files
from eventcap.core.types import AnyPath, as_paths
from eventcap.datasets.annotations.read import Format, Language, read_videos
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.repair import REPAIRS, repair
from eventcap.datasets.features.read import FeatureReader
from eventcap.datasets.shards.manifest import INDEX_FILE, MANIFEST_FILE, Manifest, shard_files
from eventcap.datasets.shards.samples import Reference
from eventcap.datasets.shards.write import write_shards

_Accounts = dict[int, RawVideo]  # of one video, by the number of the annotation file


def prepare(
    annotations: AnyPath | Sequence[AnyPath],
    *,
    features: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    split: str | None = None,
    format: Format | None = None,
    language: Language | None = None,
    feature_space: str | None = None,
    skip_missing: bool = False,
    videos_per_shard: int = 1000,
    overwrite: bool = False,
) -> Path:
    """Write shards to the folder `out`, and return it. Earlier shards there are replaced at the end.

    Annotation files that describe the same videos become several references. Several feature paths
    are joined along the width. `split` is a split's name, or a file that lists its videos.
    """
    files, feature_paths, out = as_paths(annotations), as_paths(features), Path(out)
    if not files or not feature_paths:
        raise EventcapError("Give at least one annotation file, and at least one path with --features.")
    if videos_per_shard < 1:
        raise EventcapError(f"--videos-per-shard must be at least 1, not {videos_per_shard}.")
    if any(re.match(r"(https?|s3):/", path.as_posix()) for path in (*files, *feature_paths, out)):
        raise EventcapError("`prepare` reads and writes local files, not URLs. Upload the shards afterwards.")
    _check_out(out, [*files, *feature_paths], overwrite)
    accounts = _by_video([list(read_videos(path, split, format, language)) for path in files], files)
    repairs: Counter[str] = Counter()

    with FeatureReader(feature_paths, accounts) as reader:
        missing = reader.missing()
        _report_matching(missing, reader.respelled(), len(accounts), skip_missing)
        # Every annotation is checked before the first feature is read, which may be hours before the last.
        videos = {
            name: _references(each, files, reader, repairs)
            for name, each in accounts.items()
            if name not in missing
        }
        events = [event for each in videos.values() for reference in each for event in reference.video.events]
        samples = (
            (videos[name], reader.read(name, repairs)) for name in track(videos, "prepare", len(videos))
        )
        with new_folder(out, shard_files) as folder:
            index, shards = write_shards(samples, folder, videos_per_shard)
            manifest = Manifest(
                feature_space=reader.feature_space(feature_space),
                videos=len(videos),
                events=len(events),
                captions=sum(len(event.captions) for event in events),
                references=len(files),
                repairs={kind: repairs[kind] for kind in REPAIRS if repairs[kind]},
                skipped=list(missing),
                index=index,
                shards=shards,
            )
            (folder / MANIFEST_FILE).write_bytes(json_bytes(manifest.model_dump(mode="json"), indent=1))

    say(
        f"Wrote {manifest.videos:,} videos, {manifest.events:,} events and {manifest.captions:,} captions "
        f"to {out}, with features from {manifest.feature_space}."
    )
    for kind, count in manifest.repairs.items():
        say(f"  {count:,} {REPAIRS[kind]}")
    if repairs["durations_from_events"]:
        warn(
            "Where a video runs on after its last event, its events now lie on the wrong frames. "
            "Give each video's duration in the annotations."
        )
    return out


def _check_out(out: Path, inputs: list[Path], overwrite: bool) -> None:
    check_folder(out)
    refuse_inputs([out / MANIFEST_FILE, out / INDEX_FILE, *out.glob("shard-*.tar")], inputs)
    if not overwrite and (others := sorted(file.name for file in user_files(out) - {*shard_files(out)})):
        raise EventcapError(
            f"{out} holds more than readable shards: {name_some(others, 3)}. "
            "Give --out a new or empty folder, or pass --overwrite to write the shards there all the same."
        )


def _by_video(accounts_by_file: list[list[RawVideo]], files: list[Path]) -> dict[str, _Accounts]:
    described = [any(account.events or account.captions for account in each) for each in accounts_by_file]
    if any(described) and not all(described):
        raise EventcapError(
            f"{files[described.index(False)]} only lists videos. To take those alone, give it with --split."
        )
    videos: dict[str, _Accounts] = {}
    for number, accounts in enumerate(accounts_by_file):
        for account in accounts:
            videos.setdefault(account.id, {})[number] = account
    for name, each in videos.items():
        # Training draws any one reference, and would take a clip's whole length for a timed event.
        kinds = {account.captions is None: files[number] for number, account in each.items()}
        if len(kinds) > 1:
            raise EventcapError(
                f"Video {name} has times in {kinds[True]} and none in {kinds[False]}. Prepare the two apart."
            )
    return videos


def _references(
    accounts: _Accounts, files: list[Path], reader: FeatureReader, repairs: Counter[str]
) -> list[Reference]:
    name = next(iter(accounts.values())).id
    duration = next((each.duration for each in accounts.values() if each.duration is not None), None)
    if duration is None and (duration := reader.duration(name)) is None:
        duration = max(each.video().duration for each in accounts.values())
        timed = any(each.events for each in accounts.values())
        repairs["durations_from_events" if timed else "durations_unknown"] += 1
    repairs["videos_untimed"] += any(each.untimed for each in accounts.values())

    references = []
    for number, account in accounts.items():
        original = account.video(duration)
        try:
            references.append(Reference(number, repair(original, repairs), original, account.untimed))
        except EventcapError as error:
            raise EventcapError(f"{files[number]}: {error}.") from None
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
