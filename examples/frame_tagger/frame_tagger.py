"""A model of your own: it labels each frame with a common caption, and a run of one label is an event.

pip install examples/frame_tagger
python -m frame_tagger ANNOTATIONS.json SHARDS RUN [STEPS]
eventcap predict RUN SHARDS --out predictions.json
"""

import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import eventcap


class FrameTagger(eventcap.Network):
    method = "frame-tagger"  # the name of its entry point in pyproject.toml

    def __init__(self, feature_width: int, sentences: list[str]) -> None:
        super().__init__(feature_width=feature_width, sentences=sentences)
        self.sentences = sentences  # label 0 is no event, and label n is sentence n - 1
        self.labels = {sentence: label for label, sentence in enumerate(sentences, start=1)}
        self.layers = nn.Sequential(
            nn.Conv1d(feature_width, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, len(sentences) + 1, 1)
        )

    def forward(self, videos: list[eventcap.Sample]) -> dict[str, Tensor]:
        """Each loss is summed over the videos. eventcap divides it by the size of the global batch."""
        losses = []
        for video in videos:
            labels = video.features.new_zeros(len(video.features), dtype=torch.long)
            for event in video.events:
                for caption in event.captions[:1]:
                    labels[frames_of(video, event.start, event.end)] = self.labels.get(caption, 0)
            losses.append(F.cross_entropy(self.layers(video.features.T).T, labels))
        return {"labels": torch.stack(losses).sum()}

    def predict(
        self, video: eventcap.Sample, spans: Sequence[tuple[float, float]] | None
    ) -> list[eventcap.Prediction]:
        chances = self.layers(video.features.T).T.softmax(dim=1)  # (frames, labels)
        if spans is None:
            labels, lengths = chances.argmax(dim=1).unique_consecutive(return_counts=True)
            edges = [0.0, *(lengths.cumsum(dim=0) * video.duration / len(chances)).tolist()]
            spans = [(edges[run], edges[run + 1]) for run, label in enumerate(labels) if label]
        events = []
        for start, end in spans:
            confidence, best = chances[frames_of(video, start, end), 1:].mean(dim=0).max(dim=0)
            events.append(eventcap.Prediction(start, end, self.sentences[best], confidence.item()))
        return events


def frames_of(video: eventcap.Sample, start: float, end: float) -> slice:
    """The frames of a span in seconds. There is always at least one."""
    rate = len(video.features) / video.duration
    first = min(max(math.floor(start * rate + 0.5), 0), len(video.features) - 1)
    return slice(first, max(round(end * rate), first + 1))


def main(annotations: str, shards: str, out: str, steps: str = "300") -> None:
    """`annotations` is the file, in ActivityNet's layout, that `shards` were prepared from."""
    videos = json.loads(Path(annotations).read_bytes()).values()
    counts = Counter(sentence.strip() for video in videos for sentence in video["sentences"])
    config = eventcap.load_config(train=shards, preset="tiny", settings={"pretrain.steps": int(steps)})
    torch.manual_seed(config.seed)
    network = FrameTagger(eventcap.inspect(shards)["feature_width"], [s for s, _ in counts.most_common(1000)])
    eventcap.run_task(network, config, out, losses={"labels": 1.0})


if __name__ == "__main__":
    main(*sys.argv[1:])
