"""The process that starts Ray and drives the trials.

Ray needs its settings before it is imported, takes over signals, and prints a lot. Running it in a separate
process keeps all of that out of the user's.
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
from eventcap.core.distributed.parent_pipe import watch_parent_pipe
from eventcap.core.errors import EventcapError
from eventcap.tune.trial import SweepPlan

_LONGEST_TEMPORARY_PATH = 20  # Ray's sockets go below it, and a socket's path has 107 bytes at most
_OBJECT_STORE_BYTES = 100 * 2**20  # the store holds only the plan; Ray's default is a third of RAM
_SECONDS_TO_CONNECT = 10


def main() -> None:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH
    scratch = Path(tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp"))
    plan = SweepPlan.model_validate_json(watch_parent_pipe(lambda: _clean_up(scratch)))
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
        last_line = (str(error).strip() or repr(error)).splitlines()[-1]  # the error may hold a traceback
        record("error", f"Ray failed: {last_line:.300} See {plan.log}.")
    finally:
        _clean_up(scratch)
        os._exit(status)


def _start_ray(address: str | None, scratch: Path) -> None:
    """Start or join Ray, without its probes of cloud metadata addresses or its usage report."""
    # Ray posts one report even with reports off, so point it at a closed local port.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:1")
    if address is not None:
        _check_reachable(address)
        import ray

        ray.init(address=address)
        return

    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this keeps Ray to loopback on Linux too
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    home = str(Path.home())
    # Ray skips its probes if its home holds a cluster config, so it gets a home with an empty one.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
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
    """Fail quickly if no cluster answers at `address`, where Ray would retry for many minutes."""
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


def _clean_up(scratch: Path) -> None:
    """Kill all child processes and delete `scratch`. Ray's own shutdown leaves some running for a while."""
    children = psutil.Process().children(recursive=True)
    for process in children:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(children, timeout=1)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
