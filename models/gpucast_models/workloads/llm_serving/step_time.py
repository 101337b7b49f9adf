"""From the kernels of a step to its time and power, with the few numbers learned from whole runs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucast_data.kernels.base import Value
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.tables import FIRST_FEED_FORWARD_PART, PARTS, Column

# The sharpness of the bends where the host's launches overtake the GPU, and where power meets its limit.
_OVERLAP = 3
_POWER_BEND = 6


class Engine(NamedTuple):
    """What is learned: positive numbers, or arrays of them. The defaults are where fitting starts."""

    # Multipliers on the whole step, and on its kernels' own times.
    overall: Value = 1.0
    small_matrices: Value = 1.0
    large_matrices: Value = 1.0
    small_experts: Value = 1.0
    large_experts: Value = 1.0
    small_collectives: Value = 1.0
    large_collectives: Value = 1.0
    prefill_attention: Value = 1.0
    decode_attention: Value = 1.0
    # Between data-parallel ranks: a multiplier on the links' least time, and what each layer adds to it.
    all_to_all: Value = 1.3
    exchange_ms: Value = 0.01
    # Multipliers on the time to stream activations, and logits in FP32, once.
    pointwise: Value = 1.5
    sampling: Value = 10.0
    # The small kernels and gaps of any layer, and those that route tokens to experts.
    layer_ms: Value = 0.01
    routing_ms: Value = 0.015
    # What each further micro-batch adds by being out of step with the others.
    imbalance: Value = 0.03
    # Host time that the GPU waits for, and host time to launch a layer without a CUDA graph.
    step_ms: Value = 0.5
    sequence_ms: Value = 0.005
    launch_ms: Value = 0.3
    # What static batches, measured mostly on engines of 2024, add for a request and for a split layer.
    static_sequence_ms: Value = 0.005
    static_split_ms: Value = 0.005
    # Before a prompt's own steps: the front end, steps under way, and other prompts that came with it.
    request_ms: Value = 10.0
    prompt_token_ms: Value = 0.002
    waited_steps: Value = 1.5
    contention_ms: Value = 10.0
    collisions: Value = 0.2
    lockstep_collisions: Value = 1.5
    opening_queue: Value = 1.0
    # What a benchmark's first requests wait for: kernels that compile, and the front end taking each in turn.
    cold_ms: Value = 20.0
    admission_ms: Value = 1.0
    # Power: a share of the range above idle that any busy GPU draws, and multipliers on kernels' energy.
    busy_power: Value = 0.1
    compute_energy: Value = 1.0
    other_energy: Value = 1.0
    # What reading the cache adds to that share. No kernel's own readings show as much.
    attention_power: Value = 0.2


KERNEL_FACTORS = tuple(
    name for name in Engine._fields if name.startswith(("small_", "large_")) or name.endswith("_attention")
)
POWER_FACTORS = ("busy_power", "compute_energy", "other_energy", "attention_power")


@dataclass(frozen=True, kw_only=True)
class Steps:
    """What steps hold, before anything learned. Each field has a value, or a row of Columns, for each."""

    kernels: Floats
    small: Floats
    """The parts of ``kernels`` that a small step has too."""
    layers: Floats
    routed_layers: Floats
    exchanging_layers: Floats
    split_layers: Floats
    logits_ms: Floats
    sequences: Floats
    sizes: Floats
    """The length and the count of the requests that a step serves, which place it for a calibration."""
    static: Floats
    eager: Floats
    """1 where a step has a prompt, and so no CUDA graph."""
    offload_ms: Floats
    """Counted from bandwidths, as ``handoff_ms`` is: the host's link and memory."""
    handoff_ms: Floats
    """Between pipeline stages, or between attention and feed-forward GPUs."""
    turns: Floats
    """Micro-batches that take turns on separate attention and feed-forward GPUs. The rest is of one."""
    in_flight: Floats
    """Micro-batches under way at once, there or in a pipeline."""
    least_ms: Floats
    slowdown: Floats
    idle_w: Floats
    limit_w: Floats
    gpu_share: Floats
    """How much of ``kernels`` the average GPU runs in the step. Under 1 where a pipeline has gaps."""


def parts_ms(steps: Steps, engine: Engine) -> Floats:
    """The kernels' time by part, as this engine runs them."""
    e = engine
    small, large = steps.small, steps.kernels[..., :PARTS] - steps.small
    scales = {
        Column.PROJECTIONS: (e.small_matrices, e.large_matrices),
        Column.PREFILL_ATTENTION: (0, e.prefill_attention),
        Column.DECODE_ATTENTION: (0, e.decode_attention),
        Column.HEAD: (0, e.small_matrices),
        Column.POINTWISE: (e.pointwise, e.pointwise),
        Column.COLLECTIVES: (e.small_collectives, e.large_collectives),
        Column.FEED_FORWARD: (e.small_matrices, e.large_matrices),
        Column.EXPERTS: (e.small_experts, e.large_experts),
        Column.FEED_FORWARD_COLLECTIVES: (e.small_collectives, e.large_collectives),
        Column.ALL_TO_ALL: (e.all_to_all, e.all_to_all),
    }
    parts = [small[..., at] * low + large[..., at] * high for at, (low, high) in scales.items()]
    parts[Column.POINTWISE] = parts[Column.POINTWISE] + steps.layers * e.layer_ms
    parts[Column.EXPERTS] = parts[Column.EXPERTS] + steps.routed_layers * e.routing_ms
    parts[Column.ALL_TO_ALL] = parts[Column.ALL_TO_ALL] + steps.exchanging_layers * e.exchange_ms
    parts[Column.HEAD] = parts[Column.HEAD] + steps.logits_ms * e.sampling
    return np.array(parts)


def device_ms(steps: Steps, parts: Floats) -> Floats:
    """The time of kernels and transfers, without the host's."""
    mixing = parts[:FIRST_FEED_FORWARD_PART].sum(axis=0) + steps.offload_ms
    feeding = parts[FIRST_FEED_FORWARD_PART:].sum(axis=0)
    return np.maximum(mixing + feeding + steps.handoff_ms, steps.turns * np.maximum(mixing, feeding))  # type: ignore[no-any-return]


def step_ms(steps: Steps, engine: Engine) -> Floats:
    """The time from the start of each step to the start of the next."""
    busy_ms = device_ms(steps, parts_ms(steps, engine)) * (1 + engine.imbalance * (steps.in_flight - 1))
    launch_ms = steps.eager * steps.layers * engine.launch_ms
    static_ms = steps.sequences * engine.static_sequence_ms + steps.split_layers * engine.static_split_ms
    host_ms = engine.step_ms + steps.sequences * engine.sequence_ms + steps.static * static_ms
    overlapped_ms = (busy_ms**_OVERLAP + launch_ms**_OVERLAP) ** (1 / _OVERLAP)
    return np.maximum((overlapped_ms + host_ms) * (engine.overall * steps.slowdown), steps.least_ms)  # type: ignore[no-any-return]


def power_w(steps: Steps, engine: Engine, time_ms: Floats) -> Floats:
    """One GPU's mean draw over steps that take ``time_ms``, with no cap."""
    range_w = steps.limit_w - steps.idle_w
    energy_mj = (
        steps.kernels[..., Column.COMPUTE_MJ] * engine.compute_energy
        + steps.kernels[..., Column.OTHER_MJ] * engine.other_energy
        + steps.kernels[..., Column.DECODE_ATTENTION] * range_w * engine.attention_power
    )
    wanted = engine.busy_power + energy_mj * steps.gpu_share / time_ms / range_w
    return steps.idle_w + range_w * wanted / (1 + wanted**_POWER_BEND) ** (1 / _POWER_BEND)  # type: ignore[no-any-return]
