"""Add a loss to fine-tuning: neighbouring frames should have similar states.

python examples/extra_loss.py SHARDS RUN [STEPS]
deepspeed --num_gpus 2 --no_local_rank examples/extra_loss.py SHARDS RUN
"""

import sys
from collections.abc import Mapping

from torch import Tensor

import eventcap


def roughness(outputs: Mapping[str, Tensor]) -> Tensor:
    """The mean squared change from one frame's state to the next, summed over the rows."""
    frames, present = outputs["frames"], outputs["frame_mask"][:, 1:]  # (rows, frames, width), (rows, frames)
    changes = frames.diff(dim=1).square().mean(dim=2) * present
    return (changes.sum(dim=1) / present.sum(dim=1).clamp(min=1)).sum()


def main(shards: str, out: str, steps: str = "600") -> None:
    config = eventcap.load_config(train=shards, preset="tiny", settings={"finetune.steps": int(steps)})
    eventcap.run_finetuning(config, out, losses=[eventcap.Loss("roughness", roughness, weight=0.1)])


if __name__ == "__main__":
    main(*sys.argv[1:])
