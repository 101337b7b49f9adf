"""The public runs of whole networks, each beside its trace."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpucast_data.gpus import resolve_gpu
from gpucast_data.importers import whole_jobs
from gpucast_data.importers.kernelbench import load_kernelbench_runs
from gpucast_data.importers.whole_jobs import load_clock_runs
from gpucast_data.workloads.torch import TorchSettings
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.workloads.torch.costing import cost
from gpucast_models.workloads.torch.library import FOLDER, keys_of, load_traces

FOLDS = 5
PROGRAMS, COMPILED_PROGRAMS = "kernelbench", "kernelbench_compiled"
# By the start of the name. OPT is in two sources, and MobileViT is also one of timm's families.
_TRANSFORMERS = {"gpt": "gpt", "opt": "opt", "facebook/opt": "opt", "apple/mobilevit": "mobilevit"}


def _family(model: str, of_timm: dict[str, str]) -> str:
    known = (family for start, family in _TRANSFORMERS.items() if model.startswith(start))
    return of_timm.get(model) or next(known, model)


def _traced(runs: pd.DataFrame, source: str, keys: Sequence[str]) -> pd.DataFrame:
    """The runs of the networks that were drawn. One that could not be traced has no ``trace``."""
    traces = load_traces(source)
    runs = runs.assign(key=keys, source=source)
    runs = runs[runs["key"].isin(traces)]
    return runs.assign(trace=runs["key"].map(traces))


def _joined(tables: Sequence[pd.DataFrame], predictor: KernelPredictor) -> pd.DataFrame:
    runs = pd.concat(tables, ignore_index=True)
    of_timm = json.loads((FOLDER / "timm_families.json").read_text())
    runs["family"] = [_family(model, of_timm) for model in runs["model"]]
    runs["fold"] = [zlib.crc32(family.encode()) % FOLDS for family in runs["family"]]
    gpus = {name: resolve_gpu(name)[0] for name in runs["gpu"].unique()}

    def costed(row: Any) -> Any:
        clock_mhz = getattr(row, "locked_clock_mhz", None)
        settings = TorchSettings(sm_clock_mhz=None if pd.isna(clock_mhz) else clock_mhz)
        return row.trace and cost(predictor, row.trace, gpus[row.gpu], settings)

    return runs.assign(costed=[costed(row) for row in runs.itertuples()])


def timed_runs(paths: Sequence[Path], predictor: KernelPredictor) -> pd.DataFrame | None:
    """None unless the paths hold all four sources, as a part fitted to fewer is worse."""
    timm, neusight = whole_jobs.load_timm_runs(paths), whole_jobs.load_neusight_runs(paths)
    compiled = whole_jobs.load_timm_runs(paths, compiled=True)
    locked, programs = load_clock_runs(paths), load_kernelbench_runs(paths)
    if timm is None or neusight is None or locked is None or programs is None:
        return None
    sources = {
        "timm_inference": timm[~timm["training"]],
        "timm_training": timm[timm["training"]],
        **({} if compiled is None else {"timm_compiled": compiled}),
        "neusight": neusight,
        "energaizer": locked.runs.rename(columns={"latency_ms": "runtime_ms"}),
    }
    tables = []
    for name, runs in sources.items():
        lab = name.partition("_")[0]
        tables.append(_traced(runs.assign(lab=lab, machine=f"{lab} " + runs["gpu"]), name, keys_of(runs)))
    for name, is_compiled in ((PROGRAMS, False), (COMPILED_PROGRAMS, True)):
        runs = programs[programs["compile"] == is_compiled]
        tables.append(_traced(runs.assign(training=False), name, list(runs["model"])))
    return _joined(tables, predictor)


def comparable(runs: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, int]]:
    """The timed runs that can be of their trace, and how many each rule dropped."""
    millions = np.array([trace.parameters for trace in runs["trace"]]) / 1e6
    rules = {
        # Some names mean another network in today's timm.
        "another_network": abs(millions - runs["param_count"]) > 0.02 * millions + 0.01,
        "faster_than_the_peak_rate": runs["runtime_ms"] < [it.compute_ms.sum() for it in runs["costed"]],
    }
    kept = runs[~pd.DataFrame(rules).any(axis=1)].reset_index(drop=True)
    return kept, {name: int(broken.sum()) for name, broken in rules.items()}


def memory_runs(paths: Sequence[Path], predictor: KernelPredictor) -> pd.DataFrame | None:
    timm, synthetic = whole_jobs.load_timm_memory_runs(paths), whole_jobs.load_synthetic_runs(paths)
    if timm is None or synthetic is None:
        return None
    synthetic = _traced(synthetic, "synthetic", [str(at) for at in synthetic.index])
    # Each random network is its own family.
    synthetic = synthetic.assign(source=synthetic["family"], model="random " + synthetic["key"])
    return _joined([_traced(timm, "timm_memory", keys_of(timm)), synthetic], predictor)
