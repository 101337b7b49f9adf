"""Train one family: fit it without the held-out rows, score it, then refit it on everything.

Measurements that cover only some of its series extend the family of a base bundle, and keep the rest of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpucast_data.importers.datasets import PUBLIC_SOURCES
from gpucast_models.bundle.family import SHARED, Family, Series, gpu_key
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.calibration.observed import grouped
from gpucast_models.kernels.fitting.boosting import Effort
from gpucast_models.kernels.fitting.forests import Measured, fit_family, fit_series
from gpucast_models.kernels.fitting.holdout import on_unseen_gpus, on_unseen_shapes, with_shape_intervals
from gpucast_models.kernels.fitting.inversions import without_inversions
from gpucast_models.kernels.fitting.rows import TEST_FOLD, Rows
from gpucast_models.kernels.transfer import Unit, transferred_rates
from gpucast_models.physics.runtime import Rates

# A series is not replaced by one with fewer than this share of its rows.
_LEAST_SHARE = 0.1
# Trees need at least this many rows of a GPU to do better than a calibration.
_LEAST_OWN_ROWS = 500


@dataclass(frozen=True)
class Trained:
    family: Family
    unseen_shapes: pd.DataFrame
    unseen_gpus: pd.DataFrame


def train_family(name: str, data: Sequence[Rows], effort: Effort, extends: Family | None) -> Trained:
    """With ``extends``, that family's shared forest and its other series are kept."""
    shared = extends.forests[SHARED] if extends else None

    def measured(parts: Sequence[Rows]) -> Measured:
        smooth = [without_inversions(rows) for rows in parts]
        return [(fit_series(rows, _starting_rates(extends, rows)), rows) for rows in smooth]

    def complete(family: Family) -> Family:
        """The family that is extended, with these series and forests in place of its own."""
        if not extends:
            return family
        return replace(
            extends,
            series=(*kept_series(extends, family.series), *family.series),
            forests={**extends.forests, **family.forests},
        )

    # Power is a part of its own, with its own scores.
    data = [replace(rows, power_w=np.full(len(rows), np.nan)) for rows in data]
    unseen_shapes = pd.DataFrame()
    from_dram = [rows.take(~rows.from_l2) for rows in data]
    if training := [part for rows in from_dram if len(part := rows.take(rows.fold != TEST_FOLD))]:
        fitted = measured(training)
        family = complete(fit_family(name, fitted, effort, shared=shared))
        bundle = Bundle(families={name: family})
        unseen_shapes = on_unseen_shapes(bundle, training, data)
    everything = measured(from_dram)
    family = with_shape_intervals(fit_family(name, everything, effort, shared=shared), unseen_shapes)
    return Trained(
        family=complete(family),
        unseen_shapes=unseen_shapes,
        unseen_gpus=pd.DataFrame() if extends else on_unseen_gpus(name, everything, from_dram, effort),
    )


def too_few_to_train(base: Bundle, op: str, frame: pd.DataFrame) -> "pd.Series[bool]":
    """The user's own rows that are better used to calibrate what ``base`` or the public rows teach."""
    few = pd.Series(False, index=frame.index)
    public = frame["source"].isin(PUBLIC_SOURCES)
    if public.all() or not (public.any() or any(name.startswith(f"{op}-") for name in base.families)):
        return few
    for rows, labels in grouped(op, frame[~public]):
        family = base.families.get(rows.subject.family)
        key = (gpu_key(rows.gpu), rows.backend or "torch")
        larger = [series.rows for series in (family.series if family else ()) if _key(series) == key]
        few[labels] = len(rows) < max(_LEAST_OWN_ROWS, _LEAST_SHARE * sum(larger))
    return few


def outranking(base: Family | None, rows: Rows) -> Series | None:
    """The series of ``base`` that these rows are too few to replace."""
    same = (series for series in (base.series if base else ()) if _key(series) == _key(rows))
    return next((series for series in same if len(rows) < _LEAST_SHARE * series.rows), None)


def kept_series(base: Family | None, data: Sequence[Rows | Series]) -> list[Series]:
    """The series of ``base`` that ``data`` has nothing for."""
    present = set(map(_key, data))
    return [series for series in (base.series if base else ()) if _key(series) not in present]


def _starting_rates(base: Family | None, rows: Rows) -> Rates:
    """What ``base`` expects of this GPU. A few rows move the rates only a little from there."""
    if not base:
        return Rates()
    own = [series for series in base.series if gpu_key(series.gpu) == gpu_key(rows.gpu)]
    return transferred_rates(rows.gpu, own or base.series, Unit.of(rows.kind))


def _key(part: Rows | Series) -> tuple[str, str]:
    return gpu_key(part.gpu), part.backend
