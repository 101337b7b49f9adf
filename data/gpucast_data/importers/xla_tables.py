"""The products and collectives that XLA's cost model was measured on."""

from functools import partial
from pathlib import Path

import pandas as pd

from gpucast_data.importers.source import Columns, Source, runtimes, tables_by_header

# Upstream names chips. These are the cards that their peak rates point to.
_CARDS = {
    "gfx950": "mi355x",
    "sm_90": "h100-sxm",
    "sm_100_B200": "b200-sxm",
    "sm_100_GB200": "gb200",
    "sm_103": "gb300",
}
# Some 8-bit rows exceed the peak rate, f32 ran in a format that is not recorded, and f16 repeats bf16.
_TRUSTED = "bf16xbf16->bf16"
_F32_BYTES = 4


def _products(table: pd.DataFrame) -> Columns:
    table = table[table["dtype"] == _TRUSTED]
    return {
        "gpu": table["gpu"].map(_CARDS),
        "batch": table["b"],
        **{name: table[name] for name in "mnk"},
        "runtime_ms": runtimes(table["us"]) / 1000,
        "timing": "profiler",
        "cache": "warm",
    }


def _collectives(table: pd.DataFrame) -> Columns:
    """XLA's generator runs f32 alone, and divides the whole buffer by the time of the whole program."""
    table = table[(table["dtype"] == "F32") & table["devices_per_group"].notna()]
    gpus = table["devices_per_group"]
    whole_bytes = table["output_elements"] * _F32_BYTES * gpus.where(table["op"] == "reduce-scatter", 1)
    return {
        "gpu": table["gpu"].map(_CARDS),
        "kind": table["op"].str.replace("-", "_"),
        "bytes": whole_bytes,
        "gpus": gpus,
        "runtime_ms": 1000 * whole_bytes / table["bytes_per_s"],
        "timing": "eager",
    }


def _read(path: Path) -> Columns:
    table = pd.read_csv(path)
    return {**(_collectives if "op" in table else _products)(table), "dtype": "bf16", "backend": "torch"}


_TABLES = {
    "matmul.csv": ("gemm", "gpu,b,m,n,k,dtype,us,"),
    "collectives.csv": ("collective", "gpu,op,dtype,output_elements,"),
}
SOURCE = Source("xla-tables", partial(tables_by_header, expected=_TABLES), _read)
