"""`predict`: from a model folder and shards to a file in the ActivityNet challenge's layout."""

from collections.abc import Iterator, Sequence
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
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import find_model, load_any_model
from eventcap.models.history import external_data
from eventcap.models.model import Model, WeakModel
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
    settings = DecodingSettings.parse(
        {"beam_size": beam_size, "samples": samples, "batch_size": batch_size, "windows": windows}, "predict"
    )
    videos = Shards([shards])
    world = join_world()
    loaded = load_any_model(Path(model), world.device)
    if out is not None:
        inputs = files_read(model, shards)
        world.on_leader(lambda: check_file(Path(out), is_own_predictions, inputs=inputs, overwrite=overwrite))
    loaded.require_features(videos.feature_space, videos.label, str(model), ignore_feature_space)
    _check_abilities(loaded, str(model), videos, given_events, clip)

    share = share_of_videos(world, len(videos), settings.batch_size)
    ours = dict(
        track(predict_videos(loaded, videos, share, settings, given_events, clip), "predict", len(share))
    )
    predictions = {video_id: events for part in world.gather(ours) for video_id, events in part.items()}
    if empty := [video_id for video_id, events in predictions.items() if not events]:
        fault = "No event is annotated" if given_events else "The model found no event"
        warn(f"{fault} in {len(empty):,} of {len(predictions):,} videos: {name_some(empty)}.")
    if out is not None:
        world.on_leader(lambda: write_predictions(predictions, out, external_data(loaded.trained_on)))
        say(f"Wrote {sum(map(len, predictions.values())):,} events of {len(predictions):,} videos to {out}.")
    return predictions


def predict_videos(
    model: Model | WeakModel,
    shards: Shards,
    videos: Sequence[int],
    settings: DecodingSettings,
    given_events: bool,
    as_clips: bool = False,
) -> Iterator[tuple[str, list[Prediction]]]:
    """The id and the events of each of the numbered videos."""
    for first in range(0, len(videos), settings.batch_size):
        batch = videos[first : first + settings.batch_size]
        inputs = [_read(shards, video, given_events, as_clips) for video in batch]
        described = Predictor(model, settings).predict(inputs, shards.feature_space)
        yield from zip((shards.entries[video].id for video in batch), described, strict=True)


def files_read(model: AnyPath, shards: AnyPath) -> list[Path]:
    """The model's and the shards' files on this machine, which no output may replace."""
    weights = [] if is_address(model) else model_files(find_model(Path(model)))
    return [*weights, *shard_files(Path(shards))]


def share_of_videos(world: World, videos: int, batch_size: int) -> range:
    """Ranks take whole batches, so that their number changes no rounding."""
    batches = world.share(-(-videos // batch_size))
    return range(videos)[batches.start * batch_size : batches.stop * batch_size]


def _check_abilities(
    model: Model | WeakModel, name: str, shards: Shards, given_events: bool, clip: bool
) -> None:
    if given_events and clip:
        raise EventcapError("A clip is described whole. Give either --given-events or --clip.")
    if model.detector is None and model.captioner is None:
        raise EventcapError(f"{name} is only pretrained. Fine-tune it first: eventcap finetune --init {name}")
    if given_events and not any(entry.events for entry in shards.entries):
        raise EventcapError(
            f"{shards.label} has no annotated events. Leave out --given-events, or pass --clip."
        )
    if given_events or clip or all(entry.clip and not entry.untimed for entry in shards.entries):
        if model.captioner is None:
            raise EventcapError(f"{name} only detects events. Fine-tune it with --task captioning first.")
    elif model.detector is None:
        raise EventcapError(
            f"{name} only captions. Pass --given-events or --clip, or fine-tune it with --task detection."
        )
    elif model.captioner is None:
        warn(f"{name} only detects events, so every sentence is empty.")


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
