"""The measurement schema. A frame holds one op: that op's query fields, then the common columns.

Rows of the op ``mlir`` hold the program's ``text`` and its ``entry``.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict, get_type_hints

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import pandas_dtype, union_categoricals

from gpucast_data.fields import fields_of
from gpucast_data.kernels import KERNELS
from gpucast_data.schema.errors import InputError, shown

SCHEMA_VERSION = 1
OPS = (*KERNELS, "mlir")

# `eager` includes the cost of launching; the others are device time.
TIMINGS = ("graph", "events", "profiler", "eager")
CACHES = ("warm", "cold")

# Each with its pandas type.
_Text = Annotated[str | None, "category"]
_Flag = Annotated[bool, "bool"]
_Float64 = Annotated[float | None, "float64"]
_Float32 = Annotated[float | None, "float32"]
_Int32 = Annotated[int | None, "Int32"]
_Int16 = Annotated[int | None, "Int16"]


class Measurement(TypedDict, total=False):
    """A row's columns beside its kernel's fields. docs/data.md defines those that users give.

    A column added later must be nullable. Older parts then read as null and the version stays.
    """

    op: _Text
    gpu: _Text
    gpu_spec: _Text  # The whole spec sheet as JSON. Null for a catalogue GPU.
    dtype: _Text
    backend: _Text
    power_limit_w: _Float64  # In the collector's rows, the limit in force.
    sm_clock_mhz: _Float64  # In the collector's rows, set only if a lock held the clock low.
    runtime_ms: Annotated[float, "float64"]
    power_w: _Float64
    memory_bytes: _Float64
    timing: _Text
    cache: _Text
    sustained: _Flag
    source: _Text
    source_file: _Text
    library_version: _Text
    kernel_name: _Text
    simulated: _Flag
    # How a GEMM was launched, which its query does not say.
    num_warps: _Int16
    num_stages: _Int16
    # Only the collector records the rest.
    energy_j: _Float64  # power_w times loop_runtime_ms.
    loop_runtime_ms: _Float64  # The time of a call in the loop that power_w was read in.
    idle_power_w: _Float32  # With a context open and no kernel.
    power_source: _Text  # energy_counter, instant or power_usage.
    spread: _Float32  # The interquartile range of the timings over their median.
    samples: _Int32  # The number of timings.
    output_error: _Float32  # The output's relative distance from its reference.
    reserved_bytes: _Float64  # memory_bytes with the allocator's cache.
    device_memory_bytes: _Float64  # All that NVML counts, with the context.
    utilization: _Float32  # The share of the power loop in which any kernel ran.
    observed_clock_mhz: _Float32  # The mean SM clock while timing.
    temperature_c: _Float32  # The peak.
    clock_reasons: _Text  # Why the clock was held down.
    other_processes: _Int16  # Other compute processes on the GPU.
    disturbance: _Text  # throttled, other_process or both. Nothing learns from such a row.
    missing: _Text  # Why each null reading is null.
    device_name: _Text
    gpu_uuid: _Text
    driver_version: _Text
    cuda_version: _Text
    case_id: _Text  # What a rerun recognises the case by.
    measured_at: _Text  # In UTC.


_COMMON_COLUMNS = {name: hint.__metadata__[0] for name, hint in Measurement.__annotations__.items()}
_GRAPH_COLUMNS = {"text": "category", "entry": "category"}
_COLUMN_TYPES = {"integer": "int64", "number": "float64", "boolean": "bool", "string": "category"}
_COMMON_DEFAULTS = {"sustained": False, "simulated": False}
_READINGS = ("power_limit_w", "sm_clock_mhz", "runtime_ms", "power_w", "memory_bytes")


@functools.cache
def shape_columns(op: str) -> Mapping[str, str]:
    """The query fields of ``op``, each with its pandas type."""
    if op not in OPS:
        raise InputError("op", f"op must be one of {', '.join(OPS)}, got {shown(op)}.")
    if op not in KERNELS:
        return _GRAPH_COLUMNS
    # An optional size, such as `window`, needs pandas' nullable integers.
    optional = {name for name, hint in get_type_hints(KERNELS[op]).items() if hint == int | None}
    fields = fields_of(KERNELS[op])
    return {
        name: "Int64" if name in optional else _COLUMN_TYPES[field.type] for name, field in fields.items()
    }


def columns(op: str) -> dict[str, str]:
    """Every column of a frame of ``op``, in order, with its pandas type."""
    absent = () if op == "gemm" else ("num_warps", "num_stages")
    common = {name: kind for name, kind in _COMMON_COLUMNS.items() if name not in absent}
    return {"op": "category", **shape_columns(op), **common}


def disturbed(frame: pd.DataFrame) -> NDArray[np.bool_]:
    """The rows taken on a throttled GPU or beside another process. Nothing may learn from them."""
    return frame["disturbance"].notna().to_numpy()


def _defaults(op: str) -> dict[str, object]:
    fields = fields_of(KERNELS[op]) if op in KERNELS else {}
    given = {name: field.default for name, field in fields.items()}
    return {**given, **_COMMON_DEFAULTS, "op": op}


def _typed(values: Any, kind: str, index: pd.Index) -> Any:
    """One column's array, from a Series or from a single value that holds on every row."""
    if not isinstance(values, pd.Series):
        return _single(values, kind).repeat(len(index))
    column = (
        (values if values.index.equals(index) else values.reindex(index)).astype(pandas_dtype(kind)).array
    )
    if isinstance(column, pd.Categorical):
        return column.set_categories(column.categories.astype(str))
    return column


@functools.lru_cache(maxsize=256, typed=True)
def _single(value: Any, kind: str) -> Any:
    column = pd.Series([value], dtype=object)
    return _typed(column, kind, column.index)


def conform(op: str, values: Mapping[Any, Any]) -> pd.DataFrame:
    """A frame in the schema, from columns and from single values that hold on every row.

    Absent columns take their defaults, or null. A reading that is not above zero becomes null, and a row
    without a runtime is left out.
    """
    types = columns(op)
    index = values["runtime_ms"].index
    given = {**_defaults(op), **values}
    arrays = {name: _typed(given.get(name), kind, index) for name, kind in types.items()}
    for name in _READINGS:
        readings = np.asarray(arrays[name])
        arrays[name] = np.where((readings > 0) & (readings < np.inf), readings, np.nan)
    frame, timed = pd.DataFrame(arrays), ~np.isnan(arrays["runtime_ms"])
    return frame if timed.all() else frame[timed].reset_index(drop=True)


def from_rows(op: str, rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A frame in the schema, from one mapping for each row."""
    if len(rows) == 1:  # Single values are far quicker than columns.
        return conform(op, {**rows[0], "runtime_ms": pd.Series([rows[0].get("runtime_ms")])})
    return conform(op, dict(pd.DataFrame(rows).items())) if rows else empty(op)


def empty(op: str) -> pd.DataFrame:
    """A frame of ``op`` with every column and no row."""
    nothing = pd.Series([])
    return pd.DataFrame({name: _typed(nothing, kind, nothing.index) for name, kind in columns(op).items()})


def concat(op: str, frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join frames of ``op``. ``pandas.concat`` would turn unequal categoricals into plain strings."""
    if not frames:
        return empty(op)
    joined: dict[str, object] = {}
    for name, kind in columns(op).items():
        parts: list[Any] = [frame[name] for frame in frames]
        if kind == "category" and not any(len(part.dtype.categories) for part in parts):
            joined[name] = _single(None, kind).repeat(sum(map(len, frames)))
        elif kind == "category":
            joined[name] = union_categoricals(parts, sort_categories=True).remove_unused_categories()
        else:
            joined[name] = pd.concat(parts, ignore_index=True)
    return pd.DataFrame(joined, copy=False)
