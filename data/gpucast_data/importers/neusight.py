"""NeuSight's operator tables: eager PyTorch in FP32, one CSV file per operator and GPU.

The tile that the library chose is in ``kernel_name``. Every convolution is 3 by 3 with stride 1, and many ran
Winograd kernels, which do fewer multiplies than the count.
"""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from gpucast_data.importers.source import Columns, Source, csv_files, gpu_names, runtimes
from gpucast_data.io.text_files import plain_name

_BINARY = ("add", "mul", "div", "pow")
_UNARY = ("relu", "gelu", "tanh")

# A `u` after a binary function's name means that its second operand is a scalar.
_KINDS = {name: name for name in _BINARY + _UNARY} | {f"{name}u": name for name in _BINARY}


def _bmm(table: pd.DataFrame) -> Columns:
    """Upstream multiplies (B, M, N) by (N, K): its N is our k."""
    return {"batch": table["B"], "m": table["M"], "n": table["K"], "k": table["N"]}


def _linear(table: pd.DataFrame) -> Columns:
    """One weight serves the whole batch, so it is a single taller product."""
    return {**_bmm(table), "batch": 1, "m": table["B"] * table["M"]}


def _conv(table: pd.DataFrame) -> Columns:
    return {
        "batch": table["B"],
        "in_channels": table["Input_Channel"],
        "out_channels": table["Output_Channel"],
        "height": table["Input_Size"],
        "width": table["Input_Size"],
        "kernel_size": table["Kernel_Szie"],  # Upstream's spelling.
        "stride": table["Stride"],
        "padding": table["Padding"],
    }


def _softmax(table: pd.DataFrame) -> Columns:
    return {"rows": table["B"], "cols": table["H"]}


def _layer_norm(table: pd.DataFrame) -> Columns:
    return {**_softmax(table), "kind": "layer"}


def _elementwise(table: pd.DataFrame) -> Columns:
    return {
        "elements": table["B"] * table["H"],
        "kind": table["OPName"].map(_KINDS.__getitem__),
        "inputs": 1 + table["OPName"].isin(_BINARY),
    }


_OPERATORS: dict[str, tuple[str, Callable[[pd.DataFrame], Columns]]] = {
    "bmm": ("gemm", _bmm),
    "linear": ("gemm", _linear),
    "conv": ("conv", _conv),
    "softmax": ("softmax", _softmax),
    "ln": ("norm", _layer_norm),
    **dict.fromkeys(["elem", *_KINDS], ("elementwise", _elementwise)),
}


def _operator(path: Path) -> str:
    """From ``test/<operator>.csv`` or ``collect/<operator>/<torch version>/<GPU>.csv``."""
    return plain_name(path).stem if path.parent.name == "test" else path.parents[1].name


def _tables(root: Path) -> dict[Path, str]:
    paths = csv_files(root, "data/dataset/test/*.csv") + csv_files(root, "data/dataset*/*/collect/*/*/*.csv")
    return {path: _OPERATORS[_operator(path)][0] for path in paths if _operator(path) in _OPERATORS}


def _read(path: Path) -> Columns:
    table = pd.read_csv(path)
    versions = table["Torch Version"].str.removeprefix("p") if "Torch Version" in table else None
    return {
        "gpu": gpu_names(table["Device"]),
        "dtype": "fp32",
        "backend": "torch",
        "runtime_ms": runtimes(table["Latency"]),
        "timing": "eager",
        "cache": "warm",
        "library_version": path.parent.name.removeprefix("p") if versions is None else versions,
        "kernel_name": table["Kernel Name"],
        **_OPERATORS[_operator(path)][1](table),
    }


SOURCE = Source("neusight", _tables, _read)
