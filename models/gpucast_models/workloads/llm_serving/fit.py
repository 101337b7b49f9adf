"""Fit the bundle part ``llm_inference`` to public runs, and score it on held-out (model, GPU) groups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from gpucast_data.importers.serving_runs import (
    PublicRun,
    load_memory_runs,
    load_power_runs,
    load_serving_runs,
)
from gpucast_data.llm import resolve_model
from gpucast_data.schema.errors import InputError
from gpucast_models.bundle.storage import Part
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.arrays import Mask
from gpucast_models.stats.errors import ErrorSummary, rounded, summarise
from gpucast_models.stats.holdout import deal, held_out
from gpucast_models.stats.intervals import Interval, conformal
from gpucast_models.workloads.llm_serving.calibration import READINGS, Sample, prepare
from gpucast_models.workloads.llm_serving.fit_engine import fit_engine
from gpucast_models.workloads.llm_serving.fit_memory import fit_memory
from gpucast_models.workloads.llm_serving.learned import LearnedServing
from gpucast_models.workloads.llm_serving.memory import Overheads
from gpucast_models.workloads.llm_serving.part import PART
from gpucast_models.workloads.llm_serving.step_time import Engine

_FOLDS = 6
_SCORED = ("ttft_ms", "tpot_ms", "output_tokens_per_s", "power_w")
# A sweep's rows are near copies, so together they count as at most this many.
_ROWS_A_SWEEP = 8
_BLANK = LearnedServing(
    base=np.log(Engine()),
    corrections={},
    intervals={},
    measured={},
    overheads=Overheads(0, 0, 0, 0, 0),
)


class ServingScore(ErrorSummary):
    rows: int
    groups: int
    coverage: float


@dataclass(frozen=True)
class TrainingSet:
    """The public runs that can be answered. ``rows`` has each one's identity, source, group and fold."""

    runs: Sequence[PublicRun]
    sample: Sample
    rows: pd.DataFrame
    blank: LearnedServing

    @classmethod
    def of(cls, predictor: KernelPredictor, overheads: Overheads, runs: Sequence[PublicRun]) -> Self:
        blank, runs = replace(_BLANK, overheads=overheads), _with_configs(runs)
        sample = Sample.of([prepare(predictor, blank, each.run) for each in runs])
        rows = pd.DataFrame(sample.identities).assign(source=[each.source for each in runs])
        rows["group"] = rows["model"] + " " + rows["gpu"]
        # Groups are dealt to the folds by size, so that every fold has large and small ones.
        sizes = Counter(rows["group"])
        rows["fold"] = deal(rows["group"], _FOLDS, sorted(sizes, key=lambda group: (-sizes[group], group)))
        return cls(runs, sample, rows, blank)

    def learned_from(self, kept: Mask) -> LearnedServing:
        sweep = self.rows.groupby(["group", "backend", "source"])["group"].transform("size")
        weights = np.minimum(_ROWS_A_SWEEP / sweep.to_numpy(), 1)
        return fit_engine(self.blank, self.sample.rows(kept), weights[kept])


def fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    """Needs all three of the serving, ML.ENERGY and llm-d tables."""
    timed, powered, started = (load(paths) for load in (load_serving_runs, load_power_runs, load_memory_runs))
    if not (timed and powered and started):
        return None
    overheads, overhead_interval, memory_scores = fit_memory(
        predictor, _BLANK, [each.run for each in _with_configs(started)]
    )
    data = TrainingSet.of(predictor, overheads, [*timed, *powered])
    sample, rows = data.sample, data.rows
    engines = held_out(
        lambda kept, out: sample.rows(out).logs_from(data.learned_from(kept).logs), rows["fold"]
    )
    # A user seldom knows that a benchmark's lengths were all equal, so that is scored unsaid too.
    unsaid = replace(sample, load=replace(sample.load, equal_lengths=np.zeros(len(sample))))
    errors, unsaid_errors = (
        rows.assign(**dict(zip(READINGS, runs.errors(engines), strict=True))) for runs in (sample, unsaid)
    )
    names = [name for name in _SCORED if errors[name].count()]

    has_power = np.isfinite(sample.measured[READINGS.index("power_w")])
    learned = replace(
        data.learned_from(np.ones(len(sample), dtype=bool)),
        intervals={name: _interval(errors, name) for name in names} | {"overhead_bytes": overhead_interval},
        measured={
            "runtime": sorted(set(rows["gpu"][~has_power])),
            "memory": sorted({each.run.query["gpu"] for each in started}),
            "power": sorted(set(rows["gpu"][has_power])),
        },
    )
    offered, answered = (
        Counter(each.source for each in found) for found in ([*timed, *powered, *started], data.runs)
    )
    answered["llm-d-planner"] = memory_scores["weights_bytes"]["rows"]
    counts = {source: {"rows": count, "answered": answered[source]} for source, count in offered.items()}
    scores = {
        "unseen_groups": {name: _by_source(errors, name) for name in names},
        "without_equal_lengths": {name: _by_source(unsaid_errors, name) for name in names},
    }
    return PART.make(learned.to_json(), scores={**scores, "memory": memory_scores, "rows": counts})


def _interval(errors: pd.DataFrame, name: str) -> Interval:
    return conformal(errors[name], errors["group"], symmetric=True)


def _by_source(errors: pd.DataFrame, name: str) -> dict[str, ServingScore]:
    """A fold's coverage is of the interval that the other folds set."""
    errors = errors.dropna(subset=name)
    covered = held_out(
        lambda kept, out: _interval(errors[kept], name).covers(errors[name][out]), errors["fold"]
    )
    scored = errors.assign(covered=covered)
    return {
        str(source): {
            "rows": len(part),
            "groups": part["group"].nunique(),
            **summarise(part[name]),
            "coverage": rounded(part["covered"].mean()),
        }
        for source, part in (("all", scored), *scored.groupby("source"))
    }


def _with_configs(runs: Sequence[PublicRun]) -> list[PublicRun]:
    names = {model for each in runs if isinstance(model := each.run.query["model"], str)}
    unknown = [name for name in names if not _is_known(name)]
    return [each for each in runs if each.run.query["model"] not in unknown]


def _is_known(model: str) -> bool:
    try:
        resolve_model(model, local=False)
    except InputError:
        return False
    return True
