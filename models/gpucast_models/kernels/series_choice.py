"""Which measurements speak for a query: its own GPU's, or borrowed from another dtype, backend or GPU."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpucast_data.dtypes import DTYPES, Dtype
from gpucast_data.gpus import Gpu
from gpucast_data.kernels import Kernel
from gpucast_data.schema.answers import BACKENDS
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_models.bundle.family import Family, Series, gpu_key
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.other_labs import between_labs
from gpucast_models.kernels.transfer import Unit, closeness, is_relative, transferred_rates
from gpucast_models.physics.runtime import Rates
from gpucast_models.stats.intervals import Interval

# How much of a measured GPU's own corrections an unmeasured one of its architecture takes.
_RELATIVE_WEIGHT = 0.7
# A series with fewer rows gives a GPU its level, and leaves how time grows with size to the other GPUs.
_THIN_ROWS = 50
_ENGINES = ("vllm", "trtllm", "sglang")
# Communication defaults to plain NCCL, which is recorded as torch.
_USUAL_FOR_LINKS = ("torch", *BACKENDS)
# Servers without peer-to-peer transfers were measured at 2 to 4 times the time, and one at 10 to 15.
_ANOTHER_PCIE_SERVER = Interval(math.log(0.6), math.log(4))


@dataclass(frozen=True, kw_only=True)
class Evidence:
    family: Family
    dtype: str
    """The dtype that was measured."""
    donors: tuple[Series, ...]
    nearest: Series
    """The GPU's own series, or the closest donor."""
    own: bool
    exact: bool
    """Whether this very GPU, dtype and variant were measured."""
    own_weight: float
    """How much of the nearest series' own forest applies."""
    rates: Rates
    interval: Interval
    short_interval: Interval
    """For kernels of a few microseconds, on which labs differ most."""
    warnings: tuple[Notice, ...]


def find_evidence(
    bundle: Bundle, kind: type[Kernel], gpu: Gpu, dtype: str, backend: str | None, variant: int
) -> Evidence:
    # Links carry bytes, whatever they stand for.
    dtype = dtype if kind.computes else "bf16"
    family, measured_dtype, measured, has_variant = _nearest_dtype(bundle, kind, gpu, dtype, variant)
    # Another vendor's libraries say less about a GPU than any of its own vendor's.
    candidates = _of_vendor(measured, gpu) or measured
    own = [series for series in candidates if gpu_key(series.gpu) == gpu_key(gpu)]
    unit = Unit.of(kind, dtype)
    relatives = [series for series in candidates if is_relative(gpu, series.gpu, unit)]
    if kind.computes and backend in _ENGINES and _by_engines(relatives) and not _by_engines(own):
        # Engines have their own kernels, up to six times as fast as the plain library's on the same GPU.
        own, candidates = [], _by_engines(candidates)
        relatives = _by_engines(relatives)
    available = {series.backend for series in own or relatives or candidates}
    usual = BACKENDS if kind.computes else _USUAL_FOR_LINKS
    chosen = next(name for name in (backend, *usual) if name in available)
    donors = tuple(series for series in own or candidates if series.backend == chosen)
    nearest = max(donors, key=lambda series: closeness(gpu, series.gpu, unit))

    interval, warnings = nearest.interval, []
    if not own:
        interval = family.near_interval if relatives else family.far_interval
        text = f"{gpu.name} has no measurements of this kernel. Its runtime is transferred from other GPUs"
        warnings.append(Notice("runtime_transferred", f"{text}, chiefly {nearest.gpu.name}."))
    is_thin = kind.computes and nearest.rows < _THIN_ROWS <= max(series.rows for series in measured)
    if is_thin:
        interval = interval.hull(family.far_interval)
        text = f"{nearest.gpu.name} has only {nearest.rows} measurements of this kernel."
        warnings.append(Notice("few_measurements", f"{text} Other GPUs fill the gaps."))
    if not kind.computes and gpu.link == "pcie":
        interval = interval.hull(_ANOTHER_PCIE_SERVER)
        text = "Over PCIe this depends on the server. One with no peer-to-peer transfers is slower."
        warnings.append(Notice("pcie_varies", text))
    if measured_dtype != dtype:
        same_cost = {dtype, measured_dtype} == {"fp16", "bf16"}
        interval = interval.hull(family.near_interval if same_cost else family.far_interval)
        text = f"No such {kind.op} was measured in {dtype}. It borrows from {measured_dtype} by the roofline."
        warnings.append(Notice("dtype_borrowed", text))
    if not has_variant:
        interval = interval.hull(family.far_interval)
        text = f"No {kind.op} was measured with this {kind.variant_name}. It borrows from the others."
        warnings.append(Notice("variant_borrowed", text))
    if backend not in (None, chosen):
        interval = interval.hull(family.near_interval)
        warnings.append(other_backend(str(backend), chosen))
    short, long = between_labs(bundle, kind.op, nearest)
    return Evidence(
        family=family,
        dtype=measured_dtype,
        donors=tuple(measured) if is_thin else donors,
        nearest=nearest,
        own=bool(own),
        exact=bool(own) and not is_thin and has_variant and measured_dtype == dtype,
        own_weight=1 if own else _RELATIVE_WEIGHT * is_relative(gpu, nearest.gpu, unit),
        rates=nearest.rates if own else transferred_rates(gpu, donors, unit),
        interval=interval.hull(long),
        short_interval=interval.hull(short),
        warnings=tuple(warnings),
    )


def other_backend(asked: str, described: str) -> Notice:
    text = f"The {asked} backend was not measured here, so the answer describes {described}."
    return Notice("backend_borrowed", text)


def _by_engines(series: Iterable[Series]) -> list[Series]:
    return [one for one in series if one.backend in _ENGINES]


def _of_vendor(series: Iterable[Series], gpu: Gpu) -> list[Series]:
    return [one for one in series if one.gpu.vendor == gpu.vendor]


def _nearest_dtype(
    bundle: Bundle, kind: type[Kernel], gpu: Gpu, dtype: str, variant: int
) -> tuple[Family, str, list[Series], bool]:
    def measured(name: str, needs_variant: bool) -> list[Series]:
        family = bundle.families.get(kind.family(name, variant))
        return [
            series
            for series in (family.series if family else ())
            if any(pair[0] == name and (pair[1] == variant or not needs_variant) for pair in series.variants)
        ]

    for needs_variant in (True, False):
        for name in _dtypes_like(dtype):
            if found := measured(name, needs_variant):
                like = DTYPES[name].like
                # Where only another vendor measured it, a format that differs just in its scales is nearer.
                if not _of_vendor(found, gpu) and _differ_only_in_scales(DTYPES[name], DTYPES[like]):
                    others = _of_vendor(measured(like, needs_variant), gpu)
                    name, found = (like, others) if others else (name, found)
                return bundle.families[kind.family(name, variant)], name, found, needs_variant
    raise InputError(
        "op", f"The bundle {bundle.version} has no model of {kind.op}. Use the shipped one.", "not_in_bundle"
    )


def _differ_only_in_scales(one: Dtype, other: Dtype) -> bool:
    return one.compute == other.compute and math.isclose(one.weight_bytes, other.weight_bytes, rel_tol=0.1)


def _dtypes_like(dtype: str) -> Iterator[str]:
    """Every dtype, the most like ``dtype`` first."""
    chain = [dtype]
    while DTYPES[chain[-1]].like not in chain:
        chain.append(DTYPES[chain[-1]].like)
    return iter(dict.fromkeys([*chain, *DTYPES]))
