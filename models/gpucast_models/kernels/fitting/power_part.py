"""Fit the bundle part ``power`` to trusted readings, and score it with each GPU held out."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_models.bundle.power import PART, power_model_of
from gpucast_models.bundle.storage import Part
from gpucast_models.kernels.fitting.power_readings import TRUSTED, WHOLE_JOB, job_readings, kernel_readings
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.physics.power import Draw, Factors, PowerModel, doubt_at
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.stats.errors import ErrorSummary, log_errors, rounded, summarise
from gpucast_models.stats.holdout import deal, held_out, held_out_intervals
from gpucast_models.stats.intervals import Interval, conformal
from gpucast_models.stats.solver import fit_scoped

# By level of scope, how large its addition to the logarithm of each of the Factors may be expected to be.
_SPREADS = {
    "all": (0.5, 0.5, 1.0),
    "op": (0.5, 0, 0.7),
    "format": (0.2, 0, 0),
    "architecture": (0.1, 0.1, 0.2),
    "gpu": (0.1, 0.1, 0.2),
}
# Public readings of one op on one GPU share most of their error, so together they count as so many.
_PUBLIC_READINGS_COUNT_AS = 30
_NOISE, _FOLDS = 0.08, 5
# Fewer readings than these cannot speak for a GPU.
_LEAST_READINGS, _LEAST_SITES = 20, 3
# A score of the readings below this share of the limit shows what the limit alone does not tell.
_BELOW_THE_LIMIT = 0.9
# Most trusted readings are near the limit, so they would hide poor intervals for answers under this share.
_LOW_ANSWER = 0.7


class PowerScore(ErrorSummary):
    rows: int
    coverage: float


def fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    """Anew from the public kernels and whole jobs. Without both, a user's GPUs are added to the bundle's."""
    dropped: Counter[str] = Counter()
    kernels, jobs = kernel_readings(paths, dropped), job_readings(paths, predictor.bundle.clock_model)
    if kernels.empty:
        return None
    if jobs is not None and kernels["public"].any():
        return fit_anew(pd.concat([kernels, jobs], ignore_index=True), dropped)
    own = _enough(kernels[~kernels["public"]])
    if own.empty:
        return None
    model, errors = _fit_measured(power_model_of(predictor.bundle), own, {"gpu"})
    earlier = PART.find(predictor.bundle)
    scores = {**(earlier.scores if earlier else {}), "your_gpus": _by_op_and_gpu(errors)}
    return PART.make(asdict(model), scores=scores)


def fit_anew(readings: pd.DataFrame, dropped: Counter[str]) -> Part:
    readings = _enough(readings)
    trusted = (readings["verdict"] == TRUSTED).to_numpy()
    model, seen = _fit_measured(PowerModel(), readings[trusted], _SPREADS)

    def errors(kept: Mask, out: Mask) -> Floats:
        return _errors(_fitted(PowerModel(), readings[kept & trusted], _SPREADS), readings[out])

    unseen = _with_errors(readings, held_out(errors, readings["twins"]))
    ends = held_out_intervals(
        lambda kept, _: _unseen_interval(unseen[kept & trusted]), unseen["twins"], [None] * len(unseen)
    )
    unseen["covered"] = ends.covers(unseen["scaled"])
    scored = unseen[trusted]
    at_limit = scored.assign(error=log_errors(scored["limit_w"], scored["power_w"]), covered=False)
    counts = readings.groupby(["op", "verdict"])["stands_for"].sum().round().astype(int)
    scores = {
        "unseen_gpu": _by_op_and_gpu(scored),
        "unseen_gpu_below_the_limit": _by_op_and_gpu(
            scored[scored["power_w"] < _BELOW_THE_LIMIT * scored["limit_w"]]
        ),
        "unseen_gpu_low_answers": _by_op(
            scored[scored["power_w"] / np.exp(scored["error"]) < _LOW_ANSWER * scored["limit_w"]]
        ),
        "unseen_gpu_all_readings": _by_op(unseen),
        "unseen_shapes": _by_op_and_gpu(seen),
        "always_the_limit": _by_op(at_limit),
        "readings": {op: counts[op].to_dict() for op in readings["op"].unique()},
        "dropped": dict(dropped),
    }
    return PART.make(asdict(replace(model, interval=_unseen_interval(scored))), scores=scores)


def _enough(readings: pd.DataFrame) -> pd.DataFrame:
    sites = readings.groupby("gpu")["group"]
    is_enough = (sites.transform("size") >= _LEAST_READINGS) & (sites.transform("nunique") >= _LEAST_SITES)
    return readings[readings["public"] | is_enough]


def _fit_measured(
    base: PowerModel, readings: pd.DataFrame, levels: Collection[str]
) -> tuple[PowerModel, pd.DataFrame]:
    """The model with an interval for each GPU of ``readings``, and their errors with their sites held out."""
    folds = deal(readings["group"], _FOLDS, sorted(readings["group"]))
    found = _with_errors(
        readings,
        held_out(lambda kept, out: _errors(_fitted(base, readings[kept], levels), readings[out]), folds),
    )

    def interval(kept: Mask | bool, gpu: str) -> Interval:
        own = _as_read(found[kept & (found["gpu"] == gpu)])
        return conformal(own["scaled"], own["group"], base.interval)

    found["covered"] = held_out_intervals(interval, folds, found["gpu"]).covers(found["scaled"])
    ops = found[found["op"] != WHOLE_JOB].groupby("gpu")["op"].unique()
    model = replace(
        _fitted(base, readings, levels),
        measured={
            **base.measured,
            **{gpu: tuple(sorted({*base.measured.get(gpu, ()), *ops[gpu]})) for gpu in ops.index},
        },
        own_intervals={**base.own_intervals, **{gpu: interval(True, gpu) for gpu in ops.index}},
    )
    return model, found


def _fitted(base: PowerModel, readings: pd.DataFrame, levels: Collection[str]) -> PowerModel:
    """``base``, with what the readings add to their scopes of these levels."""
    scopes = sorted({scope for own in readings["scopes"] for scope in own if scope.split()[0] in levels})
    if not scopes:
        return base
    alike = readings.groupby(["gpu", "op", "public"])["stands_for"].transform("sum")
    weights = readings["stands_for"] * np.minimum(_PUBLIC_READINGS_COUNT_AS / alike, 1)
    draw, (measured_w, *work) = _draw(base, readings), _columns(readings)

    def errors(sums: Floats) -> Floats:
        scaled = draw.scaled(Factors(*np.exp(sums)))
        return log_errors(scaled.power_w(scaled.demand(*work)), measured_w)[None]

    added = fit_scoped(
        errors,
        list(readings["scopes"]),
        {scope: np.array(_SPREADS[scope.split()[0]]) for scope in scopes},
        noise=_NOISE,
        weights=weights.where(readings["public"], 1).to_numpy(),
    )
    logs = {scope: tuple(map(rounded, more + base.logs.get(scope, 0))) for scope, more in added.items()}
    return replace(base, logs={**base.logs, **logs})  # type: ignore[dict-item]


def _draw(model: PowerModel, readings: pd.DataFrame) -> Draw:
    codes, distinct = pd.factorize(readings["scopes"])
    factors = np.array([model.factors(scopes) for scopes in distinct])[codes]
    sheets = Draw(**{field.name: readings[field.name].to_numpy(float) for field in fields(Draw)})
    return sheets.scaled(Factors(*factors.T))


def _columns(readings: pd.DataFrame) -> Floats:
    return readings[["power_w", "flops", "bytes", "roof_ms", "runtime_ms"]].to_numpy(float).T


def _errors(model: PowerModel, readings: pd.DataFrame) -> Floats:
    """The log errors, and the same on the scale of an interval."""
    draw, (measured_w, *work) = _draw(model, readings), _columns(readings)
    demand = draw.demand(*work)
    errors = log_errors(draw.power_w(demand), measured_w)
    return np.array([errors, errors / doubt_at(demand)])


def _with_errors(readings: pd.DataFrame, errors: Floats) -> pd.DataFrame:
    return readings.assign(error=errors[0], scaled=errors[1])


def _as_read(sample: pd.DataFrame) -> pd.DataFrame:
    """With each reading as often as those that it stands for."""
    times = (sample["stands_for"] / sample["stands_for"].min()).round().to_numpy(int)
    return sample.take(np.repeat(np.arange(len(sample)), times))


def _unseen_interval(errors: pd.DataFrame) -> Interval:
    """Each op on each GPU counts the same, or the GEMMs at the limit would speak for all."""
    even = errors.groupby(["gpu", "op"]).sample(
        200, replace=True, weights=errors["stands_for"], random_state=0
    )
    return conformal(even["scaled"], even["gpu"] + even["op"], symmetric=True)


def _by_op_and_gpu(errors: pd.DataFrame) -> dict[str, dict[str, PowerScore]]:
    return {
        str(op): {"all": _score(rows), **{str(gpu): _score(own) for gpu, own in rows.groupby("gpu")}}
        for op, rows in errors.groupby("op")
    }


def _by_op(errors: pd.DataFrame) -> dict[str, PowerScore]:
    return {str(op): _score(rows) for op, rows in errors.groupby("op")}


def _score(sample: pd.DataFrame) -> PowerScore:
    errors, rows = _as_read(sample), round(sample["stands_for"].sum())
    return {**summarise(errors["error"]), "rows": rows, "coverage": rounded(errors["covered"].mean())}
