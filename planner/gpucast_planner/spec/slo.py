"""A standard of service, and the headroom that makes it likely to be met."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from gpucast_data.fields import declare
from gpucast_data.kernels.base import Value
from gpucast_data.schema.answers import Estimate


@dataclass(frozen=True, kw_only=True)
class Slo:
    ttft_ms: float | None = declare("number", "The longest time to the first token.", None, minimum=0.001)
    tpot_ms: float | None = declare(
        "number", "The longest mean time for each later token.", None, minimum=0.001
    )
    attainment: float = declare(
        "number", "The share of requests that must meet both.", 0.95, minimum=0.01, maximum=1
    )

    def key(self, limit: str) -> str:
        """What a plan calls one of the limits."""
        return limit

    @property
    def limits_ms(self) -> tuple[float, float]:
        return self.ttft_ms or math.inf, self.tpot_ms or math.inf

    @property
    def allowed_misses(self) -> float:
        """The share of the requests that may miss it."""
        return 1 - self.attainment + 1e-9

    def __str__(self) -> str:
        limits = [f"{name} {ms:,g} ms" for name, ms in (("TTFT", self.ttft_ms), ("TPOT", self.tpot_ms)) if ms]
        return f"{' and '.join(limits) or 'any latency'} for {100 * self.attainment:g}% of requests"

    def met_by(self, ttft_ms: Value, tpot_ms: Value) -> NDArray[np.bool_]:
        """A request that was refused has an infinite latency, and meets no SLO."""
        ttft_limit_ms, tpot_limit_ms = self.limits_ms
        return np.asarray(
            (ttft_ms <= ttft_limit_ms) & (tpot_ms <= tpot_limit_ms) & np.isfinite(ttft_ms + tpot_ms)
        )


class LatencySlo(Slo):
    """For requests with one result, which counts as their first token."""

    def key(self, limit: str) -> str:
        return "latency_ms"

    def __str__(self) -> str:
        return super().__str__().replace("TTFT", "a latency of")


def headroom(log_end: float, confidence: float) -> float:
    """The factor on an estimate at ``confidence``, from the logarithm of that end of its 90% interval."""
    quantile = NormalDist().inv_cdf
    return math.exp(abs(log_end) * quantile(confidence) / quantile(0.95))


def with_headroom(estimate: Estimate, confidence: float) -> float:
    """Errors are taken as log-normal, with the value as the median and the top as the 95th percentile."""
    value = estimate["value"]
    return value and value * headroom(math.log(estimate["high"] / value), confidence)


def rounded_up(value: float, digits: int = 4) -> str:
    """A figure for an error to suggest. It is rounded up, so that a plan which asks for it is met."""
    exact = Context(prec=digits, rounding=ROUND_CEILING).create_decimal(float(value) * (1 + 1e-9))
    return f"{exact.normalize():f}"
