"""Build a program of KernelBench from its source. This runs the source, so only training calls it."""

from types import MethodType
from typing import Any

import torch

from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.torch import TracedStep
from gpucast_models.workloads.torch.trace import Trace
from gpucast_models.workloads.torch.tracing.as_on_gpu import Unfilled
from gpucast_models.workloads.torch.tracing.step import trace_module, users_code


def build(name: str, source: str) -> tuple[Any, tuple[Any, ...]]:
    """The module and its inputs, on the meta device."""
    names: dict[str, Any] = {"__name__": "benchmark_program"}
    with users_code("program", f"{name} could not be built"), torch.device("meta"), Unfilled():
        exec(source, names)
        module, inputs = names["Model"](*names["get_init_inputs"]()), tuple(names["get_inputs"]())
    # They were timed as built, without eval(): batch norms take statistics, and dropout is on.
    module.train = MethodType(lambda self, mode=True: self, module)
    return module, inputs


def traced(name: str, source: str, *, compile: bool) -> Trace | None:
    """None for a program that is refused."""
    try:
        return trace_module(*build(name, source), TracedStep(compile=compile))
    except InputError:
        return None
