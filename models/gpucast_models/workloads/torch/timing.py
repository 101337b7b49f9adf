"""From kernel times to a step's time, with factors fitted to whole programs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucast_models.ops.classes import PRODUCTS
from gpucast_models.ops.factors import OVERLAP, Roof, roofs_of
from gpucast_models.ops.host import HOST, call_ms, launching, waiting
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.solver import robust_fit
from gpucast_models.workloads.torch.costing import Costed

# A typical error of a whole network. Larger ones count by their size, not its square.
_NOISE = 0.1
_TOLERANCE = 0.01


def _kernel_roofs(costed: Costed) -> Iterator[list[Roof]]:
    for at, kernel in enumerate(costed.kernels):
        op, runs = costed.trace.ops[costed.op_of[at]], costed.runs[at]
        is_narrow = (op.inputs or op.outputs)[0].dtype in ("fp16", "bf16")
        own = {"narrow": is_narrow and kernel.kind not in PRODUCTS, "backward": op.phase == "backward"}
        terms = [(f"{kernel.kind} {name}", 1.0) for name, holds in own.items() if holds]
        roofs = roofs_of(kernel, costed.alone_ms[at] / runs, costed.device, terms)
        yield [Roof(roof.base_ms * runs, roof.terms) for roof in roofs]


def _prior_spread(term: str) -> float:
    """How far a weight is expected to be from 0."""
    if term.startswith("@"):
        if term.endswith((HOST, "library")):
            return 0.3
        return 0.15 if " " not in term or term.endswith(("products", "streams", "issue", "serial")) else 0.08
    if term.endswith(("issue", "serial")):
        return 0.7
    # Plain products and pointwise kernels were measured alone, on many GPUs.
    return 0.1 if term.split()[0] in ("matmul", "pointwise") else 0.3


@dataclass(frozen=True)
class Times:
    """One step's time in each of its kernels, the host's time to launch them, and its wait around them."""

    kernels_ms: Floats
    host_ms: float
    wait_ms: float

    @property
    def step_ms(self) -> float:
        return float(call_ms(self.device_ms, self.host_ms, self.wait_ms))

    @property
    def device_ms(self) -> float:
        return float(self.kernels_ms.sum())

    @property
    def is_launch_bound(self) -> bool:
        return self.host_ms + self.wait_ms > self.device_ms

    def scaled(self, kernels: Floats | float, host: float) -> "Times":
        return Times(self.kernels_ms * kernels, self.host_ms * host, self.wait_ms * host)


class StepTimer:
    """Several steps, laid out so that one set of weights times them all at once.

    Roofs join into parts, and a step's parts add up to three totals: its kernels, its launches and its wait.
    """

    def __init__(self, steps: Sequence[Costed], machines: Sequence[str] | None = None) -> None:
        """Steps that were timed on the same one of ``machines`` share a term for its host's speed."""
        parts: list[tuple[int, list[Roof]]] = []
        for at, step in enumerate(steps):
            parts += ((3 * at, roofs) for roofs in _kernel_roofs(step))
            compiled, machine = step.trace.step.compile, machines[at] if machines else ""
            launches = zip((kernel.kind for kernel in step.kernels), step.launches.tolist(), strict=True)
            parts += ((3 * at + 1, [it]) for it in launching(launches, compiled=compiled, machine=machine))
            parts += ((3 * at + 2, [it]) for it in waiting(compiled=compiled, machine=machine))
        roofs = [roof for _, own_roofs in parts for roof in own_roofs]
        columns: dict[str, int] = {}
        self._columns = np.array([columns.setdefault(it, len(columns)) for r in roofs for it, _ in r.terms])
        self.terms = list(columns)
        self._values = np.array([value for roof in roofs for _, value in roof.terms], dtype=float)
        self._rows = np.repeat(np.arange(len(roofs)), [len(roof.terms) for roof in roofs])
        self._base_ms = np.array([roof.base_ms for roof in roofs])
        self._part_of = np.repeat(np.arange(len(parts)), [len(own_roofs) for _, own_roofs in parts])
        self._total_of = np.array([total for total, _ in parts])

    def _times_ms(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """The time of each roof, of each part, and the totals as (3, steps)."""
        roofs_ms = self._base_ms * np.exp(np.bincount(self._rows, weights[self._columns] * self._values))
        parts_ms = np.bincount(self._part_of, roofs_ms**OVERLAP) ** (1 / OVERLAP)
        totals_ms = np.bincount(self._total_of, parts_ms).reshape(-1, 3).T
        return roofs_ms, parts_ms.astype(float), totals_ms.astype(float)

    def _step_ms(self, weights: Floats) -> Floats:
        return np.asarray(call_ms(*self._times_ms(weights)[2]))

    def _vector(self, weights: Mapping[str, float]) -> Floats:
        return np.array([weights.get(term, 0.0) for term in self.terms])

    def step_ms(self, weights: Mapping[str, float]) -> Floats:
        return self._step_ms(self._vector(weights))

    def times(self, weights: Mapping[str, float]) -> list[Times]:
        _, parts_ms, (_, host_ms, wait_ms) = self._times_ms(self._vector(weights))
        is_kernel = self._total_of % 3 == 0
        ends = np.cumsum(np.bincount(self._total_of[is_kernel] // 3))
        kernels_ms = np.split(parts_ms[is_kernel], ends[:-1])
        return list(map(Times, kernels_ms, host_ms.tolist(), wait_ms.tolist()))

    def fit(self, measured_ms: Floats, counts: Floats) -> dict[str, float]:
        """The weights that fit the measured times best, where each step counts as this many runs."""
        from scipy.sparse import csr_array  # Only training has scipy.

        total_of, kept = self._total_of[self._part_of], np.flatnonzero(counts)
        roofs = np.arange(len(total_of))
        terms_of_roofs = csr_array((self._values, (self._rows, self._columns)))

        def slopes(weights: Floats) -> Any:
            roofs_ms, parts_ms, (device_ms, host_ms, wait_ms) = self._times_ms(weights)
            both_ms = call_ms(device_ms, host_ms, 0)
            pulls = [(it / both_ms) ** (OVERLAP - 1) for it in (device_ms, host_ms, both_ms)]
            of_total = (np.array(pulls) / (both_ms + wait_ms)).T.ravel()
            of_part = (roofs_ms / np.maximum(parts_ms, np.finfo(float).tiny)[self._part_of]) ** (OVERLAP - 1)
            shares = roofs_ms * of_part * of_total[total_of]
            return csr_array((shares, (total_of // 3, roofs)))[kept] @ terms_of_roofs

        fitted = robust_fit(
            lambda weights: np.log(measured_ms / self._step_ms(weights))[kept],
            np.zeros(len(self.terms)),
            np.array(list(map(_prior_spread, self.terms))),
            noise=_NOISE,
            weights=counts[kept],
            slopes=slopes,
            tolerance=_TOLERANCE,
        )
        rounded = (round(float(weight), 4) for weight in fitted)
        return {term: weight for term, weight in zip(self.terms, rounded, strict=True) if weight}
