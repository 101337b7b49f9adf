"""What to measure and how carefully, as plain data that crosses to another process or machine."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gpucast_collector.failures import Failure
from gpucast_data.fields import Field
from gpucast_data.io.cells import Cell
from gpucast_data.kernels import KERNELS, Kernel
from gpucast_data.kernels.attention import Attention
from gpucast_data.queries.parsing import Ops, parse_as, parse_query
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.stores.measurements import Measurement, shape_columns
from gpucast_data.workloads.mlir import Mlir

Engine = Literal["torch", "pjrt"]
BACKENDS = ("torch", "triton")
LAUNCH_OPTIONS = {
    "num_warps": Field(name="num_warps", type="integer", help="Warps in a thread block.", maximum=32),
    "num_stages": Field(name="num_stages", type="integer", help="Stages of the pipeline.", maximum=16),
}
# A case is for whichever GPU runs it, but a query is checked with one.
_ANY_GPU = "h100-sxm"
# Fields that are newer than some stores' rows. At these values they leave a case's id as it was.
_LATER_DEFAULTS = [("pattern", "dense")]
_OPS = Ops({"mlir": Mlir})


@dataclass(frozen=True)
class Case:
    """A checked query without its GPU, the runner's options, and whether to measure power too."""

    query: dict[str, Cell]
    options: dict[str, int] = field(default_factory=dict)
    power: bool = True

    @classmethod
    def of(cls, query: Mapping[str, Any], *, power: bool = True, **options: object) -> "Case":
        """Check a query and fill in its defaults. ``options`` are ``num_warps`` and ``num_stages``."""
        for name in ("power_limit_w", "sm_clock_mhz"):
            if query.get(name) is not None:
                raise InputError(name, f"Leave out {name}: the collector never changes clocks or limits.")
        checked = _graph_query(query) if _op_of(query) == "mlir" else _kernel_query(query)
        given = {name: value for name, value in options.items() if value is not None}
        for name in given:
            if name not in LAUNCH_OPTIONS or checked.get("backend") != "triton":
                raise InputError(
                    name,
                    f"{name} is not an option here. Triton takes num_warps and num_stages.",
                    "unknown_field",
                )
        return cls(checked, {name: LAUNCH_OPTIONS[name].check(given[name]) for name in given}, power)

    @property
    def op(self) -> str:
        return str(self.query["op"])

    @property
    def dtype(self) -> str:
        return str(self.query["dtype"])

    @property
    def backend(self) -> str:
        return str(self.query.get("backend", "xla"))

    @property
    def gpus(self) -> int:
        return int(self.query.get("gpus") or 1)

    @property
    def engine(self) -> tuple[Engine, int]:
        """The kind of worker that it needs, and how many. Each change of these starts new processes."""
        return "pjrt" if self.op == "mlir" else "torch", self.gpus

    @cached_property
    def kernel(self) -> Kernel:
        """The kernel that the query describes. A graph has none."""
        return KERNELS[self.op](**{name: self.query.get(name) for name in shape_columns(self.op)})

    @property
    def is_masked(self) -> bool:
        """Attention that needs a kernel compiled for its mask. One new token just reads less of the cache."""
        if self.op == "mlir" or not isinstance(kernel := self.kernel, Attention):
            return False
        is_windowed = kernel.q_len > 1 and (kernel.window or kernel.kv_len) < kernel.kv_len
        return kernel.pattern != "dense" or is_windowed

    @cached_property
    def id(self) -> str:
        """The same for the same case in every run, so that a sweep can resume."""
        query = dict(item for item in self.query.items() if item not in _LATER_DEFAULTS)
        text = json.dumps([query, self.options, self.power], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def __str__(self) -> str:
        if self.op == "mlir":
            return f"mlir @{self.query.get('entry', 'main')} ({len(str(self.query['text'])):,} characters)"
        usual = {name: getattr(KERNELS[self.op], name, None) for name in self.query}
        usual |= {"op": self.op, "backend": "torch"}
        told = {name: value for name, value in self.query.items() if value != usual[name]} | self.options
        return " ".join([self.op, *(f"{name}={value}" for name, value in told.items())])


def _op_of(query: object) -> str:
    try:
        return _OPS.op_of(query)
    except InputError as error:
        raise InputError(error.field, f"{error} For an LLM, use --from-model.", error.code) from error


def _kernel_query(query: Mapping[str, Any]) -> dict[str, Cell]:
    parsed = parse_query({**query, "gpu": _ANY_GPU})
    op, backend = parsed.kernel.op, parsed.backend or "torch"
    if backend not in BACKENDS or (backend == "triton" and op != "gemm"):
        raise InputError("backend", f"backend must be torch, or triton for a gemm, got {shown(backend)}.")
    sizes = {name: value for name, value in vars(parsed.kernel).items() if value is not None}
    if "tile" in sizes and backend != "triton":
        raise InputError("tile", "PyTorch chooses its own tile. To fix one, give backend: triton.")
    return {"op": op, **sizes, "dtype": parsed.dtype, "backend": backend}


def _graph_query(query: Mapping[str, Any]) -> dict[str, Cell]:
    graph = parse_as("mlir", Mlir, {**query, "gpu": _ANY_GPU}).workload
    if graph.backend is not None:
        raise InputError("backend", "Leave out backend: a graph is run by XLA.")
    if not isinstance(graph.text, str):
        raise InputError("text", "Give the graph as StableHLO text, in text or file.")
    entry = {"entry": graph.entry.removeprefix("@")} if graph.entry else {}
    return {"op": "mlir", "text": graph.text, **entry}


@dataclass(frozen=True, kw_only=True)
class TimingSettings:
    """How long to measure. Timing stops once the median is known to ``noise``, or at ``max_timing_s``."""

    time_limit_s: float = 120
    start_limit_s: float = 300
    warm_up_s: float = 0.025
    min_timing_s: float = 0.1
    max_timing_s: float = 1.5
    min_samples: int = 10
    noise: float = 0.005
    power_warm_up_s: float = 1
    power_window_s: float = 2
    idle_window_s: float = 0.6
    cool_down_s: float = 5


@dataclass(frozen=True)
class Outcome:
    """A case on a GPU, with either its row in the measurement schema or its failure."""

    case: Case
    gpu: str
    simulated: bool
    row: Measurement | None = None
    failure: Failure | None = None
