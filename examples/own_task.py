"""Train a network of your own, which counts a video's events. It resumes, uses ranks and logs to MLflow.

python examples/own_task.py SHARDS RUN [STEPS]
deepspeed --num_gpus 2 --no_local_rank examples/own_task.py SHARDS RUN
"""

import sys

import torch
from torch import Tensor, nn

import eventcap


class EventCounter(nn.Module):
    def __init__(self, feature_width: int) -> None:
        super().__init__()
        self.encoder = nn.Conv1d(feature_width, 32, kernel_size=3, padding=1)
        self.head = nn.Linear(32, 1)

    def forward(self, videos: list[eventcap.Sample]) -> dict[str, Tensor]:
        """Each loss is summed over the videos. eventcap divides it by the size of the global batch."""
        pooled = torch.stack([self.encoder(video.features.T).relu().mean(dim=1) for video in videos])
        counts = pooled.new_tensor([len(video.events) for video in videos])
        return {"count": (self.head(pooled)[:, 0] - counts).square().sum()}


def main(shards: str, out: str, steps: str = "300") -> None:
    config = eventcap.load_config(train=shards, preset="tiny", settings={"pretrain.steps": int(steps)})
    torch.manual_seed(config.seed)
    network = EventCounter(eventcap.inspect(shards)["feature_width"])
    eventcap.run_task(network, config, out, losses={"count": 1.0})


if __name__ == "__main__":
    main(*sys.argv[1:])
