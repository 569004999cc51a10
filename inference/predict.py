"""`predict`: from a model folder and shards to a file in the ActivityNet challenge's layout."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, counted
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import AnyPath, InferencePrecision, Prediction, Predictions
from eventcap.datasets.annotations.predictions import is_own_predictions, write_predictions
from eventcap.datasets.frames import Seconds
from eventcap.datasets.shards.read import Shards
from eventcap.inference.job import Job, Results, over_all_videos
from eventcap.inference.predictor import Predictor
from eventcap.models.files import external_data
from eventcap.models.protocol import VideoInput, places_by_start

_EXAMPLES = 5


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
    job = Job(model, shards, out, part, overwrite)
    predictor = Predictor.load(
        model,
        beam_size=beam_size,
        samples=samples,
        min_confidence=min_confidence,
        batch_size=batch_size,
        precision=precision,
        windows=windows,
    )
    job.check_out(is_own_predictions)
    videos = counted(len(job.shards), "video")
    nothing = "No event is annotated" if given_events else "The model found no event"
    if min_confidence and not given_events:
        nothing += f" with --min-confidence {min_confidence:g}"

    def finish(results: Results) -> None:
        tally = _Tally()
        if out is None:
            deque(tally.counting(results), maxlen=0)
        else:
            trained_on = external_data(predictor.model.trained_on)
            write_predictions(tally.counting(results), out, trained_on, overwrite=overwrite)
        if tally.empty:
            more = f" and {tally.empty - len(tally.examples):,} more" * (tally.empty > len(tally.examples))
            warn(f"{nothing} in {tally.empty:,} of {videos}: {', '.join(tally.examples)}{more}.")
        if out is not None:
            say(f"Wrote {counted(tally.events, 'event')} of {videos} to {out}.")

    predict_batch = partial(_predict_batch, predictor, job.shards, given_events, clip)
    options = {"--given-events": given_events, "--clip": clip}
    with accepting(accept):
        predictor.space_of(job.shards, ignore_feature_space)
        _check_request(predictor, job.shards, given_events, clip)
        return job.run("predict", predictor, predict_batch, finish, options)


def predict_shards(
    predictor: Predictor, shards: Shards, world: World, given_events: bool, as_clips: bool = False
) -> Predictions:
    """All ranks call this, and each gets every video's events."""
    predict_batch = partial(_predict_batch, predictor, shards, given_events, as_clips)
    return over_all_videos(predict_batch, shards, world, predictor.settings.batch_size)


@dataclass
class _Tally:
    """What the closing message says, counted while the predictions pass on their way to the file."""

    events: int = 0
    empty: int = 0  # videos without an event
    examples: list[str] = field(default_factory=list)  # the first few of those

    def counting(self, results: Results) -> Results:
        for video_id, events in results:
            self.events, self.empty = self.events + len(events), self.empty + (not events)
            if not events and len(self.examples) < _EXAMPLES:
                self.examples.append(video_id)
            yield video_id, events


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
