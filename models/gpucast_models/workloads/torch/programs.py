"""From what a user names to its trace, and back to a file."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from gpucast_data.io.extras import require
from gpucast_data.io.json_text import parse_json
from gpucast_data.io.outputs import write_output
from gpucast_data.io.text_files import read_text
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.workloads.torch import TracedStep
from gpucast_models.workloads.torch.trace import FORMAT, Trace


def trace_program(program: Any, inputs: Any, step: TracedStep) -> Trace:
    """``program`` is a module or an ExportedProgram, or else it names a trace, a .pt2 file or a factory.

    A factory's code is run.
    """
    name = str(os.fspath(program)) if isinstance(program, str | os.PathLike) else None
    if name is not None and name.lower().endswith((".json", ".json.gz")):
        return _read_trace(name, inputs, step)
    is_file = name is not None and name.lower().endswith(".pt2")
    if name is not None and not is_file and not (":" in name and name.rpartition(":")[2].isidentifier()):
        raise InputError(
            "program",
            f"program must be a module:factory, an exported program (.pt2) or a saved trace (.json), got "
            f"{shown(name)}. A checkpoint holds weights alone, or a pickle, which is never loaded.",
        )
    require("torch", "torch", "Tracing a model")
    import torch

    from gpucast_models.workloads.torch.tracing import factory
    from gpucast_models.workloads.torch.tracing.step import trace_module

    if is_file or isinstance(program, torch.export.ExportedProgram):
        from gpucast_models.workloads.torch.tracing.exported import from_program, read_exported

        module = read_exported(Path(name).expanduser()) if name else from_program(program)
        own = module.traced_with
    elif name:
        module, own = factory.build(name)
    else:
        return trace_module(program, inputs, step)
    if inputs is None and own is None:
        raise InputError(
            "inputs",
            "Give inputs, like 8x3x224x224, or return (module, inputs) from the factory.",
            "missing_field",
        )
    given = factory.inputs_from(inputs, module) if isinstance(inputs, str) else inputs
    with redirect_stdout(sys.stderr):
        return trace_module(module, own if given is None else given, step)


def _read_trace(path: str, inputs: Any, step: TracedStep) -> Trace:
    trace = Trace.from_json(parse_json(read_text(Path(path).expanduser()), "program"))
    trace.check_step(step)
    if inputs is not None:
        raise InputError(
            "inputs", "A saved trace has its inputs fixed. Trace the model again to change them."
        )
    return trace


def save_trace(trace: Trace, path: str | Path) -> None:
    if Path(path).suffix.lower() != ".json":
        raise InputError("save_trace", f"A trace's file name must end in .json, got {shown(str(path))}.")
    write_output(Path(path).expanduser(), (json.dumps(trace.to_json()) + "\n").encode(), "save_trace", FORMAT)
