"""Applying a model to all the videos of some shards, for `predict`, `align` and validation.

Ranks and parts take whole batches, so that the results are the same for any number of them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple
from functools import partial
from itertools import chain
from pathlib import Path

from eventcap.core.console import say, track
from eventcap.core.distributed.journal import Journal, read_journal
from eventcap.core.distributed.parts import find_part, working_on
from eventcap.core.distributed.world import World, default_device, join_world, share_cores
from eventcap.core.errors import EventcapError, counted
from eventcap.core.outputs import LooksOurs, check_file
from eventcap.core.store.addresses import is_address
from eventcap.core.store.contents import content_checksum, model_files
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.shards.manifest import shard_files
from eventcap.datasets.shards.read import Shards
from eventcap.inference.predictor import Predictor
from eventcap.models.folder import find_model

Results = Iterable[tuple[str, list[Prediction]]]  # each video's id and events, in the order of the shards
Finish = Callable[[Callable[[], Results]], None]  # gets a function that reads the results, as often as needed
BatchWork = Callable[[range], list[list[Prediction]]]  # from the numbers of some videos to each one's events

_VIDEOS_AHEAD = 64  # of remote shards, that are requested before their batch comes up


class ShardPass:
    """One call of `predict` or `align`: its shards, its output, and its share of the work."""

    def __init__(
        self, model: AnyPath, shards: AnyPath, out: AnyPath | None, part: str | None, overwrite: bool
    ) -> None:
        if part is not None and out is None:
            raise EventcapError("A part's results go only to a file. Give `out`, or leave out `part`.")
        self._model, self._location, self._overwrite = model, shards, overwrite
        self._out = None if out is None else Path(out)
        self._part, self._returns_all = find_part(part), part is None
        self.shards = Shards([shards])
        # Parts never talk to each other. Ranks meet only if each is to return all the results.
        self._world = join_world() if self._returns_all else World(0, 1, default_device())
        share_cores()

    def run(
        self,
        name: str,
        predictor: Predictor,
        work: BatchWork,
        finish: Finish,
        is_ours: LooksOurs,
        **options: bool,
    ) -> Predictions:
        """Do this process's batches. One process then calls `finish`, with the results of all videos.

        `is_ours` tells an earlier output that may be replaced. Work resumes only under the same `options`.
        """
        shards, size = self.shards, predictor.settings.batch_size

        def check_out() -> None:
            if self._out:
                weights = [] if is_address(self._model) else model_files(find_model(Path(self._model)))
                inputs = [*weights, *shard_files(Path(self._location))]
                check_file(self._out, is_ours, inputs=inputs, overwrite=self._overwrite)

        self._world.on_leader(check_out)  # and again before writing, since a file may appear meanwhile
        if self._out is None or self._world.size > 1:
            predictions = over_all_videos(work, shards, self._world, size, name)
            self._world.on_leader(check_out)
            self._world.on_leader(lambda: finish(predictions.items))
            return predictions

        flags = predictor.settings.model_dump() | options
        settings = {
            "command": name,
            "model": content_checksum(find_model(Path(self._model))),
            "shards": shards.checksum,
            **{f"--{key.replace('_', '-')}": value for key, value in flags.items()},
        }
        predictions = {}

        def join(parts: list[Path]) -> None:
            check_out()
            if self._returns_all:
                predictions.update(_journalled(parts))
            finish(predictions.items if self._returns_all else partial(_journalled, parts))

        with working_on(self._out, self._part, settings, overwrite=self._overwrite) as mine:
            with Journal(mine.folder) as journal:
                batches = self._part.share(-(-len(shards) // size))
                if journal.records:
                    say(f"Resuming after {journal.records:,} of {counted(len(batches), 'batch', 'batches')}.")
                for batch in _each_batch(work, shards, batches[journal.records :], size, name):
                    journal.append([(video_id, list(map(astuple, events))) for video_id, events in batch])
            mine.finish(join)
        return predictions


def _journalled(parts: list[Path]) -> Results:
    for batch, _ in chain.from_iterable(map(read_journal, parts)):
        yield from ((video_id, [Prediction(*event) for event in events]) for video_id, events in batch)


def over_all_videos(
    work: BatchWork, shards: Shards, world: World, size: int, shown_as: str | None = None
) -> Predictions:
    """Share out batches of videos among the ranks, and gather what `work` gives for each video."""
    batches = _each_batch(work, shards, world.share(-(-len(shards) // size)), size, shown_as)
    ours = {video_id: events for batch in batches for video_id, events in batch}
    return {video_id: events for part in world.gather(ours) for video_id, events in part.items()}


def _each_batch(
    work: BatchWork, shards: Shards, batches: range, size: int, shown_as: str | None
) -> Iterator[Results]:
    videos, ahead = range(len(shards))[batches.start * size : batches.stop * size], max(size, _VIDEOS_AHEAD)
    shards.prefetch(videos[:ahead])
    starts = range(0, len(videos), size)
    for first in track(starts, shown_as, len(starts)) if shown_as else starts:
        shards.prefetch(videos[first + ahead : first + ahead + size])
        batch = videos[first : first + size]
        yield list(zip(map(shards.entries.id, batch), work(batch), strict=True))
