"""The `eventcap` command. Each subcommand is a thin call of a public function, imported when it is used."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path

import tyro

import eventcap
from eventcap.core.errors import hide_secrets
from eventcap.launch.cli.caption import caption
from eventcap.launch.cli.data import extract, inspect, prepare
from eventcap.launch.cli.evaluate import evaluate as evaluate_command
from eventcap.launch.cli.models import align, predict, register
from eventcap.launch.cli.search import search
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
    "search": search,
    "align": align,
    "evaluate": evaluate_command,
    "register": register,
    "slurm": slurm,
}


def run_command(arguments: Sequence[str]) -> None:
    # DeepSpeed's launcher adds --local_rank. Drop it, since the environment has the same number.
    words = [word for word in arguments if not word.startswith("--local_rank=")] or ["--help"]
    # A usage error repeats the words, so look for one first with the URLs' secrets taken out.
    if (without_secrets := list(map(hide_secrets, words))) != words:
        parse_only = {name: wraps(command)(lambda *_, **__: None) for name, command in COMMANDS.items()}
        _dispatch(parse_only, without_secrets)
    _dispatch(COMMANDS, words)


def _dispatch(commands: Mapping[str, Callable[..., None]], words: list[str]) -> None:
    config = tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName
    tyro.extras.subcommand_cli_from_dict(
        dict(commands), prog="eventcap", description=eventcap.__doc__, args=words, config=config
    )


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with exit_status(arguments):
        run_command(arguments)
