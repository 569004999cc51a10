"""`caption`: from a model and videos to JSON, subtitles and a report."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from eventcap.core.console import say, track
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import AnyPath, Event, Predictions, Video, as_paths
from eventcap.datasets.annotations.read import read_annotations
from eventcap.datasets.features import unannotated as stored_features
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.features.unannotated import StoredFeatures
from eventcap.datasets.frames import Features
from eventcap.datasets.ids import match_ids
from eventcap.inference.caption_folder import CaptionFolder
from eventcap.inference.captioner import Captioner, check_request, load_extractor
from eventcap.inference.html_report import Section
from eventcap.inference.predictor import Predictor
from eventcap.models.files import external_data
from eventcap.video.files import each_readable, find_videos


def caption(
    model: AnyPath,
    videos: AnyPath | Sequence[AnyPath],
    *,
    out: AnyPath,
    references: AnyPath | Sequence[AnyPath] = (),
    split: str | None = None,
    span: tuple[float, float] | None = None,
    clip: bool = False,
    duration: float | None = None,
    backbone: AnyPath | None = None,
    beam_size: int | None = None,
    windows: bool | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> Predictions:
    """Caption video files, folders of them, or feature files. Returns the events by video id.

    The folder `out` gets captions.json, <id>.vtt and <id>.srt for each video, and report.html, which
    shows the events of the annotation files `references` too. Videos that earlier calls captioned there
    are kept. `duration` is for features that have none.
    """
    out, paths = Path(out), as_paths(videos)
    stored = [StoredFeatures(path) for path in paths if path.suffix in stored_features.EXTENSIONS]
    others = [path for path in paths if path.suffix not in stored_features.EXTENSIONS]
    files = find_videos(others) if others or not stored else {}
    if duration is not None and not (stored and 0 < duration < math.inf):
        raise EventcapError("--duration is for feature files, and is a number of seconds above 0.")
    ids = [*files, *(video_id for each in stored for video_id in each.ids)]
    if repeated := [video_id for video_id, count in Counter(ids).items() if count > 1]:
        raise EventcapError(f"Several inputs hold {name_some(repeated)}. Give each video once.")
    folder = CaptionFolder(out, ids, as_paths(references), overwrite)
    truth = _read_references(as_paths(references), split, ids)
    durations = {name: duration or truth[name][0].duration for name in ids if duration or truth[name]}

    predictor = Predictor.load(model, beam_size=beam_size, windows=windows)
    captioner = Captioner(predictor)
    check_request(predictor, span, clip)
    sources = [_read_stored(each, durations, predictor, ignore_feature_space) for each in stored]
    sections = []
    for video_id, features, seconds in chain(*sources, _read_videos(files, predictor, backbone)):
        try:
            events = captioner(features, duration=seconds, span=span, clip=clip)
        except EventcapError as error:
            raise EventcapError(f"{video_id}: {error}") from None
        annotated = [_events_of(video, seconds) for video in truth[video_id]]
        sections.append(Section(video_id, seconds, events, annotated))
    return folder.add(sections, files, predictor.name, external_data(predictor.model.trained_on))


def _read_references(paths: list[Path], split: str | None, ids: list[str]) -> dict[str, list[Video]]:
    """Each video as the files that list it describe it."""
    truth: dict[str, list[Video]] = {video_id: [] for video_id in ids}
    for path in paths:
        annotations = read_annotations(path, split)
        if not (matches := match_ids(ids, annotations)):
            raise EventcapError(
                f"No video of {path} ({name_some(annotations, 3)}) is among those to caption "
                f"({name_some(ids, 3)}). Check the file, or leave it out of --references."
            )
        for video_id, theirs in matches.items():
            truth[video_id].append(annotations[theirs])
    return truth


def _events_of(video: Video, duration: float) -> list[Event]:
    """A clip's captions are about all of it, and its annotation may not know how long that is."""
    return [replace(event, end=duration) if video.clip else event for event in video.events]


def _read_videos(
    files: dict[str, Path], predictor: Predictor, backbone: AnyPath | None
) -> Iterator[tuple[str, Features, float]]:
    if files:
        extractor = load_extractor(predictor, backbone)
        for video_id, (features, duration) in each_readable(
            files, "caption", lambda video_id, on_progress: extractor.from_file(files[video_id], on_progress)
        ):
            yield video_id, features, duration


def _read_stored(
    stored: StoredFeatures, durations: dict[str, float], predictor: Predictor, any_name: bool
) -> Iterator[tuple[str, Features, float]]:
    space = predictor.model.feature_spaces[0]
    mismatch = f"but {predictor.name} has features from {space}."
    # Shards may have been given a name of the user's own, so the extraction decides where there is one.
    expected = space_name(space.extraction) if space.extraction else space.name
    if stored.extraction is None:
        say(f"{stored.path} does not name its extractor, so only its width is checked against {space}.")
    elif (name := space_name(stored.extraction)) != expected and not any_name:
        raise EventcapError(
            f"{stored.path} holds features from '{name}', {mismatch} "
            "If the extractor is the same, pass --ignore-feature-space."
        )
    for video_id, features, duration in track(stored.read(durations), "caption", len(stored.ids)):
        if features.shape[1] != space.width:
            raise EventcapError(f"{stored.path} holds features of width {features.shape[1]}, {mismatch}")
        yield video_id, features, duration
