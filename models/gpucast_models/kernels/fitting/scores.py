"""Score kernels: from predictions beside measurements to the figures that a bundle or a report carries."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.importers import load_measurements
from gpucast_data.kernels import KERNELS
from gpucast_data.schema.progress import Progress, silent
from gpucast_models.bundle.family import GroupScore, Histogram, KernelScores, ScoreLabels
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.fitting.audit import audited_rows
from gpucast_models.kernels.fitting.row_predictions import READINGS, errors_in, joined, predict_rows
from gpucast_models.kernels.routing import Router
from gpucast_models.stats.errors import log_errors, rounded, summarise

_LOG10_STEPS = {"runtime": 0.05, "power": 0.01}
_ALL = "all"
# One baseline is a plain roofline, at this share of the peak rates.
_ROOFLINE_EFFICIENCY = 0.75


class GivenScores(KernelScores):
    dropped: dict[str, int]
    """The rows that are left out of the scores, by rule."""


def score_bundle(bundle: Bundle, paths: Sequence[Path], progress: Progress = silent) -> GivenScores:
    """The bundle's errors on these rows. They are held out only if the bundle never saw them."""
    router = Router(bundle)
    dropped: Counter[str] = Counter()
    summaries = []
    for done, (op, kind) in enumerate(KERNELS.items()):
        progress(f"Scoring {op}", done, len(KERNELS))
        families = audited_rows(kind, load_measurements(paths, op), dropped)
        predictions = joined(predict_rows(router, rows) for family in families.values() for rows in family)
        if not predictions.empty:
            predictions["split"] = np.where(predictions["from_l2"], "from_l2", "as_given")
            for reading in READINGS.values():
                low, high = predictions[f"{reading}_low"], predictions[f"{reading}_high"]
                predictions[f"covered_{reading}"] = predictions[f"measured_{reading}"].between(low, high)
            summaries.append(score_predictions(predictions))
    progress("Scored", len(KERNELS), len(KERNELS))
    return {**combine(summaries), "dropped": dict(dropped)}


def score_predictions(predictions: pd.DataFrame) -> KernelScores:
    """Errors by split, op, dtype and GPU, and counts for plots."""
    groups: list[GroupScore] = []
    histograms: list[Histogram] = []
    for target, reading in READINGS.items():
        if f"measured_{reading}" not in predictions:
            continue
        rows = predictions[predictions[f"measured_{reading}"].notna()]
        for (split, op), part in rows.groupby(["split", "op"], observed=True):
            labels: ScoreLabels = {"split": str(split), "target": target, "op": str(op)}
            errors = _errors(part, reading)
            groups.append(_score(labels, errors))
            for keys in (["gpu"], ["dtype"], ["dtype", "gpu"]) if "dtype" in errors else (["gpu"],):
                for values, group in errors.groupby(keys, observed=True):
                    groups.append(_score(labels, group, **dict(zip(keys, map(str, values), strict=True))))
            histograms.append(_histogram(labels, part[[f"measured_{reading}", reading]]))
    return {"headline": _headline(groups), "groups": groups, "histograms": histograms}


def combine(scores: Sequence[KernelScores]) -> KernelScores:
    groups = [group for one in scores for group in one["groups"]]
    histograms = [histogram for one in scores for histogram in one["histograms"]]
    return {"headline": _headline(groups), "groups": groups, "histograms": histograms}


def _errors(rows: pd.DataFrame, reading: str) -> pd.DataFrame:
    """Log errors of the model and of the two baselines."""
    measured = rows[f"measured_{reading}"]
    roofline = rows["speed_of_light_ms"] / _ROOFLINE_EFFICIENCY if reading == "runtime_ms" else np.nan
    return rows.filter(["dtype", "gpu"]).assign(
        error=errors_in(rows, reading),
        roofline=log_errors(roofline, measured),
        forest=log_errors(rows.get(f"forest_{reading}", np.nan), measured),
        covered=rows.get(f"covered_{reading}", np.nan),
    )


def _score(labels: ScoreLabels, errors: pd.DataFrame, dtype: str = _ALL, gpu: str = _ALL) -> GroupScore:
    def baseline(name: str) -> float | None:
        return summarise(errors[name])["mean"] if errors[name].count() else None

    return {
        **labels,
        "dtype": dtype,
        "gpu": gpu,
        "rows": len(errors),
        **summarise(errors["error"]),
        "coverage": rounded(errors["covered"].mean()) if errors["covered"].count() else None,
        "roofline_mean": baseline("roofline"),
        "forest_mean": baseline("forest"),
    }


def _histogram(labels: ScoreLabels, pairs: pd.DataFrame) -> Histogram:
    step = _LOG10_STEPS[labels["target"]]
    cells = pd.DataFrame(np.floor(np.log10(pairs.to_numpy()) / step).astype(int)).value_counts().sort_index()
    return {**labels, "log10_step": step, "cells": cells.reset_index().to_numpy().tolist()}


def _headline(groups: Sequence[GroupScore]) -> dict[str, float]:
    figures: dict[str, float | None] = {}
    by_gpu = []
    for group in groups:
        match [group["target"], group["split"], group["op"], group["dtype"], group["gpu"]]:
            case ["runtime", split, op, "all", "all"] if split != "from_l2":
                figures |= {f"{op}_{split}_mean": group["mean"], f"{op}_{split}_coverage": group["coverage"]}
            case ["runtime", "unseen_shapes", "gemm", "bf16", "all"]:
                figures["gemm_bf16_unseen_shapes_mean"] = group["mean"]
            case ["runtime", "unseen_gpu", "gemm", "bf16", gpu] if gpu != _ALL:
                by_gpu.append(group["mean"])
    if by_gpu:
        figures["gemm_bf16_unseen_gpu_mean_over_gpus"] = rounded(np.mean(by_gpu))
    return {name: value for name, value in sorted(figures.items()) if value is not None}
