"""A real Slurm of one node, in a network namespace of its own."""

import os
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from cluster_jobs import Job, inside, network_namespace, require
from helpers import run

_CONFIG = """
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=trial Nodes=ALL Default=YES State=UP
"""


@dataclass(frozen=True)
class Slurm:
    namespace: str
    env: dict[str, str]

    def run(self, *command, **options):
        return run(*inside(self.namespace), *command, env=os.environ | self.env, **options)

    def job(self, number):
        facts = self.run("scontrol", "--oneliner", "show", "job", number).stdout.split()
        return dict(fact.split("=", 1) for fact in facts if "=" in fact)

    def ranks(self):
        """The processes that srun started. Their own children inherit their variables."""
        found = []
        for number in run("ip", "netns", "pids", self.namespace).stdout.split():
            with suppress(psutil.Error):
                process = psutil.Process(int(number))
                variables = process.environ()
                if "SLURM_STEP_ID" in variables and variables.get("SLURM_TASK_PID") == number:
                    found.append(process)
        return found


@contextmanager
def one_node_slurm():
    require("munged", "slurmctld", "slurmd", "sbatch", root=True)
    # pytest's own folders make a socket's path too long.
    with tempfile.TemporaryDirectory() as name, network_namespace() as namespace:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "spool").mkdir()
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        run("ip", "-n", namespace, "address", "add", "127.0.0.2/8", "dev", "lo")  # or no name resolves
        slurm = Slurm(namespace, {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"})

        def daemon(*command):
            return Job(*inside(namespace), *command, log=folder / f"{command[0]}.log", env=slurm.env)

        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "pid", "seed-file": "seed"}
        with daemon(
            "munged", "--foreground", "--force", *(f"--{k}={folder / v}" for k, v in files.items())
        ) as munge:
            munge.wait_until((folder / "munge.socket").exists)
            with daemon("slurmctld", "-D") as controller, daemon("slurmd", "-D", "-N", "localhost") as node:
                node.wait_until(lambda: "started on" in node.output)
                controller.wait_until(lambda: "idle" in slurm.run("sinfo", check=False).stdout, pause=0.3)
                yield slurm
