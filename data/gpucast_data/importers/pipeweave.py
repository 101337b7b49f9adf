"""PipeWeave's block-scaled FP8 GEMMs and its collectives.

Upstream does not say how they were timed. No collective crosses nodes. The H100 all-reduces ran on a node of
four GPUs, where a large one between two reaches 117 GB/s, against about 290 GB/s in AIConfigurator's node of
eight.
"""

from pathlib import Path

import pandas as pd

from gpucast_data.importers.source import Columns, Source, csv_files, gpu_name, gpu_names, runtimes
from gpucast_data.io.text_files import plain_name

_KINDS = {"all_reduce": "all_reduce", "send_recv": "send"}

# Folder names that leave the variant open, as upstream's `hardware/` folder settles them.
_GPUS = {"A100": "A100-SXM4-80GB", "H100": "H100-SXM", "RTX PRO 6000 S": "RTX PRO 6000 Server"}


def _tables(root: Path) -> dict[Path, str]:
    collectives = csv_files(root, "dataset/collective/*/*.csv")
    return {
        **dict.fromkeys(csv_files(root, "dataset/gemm_fp8_train.csv"), "gemm"),
        **{path: "collective" for path in collectives if plain_name(path).stem in _KINDS},
    }


def _gemm(table: pd.DataFrame) -> Columns:
    return {
        "m": table["M"],
        "n": table["N"],
        "k": table["K"],
        "gpu": gpu_names(table["hardware"]),
        "dtype": "fp8_block",
        "runtime_ms": runtimes(table["avg_duration"]) / 1000,
        "timing": "profiler",
    }


def _collective(table: pd.DataFrame, name: str, gpu: str) -> Columns:
    # `devices_per_node` counts the GPUs that a run used in each node; the other is the size of the node.
    across_nodes = table["num_workers"] > table["devices_per_node"]
    return {
        "kind": _KINDS[name],
        "bytes": table["size"],
        "gpus": table["num_workers"],
        "gpus_per_node": table["devices_per_node"].where(across_nodes, table["max_devices_per_node"]),
        "gpu": gpu_name(_GPUS.get(gpu, gpu)),
        "dtype": "bf16",
        "backend": "torch",
        "runtime_ms": runtimes(table[f"time_stats.{name}.median"]),
        "timing": "profiler",
    }


def _read(path: Path) -> Columns:
    table, name = pd.read_csv(path), plain_name(path).stem
    return _collective(table, name, path.parent.name) if name in _KINDS else _gemm(table)


SOURCE = Source("pipeweave", _tables, _read)
