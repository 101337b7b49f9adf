"""``python -m research.calibration.workloads DATA``: score the workloads' calibration on public runs.

Every run is predicted by a model that was trained without its group. A few runs are then drawn to calibrate
on, and the others are scored. A run is *near* if its answer would be ``calibrated``, and otherwise *far*.
"""

import argparse
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpucast_data.importers.serving_runs import load_power_runs, load_serving_runs
from gpucast_data.importers.training_runs import load_training_runs
from gpucast_data.stores.runs import Run
from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.learning.kept_runs import calibrator_of
from gpucast_models.predictor import Predictor
from gpucast_models.stats.errors import summarise
from gpucast_models.stats.fading import hold_at
from gpucast_models.stats.holdout import splits
from gpucast_models.stats.improvements import CalibrationReport
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.calibrator import CostedRun
from gpucast_models.workloads.corrections import LEAST_CALIBRATED_HOLD
from gpucast_models.workloads.llm_serving import fit as serving_fit
from gpucast_models.workloads.llm_serving.calibration import prepare
from gpucast_models.workloads.llm_serving.learned import learned_from
from gpucast_models.workloads.llm_serving.schedule import shapes_of, timing
from gpucast_models.workloads.llm_training import fit as training_fit
from gpucast_models.workloads.torch.fit_timing import timing_weights
from gpucast_models.workloads.torch.learned import LearnedTorch, Plain, place_of
from gpucast_models.workloads.torch.measured_runs import answer_run
from gpucast_models.workloads.torch.runs import COMPILED_PROGRAMS, PROGRAMS, comparable, timed_runs
from gpucast_models.workloads.torch.timing import StepTimer

_SHIPPED = load_bundle(SHIPPED)


class HeldOut(NamedTuple):
    """A run as a model that never saw its group predicts it."""

    costed: CostedRun[Any]
    intervals: Mapping[str, Interval]


class Trial(NamedTuple):
    label: str
    given: Sequence[int]
    scored: Sequence[int]


def _retrained(predictor: Predictor, name: str, changes: Mapping[str, object]) -> None:
    """The kernels stay the same, so the predictor is kept with all that it has compiled and cached."""
    part = _SHIPPED.parts[name]
    predictor.bundle = _SHIPPED.with_parts({name: replace(part, data={**part.data, **changes})})


def _held_out(predictor: Predictor, run: Run, answer: Mapping[str, Any]) -> HeldOut:
    costed, estimate = calibrator_of(run.query["op"]).costed(predictor, run), answer["runtime_ms"]
    assert isinstance(costed, CostedRun)
    ends = (float(np.log(estimate[end] / estimate["value"])) for end in ("low", "high"))
    return HeldOut(costed, {"runtime_ms": Interval(*ends)})


def _drawn(label: str, rows: pd.DataFrame, by: list[str], count: int, draws: int) -> Iterator[Trial]:
    """Runs drawn at random from each set of rows, with the rest of that set."""
    random = np.random.default_rng(0)
    for _, own in rows.groupby(by):
        for _ in range(draws * (len(own) > count)):
            given = random.permutation(len(own)) < count
            yield Trial(label, list(own.index[given]), list(own.index[~given]))


def serving(paths: Sequence[Path]) -> tuple[dict[int, HeldOut], list[Trial]]:
    predictor, runs = Predictor(_SHIPPED), {}
    overheads = learned_from(_SHIPPED.parts["llm_inference"]).overheads
    data = serving_fit.TrainingSet.of(
        predictor, overheads, [*load_serving_runs(paths), *load_power_runs(paths)]
    )
    # With split pools, a calibration's formula is told how many requests were decoding.
    rows = data.rows[["tpot_ms" in run.readings and "prefill" not in run.query for _, run, *_ in data.runs]]
    for kept, out in splits(data.rows["fold"]):
        _retrained(
            predictor, "llm_inference", {"corrections": data.learned_from(kept).to_json()["corrections"]}
        )
        for at in rows.index.intersection(list(np.flatnonzero(out))):
            # Not through the calibrator's checks: a run that it would refuse is scored too.
            prepared = prepare(predictor, None, data.runs[at].run)
            deployment, load = prepared.deployment, prepared.load
            steps, cost = deployment.costed(prepared.steps)
            counts = timing(load, shapes_of(load), cost.time_ms, deployment.engine).steps
            place, readings = deployment.place(load.mean_context, load.running), data.runs[at].run.readings
            costed = CostedRun(subject="", place=place, readings=readings, costs=prepared)
            runs[at] = HeldOut(costed, deployment.trust(steps, counts).intervals)
    group, deployment_fields = ["gpu", "model"], ["gpu", "model", "backend", "dtype", "split"]
    return runs, [
        *_drawn("one run of the model and GPU", rows, group, 1, 10),
        *_drawn("three runs of the model and GPU", rows, group, 3, 10),
        *_drawn("three of the same engine, precision and split", rows, deployment_fields, 3, 1),
    ]


def training(paths: Sequence[Path]) -> tuple[dict[int, HeldOut], list[Trial]]:
    predictor, runs, public = Predictor(_SHIPPED), {}, load_training_runs(paths)
    rows, plans, terms = training_fit.counted_runs(public, predictor)
    assert len(rows) == len(public)
    regression = training_fit.time_regression(rows, plans, terms)
    for kept, out in splits(rows["group"]):
        _retrained(predictor, "llm_training", {"time": regression.factors(kept)})
        for at in np.flatnonzero(out).tolist():
            run = replace(public[at].run, readings={"runtime_ms": public[at].run.readings["runtime_ms"]})
            runs[at] = _held_out(predictor, run, predictor.predict(run.query))
    trials: list[Trial] = []
    for label, own in rows.groupby(
        np.where(rows["source"] == "ultrascale", "Ultra-Scale Playbook", "tuned runs")
    ):
        for count in (1, 3, 10):
            trials += _drawn(
                f"{label}, {count} of the GPU and framework", own, ["source", "stack"], count, 30
            )
    return runs, trials


def pytorch(paths: Sequence[Path]) -> tuple[dict[int, HeldOut], list[Trial]]:
    """The model saw neither the GPU nor the network's family, and no run of that family is calibrated on."""
    predictor, runs, trials = Predictor(_SHIPPED), {}, []
    rows = timed_runs(paths, predictor)
    assert rows is not None
    is_network = ~rows["source"].isin((PROGRAMS, COMPILED_PROGRAMS, "timm_compiled"))
    rows, _ = comparable(rows[rows["trace"].notna() & is_network].reset_index(drop=True))
    timer = StepTimer(list(rows["costed"]))
    unmeasured = dict.fromkeys(("runtime", "power", "memory"), ())
    for kept, out in splits(rows["gpu"], rows["fold"]):
        _retrained(
            predictor, "pytorch", {"timing": timing_weights(rows, timer, kept), "measured": unmeasured}
        )
        for at, row in zip(rows.index[out], rows[out].to_dict("records"), strict=True):
            query = {"op": "torch", "gpu": row["gpu"], "sm_clock_mhz": row["costed"].device.sm_clock_mhz}
            run = Run(query, {"runtime_ms": row["runtime_ms"]}, shapes=row["trace"].to_json())
            runs[at] = _held_out(predictor, run, answer_run(predictor, run))
        gpu, fold, learned = row["gpu"], row["fold"], LearnedTorch.of(predictor.bundle)
        others = rows[(rows["gpu"] == gpu) & (rows["fold"] != fold)]
        for count, draw in itertools.product((1, 10), range(5)):
            if count <= len(others):
                given = []
                # One model predicts both the runs that are given and those that are scored.
                for own in others.sample(count, random_state=5 * draw + fold).to_dict("records"):
                    plain, readings = Plain.of(own["costed"], learned), {"runtime_ms": own["runtime_ms"]}
                    place = place_of(own["costed"], plain)
                    given.append(len(rows) + len(runs))
                    runs[given[-1]] = HeldOut(
                        CostedRun(subject="", place=place, readings=readings, costs=plain), {}
                    )
                label = f"{count} of an unseen GPU" + ", the RTX 5090" * (gpu == "rtx-5090")
                trials.append(Trial(label, given, list(rows.index[out])))
    return runs, trials


def _errors(op: str, runs: Mapping[int, HeldOut], trial: Trial) -> Iterator[dict[str, object]]:
    calibrator, scored = calibrator_of(op), [runs[at] for at in trial.scored]
    (fitted,) = calibrator.fit([runs[at].costed for at in trial.given], CalibrationReport()).values()
    correction, formula = fitted["runtime"], calibrator.formula([run.costed.costs for run in scored])
    apart = np.array([correction.sites.apart(run.costed.place) for run in scored])
    before, after = formula({}), formula(correction.shifts(apart))
    for reading in (
        correction.scatter.keys() & {"runtime_ms", "tpot_ms", "ttft_ms"} & scored[0].intervals.keys()
    ):
        for at, run in enumerate(scored):
            old, hold = run.intervals[reading], hold_at(apart[at])
            new = correction.interval(reading, apart[at], old) if hold else old
            errors = np.log(
                run.costed.readings[reading] / np.array([before[reading][at], after[reading][at]])
            )
            yield {
                "reading": reading,
                "calibrated on": trial.label,
                "where": "near" if hold >= LEAST_CALIBRATED_HOLD else "far",
                "before": errors[0],
                "after": errors[1],
                "covered": bool(new.covers(errors[1])),
                "width": (new.high - new.low) / (old.high - old.low),
            }


def _figures(rows: pd.DataFrame) -> dict[str, float]:
    """In percent. ``width`` is the median share of the uncalibrated interval's."""
    errors = {
        f"{name} {when}": summarise(rows[when])[name]
        for name in ("median", "mean")
        for when in ("before", "after")
    }
    shares = {**errors, "coverage": rows["covered"].mean(), "width": rows["width"].median()}
    return {"rows": len(rows), **{name: round(100 * share, 1) for name, share in shares.items()}}


def main() -> None:
    studies = {"llm_inference": serving, "llm_training": training, "torch": pytorch}
    parser = argparse.ArgumentParser(description="Score the calibration of whole workloads on held-out runs.")
    parser.add_argument("data", type=Path, nargs="+", help="the folder that `gpucast data fetch` filled")
    parser.add_argument("--op", choices=studies, action="append", help="study only this op")
    asked = parser.parse_args()
    for op in asked.op or studies:
        runs, trials = studies[op](asked.data)
        errors = pd.DataFrame([row for trial in trials for row in _errors(op, runs, trial)])
        errors = pd.concat([errors, errors.assign(where="all")])
        errors = pd.concat([errors, errors.assign(**{"calibrated on": "all"})])
        table = {key: _figures(rows) for key, rows in errors.groupby(["reading", "calibrated on", "where"])}
        print(f"\n{op}\n{pd.DataFrame(table).T.to_string()}", flush=True)


if __name__ == "__main__":
    main()
