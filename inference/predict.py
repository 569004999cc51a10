"""`predict`: from a model folder and shards to a file in the ActivityNet challenge's layout."""

from pathlib import Path

from eventcap.core.console import say, track, warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import AnyPath, Predictions
from eventcap.core.world import World, join_world
from eventcap.datasets.shards import Shards
from eventcap.evaluation.predictions import write_predictions
from eventcap.inference.pipeline import predict_videos
from eventcap.inference.settings import DecodingSettings
from eventcap.models.folder import load_any_model
from eventcap.models.model import Model, WeakModel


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
    ignore_feature_space: bool = False,
) -> Predictions:
    """Detect and describe the events of every video. Returns them by video id, and writes them to `out`.

    With `given_events`, the annotated spans are described instead of detected ones, and with `clip` each
    video is described whole. `beam_size` asks for beam search, and `samples` for the consensus of so many
    sampled captions.

    Under a launcher all ranks call this. They share out the videos, and each gets all predictions.
    """
    settings = DecodingSettings.parse(
        {"beam_size": beam_size, "samples": samples, "batch_size": batch_size}, "predict"
    )
    check_out_file(out, "predictions.json")
    videos = Shards([shards])
    world = join_world()
    loaded = load_any_model(Path(model), world.device)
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
        world.on_leader(lambda: write_predictions(predictions, Path(out)))
        say(f"Wrote {sum(map(len, predictions.values())):,} events of {len(predictions):,} videos to {out}.")
    return predictions


def check_out_file(out: AnyPath | None, example: str) -> None:
    if out is not None and Path(out).is_dir():
        raise EventcapError(f"--out {out} is a folder. Name a file, such as {example}.")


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
