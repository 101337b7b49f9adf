"""For each measured GPU, a model that never saw it or its twins, and two separate samples of its rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.importers import load_measurements
from gpucast_data.kernels import KERNELS
from gpucast_models.bundle.family import Family, series_name
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.calibration.observed import Observed
from gpucast_models.kernels.fitting.audit import audited_rows
from gpucast_models.kernels.fitting.boosting import effort_for
from gpucast_models.kernels.fitting.forests import Measured, fit_family
from gpucast_models.kernels.fitting.inversions import without_inversions
from gpucast_models.kernels.fitting.rows import Rows
from gpucast_models.kernels.transfer import is_relative

HEADLINE = "gemm-bf16"
# An op's first family also speaks for those that are not listed.
STUDIED = {
    "gemm": (HEADLINE, "gemm-fp8", "gemm-fp32"),
    "attention": ("attention-prefill", "attention-decode"),
    "mla": ("mla-decode",),
    "moe": ("moe-bf16",),
    "conv": ("conv-fp32",),
    "softmax": ("softmax-fp32",),
    "norm": ("norm-fp32",),
    "elementwise": ("elementwise-fp32",),
    "collective": ("collective-all_reduce",),
}
# The headline's forests are as large as the shipped ones. The others get a tenth of the rows, to save time.
_OTHERS_SHARE = 0.1
_HEADLINE_TEST_ROWS, _TEST_ROWS, _POOL_ROWS = 1500, 300, 800
_LEAST_POOL_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One library on a left-out GPU. No shape is in both ``pool``, which may be measured, and ``test``."""

    family: Family
    pool: Observed
    test: Observed

    @property
    def twins(self) -> str:
        return self.test.gpu.twin_group


def leave_out(paths: Sequence[Path], op: str, trained: Bundle) -> list[Trial]:
    """``trained`` supplies each series' rates, which depend on its own rows alone."""
    families = audited_rows(KERNELS[op], load_measurements(paths, op), Counter())
    trials: list[Trial] = []
    for name in STUDIED[op]:
        known = {series.forest_name: series for series in trained.families[name].series}
        data = {
            key: rows.take(~rows.from_l2)
            for rows in families.get(name, [])
            if (key := series_name(rows.gpu, rows.backend)) in known
        }
        measured = [
            (known[key], without_inversions(rows) if name == HEADLINE else rows) for key, rows in data.items()
        ]
        trials += _trials(name, measured, list(data.values()))
    return trials


def _trials(name: str, measured: Measured, data: Sequence[Rows]) -> Iterator[Trial]:
    effort = effort_for(name).on_sample(1 if name == HEADLINE else _OTHERS_SHARE)
    for twins in sorted({rows.gpu.twin_group for rows in data}):
        own = [rows for rows in data if rows.gpu.twin_group == twins]
        if others := [pair for pair in measured if pair[0].gpu.twin_group != twins]:
            relatives = [series.gpu for series, _ in others if is_relative(series.gpu, own[0].gpu)]
            family = fit_family(name, others, effort, own_for=relatives)
            for rows in own:
                pool, test = _samples(rows, _HEADLINE_TEST_ROWS if name == HEADLINE else _TEST_ROWS)
                if len(pool) >= _LEAST_POOL_ROWS:
                    yield Trial(family=family, pool=_observed(pool), test=_observed(test))


def _samples(rows: Rows, tested: int) -> tuple[Rows, Rows]:
    """Of the dtype and variant with the widest numbers, which is what most users run."""
    rows = rows.take(rows.dtype_index == rows.dtype_index.min())
    rows = rows.take(rows.variants() == rows.variants().max())
    test = rows.sample(min(tested, len(rows) // 2))
    shapes = pd.MultiIndex.from_arrays(list(rows.sizes.T))
    untested = ~shapes.isin(pd.MultiIndex.from_arrays(list(test.sizes.T)))
    pool = rows.take(untested).sample(_POOL_ROWS, seed=1)
    return pool.take(np.unique(pool.sizes, axis=0, return_index=True)[1]), test


def _observed(rows: Rows) -> Observed:
    return Observed(
        kind=rows.kind,
        gpu=rows.gpu,
        dtype=str(rows.dtypes()[0]),
        backend=rows.backend,
        variant=int(rows.variants()[0]),
        sizes=rows.sizes,
        runtime_ms=rows.runtime_ms,
        power_w=rows.power_w,
        cap_w=np.zeros(len(rows)),
        clock_mhz=np.zeros(len(rows)),
        conditions=np.column_stack(list(rows.conditions().values())).astype(np.int64),
    )
