"""Score held-out runs by the answers that users get, and set the intervals from those errors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from gpucast_data.dtypes import DTYPES
from gpucast_data.queries.parsing import parse_as
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.errors import ErrorSummary, log_errors, rounded, summarise
from gpucast_models.stats.holdout import splits
from gpucast_models.stats.intervals import Interval, conformal
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.learned import Identity, LearnedServing, interval_key
from gpucast_models.workloads.llm_serving.serving import serve

SCORED = ("ttft_ms", "tpot_ms", "output_tokens_per_s", "power_w")
COLUMNS = [*SCORED, *(f"{name} beyond" for name in SCORED)]
"""Each log error, and then what is left of it beyond the doubts that its answer adds to any interval."""
_REFUSED = 10.0


class ServingScore(ErrorSummary):
    rows: int
    groups: int
    coverage: float


def errors_of(predictor: KernelPredictor, learned: LearnedServing, run: Run) -> Floats:
    """For each of COLUMNS. A refused run is wholly wrong."""
    measured = np.array([run.readings.get(name, np.nan) for name in SCORED])
    asked = parse_as("llm_inference", LlmInference, run.query)
    points = {interval_key(*kind): Interval(0, 0) for kind in product(SCORED, (False, True))}
    learned = replace(learned, intervals={**learned.intervals, **points})
    try:
        served = serve(Deployment(predictor, asked.gpu, asked.workload, learned, ran=True), asked.workload)
    except InputError:
        return np.tile(0 * measured + _REFUSED, 2)
    errors = log_errors([getattr(served, name) for name in SCORED], measured)
    doubts = served.deployment.trust(served.screen.steps, served.screen.timed.steps).intervals
    doubt = np.array([doubts[name][int(error > 0)] for name, error in zip(SCORED, errors, strict=True)])
    beyond = np.sign(errors) * np.sqrt(np.maximum(errors**2 - doubt**2, 0))
    return np.concatenate([errors, beyond])


def slices_of(run: Run, who: Identity) -> tuple[str, ...]:
    """The kinds of deployment, scored apart, that a run is of."""
    is_split, is_quantised = bool(run.query.get("prefill")), DTYPES[who.dtype].weight_bytes < 2
    kinds = {
        "AMD": who.vendor == "amd",
        "data-parallel attention": run.query.get("dp", 1) > 1 and not is_split,
        "quantised, on workstation GPUs": is_quantised and who.link == "pcie",
        "split pools": is_split,
    }
    return tuple(name for name, is_one in kinds.items() if is_one)


def intervals_of(errors: pd.DataFrame) -> dict[str, Interval]:
    """Labs are so few that the side on which they fell says little about the next one."""
    found = {}
    for name, has_experts in product(SCORED, (False, True)):
        rows = errors[~errors["is_faulty"] & (errors["has_experts"] == has_experts)]
        found[interval_key(name, has_experts)] = conformal(
            rows[f"{name} beyond"], rows["group"], symmetric=True
        )
    return found


def scores_of(
    errors: pd.DataFrame, by_lab: pd.DataFrame, by: Sequence[str] = ("source", "slices")
) -> dict[str, dict[str, ServingScore]]:
    """A row's coverage is by the interval that the other folds of ``by_lab`` set."""
    covered = pd.DataFrame(False, index=errors.index, columns=SCORED)
    for kept, out in splits(by_lab["fold"]):
        intervals = intervals_of(by_lab[kept])
        for name, has_experts in product(SCORED, (False, True)):
            rows = out & (errors["has_experts"] == has_experts)
            covered.loc[rows, name] = intervals[interval_key(name, has_experts)].covers(
                errors[f"{name} beyond"][rows]
            )
    return {
        name: {
            title: {
                "rows": len(part),
                "groups": part["group"].nunique(),
                **summarise(part[name]),
                "coverage": rounded(covered[name][part.index].mean()),
            }
            for title, part in _parts(errors.dropna(subset=name), by)
        }
        for name in SCORED
        if errors[name].count()
    }


def _parts(errors: pd.DataFrame, by: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    sound = errors[~errors["is_faulty"]]
    yield "all", sound
    for column in by:
        yield from ((str(title), part) for title, part in sound.explode(column).groupby(column))
    if len(sound) < len(errors) and "source" in by:
        yield "with the faulty runs", errors
