"""Fit the factors on kernels' times, and score them with programs, GPUs and labs held out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpucast_data.schema.answers import MEASURED, TRANSFERRED
from gpucast_models.ops.host import HOST, HOST_INTERVAL, call_interval
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.stats.errors import log_errors, rounded
from gpucast_models.stats.holdout import deal, held_out_intervals, splits
from gpucast_models.stats.intervals import Interval, conformal
from gpucast_models.workloads.torch.regimes import regime
from gpucast_models.workloads.torch.runs import COMPILED_PROGRAMS, PROGRAMS
from gpucast_models.workloads.torch.scoring import NetworkScore, TorchFit, score
from gpucast_models.workloads.torch.timing import StepTimer, Times

# Runs of one network are near copies: past this many, they add no weight.
_RUNS_PER_NETWORK = 20
# A short program has few kernels to average its errors over, so it counts as part of a run.
_PROGRAM_WEIGHT = 0.3
_GPU_FOLDS = 3
# A run shows the error of its kernels, or of its host, if they take this many times as long as the other.
_DECIDING_RATIO = 2
# No other lab timed convolutions in 16 bits, so its intervals come from held-out families.
_LONE_LAB = "timm"
_LONG_CALL_MS = 1


class TimeScore(NetworkScore):
    rows: int
    coverage: float


def timing_weights(runs: pd.DataFrame, timer: StepTimer, kept: Mask) -> dict[str, float]:
    """Fitted to those of the timer's runs that are ``kept``."""
    counts = np.minimum(_RUNS_PER_NETWORK / runs.groupby("model")["model"].transform("size").to_numpy(), 1)
    counts = np.where(_is_program(runs), _PROGRAM_WEIGHT, counts)
    weights = timer.fit(runs["runtime_ms"].to_numpy(), counts * kept)
    # A lab's CPU says nothing about that of another owner of its GPU, so answers take the median one.
    hosts = {term: weights.pop(term) for term in list(weights) if term.endswith(f" {HOST}")}
    timed_calls = runs["machine"][kept & (runs["source"] == PROGRAMS)].unique()
    usual = np.median([hosts.get(f"@{machine} {HOST}", 0) for machine in timed_calls] or [0])
    return weights | {HOST: rounded(weights.get(HOST, 0) + usual)}


def fit_timing(runs: pd.DataFrame, refused: pd.DataFrame) -> tuple[TorchFit, list[Times]]:
    """The fit, and each run's times with its family held out. ``refused`` runs count as wrong."""
    timer, folds = StepTimer(list(runs["costed"]), list(runs["machine"])), runs["fold"].to_numpy()
    without = partial(_held_out, runs, timer)
    # Where a second label is held out too, families go by halves, as each pair of labels takes a fit.
    halves = (folds % 2).astype(str)
    # Each of the three GPUs of the vision networks falls in a fold of its own.
    timm_gpus = runs.loc[runs["lab"] == _LONE_LAB, "gpu"]
    gpu_folds = deal(runs["gpu"], _GPU_FOLDS, [*timm_gpus, *sorted(runs["gpu"])])
    seen, new_gpu = without(folds), without(gpu_folds, halves)
    # KernelBench's labs all ran the same programs.
    new_lab = without(runs["lab"], np.where(_is_program(runs), halves, runs["lab"]))
    evidence = new_lab.where(runs["lab"] != _LONE_LAB, seen, axis=0)

    def intervals(kept: Mask, name: str) -> tuple[Interval, Interval]:
        """On a GPU that was measured, and on another."""
        own = _kernel_interval(evidence[kept], name)
        return own, _kernel_interval(new_gpu[kept], name).hull(own)

    def judged(rows: pd.DataFrame, is_new_gpu: bool) -> pd.DataFrame:
        kernels = held_out_intervals(lambda *key: intervals(*key)[is_new_gpu], folds, rows["regime"])
        spent = ([getattr(it, name) for it in rows["times"]] for name in ("device_ms", "host_ms", "wait_ms"))
        host = Interval(*np.transpose(list(rows["host"])))
        device_ms, host_ms, wait_ms = map(np.array, spent)
        covered = call_interval(device_ms, host_ms, wait_ms, kernels, host).covers(rows["error"])
        return pd.concat([rows.assign(covered=covered), refused.assign(predicted=0, covered=0)])

    usual = judged(seen, False)
    scores: dict[str, Mapping[str, NetworkScore]] = {
        "unseen_networks": _by_source(usual),
        "unseen_networks_and_gpu": _by_source(judged(new_gpu, True)),
        "unseen_networks_and_lab": _by_source(judged(new_lab, False)),
        "by_gpu": _scores({"all": usual, **dict(list(usual.groupby("gpu")))}),
        "neusight_itself": {
            _mode(training): score(rows, "runtime_ms", "neusight_ms")
            for training, rows in runs[runs["source"] == "neusight"].groupby("training")
        },
    }
    stored = {
        f"{name} {basis}": ends
        for name in sorted(set(seen["regime"]))
        for basis, ends in zip((MEASURED, TRANSFERRED), intervals(folds >= 0, name), strict=True)
    }
    stored[HOST_INTERVAL] = _host_interval(seen)
    weights = timing_weights(runs, timer, folds >= 0)
    return TorchFit(weights=weights, intervals=stored, scores=scores), list(seen["times"])


def _is_program(runs: pd.DataFrame) -> Mask:
    return np.asarray(runs["source"].isin((PROGRAMS, COMPILED_PROGRAMS)))


def _held_out(runs: pd.DataFrame, timer: StepTimer, *labels: ArrayLike) -> pd.DataFrame:
    """Each run as timed by a fit that saw none of its labels, with the ``host`` interval of that fit."""
    least_ms: Floats = np.array([costed.speed_of_light_ms for costed in runs["costed"]])
    parts = []
    for kept, out in splits(*labels):
        times = timer.times(timing_weights(runs, timer, kept))
        predicted_ms = np.maximum([it.step_ms for it in times], least_ms)
        timed = runs.assign(
            times=np.array(times),
            predicted=predicted_ms,
            error=log_errors(predicted_ms, runs["runtime_ms"]),
            device_over_host=[it.device_ms / (it.host_ms + it.wait_ms) for it in times],
        )
        parts.append(
            timed[out].assign(host=pd.Series([_host_interval(timed[kept])] * len(timed), timed.index))
        )
    rows = pd.concat(parts).sort_index()
    return rows.assign(regime=list(map(regime, rows["costed"], rows["times"])))


def _kernel_interval(rows: pd.DataFrame, name: str) -> Interval:
    rows = rows[(rows["regime"] == name) & (rows["device_over_host"] > _DECIDING_RATIO)]
    return conformal(rows["error"], rows["model"])


def _host_interval(rows: pd.DataFrame) -> Interval:
    """No answer has its machine's own term, so these errors span the hosts from fastest to slowest."""
    rows = rows[rows["device_over_host"] < 1 / _DECIDING_RATIO]
    return conformal(rows["error"], rows["model"])


def _mode(training: object) -> str:
    return "training" if training else "inference"


def _by_source(runs: pd.DataFrame) -> dict[str, TimeScore]:
    groups = {str(source): rows for source, rows in runs.groupby("source")}
    for source, rows in list(groups.items()):
        if source in (PROGRAMS, COMPILED_PROGRAMS):
            groups[f"{source} over 1 ms"] = rows[rows["runtime_ms"] > _LONG_CALL_MS]
        if source in ("neusight", "timm_inference"):
            detail = rows["training"].map(_mode) if source == "neusight" else rows["gpu"]
            groups |= {f"{source} {name}": own for name, own in rows.groupby(detail.to_numpy())}
    return _scores(groups)


def _scores(groups: Mapping[Any, pd.DataFrame]) -> dict[str, TimeScore]:
    with np.errstate(divide="ignore"):
        return {
            name: {
                **score(rows, "runtime_ms"),
                "rows": len(rows),
                "coverage": rounded(rows["covered"].mean()),
            }
            for name, rows in groups.items()
        }
