"""Requests to an LLM service, as columns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucast_data.readers.traces.prefixes import Prefixes

# The most that are replayed at once.
MAX_REQUESTS = 2_000_000
TIME_UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
TRACE_ROLES = ("time", "date", "input_tokens", "output_tokens", "count", "hash_ids")


@dataclass(frozen=True)
class Requests:
    """In order of arrival."""

    arrival_s: NDArray[np.float64]
    input_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    prefixes: Prefixes | None = None
    samples: int = 1
    """The outputs that are generated for each prompt, each of ``output_tokens``."""

    def __len__(self) -> int:
        return len(self.arrival_s)

    def reusable_tokens(self) -> NDArray[np.int64]:
        """Of each prompt, those that a cache of any size would hold by then."""
        return np.minimum(self.prefixes.seen_tokens if self.prefixes else 0, self.input_tokens - 1)

    def take(self, chosen: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Requests":
        columns = self.arrival_s[chosen], self.input_tokens[chosen], self.output_tokens[chosen]
        return Requests(*columns, self.prefixes and self.prefixes.take(chosen), self.samples)
