"""The CPU's work in feeding a GPU with the preset `base`. It needs no GPU.

    python benchmarks/host_work.py ACTIVITYNET_TRAIN_JSON

Operators and copies are counted on torch's `meta` device, which gets a GPU's plans and does no arithmetic.
"""

import argparse
import cProfile
import pstats
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from speed_workloads import make_bench
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import eventcap
from eventcap.core.memory import keep_freed_memory
from eventcap.finetune.task import Finetuning
from eventcap.launch.starting_model import starting_model
from eventcap.launch.training import open_data
from eventcap.models.uedvc import lanes, planner
from eventcap.pretrain.masked_task import MaskedTask
from eventcap.pretrain.task import Pretraining

ROWS, TIMED_BATCHES = 32, 30
META = torch.device("meta")
MASKED = {"pretrain.generative": 0, "model.next_word": False}
JOBS = {
    "Masked pretraining": ("pretrain", MASKED),
    "Default pretraining": ("pretrain", {}),
    "Fine-tuning": ("finetune", {}),
}


class Counts(NamedTuple):
    operators: int  # of the forward and backward passes, without views
    copies: int  # to the device


class _Counter(TorchDispatchMode):
    operators = copies = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function is torch.ops.aten._to_copy.default and arguments[0].is_cpu and result.is_meta:
            self.copies += 1
        else:  # `_unsafe_view` is a view that is not marked as one
            self.operators += not (function.is_view or function is torch.ops.aten._unsafe_view.default)
        return result


class _LikeAGpu(TorchFunctionMode):
    """The meta device has no autocast and no fused kernels, so this gives it those of a GPU in bf16."""

    def __init__(self) -> None:
        super().__init__()
        self._weights: dict[torch.Tensor, torch.Tensor] = {}  # autocast casts each weight once a pass

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is F.scaled_dot_product_attention:
            fused = torch.ops.aten._scaled_dot_product_efficient_attention
            return fused(*arguments, options["attn_mask"], True)[0]
        if function is F.dropout and arguments[0].is_meta:
            return torch.native_dropout(arguments[0], options["p"], True)[0]
        if torch.is_autocast_enabled("cpu"):  # which the span scorer switches off
            if function in (F.linear, torch.Tensor.matmul):
                arguments = [self._in_bf16(each) for each in arguments]
            elif function in (F.cross_entropy, F.binary_cross_entropy_with_logits):
                arguments = [arguments[0].float(), *arguments[1:]]
        return function(*arguments, **options)

    def _in_bf16(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor.bfloat16()
        if tensor not in self._weights:
            self._weights[tensor] = tensor.bfloat16()
        return self._weights[tensor]


def make_task(shards: Path, stage: str, settings: dict[str, Any]) -> MaskedTask:
    config = eventcap.load_config(train=shards, preset="base", settings=settings)
    data = open_data(config)
    if stage == "pretrain":
        return Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)
    return Finetuning(starting_model(config, data.train, "joint"), "both", data, config.finetune, 0)


def count(task: MaskedTask, rows: int) -> Counts:
    """Count a training pass in bf16. This moves the task's network to the meta device."""
    task.module.to(META).train().zero_grad()
    inputs = task.batch(0, range(rows)).inputs
    with _Counter() as counter:
        with torch.autocast("cpu", torch.bfloat16), _LikeAGpu():
            loss = task.total(task.loss(inputs.to(META)))
        loss.backward()
    return Counts(counter.operators, counter.copies)


def planning_seconds(task: MaskedTask) -> float:
    """The time that a forward pass spends in the planning modules."""
    inputs = task.batch(0, range(ROWS)).inputs
    with cProfile.Profile() as profile:
        task.loss(inputs.to(META))
    files, timed = (planner.__file__, lanes.__file__), pstats.Stats(profile).stats.items()
    return max((seconds for (file, *_), (*_, seconds, _) in timed if file in files), default=0)


def rows_a_second(task: MaskedTask) -> float:
    """What one worker builds and plans in a second of its CPU time."""
    times = []
    for step in range(TIMED_BATCHES):
        started = time.process_time()
        task.batch(step, range(ROWS))
        times.append(time.process_time() - started)
    return ROWS / median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("annotations", type=Path)
    annotations = parser.parse_args().annotations
    torch.set_num_threads(1)  # this and the next line are as in a loader's worker
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        shards = make_bench(annotations, Path(folder), 0, "bf16", {}).shards
        print(
            f"| {ROWS} rows | A worker's rows a second | Operators | Copies | Planning in the forward pass |"
        )
        print("|---" * 5 + "|")
        for job, (stage, settings) in JOBS.items():
            task = make_task(shards, stage, settings)
            operators, copies = count(task, ROWS)
            speed, planning = rows_a_second(task), 1000 * planning_seconds(task)
            print(f"| {job} | {speed:,.0f} | {operators:,} | {copies} | {planning:.0f} ms |")


if __name__ == "__main__":
    main()
