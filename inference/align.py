"""`align`: from an EC-SL model and shards with captions to an annotation file with timestamps."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, counted
from eventcap.core.refusals import Case, accepting, refuse
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.annotations.predictions import is_own_alignment, write_alignment
from eventcap.datasets.shards.read import Shards
from eventcap.inference.predictor import Predictor
from eventcap.inference.shard_pass import Results, ShardPass, over_all_videos
from eventcap.models.protocol import VideoInput

_CAPTIONS_CHECKED = 1000


def align(
    model: AnyPath,
    shards: AnyPath,
    *,
    out: AnyPath | None = None,
    windows: bool | None = None,
    ignore_feature_space: bool = False,
    part: str | None = None,
    overwrite: bool = False,
    accept: Sequence[Case] = (),
) -> Predictions:
    """Find every caption of the shards in its video. Any timestamps that they have are ignored.

    Returns the timed captions by video id, and writes them to `out`, in ActivityNet's layout.
    Under a launcher all ranks call this, and share out the videos. `part` is as for `predict`.
    """
    shard_pass = ShardPass(model, shards, out, part, overwrite)
    videos, predictor = shard_pass.shards, Predictor.load(model, windows=windows)
    predictor.require("localise")
    if not videos.entries.captions.any():
        raise EventcapError(f"{videos.label} has no captions to align. Prepare it from annotated videos.")

    def finish(results: Callable[[], Results]) -> None:
        sentences = (event.sentence for _, events in results() for event in events)
        known = Counter(map(predictor.model.knows_a_word, sentences))
        if known[False]:
            warn(f"The model knows no word of {counted(known[False], 'caption')}, whose times are guesses.")
        if videos.unknown_durations:
            warn(
                f"For {counted(videos.unknown_durations, 'video')} with no duration, times are shares of the "
                "length, from 0 to 1. For seconds, prepare the shards from annotations that give durations."
            )
        if out is not None:
            write_alignment(results(), (entry.duration for entry in videos.entries), Path(out), overwrite)
            captions = counted(known.total(), "timed caption")
            say(f"Wrote {captions} of {counted(len(videos), 'video')} to {out}.")

    with accepting(accept):
        predictor.space_of(videos, ignore_feature_space)
        _check_words(predictor, videos)
        work = partial(_find_batch, predictor, videos)
        return shard_pass.run("align", predictor, work, finish, is_own_alignment)


def _check_words(predictor: Predictor, shards: Shards) -> None:
    sample = list(islice(shards.captions(), _CAPTIONS_CHECKED))
    if 2 * sum(map(predictor.model.knows_a_word, sample)) < len(sample):
        refuse(
            "unknown-words",
            f"{predictor.name} knows no word of most captions in {shards.label}, so it can't time them.",
            "Train a model on these captions with `eventcap weakly`.",
        )


def find_captions(predictor: Predictor, shards: Shards, world: World) -> Predictions:
    """All ranks call this, and each gets every video's captions, in their files' order."""
    work = partial(_find_batch, predictor, shards)
    return over_all_videos(work, shards, world, predictor.settings.batch_size)


def _find_batch(predictor: Predictor, shards: Shards, videos: range) -> list[list[Prediction]]:
    """A model may place a list's sentences together, so each annotation file gets a list of its own."""
    inputs, texts, counts = [], [], []
    for video in videos:
        references = shards.references(video)
        duration, speech = references[0].video.duration, references[0].speech
        features = predictor.read_features(shards, video)
        inputs += [VideoInput(features, duration, speech=speech)] * len(references)
        for events in (reference.original.events for reference in references):
            texts.append([text for event in events for text in event.captions if text.strip()])
        counts.append(len(references))
    found = iter(predictor.localise(inputs, texts))
    return [[event for events in islice(found, count) for event in events] for count in counts]
