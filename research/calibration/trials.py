"""Calibrate each left-out GPU with priors that were learned without it, and record the errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.calibration.calibrate import TrialModel, has_power
from gpucast_models.kernels.calibration.gaussian_process import POWER, Prior, case_of
from gpucast_models.kernels.calibration.observed import Observed
from gpucast_models.kernels.calibration.planning import most_informative
from gpucast_models.physics.features import Conditions
from gpucast_models.predictor import Predictor
from research.calibration.left_out import HEADLINE, Trial
from research.calibration.priors import Sample, fit_prior

COUNTS = (10, 100)
_SAMPLE_ROWS = 120
# The headline gets more samples for each prior, and more draws of the shapes to measure.
_HEADLINE_SAMPLES, _SAMPLES = 24, 9
_HEADLINE_DRAWS = 3
_CANDIDATES = 500
_LEAST_GPUS = 2
# These say how a row was timed, or are the same for all the rows of one calibration.
_UNUSED = ("backend", "input_bytes", *vars(Conditions()))
_LOADS = ("compute_load", "memory_load", "extra_load")


@dataclass(frozen=True, eq=False)
class Subjected:
    """A trial with its uncalibrated model."""

    trial: Trial
    model: TrialModel

    @cached_property
    def case(self) -> str:
        return case_of(self.trial.test.gpu, self.model.route(self.trial.test).evidence)

    @cached_property
    def runtime_errors(self) -> Sample:
        return Sample(*self.model.runtime_errors(self.trial.pool)[:2])

    @cached_property
    def power_errors(self) -> Sample:
        return Sample(*self.model.power_errors(self.trial.pool)[:2])

    def serves(self, case: str) -> bool:
        return has_power(self.trial.pool).sum() >= _SAMPLE_ROWS if case == POWER else case == self.case


def subjected(trials: Sequence[Trial]) -> list[Subjected]:
    """These bundles have no model of power, so that comes from data sheets and never saw the GPU."""
    models = {
        (trial.family.name, trial.twins): TrialModel(
            Predictor(Bundle(families={trial.family.name: trial.family}))
        )
        for trial in trials
    }
    return [Subjected(trial, models[trial.family.name, trial.twins]) for trial in trials]


def learn_prior(family: Sequence[Subjected], case: str, without: str | None = None) -> Prior | None:
    """From the family's GPUs of this case, or from all of them where those are too few."""
    others = [one for one in family if one.trial.twins != without]
    alike = [one for one in others if one.serves(case)]
    if case != POWER and len({one.trial.twins for one in alike}) < _LEAST_GPUS:
        alike = others
    if not alike:
        return None
    rng, samples = np.random.default_rng(0), []
    count = _HEADLINE_SAMPLES if _is_headline(family) else _SAMPLES
    for one in (alike[number * len(alike) // count] for number in range(count)):
        whole = one.power_errors if case == POWER else one.runtime_errors
        rows = rng.permutation(len(whole.errors))[:_SAMPLE_ROWS]
        samples.append(Sample(whole.places.take(rows), whole.errors[rows]))
    unused = _UNUSED if case == POWER else _UNUSED + _LOADS
    return fit_prior(samples, [name for name in samples[0].places.features if name not in unused])


def _is_headline(family: Sequence[Subjected]) -> bool:
    return family[0].trial.family.name == HEADLINE


def calibrations(
    one: Subjected, runtime: Prior, power: Prior | None, seed: int
) -> Iterator[tuple[str, TrialModel]]:
    """The model after each way of measuring. A seed draws the shapes on offer, and the random ones."""
    pool = one.trial.pool
    offered = np.random.default_rng(seed).permutation(len(pool))[:_CANDIDATES]
    chosen = offered[most_informative(runtime, one.runtime_errors.places.take(offered), max(COUNTS))]
    for name, order in (("chosen", chosen), ("random", offered)):
        for count in COUNTS:
            rows = pool.take(order[:count])
            model = one.model.with_runtime(rows, runtime)
            yield f"{name} {count}", model.with_power(rows, power) if power else model


def errors_of(model: TrialModel, rows: Observed, readings: Sequence[str]) -> pd.DataFrame:
    """``reach`` is how far a reading lies from the answer, as a share of the way to the interval's end."""
    predicted, frames = model.predict(rows), []
    for reading in readings:
        value, low, high = (predicted.reading(reading, end) for end in ("", "_low", "_high"))
        logs = np.log(getattr(rows, reading) / value)
        reach = np.abs(logs) / np.maximum(np.abs(np.log(np.where(logs > 0, high, low) / value)), 1e-9)
        frames.append(pd.DataFrame({"log": logs, "reach": reach, "reading": reading}).dropna())
    return pd.concat(frames).assign(gpu=rows.gpu.name, twins=rows.gpu.twin_group)


def score_family(family: Sequence[Subjected]) -> tuple[pd.DataFrame, dict[Subjected, TrialModel]]:
    """Every test row's error after every way of measuring, and each model after its first ten shapes.

    Where the shapes are drawn several times, each draw is scored on its own share of the test rows.
    """
    draws = _HEADLINE_DRAWS if _is_headline(family) else 1
    frames, after_ten = [], {}
    priors: dict[tuple[str, str], Prior | None] = {}
    for number, one in enumerate(family):
        twins = one.trial.twins
        for case in (one.case, POWER):
            if one.serves(case) and (twins, case) not in priors:
                priors[twins, case] = learn_prior(family, case, without=twins)
        runtime, power = priors[twins, one.case], priors[twins, POWER] if one.serves(POWER) else None
        if runtime is None:
            continue
        cases = {"runtime_ms": one.case} | ({"power_w": POWER} if power else {})
        for draw in range(draws):
            ways = {"none": one.model} | dict(calibrations(one, runtime, power, number * draws + draw))
            after_ten[one] = ways[f"chosen {COUNTS[0]}"]
            for way, model in ways.items():
                errors = errors_of(model, one.trial.test.take(slice(draw, None, draws)), list(cases))
                frames.append(errors.assign(way=way, case=errors["reading"].map(cases)))
    return pd.concat(frames, ignore_index=True), after_ten
