"""The ``gpucast`` command: one module for each subcommand, imported only when it is run."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, NoReturn, assert_never, get_args

import typer

from gpucast.cli.output import print_error
from gpucast_data.schema.errors import GpucastError

CommandName = Literal[
    "predict", "compare", "rank", "slurm", "plan", "cluster", "gpus", "serve", "collect", "doctor",
    "watch", "audit", "calibrate", "tune", "data", "train", "evaluate", "promote", "ui",
]  # fmt: skip
COMMANDS: tuple[CommandName, ...] = get_args(CommandName)


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. A GpucastError becomes a message on stderr and exit status 1."""
    args = sys.argv[1:] if args is None else args
    needed = [name for name in COMMANDS if name in args[:1]] or COMMANDS
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' names may not fit the terminal's encoding.
    try:
        try:
            build_app(needed)(args, prog_name="gpucast")
        finally:
            sys.stdout.flush()
    except GpucastError as error:
        print_error(str(error))
    except BrokenPipeError:
        # The reader has all that it wants. Without this, Python fails again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(1)


def build_app(commands: Iterable[CommandName]) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in commands:
        if isinstance(command := _command(name), typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _command(name: CommandName) -> typer.Typer | Callable[..., None]:
    command: typer.Typer | Callable[..., None]
    match name:
        case "predict":
            from gpucast.cli.predict import app as command
        case "compare":
            from gpucast.cli.compare import compare as command
        case "rank":
            from gpucast.cli.rank import rank as command
        case "slurm":
            from gpucast.cli.slurm import slurm as command
        case "plan":
            from gpucast.cli.plan import app as command
        case "cluster":
            from gpucast.cli.cluster import app as command
        case "gpus":
            from gpucast.cli.gpus import gpus as command
        case "serve":
            from gpucast.cli.serve import serve as command
        case "collect":
            from gpucast_collector.commands.collect import app as command
        case "doctor":
            from gpucast_collector.commands.doctor import doctor as command
        case "watch":
            from gpucast_collector.commands.watch import watch as command
        case "audit":
            from gpucast.cli.audit import audit as command
        case "calibrate":
            from gpucast.cli.calibrate import calibrate as command
        case "tune":
            from gpucast.cli.tune import app as command
        case "data":
            from gpucast.cli.data import app as command
        case "train":
            from gpucast.cli.train import train as command
        case "evaluate":
            from gpucast.cli.evaluate import evaluate as command
        case "promote":
            from gpucast.cli.promote import promote as command
        case "ui":
            from gpucast.cli.ui import ui as command
        case _:
            assert_never(name)
    return command


def _print_version(wanted: bool) -> None:
    if wanted:
        from gpucast import __version__

        print(f"gpucast {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Predict the runtime, power and memory of GPU workloads.

    \b
    Example:
      gpucast predict gemm --gpu h100 --m 4096 --n 14336 --k 4096
    """
