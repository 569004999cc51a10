"""How much memory does a rank need for a language model's training step, with and without ZeRO 3?

    torchrun --nproc-per-node 2 benchmarks/zero_memory.py

A T5 with random weights takes three steps in each way. The figure is the peak of the last step, over what the
process held before the model was built: allocated memory on a GPU, and resident memory on a CPU (Linux only).
"""

import argparse
import ctypes
import gc
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch import nn

from eventcap.core.distributed.world import World, join_world
from eventcap.models.files import count_parameters
from eventcap.models.language.network import LanguageNetwork
from eventcap.models.language.rows import DURING, Row, Rows
from eventcap.training.engine import Engine, OptimizerState
from eventcap.training.loader import BatchPlan
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch, ForwardPass, StateOf, Task
from eventcap.training.zero import start_deepspeed

_WAYS = {"ZeRO 0": (0, False), "ZeRO 3, all at once": (3, False), "ZeRO 3, a layer at a time": (3, True)}
_TOKENS, _VOCABULARY = 16, 1000  # few, so that the weights and not the activations are measured
_M_MMAP_THRESHOLD = -3


class _RandomT5(Task[Rows]):
    def __init__(self, width: int, layers: int, by_layer: bool) -> None:
        sizes = {"d_model": width, "d_ff": 4 * width, "num_heads": width // 64, "num_layers": layers}
        config = transformers.T5Config(vocab_size=_VOCABULARY, dropout_rate=0.0, **sizes)
        torch.manual_seed(0)
        self.module = self._network = LanguageNetwork(transformers.T5ForConditionalGeneration(config), ())
        self._by_layer, self.loss_weights, self.best_by = by_layer, {}, None

    def batch(self, step: int, rows: range) -> Batch[Rows]:
        laid_out = [Row(None, [(row + 2, DURING)] * _TOKENS, [row + 2] * _TOKENS) for row in rows]
        return Batch("random", [], len(rows), {"tokens": len(rows) * _TOKENS}, Rows.stack(laid_out, 0))

    def forward(self, inputs: Rows) -> ForwardPass:
        logits = self._network.caption_logits(self._network.encode(inputs), inputs.captions)
        return ForwardPass(
            {"tokens": nn.functional.cross_entropy(logits.mT, inputs.captions, reduction="sum")}, {}
        )

    def layers(self) -> list[nn.Module]:
        return self._network.layers() if self._by_layer else []

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Rows]]:
        return iter(())

    def save_model(self, folder: Path, state_of: StateOf) -> None:
        """The benchmark keeps no model."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12, help="of the encoder, and of the decoder")
    flags, _ = parser.parse_known_args()  # DeepSpeed's launcher adds --local_rank
    world = join_world()
    start_deepspeed(world)
    _RandomT5(64, 1, False)  # imports the model's code, which is no part of the figures
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)  # so that a freed tensor goes back to the system
    gc.freeze()
    for name, (stage, by_layer) in _WAYS.items():
        weights, megabytes, loss = _measure(world, flags.width, flags.layers, stage, by_layer)
        peak = max(world.gather(megabytes))
        if world.leads:
            print(
                f"{name}: {peak:,.0f} MB a rank for {weights / 1e6:.0f} M weights, loss {loss:.4f}",
                flush=True,
            )


def _measure(world: World, width: int, layers: int, stage: int, by_layer: bool) -> tuple[int, float, float]:
    gc.collect()
    before = _restart_peak(world)
    task, settings = (
        _RandomT5(width, layers, by_layer),
        LoopSettings(batch_size=world.size, zero_stage=stage, precision="float32"),
    )
    weights, plan = count_parameters(task.module), BatchPlan.make(settings, world)
    engine = Engine(task, settings, plan, world, 0, OptimizerState())
    for step in range(3):
        _restart_peak(world)
        loss = engine.step(step, [task.batch(step, rows) for rows in plan.rows()])["tokens"]
    megabytes = (_peak(world) - before) / 1e6
    engine.release()
    return weights, megabytes, loss


def _restart_peak(world: World) -> int:
    """Forget the peak so far, and return the bytes that are held now."""
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(world)


def _peak(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    main()
