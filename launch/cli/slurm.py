"""`slurm`: fill in one of the job templates in slurm/, and print or submit it."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import resources
from pathlib import Path
from typing import Annotated

import tyro

from eventcap.core.console import say, warn
from eventcap.core.errors import URL_PARTS, EventcapError, hide_secrets
from eventcap.core.locations import Location
from eventcap.launch.cli.caption import caption
from eventcap.launch.cli.data import extract, prepare
from eventcap.launch.cli.models import align, predict
from eventcap.launch.cli.training import TRAINERS
from eventcap.launch.stages import STAGES

_IN_PARTS: dict[str, Callable[..., None]] = {
    command.__name__: command for command in (extract, prepare, predict, align, caption)
}
_TEMPLATES = {name: stage.slurm_template for name, stage in STAGES.items()} | {
    "train": "pretrain",
    "tune": "tune",
    **dict.fromkeys(_IN_PARTS, "parts"),
}
_DIRECTIVE = re.compile(r"^#SBATCH --([\w-]+)(?:=(.*))?\n", re.MULTILINE)
_SECONDS_EARLY = 60  # Slurm may warn this much sooner than it is asked to
_MOST_WARNING_SECONDS = 65_535  # Slurm's limit


def slurm(
    command: Annotated[list[str], tyro.conf.arg(metavar="-- COMMAND...")],
    /,
    *,
    nodes: int = 1,
    gpus: int | None = None,
    ranks: int | None = None,
    cpus: int = 4,
    parts: int | None = None,
    partition: str | None = None,
    time: str = "04:00:00",
    warning_seconds: int = 300,
    sbatch: Annotated[tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=VALUE")] = (),
    submit: bool = False,
) -> None:
    """Print or submit a Slurm job that saves and requeues itself before its time limit.

    Args:
        command: After --, a command and its flags: one that trains, or extract, prepare, predict, align or
            caption.
        nodes: The number of nodes.
        gpus: GPUs a node: by default 1, and none for prepare. With 0, the job runs on CPUs.
        ranks: Ranks a node, for a job on CPUs. Otherwise there is one a GPU.
        cpus: Cores a rank.
        parts: Make a job array of so many tasks, each with these resources. It is not for training.
        partition: The partition, if not the cluster's default.
        time: The time limit, as sbatch takes it: 90, 04:00:00 or 2-00:00:00.
        warning_seconds: How long before the limit the job is told to stop. Allow for a validation and a save.
        sbatch: Any other option of sbatch, such as account=vision or mem=64G. It can be repeated.
        submit: Hand the job to sbatch and print its id, instead of printing the script.
    """
    command = command[1:] if command[:1] == ["eventcap"] else command
    if not command or command[0] not in _TEMPLATES:
        raise EventcapError(
            f"Name the job's command after --, one of {', '.join(_TEMPLATES)}: "
            "eventcap slurm --nodes 2 -- pretrain --train SHARDS --out RUN"
        )
    template = (resources.files("eventcap.launch") / "slurm" / f"{_TEMPLATES[command[0]]}.sbatch").read_text()
    options: dict[str, str | None] = dict(_DIRECTIVE.findall(template))
    options |= {
        "job-name": f"eventcap-{command[0]}",
        "partition": partition,
        **_resources(nodes, int(command[0] != "prepare") if gpus is None else gpus, ranks, cpus),
        **_array(parts, command),
        "time": time,
        "signal": f"{str(options['signal']).partition('@')[0]}@{warning_seconds}",
    }
    options |= _further_options(sbatch, taken=options.keys() - {"job-name", "output", "array"})
    _check_time(time, warning_seconds)
    _check_command(list(map(hide_secrets, command)))
    program, urls = _program(command)
    script = _filled(template, options, program, parts)
    for variable, url in () if submit else urls.items():
        say(f"The script leaves out the password or query of {url}. Export the whole URL as {variable}.")
    sys.stdout.write(_submitted(script, urls) if submit else script)


def _resources(nodes: int, gpus: int, ranks: int | None, cpus: int) -> dict[str, str | None]:
    ranks = max(gpus, 1) if ranks is None else ranks
    for flag, value in {"nodes": nodes, "gpus": gpus, "ranks": ranks, "cpus": cpus}.items():
        least = 0 if flag == "gpus" else 1
        if value < least:
            raise EventcapError(f"--{flag} should be at least {least}, not {value}.")
    if gpus and ranks != gpus:
        raise EventcapError("There is one rank a GPU. Leave out --ranks, or pass --gpus 0 to run on CPUs.")
    return {
        "nodes": str(nodes),
        "ntasks-per-node": str(ranks),
        "gpus-per-node": str(gpus) if gpus else None,
        "cpus-per-task": str(cpus),
    }


def _array(parts: int | None, command: list[str]) -> dict[str, str]:
    if parts is None:
        return {}
    if command[0] not in _IN_PARTS:
        raise EventcapError(f"--parts is for {', '.join(_IN_PARTS)}. To train on more ranks, raise --nodes.")
    if parts < 1:
        raise EventcapError(f"--parts should be at least 1, not {parts}.")
    if any(word.partition("=")[0] == "--part" for word in command):
        raise EventcapError("--parts gives each task its own --part. Leave that out of the command.")
    return {"array": f"1-{parts}"}


def _further_options(texts: Sequence[str], taken: set[str]) -> dict[str, str]:
    options = {}
    for text in texts:
        name, _, value = text.removeprefix("--").partition("=")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise EventcapError(f"--sbatch takes NAME=VALUE, such as account=vision, not '{text}'.")
        if name in taken:
            raise EventcapError(f"--sbatch cannot set {name}, which the job sets itself. See --help.")
        options[name] = value
    return options


def _check_time(time: str, warning_seconds: int) -> None:
    """Refuse a limit so short that the job would be warned as it starts, and requeue itself for ever."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        raise EventcapError(f"--time should be minutes, HH:MM:SS or DAYS-HH:MM:SS, not '{time}'.")
    days, parts = found[1], [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86_400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if not 1 <= warning_seconds <= _MOST_WARNING_SECONDS:
        raise EventcapError(f"--warning-seconds should be from 1 to {_MOST_WARNING_SECONDS:,}.")
    if seconds <= warning_seconds + _SECONDS_EARLY:
        raise EventcapError(
            f"--time {time} leaves no time to train or to work, since the job is told to stop up to "
            f"{warning_seconds + _SECONDS_EARLY} s before it. Raise it, or lower --warning-seconds."
        )


def _check_command(command: list[str]) -> None:
    """Find a mistake in the flags now, not after hours in the queue."""
    name, *flags = command
    parse_only = wraps((TRAINERS | _IN_PARTS)[name])(lambda *_, **__: None)
    tyro.cli(parse_only, args=flags, prog=f"eventcap {name}")


def _program(command: list[str]) -> tuple[list[str], dict[str, Location]]:
    """What the job runs, and the URLs with secrets that it takes from its environment, by variable."""
    program, urls, words = [sys.executable, "-P", "-m", "eventcap", *command], dict[str, Location](), []
    for word in program:
        found = URL_PARTS.search(word)
        if found and str(url := Location(word[found.start() :])) != url.given:
            urls[variable := f"EVENTCAP_URL_{len(urls) + 1}"] = url
            before = word[: found.start()]  # such as --val=
            words.append(f'{before and shlex.quote(before)}"${{{variable}:?export it before sbatch}}"')
        else:
            words.append(shlex.quote(word))
    # Each task's own shell expands the variables, since Slurm's accounting stores srun's command line.
    return ["bash", "-c", f'exec {" ".join(words)} "$@"', "eventcap"] if urls else program, urls


def _filled(template: str, options: dict[str, str | None], program: list[str], parts: int | None) -> str:
    """The job's script. It runs in this folder and with this Python, wherever it is submitted from."""
    directives = [_directive(name, value) for name, value in options.items() if value is not None]
    setting = (
        f"cd {shlex.quote(str(Path.cwd()))}\n"
        f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"\n'
        f"command=({shlex.join(program)})\n"
    )
    if parts:  # Slurm's own count of tasks would be wrong when only some of them are submitted again
        setting += f"parts={parts}\n"
    shebang, summary, _, *lines = _DIRECTIVE.sub("", template).splitlines(keepends=True)
    if any(sign in setting.replace('"$PATH"', "") for sign in "$`\\"):
        directives.append("# shellcheck disable=SC1003,SC2016 # the quoted words are meant as they are\n")
    body = [setting if line.startswith("command=(") else line for line in lines]
    return "".join([shebang, summary, *directives, *body])


def _directive(name: str, value: str) -> str:
    """One #SBATCH line. sbatch reads it, not the shell, and knows double quotes but no escapes."""
    if not value.isprintable() or re.search(r'["\\]', value):
        raise EventcapError(
            f"Slurm's {name} cannot hold a line break, a backslash or a double quote: {value!r}."
        )
    value = f'"{value}"' if re.search(r"[\s#']", value) else value
    return f"#SBATCH --{name}={value}\n" if value else f"#SBATCH --{name}\n"


def _submitted(script: str, urls: dict[str, Location]) -> str:
    """Submit the script, and return the job's id. Slurm passes sbatch's environment on to the job."""
    env = os.environ | {variable: url.given for variable, url in urls.items()}
    try:
        done = subprocess.run(
            ["sbatch", "--parsable"], input=os.fsencode(script), capture_output=True, env=env
        )
    except OSError as error:
        raise EventcapError(
            f"Cannot run sbatch: {error.strerror}. Submit from a login node, or leave out --submit."
        ) from None
    complaint = " ".join(done.stderr.decode(errors="replace").split())
    if done.returncode:
        raise EventcapError(f"Slurm refused the job: {complaint}")
    if complaint:
        warn(complaint)
    return done.stdout.decode()
