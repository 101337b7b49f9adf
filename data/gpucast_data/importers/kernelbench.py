"""KernelBench: PyTorch programs, each timed call by call on several machines, eager and compiled."""

import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gpucast_data.importers.source import first_csv_files, gpu_names

_PROGRAMS = "programs.tar.gz"
# The other modes replay CUDA graphs or tune their kernels, which no query asks about.
_IS_COMPILED = {"torch": False, "torch_compile_inductor_default": True}


class TimedPrograms(NamedTuple):
    runs: pd.DataFrame
    """``model`` names the program. A ``machine`` is a GPU in one host, and a ``lab`` is who runs that host."""
    sources: dict[str, str]
    """Each program's Python, which defines ``Model``, ``get_init_inputs`` and ``get_inputs``."""


def load_kernelbench(paths: Sequence[Path]) -> TimedPrograms | None:
    """None where no path holds it. Nothing is unpacked or run."""
    for path in first_csv_files(paths, "kernelbench", "timings.csv"):
        if (archive := path.with_name(_PROGRAMS)).is_file():
            return TimedPrograms(_runs(pd.read_csv(path)), _sources(archive))
    return None


def _runs(table: pd.DataFrame) -> pd.DataFrame:
    table = table[table["mode"].isin(_IS_COMPILED)].reset_index(drop=True)
    return pd.DataFrame(
        {
            "model": table["program"],
            "gpu": gpu_names(table["gpu"]),
            "machine": table["machine"],
            "lab": table["machine"].str.rpartition("_")[2],
            "compile": table["mode"].map(_IS_COMPILED),
            "runtime_ms": table["ms"],
        }
    )


def _sources(archive: Path) -> dict[str, str]:
    with tarfile.open(archive) as packed:
        files = ((it.name, packed.extractfile(it)) for it in packed if it.name.endswith(".py"))
        return {name.removeprefix("./"): file.read().decode() for name, file in files if file}
