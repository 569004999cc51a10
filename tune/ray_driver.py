"""The process that starts Ray and drives the trials.

Ray wants its settings before it is imported, takes over signals, and is talkative. In a process of its own
it does all that without touching the user's.
"""

import os
import secrets
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from eventcap.core.console import record, record_messages_in
from eventcap.core.distributed.lifeline import hold_lifeline
from eventcap.core.errors import EventcapError
from eventcap.tune.plan import Plan

_LONGEST_TEMPORARY_PATH = 20  # Ray's sockets go below it, and a socket's path has 107 bytes at most
_OBJECT_STORE_BYTES = 100 * 2**20  # it holds the plan alone, and the default is a third of the memory
_SECONDS_TO_CONNECT = 10


def main() -> None:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH
    scratch = Path(tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp"))
    plan = Plan.model_validate_json(hold_lifeline(lambda: _leave_nothing(scratch)))
    record_messages_in(plan.messages)
    status = 1
    try:
        _start_ray(plan.resources.address, scratch)
        from eventcap.tune.ray_trials import run_trials

        run_trials(plan)
        status = 0
    except EventcapError as error:
        record("error", str(error))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        last_words = (str(error).strip() or repr(error)).splitlines()[-1]  # it may hold a whole traceback
        record("error", f"Ray failed: {last_words:.300} See {plan.log}.")
    finally:
        _leave_nothing(scratch)
        os._exit(status)


def _start_ray(address: str | None, scratch: Path) -> None:
    """Left to itself, Ray probes the clouds' metadata addresses, and posts a report even with reports off."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:1")
    if address is not None:
        _check_reachable(address)
        import ray

        ray.init(address=address)
        return

    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray to loopback
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    home = str(Path.home())
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")  # with a cluster config, it doesn't probe
    os.environ["HOME"] = str(scratch)
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        runtime_env={"env_vars": {"HOME": home}},
        _node_ip_address="127.0.0.1",
        _temp_dir=str(scratch),
    )
    os.environ["HOME"] = home


def _check_reachable(address: str) -> None:
    """Ray would go on trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise EventcapError(
            f"--address should be the HOST:PORT of a Ray cluster's head, or auto, not '{address}'. "
            "Run the sweep on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except (OSError, OverflowError) as error:
        raise EventcapError(f"No Ray cluster answers at {address} ({error}). Check --address.") from None


def _leave_nothing(scratch: Path) -> None:
    """Ray's own shutdown leaves some of its processes to notice in their own time."""
    family = psutil.Process().children(recursive=True)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=1)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
