"""``gpucast predict torch``."""

from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from gpucast.cli.answer_tables import print_answer
from gpucast.cli.op_table import print_ops
from gpucast.cli.options import GpuOption, JsonOption, ModelOption
from gpucast.cli.output import print_warning
from gpucast.cli.query_commands import field_option, parameter, respond
from gpucast_data.fields import fields_of
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io.cells import field_value
from gpucast_data.io.formatting import BYTES, TIME_MS, quantity
from gpucast_data.io.outputs import write_output
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.job import FORMAT, MAX_ANNOTATED_BYTES, Job, job_text, traced_job
from gpucast_data.workloads.torch import Torch
from gpucast_models.workloads.torch.answer import ModuleAnswer
from gpucast_models.workloads.torch.spec import TORCH

_PERCENT = ((0.01, "%"),)
_ESTIMATES = {
    "sm_active": ("SM activity", None, _PERCENT),
    "sm_occupancy": ("SM occupancy", None, _PERCENT),
}
_HELP = f"""{Torch.__doc__}

A factory is a function that returns (module, inputs), or a module alone if you give --inputs. It runs on
the meta device, so a model of any size takes no memory.

\b
Example:
  gpucast predict torch my_models:resnet --inputs 64x3x224x224 --gpu l40s --training --autocast bf16
  gpucast predict torch model.pt2 --gpu h100-sxm --save-trace model.json
  gpucast predict torch model.json --gpu t4
  gpucast predict torch my_models:resnet --inputs 64x3x224x224 --gpu l4 --compile
  gpucast predict torch train.py:build --gpu l4 --training --save-profile job.json --steps 20000"""


def add(app: typer.Typer) -> None:
    fields = dict(fields_of(Torch))
    program = Annotated[str, typer.Argument(metavar="PROGRAM", help=fields.pop("program").help)]
    save = typer.Option(metavar="FILE", help="Write the trace here, to cost it again with no torch.")
    profile = typer.Option(metavar="FILE", help="Write a job profile here, for rank, slurm and pods.")
    steps = typer.Option(metavar="N", help="Steps of the job in the profile.  [default: 1]")

    def command(context: typer.Context, gpu: str | None, **given: Any) -> None:
        from gpucast_models.workloads.torch.programs import save_trace, trace_program
        from gpucast_models.workloads.torch.workload import answer_for

        def answer(predictor: Any) -> ModuleAnswer:
            values = {name: field_value(field, given[name]) for name, field in fields.items()}
            asked = TORCH.parse({"gpu": gpu_value(gpu), "program": given["program"], **values})
            job_steps = _steps(given["steps"], given["save_profile"])
            step = asked.workload
            trace = trace_program(step.program, step.inputs, step.step())
            if given["save_trace"] is not None:
                save_trace(trace, given["save_trace"])
            if given["save_profile"] is not None:
                _save_profile(job_text(traced_job(trace.to_json(), job_steps, step)), given["save_profile"])
            return answer_for(predictor, trace, asked.gpu, step, asked.warnings)

        respond(context, answer, _show)

    command.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            parameter("context", typer.Context, Parameter.empty),
            parameter("program", program, Parameter.empty),
            parameter("gpu", GpuOption),
            *(parameter(name, field_option(field)) for name, field in fields.items()),
            parameter("save_trace", Annotated[str | None, save]),
            parameter("save_profile", Annotated[Path | None, profile]),
            parameter("steps", Annotated[str | None, steps]),
            parameter("as_json", JsonOption, False),
            parameter("bundle", ModelOption),
        ]
    )
    app.command("torch", help=_HELP, short_help=Torch.__doc__)(command)


def _steps(text: str | None, profile: Path | None) -> int | None:
    if text is None:
        return None
    if profile is None:
        raise InputError("steps", "--steps goes into a profile, so give --save-profile too.")
    field = fields_of(Job)["steps"]
    return int(field.check(field_value(field, text)))


def _save_profile(text: str, path: Path) -> None:
    write_output(path, text.encode(), "save_profile", FORMAT)
    if len(text) > MAX_ANNOTATED_BYTES:
        print_warning(f"The profile has {len(text) // 1024} KiB, which may not fit in a pod's annotation.")


def _show(answer: ModuleAnswer) -> None:
    phases = ", ".join(f"{name} {quantity(ms, TIME_MS)}" for name, ms in answer["phases_ms"].items() if ms)
    facts = [
        ("parameters", f"{answer['parameters']:,}"),
        ("kernels", phases),
        ("launching them", f"{quantity(answer['host_ms'], TIME_MS)} for {answer['kernels']:,}"),
        ("starting and waiting", quantity(answer["wait_ms"], TIME_MS)),
        *(
            (f"memory: {name.replace('_', ' ')}", quantity(cast(int, size), BYTES))
            for name, size in answer["memory_breakdown"].items()
            if size
        ),
    ]
    common = {"runtime_ms": ("training step" if answer["training"] else "runtime", "runtime", TIME_MS)}
    print_answer(answer, estimates=common | _ESTIMATES, facts=facts, details=_print_ops)


def _print_ops(answer: ModuleAnswer) -> None:
    headings = ("bound", "phase", "op", "inputs")
    print_ops(answer["ops"], headings, lambda op: (op["bound"], op["phase"], op["op"], op["shape"]))
