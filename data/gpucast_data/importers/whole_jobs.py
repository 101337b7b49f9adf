"""Sources of whole jobs: networks' times and memory, and runs under a power limit or a locked clock."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gpucast_data.importers.source import csv_files, first_csv_files, gpu_name, gpu_names

_FILES = {
    "zeus": ("power_limits.csv",),
    "energaizer": ("runs.csv", "operators.csv"),
    "serving": ("serving.csv",),
    "serving-amd": ("inferencemax.csv", "argonne.csv"),
    "serving-labs": ("cloudrift.csv", "gpustack.csv"),
    "serving-wide": ("dp_attention.csv", "disaggregated.csv", "llmd_disaggregated.csv"),
    "mlenergy": ("v3.csv",),
    "llm-d-planner": ("vllm_memory.csv",),
    "training": ("training.csv",),
    "finetuning": ("finetuning/runs.csv",),
    "timm": ("benchmark-*.csv",),
    "kernelbench": ("timings.csv",),
    "gpumemnet": ("timm.csv", "synthetic.csv"),
}

# Bare names would take each family's usual variant. Zeus's cards stop at 250 W, so they are the PCIe ones.
_ZEUS_GPUS = {"V100": "Tesla V100-PCIE-32GB", "P100": "Tesla P100-PCIE-16GB", "RTX6000": "Quadro RTX 6000"}


class ClockRuns(NamedTuple):
    """Forward passes, and their operators. Join them on ``model``, ``dtype``, ``batch`` and ``seq_len``."""

    runs: pd.DataFrame
    operators: pd.DataFrame


def whole_job_files(folder: Path) -> dict[str, list[Path]]:
    """The files of each whole-job source that ``folder`` is or holds."""
    found = {}
    for source, names in _FILES.items():
        for root in (folder, folder / source):
            if all(files := [csv_files(root, name) for name in names]):
                found[source] = [path for each in files for path in each]
    return found


def _first(paths: Sequence[Path], source: str) -> list[pd.DataFrame]:
    files = next(filter(None, (whole_job_files(path).get(source) for path in paths)), [])
    return [pd.read_csv(path) for path in files]


def load_power_limit_runs(paths: Sequence[Path]) -> pd.DataFrame | None:
    """Zeus's training epochs under power limits, or None where no path holds them."""
    tables = _first(paths, "zeus")
    return tables[0].assign(gpu=gpu_names(tables[0]["gpu"].replace(_ZEUS_GPUS))) if tables else None


def load_clock_runs(paths: Sequence[Path]) -> ClockRuns | None:
    """EnergAIzer's forward passes at locked clocks, or None where no path holds them."""
    tables = _first(paths, "energaizer")
    return ClockRuns(tables[0].assign(gpu=gpu_names(tables[0]["gpu"])), tables[1]) if tables else None


_TIMM_FILE = re.compile(
    r"benchmark-(infer|train)-amp-n[chw]+-pt\d+-cu\d+-(?:rtx)?(\d{4})(-dynamo)?\.csv(?:\.gz)?"
)
# Upstream says only "A100-40GB". The PCIe card has the same memory, bandwidth and peak rates.
_GPUMEMNET_GPU = "a100-sxm-40gb"


def load_timm_runs(paths: Sequence[Path], *, compiled: bool = False) -> pd.DataFrame | None:
    """Steps under fp16 autocast. Training is channels-last, with SGD and momentum."""
    tables = []
    for path in first_csv_files(paths, "timm", "benchmark-*.csv"):
        if (match := _TIMM_FILE.fullmatch(path.name)) and bool(match[3]) == compiled:
            table = pd.read_csv(path).rename(columns=lambda name: re.sub("^(infer|train)_", "", name))
            table = table.rename(
                columns={"batch_size": "batch", "img_size": "size", "step_time": "runtime_ms"}
            )
            table = table[["model", "size", "batch", "runtime_ms", "param_count"]]
            tables.append(table.assign(gpu=gpu_name(f"rtx-{match[2]}"), training=match[1] == "train"))
    return pd.concat(tables, ignore_index=True) if tables else None


def load_neusight_runs(paths: Sequence[Path]) -> pd.DataFrame | None:
    """Eager fp32 steps on one GPU, with no optimizer. Compiled and parallel runs are left out."""
    for path in first_csv_files(paths, "neusight", "summary/summary.csv"):
        names = {
            "model_name": "model",
            "seqlen": "size",
            "label_all_e2e_latency": "runtime_ms",
            "neusight_all_e2e_latency": "neusight_ms",
        }
        table = pd.read_csv(path, usecols=[*names, "batch", "device", "mode", "option"])
        table = table[table["option"].isna()].rename(columns=names)
        table = table.assign(gpu=gpu_names(table["device"]), training=table["mode"] == "train")
        return table.drop(columns=["device", "mode", "option"]).reset_index(drop=True)
    return None


def load_timm_memory_runs(paths: Sequence[Path]) -> pd.DataFrame | None:
    """GPUMemNet's usable runs of timm networks."""
    for path in first_csv_files(paths, "gpumemnet", "timm.csv"):
        table = pd.read_csv(path)
        return table[table["usable"]].assign(gpu=_GPUMEMNET_GPU)
    return None


def load_synthetic_runs(paths: Sequence[Path]) -> pd.DataFrame | None:
    """GPUMemNet's random networks, indexed by their row, without those whose peak is only a lower bound."""
    for path in first_csv_files(paths, "gpumemnet", "synthetic.csv"):
        table = pd.read_csv(path)
        return table[~table["out_of_memory"] & (table["peak_memory_mib"] < 38_000)].assign(gpu=_GPUMEMNET_GPU)
    return None
