"""A plan's ``traced``: a PyTorch model in the place of an LLM, and how its requests are batched."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from gpucast_data.fields import Field, declare, fields_of, size
from gpucast_data.llm.images import HOST_MS_A_MEGAPIXEL
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.workloads.torch import TorchSettings, TracedStep
from gpucast_models.workloads.torch.programs import trace_program
from gpucast_models.workloads.torch.trace import MAX_DISTINCT_OPS, Trace
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import declared, laid_to, listed, mapping, missing, nested, number, within

_LARGEST_BATCH, _LARGEST_UNASKED_BATCH = 4096, 256
_MOST_STAGES, _MOST_TRACES = 8, 13
# Costing takes time for each op, trace and GPU, and a request to the service chooses all three.
_MOST_SERVED_OPS = 2000
_BATCH_AXIS = re.compile(r"(?<![^\s=x,])B(?![^\sx,:])")
_BATCH = Field(type="integer", help="", minimum=1, maximum=_LARGEST_BATCH)
# Timed as images were: NumPy making a log-mel spectrogram, and the WordPiece of ``tokenizers``.
_MS_AN_AUDIO_SECOND, _MS_A_TOKEN = 0.5, 0.002


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One model that a request passes through."""

    program: str | None = declare("string", "A file.py:factory, module:factory or .pt2.", None, maximum=4096)
    inputs: str | None = declare("string", "Shapes with B for the batch: Bx3x224x224.", None, maximum=4096)
    traces: Any = nested("In the place of program: saved traces, by the requests in their batch.")
    repeats: int = size("The calls for each batch, such as denoising steps.", 1, maximum=100_000)
    autocast: str | None = field(default=None, metadata={"field": fields_of(TracedStep)["autocast"]})
    compile: bool = field(default=False, metadata={"field": fields_of(TracedStep)["compile"]})


@dataclass(frozen=True, kw_only=True)
class TracedSection(Stage):
    name: str | None = declare("string", "What answers call it.", None, maximum=200)
    stages: Any = nested("In the place of one model: several, which each batch passes through in turn.")
    items: int = size("What one request adds to B, such as the documents to rerank.", 1, maximum=100_000)
    image_megapixels: float = declare("number", "A request's JPEGs.", 0.0, minimum=0, maximum=1e5)
    audio_s: float = declare("number", "A request's sound.", 0.0, minimum=0, maximum=1e6)
    text_tokens: int = size("A request's text.", 0, minimum=0, maximum=10**9)
    host_ms: float = declare(
        "number", "A core's time for all else in a request.", 0.5, minimum=0, maximum=1e7
    )

    @property
    def preparing_ms(self) -> float:
        """What one of the host's cores spends on a request."""
        media_ms = HOST_MS_A_MEGAPIXEL * self.image_megapixels + _MS_AN_AUDIO_SECOND * self.audio_s
        return self.host_ms + media_ms + _MS_A_TOKEN * self.text_tokens


@dataclass(frozen=True, kw_only=True)
class Batching(TorchSettings):
    """A traced model's ``serving``."""

    max_batch: int | None = size("The most requests in a batch.", None, maximum=_LARGEST_BATCH)
    max_wait_ms: float = declare("number", "How long a batch waits to fill.", 0.0, minimum=0, maximum=1e7)
    host_cores: int = size("For each GPU, the cores that prepare requests.", 8, maximum=1024)


class TracedModel:
    """Its stages, which are traced when a batch size is first asked for."""

    def __init__(self, plan: Plan, value: object) -> None:
        self.given = given = declared(TracedSection, value, "traced")
        stages: dict[str, Stage] = {"traced": given}
        if given.stages is not None:
            for name, known in fields_of(Stage).items():
                if getattr(given, name) != known.default:
                    raise InputError(f"traced.{name}", f"With traced.stages, give {name} in each stage.")
            each = enumerate(listed(given.stages, "traced.stages", _MOST_STAGES))
            stages = {(place := f"traced.stages.{at}"): declared(Stage, it, place) for at, it in each}
        first = next(iter(stages.values()))
        self.name = given.name or (first.program or "the traced model").rpartition(":")[2]
        self.repeats = [stage.repeats for stage in stages.values()]
        self._tracers: list[Callable[[int], Trace]] = []
        self._saved: set[int] | None = None
        for place, stage in stages.items():
            with within(place):
                self._tracers.append(self._tracer(plan, stage, place))

    def batch_sizes(self, most: int | None) -> list[int]:
        """Those to cost, up to ``most`` or the first past it that was saved."""
        if self._saved is None:
            most = most or _LARGEST_UNASKED_BATCH
            return [*(2**power for power in range((most - 1).bit_length())), most]
        saved = sorted(self._saved)
        if most and most > saved[-1]:
            message = f"serving.max_batch is {most}, and the largest saved trace is of {saved[-1]}. Save one."
            raise InputError("serving.max_batch", message)
        return saved[: sum(batch < most for batch in saved) + 1] if most else saved

    def traces(self, batch: int) -> list[Trace]:
        return [tracer(batch) for tracer in self._tracers]

    def _tracer(self, plan: Plan, stage: Stage, place: str) -> Callable[[int], Trace]:
        step = TracedStep(autocast=stage.autocast, compile=stage.compile)
        if stage.traces is not None:
            if stage.program or stage.inputs:
                raise InputError("traces", "Give traces, or else program and inputs, not both.")
            saved = _saved_traces(plan, stage.traces, step)
            if self._saved not in (None, saved.keys()):
                raise InputError("traces", "Every stage's traces must be of the same batch sizes.")
            self._saved = set(saved)
            return saved.__getitem__
        program, inputs = _program(plan, stage), stage.inputs or ""
        if not _BATCH_AXIS.search(inputs):
            raise missing("inputs", "shapes with B for the batch, like Bx3x224x224 or Bx512:int64")

        @cache
        def trace(batch: int) -> Trace:
            plan.tell_progress()
            with within(place):
                return trace_program(program, _BATCH_AXIS.sub(str(batch * self.given.items), inputs), step)

        return trace


def _program(plan: Plan, stage: Stage) -> str:
    if stage.program is None:
        raise missing("program", "a factory like models.py:resnet, or else saved traces")
    if not plan.predictor.local:
        message = "The service runs no code and reads no file. Give saved traces' content in traces."
        raise InputError("program", message, "unsupported")
    if stage.program.lower().endswith((".json", ".json.gz")):
        raise InputError("program", "A saved trace goes in traces, by its batch: traces: {8: model.json}.")
    file, colon, factory = stage.program.rpartition(":")
    if file.endswith(".py"):
        return f"{plan.path(file, 'program')}{colon}{factory}"
    return str(plan.path(stage.program, "program")) if factory.lower().endswith(".pt2") else stage.program


def _saved_traces(plan: Plan, value: object, step: TracedStep) -> dict[int, Trace]:
    found = {}
    for key, given in mapping(value, "traces", _MOST_TRACES).items():
        if isinstance(given, Mapping):
            with laid_to("traces"):
                trace = Trace.from_json(given, MAX_DISTINCT_OPS if plan.predictor.local else _MOST_SERVED_OPS)
            trace.check_step(step)
        elif isinstance(given, str) and given.lower().endswith((".json", ".json.gz")):
            with laid_to("traces"):
                trace = trace_program(plan.path(given, "traces"), None, step)
        else:
            raise InputError("traces", f"A trace must be a .json file or its content, got {shown(given)}.")
        if trace.step.training:
            raise InputError("traces", "That trace is of training. Save it without --training.")
        found[number(key, "traces", _BATCH)] = trace
    # A trace does not say which axis is its batch, but its inputs must grow as its key does.
    sizes = [found[batch].input_bytes for batch in sorted(found)]
    if sizes != sorted(set(sizes)):
        raise InputError("traces", "A larger batch's trace has no larger inputs. Check the keys of traces.")
    return found
