"""This process's rank and device, and the collective operations between ranks."""

import atexit
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from eventcap.core.console import console
from eventcap.core.distributed.environment import RENDEZVOUS_FILE, Place, find_place, master_address
from eventcap.core.distributed.stopping import shielding_children
from eventcap.core.distributed.watchdog import Watchdog
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.settings import differences
from eventcap.core.tensors import send

Value = TypeVar("Value")

_TIMEOUT = timedelta(minutes=30)  # how long to wait for another rank, until training sets its own limit
# A waiting rank times out at this share of the watchdog's limit, so that it can say why and close its logs.
_WAITING_SHARE = 0.75
_acting_alone = ContextVar("acting_alone", default=False)

# Patterns for NCCL's error messages, whose wording differs between versions.
_SHARED_GPU = re.compile("Duplicate GPU detected|Multiple Ranks are using the same GPU")
_REMOTE_FAULT = re.compile("ncclRemoteError|remote process exited|closed by remote peer|reset by peer")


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
        if self.size == 1:  # a round trip to the device would make the host wait
            return dict(values)
        totals = self.total(torch.tensor(list(values.values()), dtype=torch.float64))
        return dict(zip(values, totals.tolist(), strict=True))

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, left on the device, so that the host need not wait for it."""
        values = send(values, self.device)
        if self.size > 1:
            with explaining_lost_contact():
                dist.all_reduce(values)
        return values

    def sum_any(self, values: Mapping[str, float]) -> dict[str, float]:
        """Add up values over ranks whose keys may differ. This is slower than `sum`."""
        totals: Counter[str] = Counter()
        for part in self.gather(dict(values)):
            totals.update(part)
        return dict(totals)

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with explaining_lost_contact():
            dist.all_gather_object(values, value)
        return values

    def on_leader(self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0 alone. Every rank waits for it, and gets its result or its error."""
        outcome: Any = None
        if self.leads:
            token = _acting_alone.set(True)
            try:
                outcome = action()
            except EventcapError as error:
                outcome = error
            finally:
                _acting_alone.reset(token)
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, EventcapError):
            raise outcome
        return outcome

    def wait_for_all(self) -> None:
        self.gather(None)

    def require_same(self, facts: dict[str, Any]) -> None:
        """Refuse ranks whose `facts` differ: nodes may have other flags, or other data under one path."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, start=1):
            if changes := differences(first, theirs):
                raise EventcapError(
                    f"From rank 0 to rank {rank}, the run differs in {name_some(changes, most=4)}. "
                    "Give every node the same command and the same data."
                )

    @contextmanager
    def watched(self, seconds: float) -> Iterator[Callable[[], None]]:
        """Yield a function that reports progress. The job ends if a rank does not call it for `seconds`."""
        if self.size == 1:
            yield lambda: None
            return
        _limit_waiting(timedelta(seconds=_WAITING_SHARE * seconds))
        with shielding_children():
            watchdog = Watchdog(self.rank, seconds)
        with closing(watchdog), explaining_lost_contact():
            yield watchdog.feed
        _limit_waiting(_TIMEOUT)


@contextmanager
def explaining_lost_contact() -> Iterator[None]:
    """Turn an error of gloo or NCCL into a short one that says whose fault it is, and what to do."""
    try:
        yield
    except RuntimeError as error:  # gloo's errors have no class of their own
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise EventcapError(f"{_diagnosis(str(error))} ({_cause(error)})") from None


def _diagnosis(message: str) -> str:
    if _SHARED_GPU.search(message):
        return "Two ranks share one GPU, which NCCL refuses. Start one rank for each GPU of a node."
    if "NCCL error" in message and not _REMOTE_FAULT.search(message):
        return (
            "NCCL has failed on this rank. Set NCCL_DEBUG=INFO for its details, and if the cause is the "
            "network, name the right one in NCCL_SOCKET_IFNAME."
        )
    fault = "did not answer in time" if "timed out" in message.lower() else "has failed or is cut off"
    return f"Another rank {fault}: see its messages. Run the same command to resume."


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    place, gpus = find_place(), torch.cuda.device_count()
    if 1 < gpus <= place.local_rank:
        raise EventcapError(
            f"This node has {counted(gpus, 'GPU')} for {place.local_size} ranks. Start one rank a GPU."
        )
    return torch.device("cuda", place.local_rank % gpus)  # Slurm may show each rank only its own GPU


@cache
def share_cores() -> None:
    """Divide the node's cores among its ranks, unless OMP_NUM_THREADS says how many each may use."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // find_place().local_size))


def join_world() -> World:
    """Join the ranks that a launcher started. Without a launcher, or within `on_leader`, the size is 1."""
    place = find_place()
    if place.size == 1 or _acting_alone.get():
        return World(0, 1, default_device())
    return _join(place)


def start_process_group(world: World) -> None:
    """Start torch's process group. DeepSpeed needs one even for a lone process, which then uses no port."""
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)  # DeepSpeed's way to choose the device
    if dist.is_initialized():
        return
    if world.size in (1, find_place().local_size) and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one machine needs no other interface
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    dist.init_process_group(
        "nccl" if world.device.type == "cuda" else "gloo",
        rank=world.rank,
        world_size=world.size,
        store=_rendezvous_store(world),
        timeout=_TIMEOUT,
    )
    atexit.register(dist.destroy_process_group)
    if world.size > 1:
        # Gloo's threads need the GIL to free the last collective's tensors, and they abort the process if
        # Python has begun to shut down by then. This pause at the exit lets them finish first.
        atexit.register(time.sleep, 0.25)


def _rendezvous_store(world: World) -> Any:
    """The store for the ranks' rendezvous, or None for torch's default, which listens on MASTER_PORT."""
    if world.size == 1:
        return dist.HashStore()  # type: ignore[attr-defined]
    file = os.environ.get(RENDEZVOUS_FILE)
    return dist.FileStore(file, world.size) if file else None  # type: ignore[attr-defined]


@cache
def _join(place: Place) -> World:
    console.quiet = place.rank > 0
    share_cores()
    world = World(place.rank, place.size, default_device())
    if RENDEZVOUS_FILE in os.environ:
        start_process_group(world)
        return world
    host, port = master_address()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)
    try:
        start_process_group(world)
    except RuntimeError as error:
        raise EventcapError(
            f"The ranks cannot meet at {host}:{port}. Check MASTER_ADDR and MASTER_PORT, and name the "
            f"network in GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME. ({_cause(error)})"
        ) from None
    return world


def _cause(error: Exception) -> str:
    """The part of an error that gives its cause.

    For NCCL, that is the "Last error" line or, if it is empty, the line that names the kind of error.
    For other errors, it is the first sentence, without the location in torch's source.
    """
    message = str(error)
    if line := re.search(r"Last error:\n?(.+)", message) or re.search(r"\n(nccl\w+: .+)", message):
        return line[1].strip()
    return re.sub(r"^\[.*?] ", "", " ".join(message.split())).partition(". ")[0]


def _limit_waiting(limit: timedelta) -> None:
    """Set every process group's time-out. Only torch's private map lists the groups that DeepSpeed makes."""
    # Older versions of torch have only the private function, and newer ones warn of it.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for group in dist.distributed_c10d._world.pg_map:
        set_timeout(limit, group)
