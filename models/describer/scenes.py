"""A video's scenes: it is cut finely, and the pieces are merged by what their pictures show.

A picture is embedded every two seconds, and kernel temporal segmentation groups the embeddings. Every scene
has the same price, so alternating shots of one activity stay together, and a longer video gets more scenes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from threading import Lock
from typing import Any

import numpy as np
import torch
from PIL import Image

from eventcap.datasets.frames import Features, Seconds, Span, to_seconds, to_span
from eventcap.models.change_points import segments_at_price
from eventcap.models.describer.colours import WIDTH as COLOUR_WIDTH
from eventcap.models.describer.thumbnails import Thumbnails
from eventcap.models.hub import explained, find_pretrained, load_weights
from eventcap.models.protocol import VideoInput

DEFAULT_ENCODER = "facebook/dinov2-small"
FRAME_RATE = 2.0

_STEP = 4  # rows from one embedded picture to the next
# A scene's price at a detail of 1, in squared distances between embeddings. It gives three minutes about six
# scenes. ActivityNet's annotators give them four on average, and twelve in the videos on which it was chosen.
_PRICE = 1.5
_HORIZON = 1500  # steps. With it, a montage whose shots never settle is cut every three minutes or so.
_SHORTEST_SCENE = 2  # steps
_SHORTEST_STILL = 8  # the rows for which a still picture must stay to be a scene, at a detail of 1
_UNCHANGED = 0.01  # a picture that differs from the last embedded one in a smaller share is not embedded
_NEAR = 10  # rows within which a change of topic moves to a cut between pictures

_SIZE = (140, 98)  # 70 patches, which tell scenes apart at a quarter of the usual size's cost
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH_SIZE = 16


class SceneEncoder:
    """DINOv2's mean patch embedding. The weights are fetched and loaded only for a video that needs them."""

    def __init__(self, source: str, device: torch.device | str) -> None:
        self._source, self._device, self._lock = source, device, Lock()
        self._failure = f"--backbone {source} cannot embed pictures", f"Give it a copy of {DEFAULT_ENCODER}."

    def embed(self, pictures: Iterable[Image.Image]) -> Features:
        """A row of unit length for each picture."""
        small, rows = (np.asarray(each.resize(_SIZE, Image.Resampling.BILINEAR)) for each in pictures), []
        while batch := list(islice(small, _BATCH_SIZE)):
            pixels = torch.from_numpy((np.stack(batch) / 255 - _MEAN) / _STD).permute(0, 3, 1, 2)
            with self._lock, explained(*self._failure), torch.inference_mode():
                patches = self._model(pixels.to(self._device, torch.float32)).last_hidden_state[:, 1:]
            rows += torch.nn.functional.normalize(patches.mean(dim=1)).tolist()
        return np.array(rows, np.float32)

    @cached_property
    def _model(self) -> Any:
        from transformers import Dinov2Model  # takes seconds

        found = find_pretrained(self._source, "--backbone", check=lambda folder: None)
        return load_weights(Dinov2Model, found.folder, dtype=torch.float32).to(self._device)


@dataclass(frozen=True)
class Scene:
    seconds: Seconds
    rows: Sequence[int]  # of the pictures that may stand for it
    looks: Features  # a vector for each of those, of unit length
    likeness: float = 0.0  # the cosine between its embeddings and those of the scene before, if both have any
    stands_apart: bool = False  # it starts a slide or a topic, so it never joins the scene before it

    @classmethod
    def given(cls, seconds: Seconds, video: VideoInput) -> "Scene":
        """A span that needs no cutting, and so no encoder. Its pictures are compared by their colours."""
        first, last = to_span(*seconds, video.duration, len(video.features))
        return cls(seconds, range(first, last), video.features[first:last, :COLOUR_WIDTH])

    def typical_rows(self, most: int) -> list[int]:
        """The typical row of each of `most` equal parts of the scene, or every row of a shorter scene."""
        edges = sorted({len(self.rows) * part // most for part in range(most + 1)})
        return [self.rows[typical_row(self.looks, part)] for part in pairwise(edges)]


def typical_row(features: Features, span: Span) -> int:
    """The row in the span's middle half that is most like the whole span, and so no flash or cutaway."""
    first, last = span
    margin = (last - first) // 4
    mean = features[first:last].mean(axis=0, dtype=np.float32)
    return first + margin + int((features[first + margin : last - margin] @ mean).argmax())


class Scenes:
    """Cuts one video, at any number of details. Its pictures are embedded once at most."""

    def __init__(self, video: VideoInput, encoder: SceneEncoder) -> None:
        self._video, self._encoder, self._thumbnails = video, encoder, Thumbnails(video.features)
        self._sampled = range(min(_STEP, len(self._thumbnails)) // 2, len(self._thumbnails), _STEP)
        self._embedded: list[int] = []  # positions among the thumbnails
        self._stand_ins: list[int] = []  # for each sample, the number of the embedded picture that it equals
        for at in self._sampled:
            if not self._embedded or self._thumbnails.difference(self._embedded[-1], at) > _UNCHANGED:
                self._embedded.append(at)
            self._stand_ins.append(len(self._embedded) - 1)

    def cut(self, detail: float, topic_changes: Sequence[float] = ()) -> list[Scene]:
        """Scenes that cover the video. `topic_changes` are seconds at which the speech turns elsewhere."""
        thumbnails, video = self._thumbnails, self._video
        # Each scene's first position, and whether it stands apart, which a new slide does.
        starts = {0: False} | thumbnails.still_changes(max(round(_SHORTEST_STILL / detail), 2))
        for piece in pairwise([*starts, len(thumbnails)]):
            starts |= dict.fromkeys(self._cuts_within(piece, _PRICE / detail), False)
        for time in topic_changes:
            at = int(np.searchsorted(thumbnails.rows, time * FRAME_RATE))
            nearest = min([*starts, len(thumbnails)], key=lambda start: abs(start - at))
            starts[nearest if abs(nearest - at) <= _NEAR else at] = True

        scenes: list[Scene] = []
        edges = [*thumbnails.rows, len(video.features)]
        earlier = None  # the previous scene's mean embedding
        for first, last in pairwise(sorted({*starts, len(thumbnails)})):
            span = edges[first] if scenes else 0, edges[last]  # the first scene includes a fade from black
            seconds = to_seconds(span, video.duration, len(video.features))
            samples = self._samples_in((first, last))
            if self._is_varied(samples):
                rows, looks = [edges[self._sampled[each]] for each in samples], self._looks(samples)
                mean = looks.sum(axis=0) / np.linalg.norm(looks.sum(axis=0))
            else:
                rows, looks, mean = edges[first:last], video.features[edges[first:last], :COLOUR_WIDTH], None
            likeness = 0.0 if mean is None or earlier is None else float(mean @ earlier)
            scenes.append(Scene(seconds, rows, looks, likeness, starts[first]))
            earlier = mean
        return scenes

    def _cuts_within(self, piece: Span, price: float) -> list[int]:
        """Each cut lies between two samples, where the picture changes most."""
        if not self._is_varied(samples := self._samples_in(piece)):
            return []
        segments = segments_at_price(self._looks(samples), price, _SHORTEST_SCENE, _HORIZON)
        following = (self._sampled[samples[first]] for first, _ in segments[1:])
        return [self._thumbnails.sharpest_change(at - _STEP + 1, at) for at in following]

    def _samples_in(self, span: Span) -> range:
        return range(*(len(range(self._sampled.start, edge, _STEP)) for edge in span))

    def _is_varied(self, samples: range) -> bool:
        """Whether the samples are enough for two scenes, and differ. Only then is the encoder needed."""
        return (
            len(samples) >= 2 * _SHORTEST_SCENE
            and self._stand_ins[samples[0]] != self._stand_ins[samples[-1]]
        )

    def _looks(self, samples: range) -> Features:
        return self._embeddings[self._stand_ins[samples.start : samples.stop]]

    @cached_property
    def _embeddings(self) -> Features:
        assert self._video.pictures
        pictures = self._video.pictures([self._thumbnails.rows[at] for at in self._embedded])
        return self._encoder.embed(map(self._thumbnails.without_bars, pictures))
