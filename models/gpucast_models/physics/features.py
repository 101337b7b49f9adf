"""From a kernel on a GPU to what the trees see. Training runs this on arrays; prediction compiles it."""

from dataclasses import dataclass

from gpucast_data.dtypes import Dtype
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Hardware, Value
from gpucast_models.physics.runtime import Rates, busy_ms, demand_of, expected_ms

# Only a calibration sees these.
# The loads depend on the runtime, so cannot help to predict it. Size against L2 made it worse on new shapes.
POWER_ONLY_FEATURES = ("compute_load", "memory_load", "extra_load", "bytes_over_l2")


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How a row was timed. Answers mean the defaults: device time, in a burst, from DRAM, newest release."""

    sustained: Value = 0
    eager: Value = 0
    cold: Value = 1
    # How many newer releases of the library were measured too.
    release_age: Value = 0


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Everything that a prediction depends on but the kernel's own sizes."""

    dtype: Dtype
    hardware: Hardware
    rates: Rates
    conditions: Conditions
    backend_code: Value
    # Of the dtype that was measured, which a query's own may borrow from.
    measured_input_bytes: Value


def describe(kernel: Kernel, setting: Setting, runtime_ms: Value) -> tuple[Value, dict[str, Value]]:
    """The physical estimate of device time, and the features. Only the loads use ``runtime_ms``."""
    gpu, rates = setting.hardware, setting.rates
    schedule = kernel.schedule(setting.dtype, gpu)
    demand = demand_of(schedule, gpu)
    expected = expected_ms(demand, rates)
    compute_ms, memory_ms = busy_ms(demand, rates)
    useful_ms = kernel.work(setting.dtype).flops / gpu.flops_per_ms / rates.compute
    return expected, {
        **schedule.features,
        "compute_share": compute_ms / expected,
        "memory_share": memory_ms / expected,
        "extra_share": demand.extra_ms / expected,
        "launches": expected / rates.launch_ms,
        "bytes_over_l2": demand.bytes_over_l2,
        "backend": setting.backend_code,
        "input_bytes": setting.measured_input_bytes,
        **vars(setting.conditions),
        "compute_load": useful_ms / runtime_ms,
        "memory_load": demand.memory_ms / runtime_ms,
        "extra_load": demand.extra_ms / runtime_ms,
    }
