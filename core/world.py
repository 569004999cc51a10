"""This process's place among the ranks, and the few ways in which ranks talk."""

import atexit
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from eventcap.core.console import console
from eventcap.core.errors import EventcapError

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This rank's part of `range(count)`. The parts cover it exactly once."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def sum(self, values: Mapping[str, float]) -> dict[str, float]:
        """Add up values over the ranks, which all give the same keys in the same order."""
        if self.size == 1:
            return dict(values)
        totals = torch.tensor(list(values.values()), dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return dict(zip(values, totals.tolist(), strict=True))

    def sum_any(self, values: Mapping[str, float]) -> dict[str, float]:
        """Add up values over ranks whose keys may differ. It is slower than `sum`."""
        totals: Counter[str] = Counter()
        for part in self.gather(dict(values)):
            totals.update(part)
        return dict(totals)

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_leader(self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0 alone. Every rank waits for it, and gets its result or its error."""
        outcome: Any = None
        if self.leads:
            try:
                outcome = action()
            except EventcapError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, EventcapError):
            raise outcome
        return outcome


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


@cache
def join_world() -> World:
    """Join the ranks that a launcher started, or make a world of one."""
    size, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    os.environ.setdefault("LOCAL_RANK", "0")
    console.quiet = rank > 0

    device = default_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    if size == local_ranks and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one machine needs no other interface

    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        # A lone process meets itself in memory, so it needs no free port.
        store = dist.HashStore() if size == 1 else None  # type: ignore[attr-defined]
        dist.init_process_group(backend, rank=rank, world_size=size, store=store)
        atexit.register(dist.destroy_process_group)
    return World(rank, size, device)
