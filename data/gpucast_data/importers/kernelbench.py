"""KernelBench: PyTorch programs, each timed call by call on several machines, eager and compiled."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gpucast_data.importers.source import first_csv_files, gpu_names

# The other modes replay CUDA graphs or tune their kernels, which no query asks about.
_IS_COMPILED = {"torch": False, "torch_compile_inductor_default": True}


def load_kernelbench_runs(paths: Sequence[Path]) -> pd.DataFrame | None:
    """``model`` names the program. A ``machine`` is a GPU in one host, and a ``lab`` runs that host."""
    for path in first_csv_files(paths, "kernelbench", "timings.csv"):
        table = pd.read_csv(path)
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
    return None
