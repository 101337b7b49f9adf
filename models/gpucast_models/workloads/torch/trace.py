"""What one step of a PyTorch model does, as plain data that needs no torch to read or to cost."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, TypedDict, get_args

import msgspec
from msgspec.structs import astuple

from gpucast_data.fields import checked, fields_of
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.versions import check_version
from gpucast_data.workloads.torch import TracedStep

FORMAT, VERSION = "gpucast-torch-trace", 2
FUSED = "fused"
"""The name of an op that a compiler made of several. Version 2 added these, and the step's ``compile``."""
Phase = Literal["forward", "backward", "optimizer"]
PHASES: tuple[Phase, ...] = get_args(Phase)
DENSE, CHANNELS_LAST, STRIDED = "dense", "channels_last", "strided"
SCATTERS = ("index_put", "index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce")
MAX_DISTINCT_OPS = 100_000
_MOST = 2**60
_MOST_AXES, _OPERANDS_PER_OP = 64, 20
_LONGEST_NAME = 200
_SIDES = ("inputs", "outputs")
# The limits in these types are checked when a trace is read.
_Size = Annotated[int, msgspec.Meta(ge=0, le=_MOST)]
_Name = Annotated[str, msgspec.Meta(max_length=_LONGEST_NAME)]


class TensorSpec(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    dtype: _Name
    shape: tuple[_Size, ...]
    layout: _Name
    bytes: _Size
    """The size of its distinct elements, so a broadcast tensor counts once."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        return f"{self.dtype}[{'x'.join(map(str, self.shape))}]"


@dataclass(frozen=True, kw_only=True)
class TracedOp:
    """``count`` calls of one operator on tensors of the same sizes."""

    name: _Name
    phase: Phase
    inputs: tuple[TensorSpec, ...]
    outputs: Annotated[tuple[TensorSpec, ...], msgspec.Meta(min_length=1)]
    attributes: Mapping[str, Any]
    count: Annotated[int, msgspec.Meta(ge=1, le=_MOST)]

    @property
    def label(self) -> str:
        if self.name != FUSED:
            return self.name
        return f"{FUSED}({', '.join(self.attributes['ops'])})"[:_LONGEST_NAME]

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in (*self.inputs, *self.outputs))


class _FusedAttributes(TypedDict):
    ops: list[_Name]
    elements: _Size
    instructions: _Size
    fp64_instructions: _Size
    reductions: _Size
    cols: _Size


@dataclass(frozen=True, kw_only=True)
class TracedMemory:
    """What a step holds, in bytes."""

    weights: _Size
    gradients: _Size
    optimizer: _Size
    # The most that tensors hold at once, and what the caching allocator takes from the GPU for them.
    allocated: _Size
    reserved: _Size
    # What it takes if each convolution also needs a workspace to change its operands' layout.
    reserved_with_workspaces: _Size
    largest_workspace: _Size
    largest_tensor: _Size


@dataclass(frozen=True, kw_only=True)
class Trace:
    step: TracedStep
    parameters: _Size
    input_bytes: _Size
    ops: tuple[TracedOp, ...]
    memory: TracedMemory
    warnings: tuple[str, ...]
    """What the tracer had to assume. They are stored as text, and answers give them all one code."""

    def check_step(self, asked: TracedStep) -> None:
        """A saved trace keeps the options that it was made with."""
        for name, value in vars(asked).items():
            if value not in (getattr(TracedStep, name), was := getattr(self.step, name)):
                raise InputError(
                    name, f"The trace was made with {name} {was}. Trace the model again to change it."
                )

    def to_json(self) -> dict[str, Any]:
        """Ops name their tensors by position in a table, as most tensors appear many times."""
        table: dict[TensorSpec, int] = {}

        def positions(op: TracedOp) -> dict[str, list[int]]:
            return {side: [table.setdefault(it, len(table)) for it in getattr(op, side)] for side in _SIDES}

        stored = {"format": FORMAT, "version": VERSION, **vars(self)}
        stored |= {"ops": [vars(op) | positions(op) for op in self.ops]}
        return stored | {
            "step": asdict(self.step),
            "memory": asdict(self.memory),
            "tensors": list(map(astuple, table)),
        }

    @classmethod
    def from_json(cls, data: Any, most_ops: int = MAX_DISTINCT_OPS) -> "Trace":
        if not isinstance(data, Mapping) or data.get("format") != FORMAT:
            raise InputError(
                "program", "This JSON is not a trace. Write one with --save-trace.", "unreadable_file"
            )
        check_version(data.get("version"), VERSION, "The trace", "program")
        try:
            return _read(data, most_ops)
        except (LookupError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
            raise InputError(
                "program", f"The trace is damaged ({error!r:.120}). Save it again.", "unreadable_file"
            ) from error


def _read(data: Mapping[str, Any], most_ops: int) -> Trace:
    if not 0 < len(data["ops"]) <= most_ops:
        raise ValueError(f"a trace has 1 to {most_ops:,} distinct ops")
    operands = sum(len(op[side]) for op in data["ops"] for side in _SIDES)
    if max(operands, len(data["tensors"])) > most_ops * _OPERANDS_PER_OP:
        raise ValueError(f"a trace has at most {most_ops * _OPERANDS_PER_OP:,} operands")
    tensors = msgspec.convert(data["tensors"], list[TensorSpec])
    if any(len(tensor.shape) > _MOST_AXES or tensor.elements > _MOST for tensor in tensors):
        raise ValueError(f"a tensor has at most {_MOST_AXES} axes and {_MOST:.1e} elements")
    ops = [{**op, **{side: [tensors[at] for at in op[side]] for side in _SIDES}} for op in data["ops"]]
    msgspec.convert([op["attributes"] for op in ops if op["name"] == FUSED], list[_FusedAttributes])
    step = checked(fields_of(TracedStep), data["step"], "a trace")
    return msgspec.convert({**data, "ops": ops, "step": step}, Trace)
