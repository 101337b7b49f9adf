"""Predict measured rows through the same routes as users' queries, and with a baseline to compare."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

from gpucast_data.schema.answers import BACKENDS
from gpucast_models.bundle.family import series_name
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.fitting.rows import Rows
from gpucast_models.kernels.routing import Router
from gpucast_models.physics.features import Conditions
from gpucast_models.physics.runtime import Rates
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.errors import log_errors

READINGS = {"runtime": "runtime_ms", "power": "power_w"}
_PREDICTED = [f"{name}{end}" for name in READINGS.values() for end in ("", "_low", "_high")]


def predict_rows(router: Router, rows: Rows) -> pd.DataFrame:
    """Each row's readings beside their predictions. Nothing but its query and how it was timed is used."""
    keys = pd.DataFrame({"dtype": rows.dtypes(), "variant": rows.variants(), **rows.conditions()})
    predicted = np.empty((len(rows), len(_PREDICTED)))
    for positions in keys.groupby(list(keys.columns)).indices.values():
        dtype, variant, *timed = keys.iloc[positions[0]].tolist()
        conditions = Conditions(**dict(zip(rows.conditions(), map(int, timed), strict=True)))
        route = router.route(rows.kind, rows.gpu, dtype, rows.backend, int(variant), conditions)
        out = route.program.many(rows.sizes[positions])
        predicted[positions] = np.column_stack([getattr(out, name) for name in _PREDICTED])
        # An eager timing includes the launch, which an answer leaves out.
        predicted[positions, :3] += conditions.eager * route.evidence.rates.host_ms
    return pd.DataFrame(predicted, columns=_PREDICTED).assign(
        op=rows.kind.op,
        dtype=keys["dtype"],
        gpu=rows.gpu.name,
        series=series_name(rows.gpu, rows.backend),
        site_hash=rows.site_hash,
        from_l2=rows.from_l2,
        speed_of_light_ms=rows.speed_of_light_ms,
        measured_runtime_ms=rows.runtime_ms,
        measured_power_w=rows.power_w,
    )


def predict_held_out(
    bundle: Bundle, training: Sequence[Rows], held_out: Iterable[Rows], baseline_rows: int
) -> pd.DataFrame:
    """By a bundle of one family that was fitted to ``training``, and by a random forest on the same rows."""
    (family,) = bundle.families
    router = Router(bundle)
    baseline = RandomForest(training, baseline_rows)
    return joined(
        predict_rows(router, rows).assign(family=family, forest_runtime_ms=baseline.predict(rows))
        for rows in held_out
        if len(rows)
    )


def errors_in(predictions: pd.DataFrame, reading: str) -> Floats:
    return log_errors(predictions[reading], predictions[f"measured_{reading}"])


def joined(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    filled = [frame for frame in frames if not frame.empty]
    return pd.concat(filled, ignore_index=True) if filled else pd.DataFrame()


class RandomForest:
    """The baseline: the runtime's logarithm from the query's fields, the GPU's data sheet and the timing."""

    def __init__(self, training: Sequence[Rows], most_rows: int) -> None:
        parts = [rows.sample(most_rows // len(training)) for rows in training]
        self._model = RandomForestRegressor(20, max_features=0.6, min_samples_leaf=2, random_state=0)
        target = np.log(np.concatenate([rows.runtime_ms for rows in parts]))
        self._model.fit(np.concatenate([_columns(rows) for rows in parts]), target)

    def predict(self, rows: Rows) -> Floats:
        return np.asarray(np.exp(self._model.predict(_columns(rows))))


def _columns(rows: Rows) -> Floats:
    hardware = astuple(rows.setting(Rates()).hardware)
    others = (*hardware, rows.dtype_index, BACKENDS.index(rows.backend), *rows.conditions().values())
    return np.column_stack([rows.sizes, *np.broadcast_arrays(rows.speed_of_light_ms, *others)])
