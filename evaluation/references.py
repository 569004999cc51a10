"""The annotation files that predictions are scored against."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Annotations, Event, Predictions, Video
from eventcap.datasets.ids import match_ids

ScoredTask = Literal["dense_captioning", "given_events", "detection", "clip_captioning", "localisation"]


def has_caption(event: Event) -> bool:
    return any(caption.strip() for caption in event.captions)


class References:
    """One or more annotation files, in an order that does not depend on the one they were given in."""

    def __init__(self, files: Sequence[Annotations], source: str = "the references") -> None:
        self.files = sorted(files, key=repr)
        self.ids = sorted({video_id for file in files for video_id in file})
        self.has_captions = any(map(has_caption, self.events()))
        self.clips = all(video.clip for video in self.videos())
        if not self.has_captions and not any(video.events and not video.clip for video in self.videos()):
            raise EventcapError(
                f"There are no captions or times to score against in {source}. Is it a test set? "
                "Give annotated videos."
            )
        if not self.clips and (clips := [video.id for video in self.videos() if video.clip]):
            raise EventcapError(
                f"There are both untrimmed videos and clips ({name_some(clips)}) in {source}, and they are "
                "scored differently. Evaluate each kind on its own."
            )

    def videos(self) -> Iterator[Video]:
        for file in self.files:
            yield from file.values()

    def versions(self, video_id: str) -> list[Video]:
        """The video's annotations, one from each file that lists it."""
        return [file[video_id] for file in self.files if video_id in file]

    def places(self, video_ids: Iterable[str]) -> list[int]:
        """Each video's index in `ids`, which is also its row in a tally."""
        place = {video_id: number for number, video_id in enumerate(self.ids)}
        return [place[video_id] for video_id in video_ids]

    def events(self) -> Iterator[Event]:
        for video in self.videos():
            yield from video.events

    def sentences(self) -> Iterator[str]:
        for event in self.events():
            yield from event.captions

    def captioned(self) -> "References":
        """The files that have captions, which are those that sentences are scored against.

        An event without a caption gets an empty one, as in the official tools.
        """
        if self.clips:
            return self
        return References(
            [
                {video_id: _with_empty_captions(video) for video_id, video in file.items()}
                for file in self.files
                if any(has_caption(event) for video in file.values() for event in video.events)
            ]
        )

    def match(self, predictions: Predictions, source: object = "the predictions") -> Predictions:
        """The predictions for these videos, under the ids that the references use."""
        matches = match_ids(self.ids, predictions)
        if not matches:
            raise EventcapError(
                f"No video of {source} ({name_some(predictions, 3) or 'none'}) is in the references "
                f"({name_some(self.ids, 3)}). Check that both are for the same data set and split."
            )
        return {video_id: predictions[matches[video_id]] for video_id in self.ids if video_id in matches}


def _with_empty_captions(video: Video) -> Video:
    events = (event if event.captions else replace(event, captions=("",)) for event in video.events)
    return replace(video, events=tuple(events))
