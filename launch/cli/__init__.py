"""The `eventcap` command. Each subcommand is a thin call of a public function, imported when it is used."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import tyro

import eventcap
from eventcap.launch.cli.caption import caption
from eventcap.launch.cli.data import inspect, prepare
from eventcap.launch.cli.evaluate import evaluate_command
from eventcap.launch.cli.extract import extract
from eventcap.launch.cli.models import align, predict, register
from eventcap.launch.cli.slurm import slurm
from eventcap.launch.cli.training import TRAINERS
from eventcap.launch.exit_status import exit_status


def demo(*, out: Path = Path("eventcap-demo"), overwrite: bool = False) -> None:
    """Render small videos, train on them, and show what the model finds in a report. It needs no download.

    Args:
        out: The folder for the videos, the runs and the report.
        overwrite: Use a folder that holds other files, and replace those that are in the way.
    """
    eventcap.run_demo(out, overwrite=overwrite)


COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "extract": extract,
    "prepare": prepare,
    "inspect": inspect,
    **TRAINERS,
    "predict": predict,
    "caption": caption,
    "align": align,
    "evaluate": evaluate_command,
    "register": register,
    "slurm": slurm,
}


def run_command(arguments: Sequence[str]) -> None:
    tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="eventcap",
        description=eventcap.__doc__,
        # DeepSpeed's launcher adds --local_rank. Drop it, since the environment has the same number.
        args=[word for word in arguments if not word.startswith("--local_rank=")] or ["--help"],
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with exit_status(arguments):
        run_command(arguments)
