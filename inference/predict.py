"""`predict`: from a model folder and shards to a file in the ActivityNet challenge's layout."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from eventcap.core.console import say, track, warn
from eventcap.core.distributed.world import World, join_world
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.outputs import check_file
from eventcap.core.store.addresses import is_address
from eventcap.core.store.contents import model_files
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.annotations.predictions import is_own_predictions, write_predictions
from eventcap.datasets.frames import Seconds
from eventcap.datasets.shards.manifest import shard_files
from eventcap.datasets.shards.read import Shards
from eventcap.inference.predictor import Predictor
from eventcap.models.files import external_data
from eventcap.models.folder import find_model
from eventcap.models.protocol import VideoInput, places_by_start


def predict(
    model: AnyPath,
    shards: AnyPath,
    *,
    out: AnyPath | None = None,
    given_events: bool = False,
    clip: bool = False,
    beam_size: int | None = None,
    samples: int | None = None,
    batch_size: int = 32,
    windows: bool | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> Predictions:
    """Detect and describe the events of every video. Returns them by video id, and writes them to `out`.

    With `given_events`, the annotated spans are described instead of detected ones, and with `clip` each
    video is described whole. `beam_size` asks for beam search, and `samples` for the consensus of so many
    sampled captions. `windows` says whether a long video goes through overlapping windows.

    Under a launcher all ranks call this. They share out the videos, and each gets all predictions.
    """
    if given_events and clip:
        raise EventcapError("A clip is described whole. Give either --given-events or --clip.")
    videos, world = Shards([shards]), join_world()
    predictor = Predictor.load(
        model, beam_size=beam_size, samples=samples, batch_size=batch_size, windows=windows
    )
    if out is not None:
        inputs = files_read(model, shards)
        world.on_leader(lambda: check_file(Path(out), is_own_predictions, inputs=inputs, overwrite=overwrite))
    predictor.space_of(videos, ignore_feature_space)
    _check_request(predictor, videos, given_events, clip)
    predictions = predict_shards(predictor, videos, world, given_events, clip, shown_as="predict")
    if empty := [video_id for video_id, events in predictions.items() if not events]:
        fault = "No event is annotated" if given_events else "The model found no event"
        warn(f"{fault} in {len(empty):,} of {len(predictions):,} videos: {name_some(empty)}.")
    if out is not None:
        world.on_leader(
            lambda: write_predictions(predictions, out, external_data(predictor.model.trained_on))
        )
        say(f"Wrote {sum(map(len, predictions.values())):,} events of {len(predictions):,} videos to {out}.")
    return predictions


def predict_shards(
    predictor: Predictor,
    shards: Shards,
    world: World,
    given_events: bool,
    as_clips: bool = False,
    shown_as: str | None = None,
) -> Predictions:
    """All ranks call this, and each gets every video's events."""

    def predict_batch(videos: range) -> list[list[Prediction]]:
        inputs = [_read(shards, video, given_events, as_clips) for video in videos]
        return predictor.predict(inputs, shards.feature_space)

    return over_all_videos(predict_batch, shards, world, predictor.settings.batch_size, shown_as)


def over_all_videos(
    work: Callable[[range], list[list[Prediction]]],
    shards: Shards,
    world: World,
    size: int,
    shown_as: str | None,
) -> Predictions:
    """Share out batches of videos among the ranks, and gather what `work` gives for each video.

    Ranks take whole batches, so that their number changes no rounding.
    """
    numbers = range(len(shards))
    batches = [numbers[batch * size : (batch + 1) * size] for batch in world.share(-(-len(shards) // size))]
    each_video = (
        (shards.entries[video].id, events)
        for batch in batches
        for video, events in zip(batch, work(batch), strict=True)
    )
    ours = dict(track(each_video, shown_as, sum(map(len, batches))) if shown_as else each_video)
    return {video_id: events for part in world.gather(ours) for video_id, events in part.items()}


def files_read(model: AnyPath, shards: AnyPath) -> list[Path]:
    """The model's and the shards' files on this machine, which no output may replace."""
    weights = [] if is_address(model) else model_files(find_model(Path(model)))
    return [*weights, *shard_files(Path(shards))]


def _check_request(predictor: Predictor, shards: Shards, given_events: bool, clip: bool) -> None:
    if given_events and not any(entry.events for entry in shards.entries):
        raise EventcapError(
            f"{shards.label} has no annotated events. Leave out --given-events, or pass --clip."
        )
    spans_are_known = given_events or clip or all(each.clip and not each.untimed for each in shards.entries)
    predictor.require("caption" if spans_are_known else "detect", instead="Pass --given-events or --clip")
    if "caption" not in predictor.model.abilities:
        warn(f"{predictor.name} only detects events, so every sentence is empty.")


def _read(shards: Shards, index: int, given_events: bool, as_clip: bool) -> VideoInput:
    references = shards.references(index)
    video = references[0].video
    # A video with untimed captions is stored as a clip, but has events to find.
    clip = as_clip or (video.clip and (given_events or not references[0].untimed))
    plain = VideoInput(shards.features(index), video.duration, clip=clip)
    if clip or not given_events:
        return plain

    # The spans go exactly as written. A later reference adds only those that are new.
    spans: list[Seconds] = []
    numbers: list[int] = []
    for reference in references:
        written = [(event.start, event.end) for event in reference.original.events]
        new = [place for place, span in enumerate(written) if span not in spans]
        places = places_by_start(written)
        spans += [written[place] for place in new]
        numbers += [places[place] for place in new]
    return replace(plain, spans=spans, numbers=numbers)
