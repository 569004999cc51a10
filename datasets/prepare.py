"""`prepare`: from annotations and features to WebDataset shards."""

import hashlib
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np

from eventcap.core.console import say, track, warn
from eventcap.core.distributed.parts import PARTS, find_part, require_all_parts, working_on
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import file_checksum
from eventcap.core.locations import Location
from eventcap.core.outputs import check_folder, refuse_inputs, user_files, writing
from eventcap.core.refusals import Case, accepting, refuse
from eventcap.core.types import AnyPath, Video
from eventcap.datasets.annotations.read import Format, Language, read_videos
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.repair import REPAIRS, repair
from eventcap.datasets.collect import Collected
from eventcap.datasets.features.read import FeatureReader, ids_in
from eventcap.datasets.features.write import is_extracted, stored_text
from eventcap.datasets.ids import match_ids
from eventcap.datasets.shards.join import join_shards
from eventcap.datasets.shards.manifest import INDEX_FILE, MANIFEST_FILE, Manifest, shard_files
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.samples import Reference
from eventcap.datasets.shards.summary import sampled_videos
from eventcap.datasets.shards.write import Sample, ShardWriter
from eventcap.datasets.speech.features import NO_FEATURES, blank_rows
from eventcap.datasets.speech.matching import VideoSpeech, within
from eventcap.datasets.speech.narration import narrated_events, repeats
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.speech.read import Transcripts
from eventcap.datasets.tars import find_tars, local_tar, read_samples, read_text_files

Records = Iterable[Mapping[str, Any]]  # such as {"video": ..., "start": ..., "end": ..., "caption": ...}

_FEATURE_SUFFIXES = (".npy", ".npz", ".pt", ".pth")
_MOST_SPOKEN_SHARE = 0.1  # of the videos with speech; a few how-to videos do say their captions aloud


def prepare(
    annotations: AnyPath | Sequence[AnyPath] | Records = (),
    *,
    features: AnyPath | Sequence[AnyPath] = (),
    speech: AnyPath | Sequence[AnyPath] = (),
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

    With `append`, the videos are added to the shards in `out`. `part` is "I/N", as for the command, and under
    a launcher the ranks share it out. After a kill, the same call resumes. `accept` names refusals to waive.
    """
    mine, sources, locations = find_part(part), _listed(annotations), _listed(features)
    out, spoken = Location(out).local("--out"), [Location(each).local("--speech") for each in _listed(speech)]
    for path in spoken:
        require_all_parts(path)
    if not (locations or spoken):
        raise EventcapError("Give at least one path with --features, or with --speech.")
    if feature_space and not locations:
        raise EventcapError("--feature-space names the features. Give --features too, or leave it out.")
    if videos_per_shard < 1:
        raise EventcapError(f"--videos-per-shard must be at least 1, not {videos_per_shard}.")
    earlier = _check_out(out, [*sources, *locations, *spoken, split, layout], append, overwrite)
    read = partial(read_videos, split=split, format=format, language=language, layout=_optional_path(layout))

    with accepting(accept), writing(out), ExitStack() as files:
        inputs = _Inputs(files)
        paths = [path for location in locations for path in inputs.local(location)]
        # The annotations wait on the output's disk, since /tmp may be small, or may be memory.
        disk = next(each for each in (out, *out.absolute().parents) if each.is_dir())
        collected = Collected(files.enter_context(tempfile.TemporaryFile(dir=disk)), mine)
        transcripts = Transcripts(spoken or _with_stored_speech(paths), files)
        if spoken and not sources and not any(path.suffix == ".tar" or is_extracted(path) for path in paths):
            transcripts.name_after(ids_in(paths))
            collected.add_source(str(spoken[0]), _unsplit(map(RawVideo, transcripts.ids), spoken[0], read))
        else:
            for name, pieces in inputs.annotations(
                sources or locations, read, paths, from_features=not sources
            ):
                collected.add_source(name, pieces)
        if not (ids := list(collected.last_piece)):
            raise EventcapError(f"{name_some(collected.sources)} lists no videos.")

        # Videos that the shards have already take part in the matching, so no other gets their features.
        reader = files.enter_context(FeatureReader(paths, ids)) if paths else None
        heard = VideoSpeech(transcripts, ids, required=bool(spoken))
        videos = _Videos(collected, reader, heard, feature_space)
        if earlier:
            ids = videos.new_to(earlier)
        missing = videos.check_features(ids, skip_missing)
        if len(missing) == len(ids):
            say(f"{out} has all of {'the other' if missing else 'these'} videos already.")
            return out
        ids = [name for name in ids if collected.is_mine(name) and name not in missing]
        settings = {
            "annotations": collected.digest.hexdigest(),
            "features": inputs.fingerprint(paths),
            "--speech": transcripts.digest.hexdigest(),
            "--feature-space": feature_space,
            "--skip-missing": bool(missing),  # without it, the videos that have only speech are kept
            "--videos-per-shard": videos_per_shard,
            "--append": earlier and earlier.checksum,
        }
        videos.check_labels(ids)

        with working_on(out, mine, settings, is_folder=True, overwrite=overwrite) as work:
            writer = ShardWriter(work.folder, videos_per_shard)
            if writer.videos_done:
                say(f"Resuming after {writer.videos_done:,} of {counted(len(ids), 'video')}.")
            remaining = track(ids[writer.videos_done :], "prepare", len(ids) - writer.videos_done)
            samples = (videos.sample(name, earlier) for name in remaining)
            writer.write(samples, (len(earlier) if earlier else 0) + mine.number - 1, mine.count)
            # The join needs none of this, and can use its memory.
            files.close()
            collected.last_piece.clear()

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
                if (origin := str(Location(tar)).rpartition("/")[0]) not in self._scratch:
                    self._scratch[origin] = Path(self._files.enter_context(tempfile.TemporaryDirectory()))
                with local_tar(tar, self._scratch[origin]) as path:
                    self._tars[tar] = path
        return [self._tars[tar] for tar in tars] or [Path(location)]

    def annotations(
        self, sources: list[Any], read: partial[Iterator[RawVideo]], features: list[Path], from_features: bool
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
                yield str(paths[0]), read(paths[0], known_ids=partial(ids_in, features))
        if tars:
            yield str(tars[0]), _unsplit(_text_in_tars(tars), tars[0], read)

    def fingerprint(self, paths: list[Path]) -> str:
        """A digest that changes when a file of features does. Only copies, whose times are new, are read."""
        digest, copies = hashlib.sha256(), set(self._scratch.values())
        for path in paths:
            inside = (each for each in path.rglob("*") if each.suffix in _FEATURE_SUFFIXES)
            for file in sorted(inside, key=str) if path.is_dir() else [path]:
                status = file.stat() if file.exists() else file.lstat()
                changed = file_checksum(file) if file.parent in copies else status.st_mtime_ns
                digest.update(ascii((file.name, status.st_size, changed)).encode())
        return digest.hexdigest()


def _with_stored_speech(paths: list[Path]) -> list[Path]:
    """The feature files that `extract` wrote, and that may therefore hold transcripts."""
    return [path for path in paths if path.suffix != ".tar" and is_extracted(path)]


def _text_in_tars(tars: list[Path]) -> Iterator[RawVideo]:
    """Several kinds of features may each carry a copy of a video's text, which counts only once."""
    seen: set[int] = set()
    for tar in tars:
        for sample in read_samples(tar, str(tar), [".npy"]):
            video = read_text_files(sample.texts, f"{sample.id} in {tar}").as_annotations(sample.id)
            if (text := hash((video.id, video.events, video.captions))) not in seen:
                seen.add(text)
                yield video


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


class _Videos:
    """Puts each video's annotations, speech and features together."""

    def __init__(
        self, collected: Collected, reader: FeatureReader | None, speech: VideoSpeech, space_name: str | None
    ) -> None:
        self._collected, self._reader, self._speech, self._space_name = collected, reader, speech, space_name
        self._missing = reader.missing() if reader else {}  # each with the source that lacks its features

    def new_to(self, earlier: Shards) -> list[str]:
        """The videos that the shards lack, under any spelling. The others must be what the shards hold."""
        numbers = {name: number for number, name in enumerate(earlier.ids())}
        known = match_ids(self._collected.last_piece, numbers)
        mine = {name: numbers[known[name]] for name in known if self._collected.is_mine(name)}
        # Reading all the features again would cost as much as preparing everything anew.
        sampled = set(sampled_videos(len(mine)))
        changed = [
            name
            for place, (name, number) in enumerate(mine.items())
            if self._has_other_text(name, earlier.references(number))
            or (place in sampled and self._has_other_features(name, earlier, number))
        ]
        if changed:
            refuse(
                "changed-videos",
                f"{earlier.label} already has {counted(len(changed), 'video')} with other labels, speech or "
                f"features, which --append leaves as they are: {name_some(changed)}.",
                "To store the new versions, prepare all the videos again without --append. "
                "If they are other videos, give them ids of their own.",
            )
        elif known:
            say(f"{earlier.label} already has {len(known):,} of the videos: {name_some(known)}.")
        return [name for name in self._collected.last_piece if name not in known]

    def _has_other_text(self, name: str, stored: list[Reference]) -> bool:
        first = stored[0]
        speech = within(self._speech.of(name), name, first.video.duration, Counter())
        labels = [Counter(each.original.events) for each in stored]
        for raw in self._collected.video(name).values():
            video = raw.video(first.video.duration)
            if all(video.duration != each.video.duration for each in stored):
                return True
            # A record with a duration and no events may be a correction that deleted them all.
            has_labels = video.events or (raw.duration and not raw.unannotated)
            is_outranked = raw.model_labelled or (raw.unannotated and first.narrated)
            if has_labels and not is_outranked and Counter(video.events) not in labels:
                return True
        return bool(speech) and list(speech) != list(first.speech)

    def _has_other_features(self, name: str, earlier: Shards, number: int) -> bool:
        reader = self._reader_of(name)
        features = reader.read(name, Counter()) if reader else None
        return features is not None and not np.array_equal(features, earlier.stored_features(number))

    def check_features(self, ids: list[str], skip_missing: bool) -> dict[str, str]:
        """Report on the videos without features. Returns those that are left out, each with its source."""
        if self._reader is None:
            return {}
        missing = {name: self._missing[name] for name in ids if name in self._missing}
        if respelled := self._reader.respelled():
            ours, theirs = next(iter(respelled.items()))
            how_many = counted(len(respelled), "id")
            say(f"Matched {how_many} that the features spell differently, such as {ours} to {theirs}.")
        if not missing:
            return {}
        everyone = self._collected.last_piece
        fault = (
            f"The features of {len(missing):,} of {counted(len(everyone), 'video')} are missing from "
            f"{name_some(sorted(set(missing.values())))}: {name_some(missing, 10)}."
        )
        remedy = "Add their features, or leave them out with --skip-missing."
        if len(missing) == len(everyone):
            raise EventcapError(f"{fault} Are these the features of these annotations?")
        if skip_missing:
            warn(f"{fault} They are left out, and listed in the manifest.")
            return missing
        present = next((name for name in everyone if name not in self._missing), None)
        if present is None or not all(map(self._speech.of, missing)):
            raise EventcapError(f"{fault} {remedy}")
        refuse("missing-features", f"{fault} With only speech, their frames are blank.", remedy)
        self._reader.read(present, Counter())  # for the width
        return {}

    def check_labels(self, ids: list[str]) -> None:
        """Check every annotation before the first feature is read, which may be hours before the last."""
        found = defaultdict(list)
        for name in ids:
            self.references(name, repairs := Counter[str]())
            if repairs["videos_with_speech"]:
                found["copied" if repairs["videos_captions_spoken"] else "described"].append(name)
            # Blank frames are made to fit the duration, so only real features can be out of step with it.
            if self._reader_of(name) and (
                repairs["durations_from_events"] or repairs["durations_from_speech"]
            ):
                found["guessed"].append(name)
        if guessed := found["guessed"]:
            refuse(
                "missing-durations",
                f"There is no duration for {counted(len(guessed), 'video')}: {name_some(guessed)}. If a "
                "video runs on after its last event or phrase, its labels lie on the wrong frames.",
                "Give each video's `duration` in the annotations, or use features from `eventcap extract`.",
            )
        if len(copied := found["copied"]) > _MOST_SPOKEN_SHARE * (len(copied) + len(found["described"])):
            refuse(
                "speech-as-captions",
                f"The captions of {counted(len(copied), 'video')} repeat the speech, so a model would learn "
                f"to copy what it hears: {name_some(copied)}.",
                "If the annotations are subtitles, give them with --speech alone.",
            )

    def sample(self, name: str, earlier: Shards | None) -> Sample:
        repairs: Counter[str] = Counter({"videos_without_features": name in self._missing})
        references, reader = self.references(name, repairs), self._reader_of(name)
        features = reader.read(name, repairs) if reader else None
        space = self._reader.feature_space(self._space_name) if self._reader else NO_FEATURES
        if features is None:
            features = blank_rows(references[0].video.duration, space.width)
        if earlier and space != earlier.stored_space:
            raise EventcapError(
                f"{earlier.label} holds features from {earlier.stored_space}, and the new ones are from "
                f"{space}. --append needs the same features, and the same --feature-space."
            )
        return Sample(references, features, replace(space, transcriber=self._speech.transcriber), repairs)

    def references(self, name: str, repairs: Counter[str]) -> list[Reference]:
        by_source, speech = self._collected.video(name), self._speech.of(name)
        duration = self._duration(name, list(by_source.values()), speech, repairs)
        speech = within(speech, name, duration, repairs)
        repairs["videos_silent"] += self._speech.has(name) and not speech
        # Subtitles say what the speech says. As annotations, a model could copy them from its input.
        narrated = self._collected.only_lists_videos or all(each.unannotated for each in by_source.values())
        if sentences := narrated_events(speech, duration) if narrated else ():
            repairs["videos_narrated"] += 1
            repairs["videos_subtitles_unused"] += any(each.events for each in by_source.values())
            by_source = {number: replace(raw, events=()) for number, raw in by_source.items()}
        repairs["videos_untimed"] += any(each.untimed for each in by_source.values())
        repairs["videos_model_labelled"] += any(each.model_labelled for each in by_source.values())

        references = []
        for number, raw in by_source.items():
            try:
                original = raw.video(duration)
                video = Video(name, duration, sentences) if sentences else repair(original, repairs)
            except EventcapError as error:
                raise EventcapError(f"{self._collected.sources[number]}: {error}.") from None
            references.append(Reference(number, video, original, raw.untimed, speech, bool(sentences)))
        if speech and not sentences:
            repairs["videos_captions_spoken"] += any(repeats(each.video, speech) for each in references)
        return references

    def _duration(self, name: str, annotated: list[RawVideo], speech: Speech, repairs: Counter[str]) -> float:
        duration = next((each.duration for each in annotated if each.duration is not None), None)
        if duration is None and (reader := self._reader_of(name)):
            duration = reader.duration(name)
        if duration is not None:
            return duration
        duration, timed = (
            max(each.video().duration for each in annotated),
            any(each.events for each in annotated),
        )
        if (spoken := max((phrase.end for phrase in speech), default=0)) > (duration if timed else 0):
            repairs["durations_from_speech"] += 1
            return spoken
        repairs["durations_from_events" if timed else "durations_unknown"] += 1
        return duration

    def _reader_of(self, name: str) -> FeatureReader | None:
        return None if name in self._missing else self._reader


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
