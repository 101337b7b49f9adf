"""The answer about a PyTorch model."""

from typing import Annotated, TypedDict

from gpucast_data.schema.answers import Answer, Estimate
from gpucast_models.ops import breakdown


class PhasedOpRow(breakdown.OpRow):
    phase: Annotated[str, "forward, backward or optimizer."]


class StepMemory(TypedDict):
    """Bytes at the peak. They add up to ``memory_bytes``."""

    weights: int
    gradients: int
    optimizer: int
    activations: Annotated[int, "What they add to the rest, as they peak before the gradients do."]
    allocator: Annotated[int, "Its cache and rounding."]
    context_and_workspaces: int


class StepDetails(TypedDict):
    """What the answer about one step adds to the common fields."""

    training: bool
    compile: bool
    parameters: int
    kernels: Annotated[int, "The launches in one step."]
    device_ms: Annotated[float, "The kernels' time."]
    host_ms: Annotated[float, "The time to launch them, which overlaps with theirs."]
    wait_ms: Annotated[float, "The first launch and the wait for the last kernel, which overlap nothing."]
    phases_ms: Annotated[dict[str, float], "device_ms by phase."]
    memory_breakdown: StepMemory
    gpu_busy: Annotated[Estimate, "The share of the time in which a kernel runs."]
    sm_active: Annotated[Estimate, "The share of the time in which an SM has work."]
    sm_occupancy: Annotated[Estimate, "The share of an SM's warps that are resident."]
    ops: Annotated[list[PhasedOpRow], breakdown.DESCRIPTION]


class ModuleAnswer(Answer, StepDetails):
    """The prediction for one step of a PyTorch model."""
