"""Fit and score the factors on kernels' power."""

import numpy as np
import pandas as pd

from gpucast_data.schema.answers import MEASURED, TRANSFERRED
from gpucast_models.bundle.family import gpu_key
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.stats.errors import log_errors
from gpucast_models.stats.holdout import held_out
from gpucast_models.stats.intervals import Interval, conformal
from gpucast_models.stats.solver import robust_fit
from gpucast_models.workloads.torch.power_and_memory import power_terms_w, power_w
from gpucast_models.workloads.torch.scoring import TorchFit, score

# Power's weights start at the kernels' own power, and nothing for a GPU that waits.
_POWER_START = {"products": 1.0, "streams": 1.0, "awake": 0.0}
# With so wide a noise, no reading is discounted by much.
_POWER_SPREAD = _POWER_NOISE = 1.0


def _interval(runs: pd.DataFrame) -> Interval:
    return conformal(runs["error"], runs["model"])


def fit_power(runs: pd.DataFrame) -> TorchFit:
    """``runs`` has each one's held-out ``times``, so that no measured time helps to predict its power."""
    runs = runs[runs["power_w"].notna()]
    pairs = list(zip(runs["costed"], runs["times"], strict=True))
    measured_w = runs["power_w"].to_numpy()
    terms = pd.DataFrame([power_terms_w(*pair) for pair in pairs])[list(_POWER_START)].to_numpy()
    idle_w = np.array([costed.gpu.idle_w for costed, _ in pairs])
    gpus = pd.get_dummies(pd.Series([f"@{gpu_key(costed.gpu)}" for costed, _ in pairs]), dtype=float)
    start = np.array([*_POWER_START.values(), *np.zeros(gpus.shape[1])])
    shared, is_on = len(_POWER_START), gpus.to_numpy()

    def fitted(kept: Mask) -> dict[str, float]:
        def errors(weights: Floats) -> Floats:
            predicted_w = idle_w + terms @ weights[:shared] * np.exp(is_on @ weights[shared:])
            return log_errors(predicted_w, measured_w)[kept]

        least = np.where(np.arange(len(start)) < shared, 0, -np.inf)
        weights = robust_fit(errors, start, _POWER_SPREAD, noise=_POWER_NOISE, bounds=(least, np.inf))
        return dict(zip([*_POWER_START, *gpus], weights.round(4).tolist(), strict=True))

    def watts(weights: dict[str, float]) -> Floats:
        return np.array([power_w(*pair, weights) for pair in pairs])

    def without(*columns: str) -> pd.DataFrame:
        predicted = held_out(lambda kept, out: watts(fitted(kept))[out], *(runs[name] for name in columns))
        return runs.assign(predicted=predicted, error=log_errors(predicted, measured_w))

    seen, unseen = without("model"), without("model", "gpu")
    own = _interval(seen)
    return TorchFit(
        weights=fitted(np.ones(len(runs), dtype=bool)),
        intervals={f"power {MEASURED}": own, f"power {TRANSFERRED}": _interval(unseen).hull(own)},
        scores={
            "unseen_networks": score(seen, "power_w"),
            # The clock model was fitted to the series that sweeps the clock, and to none of the others.
            "unseen_networks_outside_clock_sweep": score(seen[seen["series"] != "dvfs"], "power_w"),
            "unseen_networks_and_gpu": score(unseen, "power_w"),
            "kernels_alone": score(runs.assign(predicted=watts(_POWER_START)), "power_w"),
            "by_series": {str(series): score(rows, "power_w") for series, rows in seen.groupby("series")},
        },
    )
