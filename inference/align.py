"""`align`: from an EC-SL model and shards with captions to an annotation file with timestamps."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, counted
from eventcap.core.files import json_bytes
from eventcap.core.outputs import publish
from eventcap.core.refusals import Case, accepting, refuse
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.shards.read import Shards
from eventcap.inference.job import Job, Results, over_all_videos
from eventcap.inference.predictor import Predictor
from eventcap.models.protocol import VideoInput

_FIELDS = ("duration", "timestamps", "sentences", "confidences")
_CAPTIONS_CHECKED = 1000
_BYTES_CHECKED = 2**24  # at each end of a file, to tell whether `align` wrote it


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
    job = Job(model, shards, out, part, overwrite)
    videos, predictor = job.shards, Predictor.load(model, windows=windows)
    predictor.require("localise")
    job.check_out(_is_own_alignment)
    if not videos.entries.captions.any():
        raise EventcapError(f"{videos.label} has no captions to align. Prepare it from annotated videos.")

    def finish(results: Results) -> None:
        known: Counter[bool] = Counter()  # captions, by whether the model knows a word of them

        def chunks() -> Iterator[bytes]:
            for number, (video_id, events) in enumerate(results):
                known.update(predictor.model.knows_a_word(event.sentence) for event in events)
                yield (b"," if number else b"{") + _member(video_id, videos.entries[number].duration, events)
            yield b"\n}\n"

        if out is None:
            deque(chunks(), maxlen=0)
        else:
            publish(Path(out), chunks(), _is_own_alignment, overwrite=overwrite)
        if known[False]:
            warn(f"The model knows no word of {counted(known[False], 'caption')}, whose times are guesses.")
        if videos.unknown_durations:
            warn(
                f"For {counted(videos.unknown_durations, 'video')} with no duration, times are shares of the "
                "length, from 0 to 1. For seconds, prepare the shards from annotations that give durations."
            )
        if out is not None:
            captions = counted(known.total(), "timed caption")
            say(f"Wrote {captions} of {counted(len(videos), 'video')} to {out}.")

    with accepting(accept):
        predictor.space_of(videos, ignore_feature_space)
        _check_words(predictor, videos)
        return job.run("align", predictor, partial(_find_batch, predictor, videos), finish, {})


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
    return over_all_videos(
        partial(_find_batch, predictor, shards), shards, world, predictor.settings.batch_size
    )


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


def _member(video_id: str, duration: float, events: list[Prediction]) -> bytes:
    """One video's lines in the file."""
    values = (
        duration,
        [[event.start, event.end] for event in events],
        [event.sentence for event in events],
        [event.confidence for event in events],
    )
    return json_bytes({video_id: dict(zip(_FIELDS, values, strict=True))}, indent=1)[1:].removesuffix(
        b"\n}\n"
    )


def _is_own_alignment(path: Path) -> bool:
    """People's annotations share the layout, but have no confidences, or are spaced otherwise."""
    with path.open("rb") as file:
        head = file.read(_BYTES_CHECKED)
        file.seek(max(path.stat().st_size - _BYTES_CHECKED, 0))
        tail = file.read()
    fields = [name.decode(errors="replace") for name in re.findall(rb'\n  "(.*?)": ', head)]
    in_turn = all(name == _FIELDS[place % len(_FIELDS)] for place, name in enumerate(fields))
    return (
        head.startswith(b'{\n "') and tail.endswith(b"]\n }\n}\n") and len(fields) >= len(_FIELDS) and in_turn
    )
