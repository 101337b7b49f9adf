"""How far to trust a deployment's numbers: their basis, their intervals and the reasons."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpucast_data.engines.profile import Setup
from gpucast_data.llm.lowering import Layout
from gpucast_data.schema.answers import EXTRAPOLATED, MEASURED, TRANSFERRED, Basis
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_inference import LlmPools
from gpucast_models.kernels.caveats import THROTTLED
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.corrections import LocalCorrections
from gpucast_models.workloads.llm.precision import is_unpacked
from gpucast_models.workloads.llm_serving.learned import LearnedServing, interval_key
from gpucast_models.workloads.llm_serving.tables import COMMUNICATION, PARTS, Column

# How far an interval's ends move out, as logarithms that add in quadrature. These are judgements.
_COUNTED = math.log(1.7)
_UNMEASURED_KERNELS = math.log(1.3)
_THROTTLED = math.log(1.15)
# Benchmarks' random tokens reach fewer experts than real text does, so real runs are often slower.
_REAL_ROUTING = math.log(1.3)
_REAL_ROUTING_ACROSS_GPUS = math.log(1.6)
# With split pools, measured first tokens often wait for routers and handshakes that we do not model.
_HAND_OVER = math.log(5)
_SLOW_ENDS = {"ttft_ms": "high", "tpot_ms": "high", "output_tokens_per_s": "low"}
_ESTIMATES = (*_SLOW_ENDS, "power_w")
# How far one PCIe server's collectives may be from another's: a judgement.
_ANOTHER_SERVER = math.log(3)
_DECIDING_SHARE, _NOTICED_SHARE = 0.5, 0.1
_BORROWED_SHARE = 1 / 3


class Trust(NamedTuple):
    basis: Basis
    intervals: dict[str, Interval]
    """By the name of the estimate."""
    warnings: list[Notice]


def trust_in(
    setup: Setup, layout: Layout, learned: LearnedServing, own: LocalCorrections, totals: Floats
) -> Trust:
    """``totals`` has each Column of the steps' kernels, summed."""
    server, gpu = setup.server, setup.gpu
    has_runs = {target: not gpu.custom and gpu.name in gpus for target, gpus in learned.measured.items()}
    is_throttled, is_vllm = bool(server.power_limit_w or server.sm_clock_mhz), server.backend == "vllm"
    basis: Basis = {
        "runtime": MEASURED if has_runs["runtime"] and not is_throttled else TRANSFERRED,
        "power": MEASURED if has_runs["power"] and is_vllm and not is_throttled else TRANSFERRED,
        "memory": MEASURED if has_runs["memory"] and is_vllm else TRANSFERRED,
    }
    shares = totals / totals[:PARTS].sum()
    doubts: list[tuple[float, Notice | None]] = []
    if (outside := shares[Column.EXTRAPOLATED_MS]) > _DECIDING_SHARE:
        basis["runtime"] = EXTRAPOLATED
        text = "Most of the time is in kernels of sizes that nobody measured, so intervals are wider."
        doubts.append((_UNMEASURED_KERNELS * outside, Notice("extrapolated", text)))
    elif (borrowed := shares[Column.TRANSFERRED_MS]) > _BORROWED_SHARE:
        basis["runtime"] = TRANSFERRED
        text = f"{borrowed:.0%} of the kernels' time is transferred to {gpu.name} from other GPUs or formats."
        doubts.append((_UNMEASURED_KERNELS * borrowed, Notice("transferred", text)))
    elif not has_runs["runtime"]:
        text = f"No serving run was measured on {gpu.name}. The engine's overheads are other GPUs'."
        doubts.append((0, Notice("transferred", text)))
    linked = shares[COMMUNICATION].sum()
    if gpu.link == "pcie" and linked > _NOTICED_SHARE:
        text = (
            f"With {gpu.name}, tensor parallelism goes over PCIe, whose speed depends on the server. "
            "The intervals are wider until you calibrate."
        )
        doubts.append((_ANOTHER_SERVER * linked, Notice("pcie_varies", text)))
    if hit := server.prefix_cache_hit_rate:
        text = "No measured run had a prefix cache, so the intervals widen with the share that is cached."
        doubts.append((_COUNTED * hit, Notice("extrapolated", text) if hit > _NOTICED_SHARE else None))
        if hit > _BORROWED_SHARE:
            basis["runtime"] = basis["power"] = EXTRAPOLATED
    for name in unmeasured_features(setup, layout):
        basis["runtime"] = basis["power"] = EXTRAPOLATED
        text = f"No measurement backs {name}. Its cost comes from formulas alone, so the intervals are wide."
        doubts.append((_COUNTED, Notice("extrapolated", text)))

    intervals = {}
    for name in _ESTIMATES:
        unread = _UNMEASURED_KERNELS * (name == "power_w" and not has_runs["power"])
        interval = learned.intervals[interval_key(name, bool(setup.model.experts))]
        interval = interval.widened(unread, *(doubt for doubt, _ in doubts))
        if setup.model.experts and name in _SLOW_ENDS:
            slower = interval.widened(_REAL_ROUTING_ACROSS_GPUS if server.ep > 1 else _REAL_ROUTING)
            interval = interval._replace(**{_SLOW_ENDS[name]: getattr(slower, _SLOW_ENDS[name])})
        if name == "ttft_ms" and isinstance(server, LlmPools) and server.prefill:
            interval = interval._replace(high=interval.widened(_HAND_OVER).high)
        intervals[name] = own.interval(name, interval).widened(_THROTTLED * is_throttled)
    warnings = [] if own.calibrates("runtime") else [notice for _, notice in doubts if notice]
    return Trust(own.basis(basis), intervals, [*warnings, *[THROTTLED] * is_throttled, *own.notices()])


def unmeasured_features(setup: Setup, layout: Layout) -> Iterator[str]:
    """What a deployment does that none of the public runs did."""
    server, gpu, dtype = setup.server, setup.gpu, layout.dtype
    if layout.model.images:
        yield "serving with images"
    if server.speculative_tokens:
        yield "speculative decoding"
    if server.offload_weights_gib or server.offload_cache:
        yield "offloading to the host"
    if server.ffn_gpus:
        yield "attention and feed-forward blocks on separate GPUs"
    if server.gpus > layout.gpus_per_node:
        yield "serving across nodes"
    if is_unpacked(dtype, gpu):
        yield f"{dtype} weights on {gpu.name}, which must unpack them to 16 bits"
