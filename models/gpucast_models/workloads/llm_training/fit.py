"""Learn the overheads of training from published runs, and score them on (model, GPU) groups held out."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.importers.finetuning_runs import load_finetuning_runs
from gpucast_data.importers.training_runs import TrainingRun, load_training_runs
from gpucast_data.kernels.base import Value
from gpucast_data.queries.parsing import parse_as
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_training import TRANSFORMERS, LlmTraining
from gpucast_models.bundle.storage import Part
from gpucast_models.kernels.device import Device
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.stats.errors import ErrorSummary, log_errors, rounded, summarise
from gpucast_models.stats.holdout import held_out, held_out_intervals
from gpucast_models.stats.intervals import UNSCORED, Interval, conformal
from gpucast_models.stats.solver import cauchy, fit_scoped
from gpucast_models.workloads.llm_training import learned, memory, timing
from gpucast_models.workloads.llm_training.part import PART
from gpucast_models.workloads.llm_training.plan import TrainingPlan, plan_for
from gpucast_models.workloads.llm_training.terms import COMPUTE, count
from gpucast_models.workloads.llm_training.trainer_memory import trainer_memory
from gpucast_models.workloads.llm_training.uncertainty import transfer_doubt

# Matrix products are what the kernel models know best. Everything else may move further from its start.
_TIME_SPREADS = dict.fromkeys(timing.FACTORS, 0.5) | {
    "matmul": 0.1,
    "narrow_matmul": 0.15,
    "expert_matmul": 0.25,
    # These are counted kernel by kernel.
    "eager": 0.15,
    "unpacking": 0.25,
}
_READINGS = ("runtime_ms", "memory_bytes")
_MOST_RUNS_FITTED = 80
_MEMORY_SPREADS = dict.fromkeys(memory.FACTORS, 0.5) | {"gathered_inputs": 2.0}
# Errors, as logarithms, well beyond this count ever less: a sweep has runs that a sick node slowed tenfold.
_USUAL_ERROR = 0.08


class TrainingScore(ErrorSummary):
    source: str
    rows: int
    answered: int
    groups: int
    coverage: float


@dataclass(frozen=True, kw_only=True)
class Regression:
    """A formula with a factor for each scope that a run is in. Arrays have the runs on their last axis."""

    formula: Callable[[Mapping[str, Value], Mapping[str, Value]], Value]
    start: Mapping[str, float]
    spreads: Mapping[str, float]
    """How far each factor's logarithm may be expected to lie from its start."""
    wide_only: Collection[str] = ()
    """Factors that only a run's first two scopes move."""
    terms: Mapping[str, Floats]
    scopes: Sequence[Sequence[str]]
    measured: Floats
    largest_error: Floats | float = np.inf
    """0 where ``measured`` is only a ceiling."""
    weights: Floats

    def factors(self, kept: Mask | bool = True) -> dict[str, dict[str, float]]:
        """By scope, fitted to the runs ``kept``. The widest scope's include the start."""
        found = self._fit(kept) if (kept & (self.weights > 0)).any() else {}
        factors = {learned.EVERY_RUN: np.ones(len(self.start))}
        factors |= {scope: np.exp(logs) for scope, logs in found.items()}
        factors[learned.EVERY_RUN] *= list(self.start.values())
        return {
            scope: {name: float(f"{value:.5g}") for name, value in zip(self.start, row, strict=True)}
            for scope, row in factors.items()
        }

    def predict(self, kept: Mask, out: Mask) -> Floats:
        """For the runs ``out``, from the runs ``kept``. NaN if there are none of those."""
        if not self.weights[kept].any():
            return np.full(out.sum(), np.nan)
        found = self._fit(kept)
        logs = [sum(found.get(scope, 0) for scope in own) for own in compress(self.scopes, out)]
        return self._predictor(out)(np.array(logs).T)

    def _fit(self, kept: Mask | bool) -> dict[str, Floats]:
        used = kept & (self.weights > 0)
        scopes, predict = list(compress(self.scopes, used)), self._predictor(used)
        widest = np.array([self.spreads[name] for name in self.start])
        is_wide_only = np.array([name in self.wide_only for name in self.start])
        # A narrower scope stays closer to the wider one that it is in.
        spreads = {
            scope: np.where(is_wide_only & (depth >= 2), 0, widest / np.sqrt(1 + depth))
            for own in scopes
            for depth, scope in enumerate(own)
        }
        measured, most = self.measured[used], np.broadcast_to(self.largest_error, len(used))[used]
        return fit_scoped(
            lambda logs: np.minimum(log_errors(predict(logs), measured), most)[None],
            scopes,
            spreads,
            noise=_USUAL_ERROR,
            weights=self.weights[used],
            loss=cauchy,
        )

    def _predictor(self, runs: Mask) -> Callable[[Floats], Floats]:
        """From the logarithms of these runs' factors, over their starts, to their predictions."""
        terms = {name: column[..., runs] for name, column in self.terms.items()}
        starts = np.array(list(self.start.values()))[:, None]
        return lambda logs: self.formula(terms, dict(zip(self.start, starts * np.exp(logs), strict=True)))


def fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    runs = load_training_runs(paths) + load_finetuning_runs(paths)
    if not runs:
        return None
    rows, plans, terms = counted_runs(runs, predictor)
    time, peak = time_regression(rows, plans, terms), _memory_regression(rows, plans)
    peaks_bytes = [
        sum(trainer_memory(plan).parts.values()) if plan.is_eager else fitted_bytes
        for plan, fitted_bytes in zip(plans, held_out(peak.predict, rows["group"]), strict=True)
    ]
    predicted = {
        "runtime_ms": held_out(time.predict, rows["group"]),
        "memory_bytes": np.array(peaks_bytes),
    }
    intervals, measured, scores, by_gpu = {}, {}, {}, {}
    for reading in _READINGS:
        errors = rows.assign(error=log_errors(predicted[reading], rows[reading])).dropna(subset="error")
        classes = (learned.EVERY_RUN, *errors["class"].unique())
        intervals[reading] = {name: list(_interval(errors, name)) for name in classes}
        measured[reading] = sorted(set(rows["stack"][rows[reading].notna()]))
        given = Counter(run.source for run in runs if reading in run.run.readings)
        errors["covered"] = _intervals_without(errors, "group").covers(errors["error"])
        scores[reading] = _scores(errors, given)
        by_gpu[reading] = {
            str(gpu): {
                "rows": len(own),
                **summarise(own["error"]),
                "coverage": rounded(own["covered"].mean()),
            }
            for gpu, own in [("all", errors), *errors.groupby("gpu")]
            if len(own)
        }
        if reading == "runtime_ms":
            scores["unseen_labs"] = _lab_scores(errors, held_out(time.predict, rows["source"]), given)
    is_said_to_fit = predicted["memory_bytes"] <= np.array([plan.gpu.memory_bytes for plan in plans])
    # A run without a time ran out of memory, and one that we cannot answer counts as wrong.
    right = (is_said_to_fit == rows["runtime_ms"].notna()).groupby(rows["source"]).sum()
    fits = {name: rounded(right.get(name, 0) / n) for name, n in Counter(run.source for run in runs).items()}
    data = {"time": time.factors(), "memory": peak.factors(), "intervals": intervals, "measured": measured}
    return PART.make(data, scores={**scores, "fits": fits, "by_gpu": by_gpu, "by_gpu_split": "unseen_groups"})


def counted_runs(
    runs: Sequence[TrainingRun], predictor: KernelPredictor
) -> tuple[pd.DataFrame, list[TrainingPlan], list[dict[str, float]]]:
    """The runs that can be answered. The scores count the others."""
    records, plans, terms = [], [], []
    for entry in runs:
        try:
            asked = parse_as("llm_training", LlmTraining, entry.run.query)
            plan = plan_for(asked.workload, asked.gpu, local=False)
            counted = count(plan, Device(predictor=predictor, gpu=plan.gpu))
        except InputError:
            continue
        plans.append(plan)
        terms.append(counted.terms)
        group, stack = f"{entry.model} on {plan.gpu.name}", learned.stack_of(plan)
        readings = (entry.run.readings.get(name, np.nan) for name in _READINGS)
        labels = (entry.source, plan.gpu.name, group, stack, learned.interval_class(plan))
        records.append((*labels, transfer_doubt(counted), *readings))
    if not records:
        raise InputError("data", "None of the training runs is of a model and a GPU that gpucast knows.")
    columns = ["source", "gpu", "group", "stack", "class", "doubt", *_READINGS]
    return pd.DataFrame(records, columns=columns), plans, terms


def _weights(groups: "pd.Series[str]") -> Floats:
    """A group's runs are near copies, so it weighs the root of its size, and a large one is thinned."""
    sizes = groups.map(groups.value_counts()).to_numpy()
    stride = np.ceil(sizes / _MOST_RUNS_FITTED)
    kept = groups.groupby(groups).cumcount().to_numpy() % stride == 0
    return np.asarray(kept * stride / np.sqrt(sizes))


def _columns(terms: Sequence[Mapping[str, float]]) -> dict[str, Floats]:
    return {name: np.array([row[name] for row in terms]) for name in terms[0]}


def time_regression(
    rows: pd.DataFrame, plans: Sequence[TrainingPlan], terms: Sequence[Mapping[str, float]]
) -> Regression:
    return Regression(
        formula=timing.step_ms,
        start=timing.FACTORS,
        spreads=_TIME_SPREADS,
        # A lab's host and network are no property of its GPUs' architecture.
        wide_only=timing.FACTORS.keys() - {*COMPUTE, "attention_roof", "optimizer"},
        terms=_columns(terms),
        scopes=[learned.scopes(plan) for plan in plans],
        measured=rows["runtime_ms"].to_numpy(),
        weights=_weights(rows["group"]) * rows["runtime_ms"].notna().to_numpy(),
    )


def _memory_regression(rows: pd.DataFrame, plans: Sequence[TrainingPlan]) -> Regression:
    """A run that reports no memory still shows that it fitted."""
    stages = [memory.stage_terms(plan) for plan in plans]
    by_stage = [_columns([own[at % len(own)] for own in stages]) for at in range(max(map(len, stages)))]
    capacities = pd.Series([float(plan.gpu.memory_bytes) for plan in plans])
    return Regression(
        formula=memory.peak_bytes,
        start=memory.FACTORS,
        spreads=_MEMORY_SPREADS,
        terms={name: np.stack([columns[name] for columns in by_stage]) for name in by_stage[0]},
        scopes=[learned.memory_scopes(plan) for plan in plans],
        measured=rows["memory_bytes"].fillna(capacities).to_numpy(),
        largest_error=np.where(rows["memory_bytes"].isna(), 0, np.inf),
        # Memory has little noise, and each layout of a sweep says something new about it.
        # That of Hugging Face's trainer is counted, with no factor.
        weights=np.array([not plan.is_eager for plan in plans], float),
    )


def _interval(errors: pd.DataFrame, name: str) -> Interval:
    """For a class of plan. One with few runs takes the interval of all the tuned runs."""
    found, is_tuned = UNSCORED, ~errors["class"].isin(("nanotron", TRANSFORMERS))
    for rows in (errors, errors[is_tuned], errors[errors["class"] == name]):
        found = conformal(rows["error"], rows["group"], found)
    return found


def _intervals_without(errors: pd.DataFrame, column: str) -> Interval:
    """Each run's interval, made from the errors of the runs that differ from it in this column."""
    return held_out_intervals(
        lambda kept, name: _interval(errors[kept], name), errors[column], errors["class"]
    )


def _lab_scores(errors: pd.DataFrame, predicted_ms: Floats, given: Mapping[str, int]) -> list[TrainingScore]:
    """Each lab ran a framework of its own, so without it the answers and their intervals are transferred."""
    ends = np.hypot(_intervals_without(errors, "source"), errors["doubt"].to_numpy())
    unseen = errors.assign(error=log_errors(predicted_ms[errors.index], errors["runtime_ms"]))
    unseen["covered"] = Interval(-ends[0], ends[1]).covers(unseen["error"])
    return _scores(unseen, given) if errors["source"].nunique() > 1 else []


def _scores(errors: pd.DataFrame, given: Mapping[str, int]) -> list[TrainingScore]:
    return [
        {
            "source": str(source),
            "rows": given[str(source)],
            "answered": len(own),
            "groups": own["group"].nunique(),
            **summarise(own["error"]),
            "coverage": rounded(own["covered"].mean()),
        }
        for source, own in errors.groupby("source")
    ]
