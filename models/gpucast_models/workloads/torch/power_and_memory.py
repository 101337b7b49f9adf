"""What a step takes of a GPU beside time: power, memory, and a share of its SMs."""

import math
from collections.abc import Mapping

import numpy as np

from gpucast_models.bundle.family import gpu_key
from gpucast_models.bundle.forest import Forest
from gpucast_models.kernels.machine_code.trees import forest_values
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.torch.costing import Costed
from gpucast_models.workloads.torch.timing import Times
from gpucast_models.workloads.torch.trace import Trace

ACTIVITIES = ("gpu_busy", "sm_active", "sm_occupancy")
MEMORY = "memory"
_THREADS_PER_SM = 2048


def power_terms_w(costed: Costed, times: Times) -> dict[str, float]:
    """Watts above idle, each to be weighted. A GPU that waits for launches stays awake."""
    gpu = costed.gpu
    drawn_w = (costed.power_w - gpu.idle_w) * times.kernels_ms / times.step_ms
    clock = min((costed.device.sm_clock_mhz or gpu.max_clock_mhz) / gpu.max_clock_mhz, 1)
    waiting = max(1 - times.device_ms / times.step_ms, 0)
    model = costed.device.predictor.bundle.clock_model
    return {
        "products": float(drawn_w[costed.is_product].sum()),
        "streams": float(drawn_w[~costed.is_product].sum()),
        "awake": float((gpu.limit_w - gpu.idle_w) * waiting * clock * model.energy_factor(clock)),
    }


def most_power_w(costed: Costed) -> float:
    return costed.gpu.limit_under(costed.device.power_limit_w)


def power_w(costed: Costed, times: Times, weights: Mapping[str, float]) -> float:
    """A weight named after a GPU is the logarithm of a factor for that GPU alone."""
    own = math.exp(weights.get(f"@{gpu_key(costed.gpu)}", 0))
    above_idle_w = own * _weighted(power_terms_w(costed, times), weights)
    return min(costed.gpu.idle_w + above_idle_w, most_power_w(costed))


def memory_terms(trace: Trace) -> dict[str, float]:
    """The bytes on top of the tensors, each to be weighted. The first two are the CUDA context and cuDNN."""
    memory = trace.memory
    return {
        "context": 2**30,
        "convolutions": 2**30 * any(op.name == "convolution" for op in trace.ops),
        "cached": memory.reserved - memory.allocated,
        "cached_with_workspaces": memory.reserved_with_workspaces - memory.allocated,
        "workspace": memory.largest_workspace,
        "largest_tensor": memory.largest_tensor,
    }


def memory_features(trace: Trace) -> dict[str, float]:
    """For the forest that corrects the weighted sum: shares of the tensors' peak, and the kinds of work."""
    memory = trace.memory
    peak = max(memory.allocated, 1)
    convolutions = [op for op in trace.ops if op.name == "convolution"]
    wide = [op for op in convolutions if op.attributes["groups"] == 1 and op.inputs[1].shape[-1] > 1]
    return {
        **{name: size / peak for name, size in vars(memory).items() if name != "allocated"},
        "allocated": memory.allocated,
        "workspace_bytes": memory.largest_workspace,
        "operators": len({op.name for op in trace.ops}),
        "convolutions": len(convolutions),
        "wide_convolution": max((op.bytes for op in wide), default=0) / peak,
        "largest_filter": max((op.inputs[1].bytes for op in wide), default=0) / peak,
    }


def memory_regime(trace: Trace) -> str:
    """The name of the step's stored interval, which is wider with cuDNN's workspaces."""
    return "memory with workspaces" if trace.memory.largest_workspace else "memory"


def memory_bytes(trace: Trace, weights: Mapping[str, float], forest: Forest) -> float:
    """The forest scales only what lies on top of the tensors, which are counted exactly."""
    on_top = _weighted(memory_terms(trace), weights)
    return float(trace.memory.allocated + on_top * np.exp(forest_value(forest, memory_features(trace))))


def activity_features(costed: Costed, times: Times) -> dict[str, float]:
    """For the forests of ACTIVITIES. None names a GPU, so that what one GPU taught carries to others."""
    shares = times.kernels_ms / times.device_ms
    sizes = [max(it.elements for it in (*op.inputs, *op.outputs)) for op in costed.trace.ops]
    results = np.array([op.outputs[0].elements for op in costed.trace.ops], dtype=float)[costed.op_of]
    slots = costed.gpu.sms * _THREADS_PER_SM
    waves: Floats = np.array(sizes, dtype=float)[costed.op_of] / slots
    return {
        "device_over_host": times.device_ms / times.host_ms,
        "kernel_ms": times.device_ms / costed.launches.sum(),
        "waves": float(shares @ np.log2(waves + 1e-6)),
        "result_waves": float(shares @ np.log2(results / slots + 1e-6)),
        "filled": float(shares @ np.minimum(waves / 8, 1)),
        "products": float(shares[costed.is_product].sum()),
        "compute_load": float(costed.compute_ms.sum() / times.device_ms),
        "input_bytes_per_ms": costed.trace.input_bytes / times.step_ms,
    }


def forest_value(forest: Forest, features: Mapping[str, float]) -> float:
    return float(forest_values(forest, np.array([list(features.values())], dtype=float), list(features))[0])


def _weighted(terms: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return sum(term * weights[name] for name, term in terms.items())
