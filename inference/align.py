"""`align`: from an EC-SL model and shards with captions to an annotation file with timestamps."""

from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World, join_world
from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import check_file, write_file
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.shards.read import Shards
from eventcap.inference.predict import files_read, over_all_videos
from eventcap.inference.predictor import Predictor
from eventcap.models.protocol import VideoInput


def align(
    model: AnyPath,
    shards: AnyPath,
    *,
    out: AnyPath | None = None,
    windows: bool | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> Predictions:
    """Find every caption of the shards in its video. Any timestamps that they have are ignored.

    Returns the timed captions by video id, and writes them to `out`, in ActivityNet's layout.
    Under a launcher all ranks call this, and share out the videos.
    """
    videos, world = Shards([shards]), join_world()
    predictor = Predictor.load(model, windows=windows)
    predictor.require("localise")
    if out is not None:
        inputs = files_read(model, shards)
        world.on_leader(lambda: check_file(Path(out), _is_own_alignment, inputs=inputs, overwrite=overwrite))
    predictor.space_of(videos, ignore_feature_space)
    if not any(entry.captions for entry in videos.entries):
        raise EventcapError(f"{videos.label} has no captions to align. Prepare it from annotated videos.")

    found = find_captions(predictor, videos, world, "align")
    texts = [event.sentence for events in found.values() for event in events]
    if unknown := sum(not predictor.model.knows_a_word(text) for text in texts):
        warn(f"The model knows no word of {unknown:,} captions, so their times are guesses.")
    if videos.unknown_durations:
        warn(
            f"{videos.unknown_durations:,} videos have no duration, so their times are shares of their "
            "length, from 0 to 1. For seconds, prepare them from annotations that give durations."
        )
    if out is not None:
        world.on_leader(lambda: _write(found, videos, Path(out)))
        say(f"Wrote {len(texts):,} timed captions of {len(found):,} videos to {out}.")
    return found


def find_captions(
    predictor: Predictor, shards: Shards, world: World, shown_as: str | None = None
) -> Predictions:
    """All ranks call this, and each gets every video's captions, in their files' order."""

    def find(videos: range) -> list[list[Prediction]]:
        inputs, texts = [], []
        for video in videos:
            references = shards.references(video)
            inputs.append(VideoInput(shards.features(video), references[0].video.duration))
            events = [event for reference in references for event in reference.original.events]
            texts.append([text for event in events for text in event.captions if text.strip()])
        return predictor.localise(inputs, texts)

    return over_all_videos(find, shards, world, predictor.settings.batch_size, shown_as)


def _is_own_alignment(path: Path) -> bool:
    """People's annotations share the layout, but have no confidences."""
    content = read_json(path)
    fields = {tuple(video) for video in content.values()}
    ours = fields == {("duration", "timestamps", "sentences", "confidences")}
    return ours and path.read_bytes() == json_bytes(content, indent=1)


def _write(found: Predictions, shards: Shards, path: Path) -> None:
    annotations = {
        video_id: {
            "duration": shards.references(number)[0].video.duration,
            "timestamps": [[event.start, event.end] for event in events],
            "sentences": [event.sentence for event in events],
            "confidences": [event.confidence for event in events],
        }
        for number, (video_id, events) in enumerate(found.items())
    }
    write_file(path, json_bytes(annotations, indent=1))
