"""The annotation files that predictions are scored against."""

from collections.abc import Iterator, Sequence

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.ids import match_ids
from eventcap.core.types import Annotations, Predictions, Video


class References:
    """One or more annotation files, in an order that does not depend on the one they were given in."""

    def __init__(self, files: Sequence[Annotations]) -> None:
        self.files = sorted(files, key=repr)
        self.ids = sorted({video_id for file in files for video_id in file})
        if not any(self.sentences()):
            raise EventcapError(
                "The references hold no captioned events, as a test set's do not. Give annotated videos."
            )
        self.clips = all(video.clip for video in self.videos())
        if not self.clips and (clips := [video.id for video in self.videos() if video.clip]):
            raise EventcapError(
                f"The references mix untrimmed videos with clips ({name_some(clips)}), whose scores differ. "
                "Evaluate each kind on its own."
            )

    def videos(self) -> Iterator[Video]:
        for file in self.files:
            yield from file.values()

    def versions(self, video_id: str) -> list[Video]:
        """The video as each file that lists it describes it."""
        return [file[video_id] for file in self.files if video_id in file]

    def sentences(self) -> Iterator[str]:
        for video in self.videos():
            for event in video.events:
                yield from event.captions

    def match(self, predictions: Predictions, source: object = "the predictions") -> Predictions:
        """The predictions for these videos, under the ids that the references use."""
        matches = match_ids(self.ids, predictions)
        if not matches:
            raise EventcapError(
                f"No video of {source} ({name_some(predictions, 3) or 'none'}) is in the references "
                f"({name_some(self.ids, 3)}). Check that both are for the same data set and split."
            )
        return {video_id: predictions[matches[video_id]] for video_id in self.ids if video_id in matches}
