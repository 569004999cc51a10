"""This process's rank, read from the variables that its launcher set: deepspeed, torchrun or srun."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

import psutil

from eventcap.core.errors import EventcapError

RENDEZVOUS_FILE = "EVENTCAP_RENDEZVOUS_FILE"  # the variable that names a sweep trial's rendezvous file

_SLURM_PORTS = range(20_000, 30_000)  # below the ports that Linux gives to outgoing connections


@dataclass(frozen=True)
class Place:
    """A process's rank and the world size."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks of this node
    local_size: int = 1


def find_place() -> Place:
    """Read the rank and the world size. RANK wins over Slurm's variables, as srun may start a launcher."""
    if "RANK" in os.environ:
        local_size = _number("LOCAL_SIZE", 0) or _number("LOCAL_WORLD_SIZE", 1)
        return Place(_number("RANK", 0), _number("WORLD_SIZE", 1), _number("LOCAL_RANK", 0), local_size)
    # SLURM_NTASKS is also set for a batch script's commands that run alone, so read the step's count.
    if (size := _number("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_typed_in_srun_shell():
        local_size = _tasks_of_nodes(os.environ["SLURM_STEP_TASKS_PER_NODE"])[_number("SLURM_NODEID", 0)]
        return Place(_number("SLURM_PROCID", 0), size, _number("SLURM_LOCALID", 0), local_size)
    return Place()


def cores_of_rank() -> int:
    """The cores that this rank has to itself. torch's thread count is no guide: torchrun sets it to 1."""
    if RENDEZVOUS_FILE in os.environ:  # a sweep's trials share a node, so each is told its share
        return _number("OMP_NUM_THREADS", 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if "RANK" not in os.environ and (granted := _number("SLURM_CPUS_PER_TASK", 0)):
        return min(cores, granted)  # srun may have bound this rank to its own cores already
    return max(1, cores // find_place().local_size)


def master_address() -> tuple[str, str]:
    """The host and port of the ranks' rendezvous. srun sets neither, so they are derived from its job."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        job = 10 * _number("SLURM_JOB_ID", 0) + _number("SLURM_STEP_ID", 0)
        host, port = host or _first_host(nodes), port or str(_SLURM_PORTS[job % len(_SLURM_PORTS)])
    if not host or not port:
        raise EventcapError(
            "RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. "
            "Start the ranks with deepspeed, torchrun or srun, or set all four."
        )
    return host, port


def launcher_processes() -> list[int]:
    """The ids of the launcher's processes above this one. The list changes when one of them ends."""
    if "CROSS_RANK" in os.environ:  # `deepspeed` starts a second launcher, and passes no signal on to it
        try:
            return [os.getppid(), psutil.Process(os.getppid()).ppid()]
        except psutil.Error:
            return []
    return [os.getppid()] if "TORCHELASTIC_RUN_ID" in os.environ else []


def _is_typed_in_srun_shell() -> bool:
    """Whether this command was typed into the shell of `srun --pty bash`, which the other tasks never see.

    The shell is task 0, has a terminal, and gives each command a process group of its own. The tasks of an
    `srun` that is started from it inherit SLURM_PTY_PORT, but are real ranks.
    """
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID", 0):
        return False
    with suppress(psutil.Error, OSError):
        task = psutil.Process(_number("SLURM_TASK_PID", os.getpid()))
        if psutil.Process(task.ppid()).name().startswith("slurmstepd"):
            return bool(task.terminal()) and os.getpgid(task.pid) != os.getpgrp()
    return True


def _number(variable: str, default: int) -> int:
    value = os.environ.get(variable) or str(default)
    if not value.isdecimal():
        raise EventcapError(f"The environment variable {variable} should be a number, not '{value}'.")
    return int(value)


def _tasks_of_nodes(counts: str) -> list[int]:
    """Expand Slurm's counts of tasks per node: "4(x3),1" gives 4, 4, 4, 1."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def _first_host(nodes: str) -> str:
    """The first host of a Slurm node list: "gpu[07-09,12],big1" gives gpu07."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
