"""Trace and cost measured runs of ``op: torch``."""

from dataclasses import replace

from gpucast_data.fields import built
from gpucast_data.gpus import Gpu
from gpucast_data.queries.parsing import parse_as, parse_gpu
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run
from gpucast_data.workloads.torch import OP, Torch, TorchSettings
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.workloads.torch.answer import ModuleAnswer
from gpucast_models.workloads.torch.programs import trace_program
from gpucast_models.workloads.torch.trace import Trace
from gpucast_models.workloads.torch.workload import answer_for


def with_shapes(predictor: KernelPredictor, run: Run) -> Run:
    """The run with its trace. Only a local predictor reads the file or runs the code that a run names."""
    if run.shapes is not None:
        return run
    if not predictor.local:
        raise InputError(
            "program", "A run of op torch names code or a file, which the service never reads.", "unsupported"
        )
    step = parse_as(OP, Torch, run.query).workload
    trace = trace_program(step.program, step.inputs, step.step())
    return replace(run, shapes=replace(trace, warnings=()).to_json())


def answer_run(predictor: KernelPredictor, run: Run) -> ModuleAnswer:
    return answer_for(predictor, *traced(predictor, run))


def traced(predictor: KernelPredictor, run: Run) -> tuple[Trace, Gpu, TorchSettings]:
    trace = Trace.from_json(with_shapes(predictor, run).shapes)
    return trace, parse_gpu(run.query.get("gpu"))[0], built(TorchSettings, run.query, OP)
