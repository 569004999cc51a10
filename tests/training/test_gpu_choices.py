"""What the loop does for GPUs and between ranks, as far as a CPU can show it."""

from types import SimpleNamespace

import pytest
import torch
from helpers import tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

import eventcap
from eventcap import EventcapError
from eventcap.core.distributed.environment import RENDEZVOUS_FILE
from eventcap.core.distributed.world import World
from eventcap.core.precision import using_tf32
from eventcap.training.engine import Engine
from eventcap.training.loader import BatchPlan, choose_workers, most_rows
from eventcap.training.reduction import Reduction
from eventcap.training.settings import LoopSettings

GPU, CPU = torch.device("cuda"), torch.device("cpu")


@pytest.mark.parametrize(
    ("environment", "workers"),
    [
        ({}, 8),
        ({"RANK": "0", "LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "1", "SLURM_CPUS_PER_TASK": "24"}, 5),
        ({"RANK": "0", "LOCAL_WORLD_SIZE": "32"}, 1),
        ({"SLURM_CPUS_PER_TASK": "4"}, 3),
        ({"RANK": "0", RENDEZVOUS_FILE: "file", "OMP_NUM_THREADS": "3"}, 2),
    ],
)
def test_workers_take_a_ranks_spare_cores(monkeypatch, environment, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(24)), raising=False)
    monkeypatch.setattr("os.environ", environment)
    assert (choose_workers(GPU), choose_workers(CPU)) == (workers, 0)


def test_the_micro_batch_follows_the_smallest_gpus_memory(monkeypatch):
    def size(gigabytes, millions=28, device=GPU, earlier=None, **given):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
        monkeypatch.setattr(World, "gather", lambda _, ours: [ours, gigabytes * 1e9])
        settings, world = LoopSettings(batch_size=2048, **given), World(0, 2, device)
        rows = most_rows(nn.Linear(1000, 1000 * millions, device="meta"), settings, world)
        return BatchPlan.make(settings, world, earlier, rows).micro_batch_size

    assert [size(140), size(16), size(16, millions=250), size(1, millions=250)] == [512, 64, 4, 1]
    assert [size(80, device=CPU), size(80, earlier=16), size(80, micro_batch_size=8)] == [32, 16, 8]
    assert size(80, deepspeed={"gradient_accumulation_steps": 32}) == 32


def test_a_full_gpu_is_explained(toy, tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Engine, "step", full)
    with pytest.raises(EventcapError, match=r"8 rows\. Pass a smaller --micro-batch-size"):
        eventcap.run_pretraining(tiny(toy / "train"), tmp_path)


def test_tf32_is_on_while_a_gpu_trains_unless_the_program_has_chosen():
    matmul = torch.backends.cuda.matmul
    for device in (GPU, CPU, GPU):
        with using_tf32(device):
            assert matmul.allow_tf32 == (device == GPU)
        assert not matmul.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
    matmul.fp32_precision = "ieee"
    with using_tf32(GPU):
        within = matmul.fp32_precision
    matmul.fp32_precision = "none"
    assert within == "ieee"


def test_gradients_leave_during_the_backward_pass_and_wait_for_no_unused_weight(monkeypatch):
    """The other rank is taken to have gradients of 1. tests/cluster has real ranks."""
    first, second, unused = weights = [nn.Parameter(torch.full((2,), value)) for value in (3.0, 5.0, 7.0)]
    early = []

    def all_reduce(total, **_):
        early.append(first.grad is None)
        total += 1
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr("eventcap.training.reduction._BUCKET_SIZE", 1)
    monkeypatch.setattr("torch.distributed.all_reduce", all_reduce)
    reduction = Reduction(weights, SimpleNamespace(size=lambda: 2))
    loss = (first.square() * second).sum()
    with reduction.during_backward(loss):
        loss.backward()
    assert early == [True, True, False]
    assert [each.grad[0] for each in (first, second, unused)] == [31 / 2, 10 / 2, 1 / 2]

    loss = checkpoint(lambda given: given * second, first.square(), use_reentrant=True).sum()
    with pytest.raises(EventcapError, match="use_reentrant=False"), reduction.during_backward(loss):
        loss.backward()
