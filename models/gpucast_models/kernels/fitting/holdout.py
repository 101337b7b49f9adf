"""Score one family on shapes and GPUs that it was not fitted to, and set its intervals from the errors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from gpucast_models.bundle.family import Family
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.fitting.boosting import Effort
from gpucast_models.kernels.fitting.forests import Measured, fit_family
from gpucast_models.kernels.fitting.row_predictions import errors_in, joined, predict_held_out
from gpucast_models.kernels.fitting.rows import TEST_FOLD, Rows
from gpucast_models.kernels.transfer import Unit, is_relative
from gpucast_models.stats.arrays import Mask
from gpucast_models.stats.holdout import deal, held_out_intervals, splits
from gpucast_models.stats.intervals import UNSCORED, Interval, conformal

_BASELINE_ROWS = 40_000
# Coverage is checked on each of these parts of the held-out sites, with intervals from the other parts.
_COVERAGE_PARTS = 5
_LEAST_SITES = 8
# Leaving each GPU out refits everything many times, so those fits and scores use seeded samples.
_SHARE_FITTED, _ROWS_SCORED, _GPU_BASELINE_ROWS = 0.1, 1500, 5000
_LEAST_GPUS = 3
_MIRRORED = 0.8


def on_unseen_shapes(bundle: Bundle, training: Sequence[Rows], everything: Sequence[Rows]) -> pd.DataFrame:
    """Predictions for every row of the held-out sites, by one family that was fitted to ``training``."""
    held_out = [rows.take(rows.fold == TEST_FOLD) for rows in everything]
    predictions = predict_held_out(bundle, training, held_out, _BASELINE_ROWS)
    if predictions.empty:
        return predictions
    scored = predictions[~predictions["from_l2"]]
    parts = deal(scored["site_hash"], _COVERAGE_PARTS, sorted(scored["site_hash"]))
    ends = held_out_intervals(partial(_shape_interval, scored), parts, scored["series"])
    covered = ends.covers(errors_in(scored, "runtime_ms"))
    predictions["covered_runtime_ms"] = pd.Series(covered, scored.index, dtype=float)
    return predictions.assign(split=np.where(predictions["from_l2"], "from_l2", "unseen_shapes"))


def with_shape_intervals(family: Family, predictions: pd.DataFrame) -> Family:
    interval = partial(_shape_interval, predictions, True)
    return replace(
        family,
        series=tuple(replace(series, interval=interval(series.forest_name)) for series in family.series),
    )


def _shape_interval(predictions: pd.DataFrame, kept: Mask | bool, series: str) -> Interval:
    """From the errors of one series where it has enough, else from the whole family's."""
    if predictions.empty:
        return UNSCORED
    errors, sites = errors_in(predictions, "runtime_ms"), predictions["site_hash"].to_numpy()
    kept = kept & ~predictions["from_l2"].to_numpy() & ~np.isnan(errors)
    own = kept & (predictions["series"] == series).to_numpy()
    pooled = conformal(errors[kept], sites[kept])
    return conformal(errors[own], sites[own], pooled) if len(set(sites[own])) >= _LEAST_SITES else pooled


def on_unseen_gpus(name: str, measured: Measured, data: Sequence[Rows], effort: Effort) -> pd.DataFrame:
    """Predictions for a sample of each GPU's rows, by a family fitted without it and its twins.

    ``data`` has the rows of each series of ``measured``, as they were read.
    """
    frames = []
    for kept, out in splits([rows.gpu.twin_group for rows in data]):
        if others := list(compress(measured, kept)):
            held_out = [rows.sample(_ROWS_SCORED) for rows in compress(data, out)]
            gpu, unit = held_out[0].gpu, Unit.of(held_out[0].kind)
            relatives = [series.gpu for series, _ in others if is_relative(series.gpu, gpu, unit)]
            family = fit_family(name, others, effort.on_sample(_SHARE_FITTED), own_for=relatives)
            bundle = Bundle(families={name: family})
            frame = predict_held_out(bundle, list(compress(data, kept)), held_out, _GPU_BASELINE_ROWS)
            frames.append(frame.assign(twins=gpu.twin_group, near=bool(relatives), split="unseen_gpu"))
    return joined(frames)


def with_transfer_intervals(family: Family, predictions: pd.DataFrame) -> Family:
    near, far = (_transfer_interval(predictions, family.name, near) for near in (True, False))
    return replace(family, near_interval=near, far_interval=far.hull(near))


def with_coverage(predictions: pd.DataFrame) -> pd.DataFrame:
    """Each GPU is checked against an interval that was set without it."""
    if predictions.empty:
        return predictions
    needed = predictions[["family", "twins", "near", "runtime_ms", "measured_runtime_ms"]]
    kinds = zip(needed["family"], needed["near"], strict=True)
    ends = held_out_intervals(
        lambda kept, kind: _transfer_interval(needed[kept], *kind), needed["twins"], kinds
    )
    return predictions.assign(covered_runtime_ms=ends.covers(errors_in(needed, "runtime_ms")))


def _transfer_interval(predictions: pd.DataFrame, family: str, near: bool) -> Interval:
    """From the family's own left-out GPUs if they are enough, else from those of its whole op."""
    if predictions.empty:
        return UNSCORED
    alike, own = predictions["near"] == near, predictions["family"] == family
    for rows in (predictions[alike & own], predictions[alike], predictions):
        if rows["twins"].nunique() >= _LEAST_GPUS:
            low, high = conformal(errors_in(rows, "runtime_ms"), rows["twins"])
            # So few GPUs say little about the side on which the next one will fall.
            return Interval(min(low, -_MIRRORED * high), max(high, -_MIRRORED * low))
    return UNSCORED
