"""How much a workload slows on a shared GPU. ``research.gpu_sharing`` fits these to measured pairs."""

import math

from gpucast_data.schema.answers import Estimate

USUAL_PAIR_SLOWDOWN = 1.72
HIGH_PAIR_SLOWDOWN = 3.13
"""The 95th percentile. A job of short kernels loses more than its turn to one of long kernels."""


def shared_runtime_ms(alone_ms: Estimate, workloads: int) -> Estimate:
    """Each further workload adds what the second did. At the low end the others are idle."""
    if workloads == 1:
        return alone_ms.copy()
    usual = 1 + (USUAL_PAIR_SLOWDOWN - 1) * (workloads - 1)
    doubts = (
        math.log(alone_ms["high"] / alone_ms["value"]),
        math.log(HIGH_PAIR_SLOWDOWN * workloads / 2 / usual),
    )
    value = alone_ms["value"] * usual
    return Estimate(value=value, low=alone_ms["low"], high=value * math.exp(math.hypot(*doubts)))
