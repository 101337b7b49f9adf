"""The options that fill in what a user's measurements leave unsaid, for each command that reads those."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpucast.cli.output import print_warnings
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.schema.errors import InputError

if TYPE_CHECKING:
    from gpucast_data.readers.measurements import Measured

# By the field that each fills: its flag, its type, what it takes and its help.
_OPTIONS = {
    "op": ("--op", str, "OP", "The kernel or workload."),
    "gpu": ("--gpu", str, "NAME|FILE", "A name or a spec sheet."),
    "dtype": ("--dtype", str, "FORMAT", "The number format."),
    "backend": ("--backend", str, "NAME", "The library or serving engine."),
    "model": ("--llm", str, "LLM", "An id or a config.json, for runs that name none."),
    "tp": ("--tp", int, "N", "Tensor parallelism, for runs that give none."),
    "pp": ("--pp", int, "N", "Pipeline stages, for runs that give none."),
    "dp": ("--dp", int, "N", "Data parallelism, for runs that give none."),
    "replicas": ("--replicas", int, "N", "Servers that shared the load, for runs that give none."),
    "prefill": ("--prefill", str, "PAIRS", "A prefill pool, like replicas=2,tp=4, for runs that give none."),
    "ep": ("--ep", int, "N", "Expert parallelism, for runs that give none."),
    "kv_dtype": ("--kv-dtype", str, "FORMAT", "The KV cache's format, for runs that give none."),
}


def with_row_options(command: Callable[..., None]) -> Callable[..., None]:
    """Put the options in the place of the command's parameter ``given``, which gets those that were set."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from gpucast_data.queries.parsing import parse_gpu
        from gpucast_models.workloads.registry import MEASURED_OPS

        given = {name: value for name in _OPTIONS if (value := arguments.pop(f"row_{name}")) is not None}
        if "op" in given:
            given["op"] = MEASURED_OPS.parse_op(given["op"])
        if "gpu" in given:
            given["gpu"] = gpu_value(given["gpu"])
            print_warnings(parse_gpu(given["gpu"])[1])
        command(**arguments, given=given)

    own = [one for name, one in inspect.signature(command).parameters.items() if name != "given"]
    added = [
        inspect.Parameter(
            f"row_{name}",
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(flag, metavar=metavar, help=help)],
        )
        for name, (flag, kind, metavar, help) in _OPTIONS.items()
    ]
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return run


def measured_in(paths: list[Path], given: Mapping[str, object]) -> "Measured":
    from gpucast_data.readers.measurements import read_measured
    from gpucast_models.workloads.registry import MEASURED_OPS

    measured = read_measured(paths, given, MEASURED_OPS)
    print_warnings(measured.warnings)
    return measured


def refuse_row_options(given: Mapping[str, object], reason: str, *allowed: str) -> None:
    for name in given:
        if name not in allowed:
            flag = _OPTIONS[name][0]
            raise InputError(flag.removeprefix("--"), f"{flag} does not go with {reason}.")
