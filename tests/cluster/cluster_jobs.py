"""Real processes: started, watched, and ended by their ids."""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest
from helpers import BIN, ROOT, free_port, run

PATIENCE_SECONDS = 300  # for what must happen, however busy the machine
PRETRAIN = ROOT / "launch/pretrain.py"
EVENTCAP = (sys.executable, "-m", "eventcap")


def require(*programs, root=False):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    if root and os.geteuid() != 0:
        pytest.skip("namespaces and mounts need root")


def wait_until(condition, pause=0.02):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Job:
    """A command and all that it starts. None of it outlives the `with` block."""

    def __init__(self, *command, log, env=None, cwd=None):
        self._log, self._known = log, []
        with log.open("wb") as output:
            self.process = psutil.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return self._log.read_text()

    def family(self):
        """The processes that are alive, among all that this was ever seen to have."""
        with suppress(psutil.NoSuchProcess):
            found = [self.process, *self.process.children(recursive=True)]
            self._known += [process for process in found if process not in self._known]
        return [process for process in self._known if alive(process)]

    def rank(self, number):
        """A rank's own children inherit its variables, and come after it."""
        return next(process for process in self.family() if process.environ().get("RANK") == str(number))

    def wait_until(self, condition, pause=0.02):
        def met():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(met, pause)

    def status(self):
        """Wait for the command, and for all that it started."""
        self.family()
        status = self.process.wait(PATIENCE_SECONDS)
        wait_until(lambda: not self.family())
        return status

    def kill(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return self.status()


def torchrun(ranks=2):
    meeting = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    return (BIN / "torchrun", "--nproc-per-node", ranks, *meeting)


def deepspeed(ranks=2):
    return (
        BIN / "deepspeed",
        "--num_gpus",
        ranks,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    )


@contextmanager
def network_namespace():
    """Give the name of a new one, which has loopback alone."""
    require("ip", "nsenter", root=True)
    name = f"eventcap-{uuid.uuid4().hex[:8]}"
    run("ip", "netns", "add", name)
    try:
        run("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        for left_over in run("ip", "netns", "pids", name).stdout.split():  # a daemon leaves its family
            with suppress(ProcessLookupError):
                os.kill(int(left_over), signal.SIGKILL)
        run("ip", "netns", "delete", name)


def inside(namespace):
    """What to put before a command. `ip netns exec` would hide /sys/fs/cgroup, which slurmd looks at."""
    return ("nsenter", f"--net=/run/netns/{namespace}")


@contextmanager
def two_nodes(folder, *flags):
    """Pretrain under DeepSpeed's launcher, in two namespaces that only a cable joins. Gives both jobs."""
    (folder / "hostfile").write_text("n0 slots=1\nn1 slots=1\n")

    def start(number, node):
        run("ip", "-n", node, "address", "add", f"10.0.0.{number + 1}/24", "dev", "cable")
        run("ip", "-n", node, "link", "set", "cable", "up")
        launcher = (BIN / "deepspeed", "-H", folder / "hostfile", "--no_ssh", "--node_rank", number)
        command = (*launcher, "--master_addr", "10.0.0.1", "--master_port", 29501, PRETRAIN, *flags)
        log, env = folder / f"node{number}.log", {"GLOO_SOCKET_IFNAME": "cable"}
        return Job(*inside(node), *command, log=log, env=env)

    with network_namespace() as first, network_namespace() as second:
        run(
            "ip",
            "-n",
            first,
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "name",
            "cable",
            "netns",
            second,
        )
        with start(0, first) as leader, start(1, second) as follower:
            yield leader, follower
