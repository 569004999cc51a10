"""Putting each video's labels, speech and features together for `prepare`, and checking that they fit."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.refusals import refuse
from eventcap.core.types import FeatureSpace, Video
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.repair import repair
from eventcap.datasets.annotations.sources import naming
from eventcap.datasets.collect import Collected
from eventcap.datasets.frames import Features
from eventcap.datasets.ids import match_ids
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.samples import Footage, Reference
from eventcap.datasets.shards.summary import sampled_videos
from eventcap.datasets.shards.write import Sample
from eventcap.datasets.speech.features import NO_FEATURES, blank_rows
from eventcap.datasets.speech.narration import narrated_events, repeats
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.speech.read import Transcripts, within

_MOST_SPOKEN_SHARE = 0.1  # the share of videos that may say their captions aloud, as how-to videos do


class Reader(Protocol):
    """Where the features come from. `FeatureReader` documents the methods."""

    def missing(self) -> dict[str, str]: ...
    def namesake_of(self, video_id: str) -> str | None: ...
    def respelled(self) -> dict[str, str]: ...
    def duration(self, video_id: str) -> float | None: ...
    def read(self, video_id: str, repairs: Counter[str]) -> Features: ...
    def feature_space(self, name: str | None) -> FeatureSpace: ...


@runtime_checkable
class FootageReader(Protocol):
    """A reader of video files, which gives pictures in place of features."""

    def footage(self, references: list[Reference], with_cuts: bool) -> Footage: ...


class Assembler:
    def __init__(
        self,
        collected: Collected,
        reader: Reader | None,
        transcripts: Transcripts,
        space_name: str | None,
        needs_speech: bool,
    ) -> None:
        """With `needs_speech`, the user has named the transcripts, so it is a mistake if none fits."""
        self._collected, self._reader, self._space_name = collected, reader, space_name
        self._footage = reader.footage if isinstance(reader, FootageReader) else None
        self._missing = reader.missing() if reader else {}  # each with the source that lacks its features
        self._transcripts = transcripts
        self._transcript_of = transcripts.match(collected.last_piece, required=needs_speech)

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
        speech = _within(self._speech_of(name), name, first.video.duration, Counter())
        labels = [Counter(each.original.events) for each in stored]
        for raw in self._collected.video(name).values():
            video = raw.video(first.video.duration)
            if all(video.duration != each.video.duration for each in stored):
                return True
            # A record with a duration and no events may be a correction that deleted them all.
            has_labels = video.events or (raw.duration and not raw.unannotated)
            # A model's drafts for a stored video are no change, nor are subtitles for a narrated one.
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
        files = "files" if self._footage else "features"
        if respelled := self._reader.respelled():
            ours, theirs = next(iter(respelled.items()))
            how_many = counted(len(respelled), "id")
            say(f"Matched {how_many} that the {files} spell differently, such as {ours} to {theirs}.")
        if not missing:
            return {}
        everyone = self._collected.last_piece
        fault = (
            f"The {files} of {len(missing):,} of {counted(len(everyone), 'video')} are missing from "
            f"{name_some(sorted(set(missing.values())))}: {name_some(missing, 10)}."
        )
        if namesake := self._reader.namesake_of(next(iter(missing))):
            flag = "--videos" if self._footage else "--features"
            fault += f" They have {namesake}. If that is the same video, give {flag} its own folder."
        remedy = f"Add their {files}, or leave them out with --skip-missing."
        if len(missing) == len(everyone):
            raise EventcapError(f"{fault} Are these the {files} of these annotations?")
        if skip_missing:
            warn(f"{fault} They are left out, and listed in the manifest.")
            return missing
        present = next((name for name in everyone if name not in self._missing), None)
        if present is None or not all(map(self._speech_of, missing)):
            raise EventcapError(f"{fault} {remedy}")
        refuse("missing-features", f"{fault} With only speech, their frames are blank.", remedy)
        self._reader.read(present, Counter())  # so that the blank frames get the right width
        return {}

    def check_labels(self, ids: list[str]) -> None:
        """Check every annotation before the first feature is read, which may be hours before the last."""
        found = defaultdict(list)
        for name in ids:
            references = self._references(name, repairs := Counter[str]())
            if self._footage and len({each.video.events for each in references}) > 1:
                found["versions"].append(name)
            if repairs["videos_with_speech"]:
                found["copied" if repairs["videos_captions_spoken"] else "described"].append(name)
            # A guessed duration matters only with features, since labels could then land on the wrong rows.
            is_guessed = repairs["durations_from_events"] or repairs["durations_from_speech"]
            if is_guessed and self._reader_of(name):
                found["guessed"].append(name)
        if versions := found["versions"]:
            refuse(
                "several-versions",
                f"Several files have different labels for {name_some(versions)}, and all would be taught.",
                "Give only the latest download, or take each in with `caption --corrections` and give "
                "captions.json.",
            )
        if guessed := found["guessed"]:
            refuse(
                "missing-durations",
                f"There is no duration for {counted(len(guessed), 'video')}: {name_some(guessed)}. If a "
                "video runs on after its last event or phrase, its labels lie on the wrong frames.",
                "Give each video's `duration` in the annotations, or use features from `eventcap extract`. "
                "The files of `eventcap caption` have durations, and those of `predict` do not.",
            )
        if len(copied := found["copied"]) > _MOST_SPOKEN_SHARE * (len(copied) + len(found["described"])):
            refuse(
                "speech-as-captions",
                f"The captions of {counted(len(copied), 'video')} repeat the speech, so a model would learn "
                f"to copy its input: {name_some(copied)}.",
                "If the annotations are subtitles, give them with --speech alone.",
            )

    def sample(self, name: str, earlier: Shards | None) -> Sample:
        repairs: Counter[str] = Counter({"videos_without_features": name in self._missing})
        references, reader = self._references(name, repairs), self._reader_of(name)
        features = reader.read(name, repairs) if reader else None
        space = self._reader.feature_space(self._space_name) if self._reader else NO_FEATURES
        if features is None:
            features = blank_rows(references[0].video.duration, space.width)
        if earlier and space != earlier.stored_space:
            raise EventcapError(
                f"{earlier.label} holds features from {earlier.stored_space}, and the new ones are from "
                f"{space}. --append needs the same features, and the same --feature-space."
            )
        footage = None
        if self._footage:
            has_drafts = any(each.drafts for each in self._collected.video(name).values())
            footage = self._footage(references, with_cuts=not has_drafts)
        repairs["videos_with_pictures"] += bool(footage)
        space = replace(space, transcriber=self._transcripts.transcriber)
        return Sample(references, features, space, repairs, footage)

    def _references(self, name: str, repairs: Counter[str]) -> list[Reference]:
        by_source, speech = self._collected.video(name), self._speech_of(name)
        duration = self._duration(name, list(by_source.values()), speech, repairs)
        speech = _within(speech, name, duration, repairs)
        repairs["videos_silent"] += name in self._transcript_of and not speech
        # The speech's sentences replace a tar's subtitles, which a model could copy from its input.
        narrated = self._collected.only_lists_videos or all(each.unannotated for each in by_source.values())
        if sentences := narrated_events(speech, duration) if narrated else ():
            repairs["videos_narrated"] += 1
            repairs["videos_subtitles_unused"] += any(each.events for each in by_source.values())
            by_source = {number: replace(raw, events=()) for number, raw in by_source.items()}
        repairs["videos_untimed"] += any(each.untimed for each in by_source.values())
        repairs["videos_model_labelled"] += any(each.model_labelled for each in by_source.values())

        references = []
        for number, raw in by_source.items():
            with naming(self._collected.sources[number]):
                original = raw.video(duration)
                video = Video(name, duration, sentences) if sentences else repair(original, repairs)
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
        duration = max(each.video().duration for each in annotated)
        timed = any(each.events for each in annotated)
        if (spoken := max((phrase.end for phrase in speech), default=0)) > (duration if timed else 0):
            repairs["durations_from_speech"] += 1
            return spoken
        repairs["durations_from_events" if timed else "durations_unknown"] += 1
        return duration

    def _speech_of(self, name: str) -> Speech:
        return self._transcripts.read(self._transcript_of[name]) if name in self._transcript_of else ()

    def _reader_of(self, name: str) -> Reader | None:
        return None if name in self._missing else self._reader


def _within(speech: Speech, video_id: str, duration: float, repairs: Counter[str]) -> Speech:
    kept = within(speech, video_id, duration)
    repairs["phrases_past_end"] += len(speech) - len(kept)
    repairs["videos_with_speech"] += bool(kept)
    return kept
