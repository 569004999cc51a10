"""`predict`: from a model folder and shards to a file in the ActivityNet challenge's layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import AnyPath, InferencePrecision, Prediction, Predictions
from eventcap.datasets.annotations.predictions import is_own_predictions, write_predictions
from eventcap.datasets.frames import Seconds
from eventcap.datasets.shards.read import Shards
from eventcap.inference.predictor import Predictor
from eventcap.inference.shard_pass import Results, ShardPass, over_all_videos
from eventcap.models.files import external_data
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
    min_confidence: float = 0.0,
    batch_size: int = 32,
    precision: InferencePrecision = "auto",
    windows: bool | None = None,
    ignore_feature_space: bool = False,
    part: str | None = None,
    overwrite: bool = False,
    accept: Sequence[Case] = (),
) -> Predictions:
    """Detect and describe the events of every video. Returns them by video id, and writes them to `out`.

    With `given_events`, the annotated spans are described instead of detected ones, and with `clip` each
    video is described whole. `beam_size` asks for beam search, and `samples` for the consensus of so many
    sampled captions. `windows` says whether a long video goes through overlapping windows.
    `precision` is the captioner's, and "auto" is bf16 where that is faster. Detection is always in float32.

    Under a launcher all ranks call this. They share out the videos, and each gets all predictions.
    With `part`, which is "I/N" as for the command, the predictions go only to `out`, and none is
    returned. So "1/1" predicts for any number of videos in the same memory.
    """
    if given_events and clip:
        raise EventcapError("A clip is described whole. Give either --given-events or --clip.")
    shard_pass = ShardPass(model, shards, out, part, overwrite)
    predictor = Predictor.load(
        model,
        beam_size=beam_size,
        samples=samples,
        min_confidence=min_confidence,
        batch_size=batch_size,
        precision=precision,
        windows=windows,
    )
    videos = shard_pass.shards
    nothing = "No event is annotated" if given_events else "The model found no event"
    if min_confidence and not given_events:
        nothing += f" with --min-confidence {min_confidence:g}"

    def finish(results: Callable[[], Results]) -> None:
        total = counted(len(videos), "video")
        if empty := [video_id for video_id, events in results() if not events]:
            warn(f"{nothing} in {len(empty):,} of {total}: {name_some(empty)}.")
        if out is not None:
            write_predictions(results(), out, external_data(predictor.model.trained_on), overwrite=overwrite)
            say(f"Wrote {counted(sum(len(each) for _, each in results()), 'event')} of {total} to {out}.")

    with accepting(accept):
        predictor.space_of(videos, ignore_feature_space)
        _check_request(predictor, videos, given_events, clip)
        work = partial(_predict_batch, predictor, videos, given_events, clip)
        return shard_pass.run(
            "predict", predictor, work, finish, is_own_predictions, given_events=given_events, clip=clip
        )


def predict_shards(
    predictor: Predictor, shards: Shards, world: World, given_events: bool, as_clips: bool = False
) -> Predictions:
    """All ranks call this, and each gets every video's events."""
    predict_batch = partial(_predict_batch, predictor, shards, given_events, as_clips)
    return over_all_videos(predict_batch, shards, world, predictor.settings.batch_size)


def _predict_batch(
    predictor: Predictor, shards: Shards, given_events: bool, as_clips: bool, videos: range
) -> list[list[Prediction]]:
    inputs = [_read(predictor, shards, video, given_events, as_clips) for video in videos]
    return predictor.predict(inputs, shards.stored_space)


def _check_request(predictor: Predictor, shards: Shards, given_events: bool, clip: bool) -> None:
    if given_events and (shards.is_narrated or not shards.entries.events.any()):
        raise EventcapError(
            f"{shards.label} has no annotated events. Leave out --given-events, or pass --clip."
        )
    spans_are_known = given_events or clip or (shards.entries.clip & ~shards.entries.untimed).all()
    predictor.require("caption" if spans_are_known else "detect", instead="Pass --given-events or --clip")
    if "caption" not in predictor.model.abilities:
        warn(f"{predictor.name} only detects events, so every sentence is empty.")


def _read(predictor: Predictor, shards: Shards, index: int, given_events: bool, as_clip: bool) -> VideoInput:
    references = shards.references(index)
    video = references[0].video
    # A video with untimed captions is stored as a clip, but has events to find.
    clip = as_clip or (video.clip and (given_events or not references[0].untimed))
    features = predictor.read_features(shards, index)
    plain = VideoInput(features, video.duration, clip=clip, speech=references[0].speech)
    if clip or not given_events:
        return plain

    # The spans go exactly as written. A later reference adds only those that are new.
    spans: list[Seconds] = []
    numbers: list[int] = []
    for reference in references:
        written = [(event.start, event.end) for event in reference.original.events]
        earlier = set(spans)
        new = [place for place, span in enumerate(written) if span not in earlier]
        places = places_by_start(written)
        spans += [written[place] for place in new]
        numbers += [places[place] for place in new]
    return replace(plain, spans=spans, numbers=numbers)
