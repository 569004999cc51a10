"""Add a loss to fine-tuning: a caption should be more like its own event than like the batch's other events.

python examples/extra_loss.py SHARDS RUN [STEPS]
deepspeed --num_gpus 2 --no_local_rank examples/extra_loss.py SHARDS RUN
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import eventcap


def pooled(states: Tensor, mask: Tensor) -> Tensor:
    """The direction of each sequence's mean state: (sequences, length, width) to (sequences, width)."""
    return F.normalize((states.float() * mask[..., None]).sum(dim=1), dim=1)


def contrastive(outputs: Mapping[str, Any]) -> Tensor:
    """InfoNCE from each caption to the events of its micro-batch, summed over the captions."""
    outputs = outputs.get("language", outputs)  # a language model has frames and text of its own
    frames, spans, rows = outputs["frames"], outputs["event_spans"], outputs["event_rows"]
    frame = torch.arange(frames.shape[1], device=frames.device)
    events = pooled(frames[rows], (spans[:, :1] <= frame) & (frame < spans[:, 1:]))
    captions = pooled(outputs["text"], outputs["text_mask"])
    return F.cross_entropy(captions @ events.T / 0.1, outputs["caption_events"], reduction="sum")


def main(shards: str, out: str, steps: str = "600") -> None:
    config = eventcap.load_config(train=shards, preset="tiny", settings={"finetune.steps": int(steps)})
    eventcap.run_finetuning(config, out, losses=[eventcap.Loss("contrastive", contrastive, weight=0.1)])


if __name__ == "__main__":
    main(*sys.argv[1:])
