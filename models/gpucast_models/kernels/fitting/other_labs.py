"""Score the kernels on labs that they never learned from, and set the intervals from those errors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.importers.datasets import checking_measurements
from gpucast_data.kernels import KERNELS
from gpucast_data.kernels.attention import Attention
from gpucast_data.kernels.sequences import is_decode
from gpucast_models.bundle.storage import Part
from gpucast_models.kernels.fitting.row_predictions import errors_in, joined, predict_rows
from gpucast_models.kernels.fitting.rows import split_rows
from gpucast_models.kernels.other_labs import OTHER_OPS, PART
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.kernels.routing import Router
from gpucast_models.stats.arrays import Mask
from gpucast_models.stats.errors import rounded, summarise
from gpucast_models.stats.holdout import held_out
from gpucast_models.stats.intervals import LONG_MS, SHORT_MS, Interval, by_runtime, conformal

# Under this, a row that was timed with its launches says more about that lab's host than about the kernel.
_LEAST_EAGER_MS = 0.05
# So that the largest table does not set the intervals alone.
_MOST_ROWS_A_TABLE = 400


def fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    parts = {name: part for name, part in predictor.bundle.parts.items() if name != PART.name}
    bundle = replace(predictor.bundle, parts=parts)
    ops = {family.op for family in bundle.families.values()}
    every = joined(_predictions(paths, Router(bundle), [op for op in KERNELS if op in ops]))
    if every.empty:
        return None
    rows = every[~every["from_l2"] & (~every["eager"] | (every["speed_of_light_ms"] >= _LEAST_EAGER_MS))]
    rows = rows.assign(covered=held_out(lambda kept, out: _covered(rows[kept], rows[out]), rows["lab"]))
    intervals = {str(op): _intervals(of_op) for op, of_op in rows.groupby("op")}
    series = sorted({one.forest_name for family in bundle.families.values() for one in family.series})
    scores = {
        "unseen_lab": {f"{op} {lab}": _score(group) for (op, lab), group in rows.groupby(["op", "lab"])},
        "by_gpu": {str(op): _by_gpu(of_op, _evenly(of_op)) for op, of_op in rows.groupby("op")},
        "all": _score(_evenly(rows)),
        "not_scored": len(every) - len(rows),
    }
    if len(chunks := every[every["chunk"]]):
        scores["chunks"] = _by_gpu(chunks, chunks)
    return PART.make(
        {"intervals": intervals | {OTHER_OPS: _intervals(rows)}, "series": series}, scores=scores
    )


def _predictions(paths: Sequence[Path], router: Router, ops: Sequence[str]) -> Iterator[pd.DataFrame]:
    for op in ops:
        for lab, frame in checking_measurements(paths, op).groupby("source", observed=True):
            for name, family in split_rows(KERNELS[op], frame, Counter()).items():
                learned = router.bundle.families.get(name)
                twins = {series.gpu.twin_group for series in (learned.series if learned else ())}
                for rows in family:
                    kernel = rows.kernel
                    chunk = isinstance(kernel, Attention) and (
                        (kernel.kv_len > kernel.q_len) & ~is_decode(kernel.q_len, kernel.kv_len)
                    )
                    yield predict_rows(router, rows).assign(
                        lab=str(lab), eager=rows.eager, chunk=chunk, known_gpu=rows.gpu.twin_group in twins
                    )


def _evenly(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sample(frac=1, random_state=0).groupby(["op", "lab", "gpu"]).head(_MOST_ROWS_A_TABLE)


def _intervals(rows: pd.DataFrame) -> tuple[Interval, Interval]:
    """Which of two labs is the slower says nothing of a third, so the ends mirror each other."""
    # An unmeasured GPU's interval has its own doubt already.
    rows = _evenly(rows[rows["known_gpu"]])
    errors, each = errors_in(rows, "runtime_ms"), np.arange(len(rows))
    short = rows["runtime_ms"].to_numpy() < np.sqrt(SHORT_MS * LONG_MS)
    pooled = conformal(errors, each, symmetric=True)
    first, second = (conformal(errors[half], each[half], pooled, symmetric=True) for half in (short, ~short))
    return first.hull(second), second


def _covered(others: pd.DataFrame, rows: pd.DataFrame) -> Mask:
    """Which of one lab's rows lie inside the intervals that the other labs would have set."""
    covered = rows["measured_runtime_ms"].between(rows["runtime_ms_low"], rows["runtime_ms_high"])
    for op, of_op in rows.groupby("op") if len(others) else ():
        alike = others[others["op"] == op]
        ends = by_runtime(*_intervals(alike if len(alike) else others), of_op["runtime_ms"].to_numpy())
        covered[of_op.index] |= ends.covers(errors_in(of_op, "runtime_ms"))
    return covered.to_numpy()


def _by_gpu(rows: pd.DataFrame, together: pd.DataFrame) -> dict[str, object]:
    return {"all": _score(together)} | {str(gpu): _score(own) for gpu, own in rows.groupby("gpu")}


def _score(rows: pd.DataFrame) -> dict[str, object]:
    coverage = {"coverage": rounded(rows["covered"].mean())} if "covered" in rows else {}
    return {"rows": len(rows), **summarise(errors_in(rows, "runtime_ms")), **coverage}
