"""From measurements to a bundle."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from gpucast_data.importers import (
    ClockRuns,
    data_digests,
    load_clock_runs,
    load_measurements,
    load_power_limit_runs,
)
from gpucast_data.importers.datasets import is_for_checking
from gpucast_data.kernels import KERNELS
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.progress import Progress, silent
from gpucast_models.bundle.family import Family, KernelScores
from gpucast_models.bundle.power import PART as POWER
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.corrections.stored import Calibration, uncalibrated
from gpucast_models.kernels.fitting.audit import audited_rows
from gpucast_models.kernels.fitting.boosting import effort_for
from gpucast_models.kernels.fitting.clocks import fit_clock_model
from gpucast_models.kernels.fitting.holdout import with_coverage, with_transfer_intervals
from gpucast_models.kernels.fitting.one_family import (
    Trained,
    kept_series,
    outranking,
    too_few_to_train,
    train_family,
)
from gpucast_models.kernels.fitting.row_predictions import joined
from gpucast_models.kernels.fitting.rows import Rows
from gpucast_models.kernels.fitting.scores import combine, score_predictions
from gpucast_models.kernels.other_labs import PART as LABS
from gpucast_models.learning.calibrate import Recalibration
from gpucast_models.learning.parts import PARTS, fit_parts
from gpucast_models.workloads.registry import MEASURED_OPS

# More workers would need more memory than the 8 GB that training promises.
_WORKERS = 2
# A sample leaves a series at least this many rows.
_LEAST_SAMPLED_ROWS = 300


def parse_ops(names: Iterable[str]) -> list[str]:
    """What may be trained: a kernel, a workload, or a part that answers no query, such as ``tiles``."""
    choices = dict.fromkeys([*MEASURED_OPS.declarations, *(part.name for part in PARTS if not part.ops)])
    op = replace(MEASURED_OPS.field, choices=tuple(choices))
    return list(dict.fromkeys(str(op.check(name)) for name in names))


def train(
    paths: Sequence[Path],
    *,
    base: Bundle | None,
    sample: float = 1.0,
    ops: Sequence[str] | None = None,
    progress: Progress = silent,
) -> Bundle:
    """Fit and score a bundle. What the data does not cover is carried over from ``base``.

    A user's rows that are too few to train on become a calibration, which is fitted to the new model
    together with the rows that ``base`` was calibrated on.

    ``sample`` is the seeded share of each series' rows to use. The same inputs give the same bundle.
    """
    if not 0 < sample <= 1:
        raise InputError("sample", f"sample must be above 0 and at most 1, got {sample}.")
    asked = set(parse_ops(ops or ()))
    chosen = [op for op in KERNELS if not asked or op in asked]
    digests = data_digests(paths)
    base = base or Bundle(families={})
    run, recalibration = _Run(uncalibrated(base), sample), Recalibration(Calibration.of(base))

    def show(done: int, step: str) -> None:
        progress(step, done, len(chosen) + 1)

    for done, op in enumerate(chosen):
        show(done, f"Reading {op}")
        frame = load_measurements(paths, op)
        frame = frame[~is_for_checking(op, frame)]
        frame = recalibration.take(op, frame, too_few_to_train(base, op, frame))
        families = audited_rows(KERNELS[op], frame, run.dropped)
        del frame
        run.train_op(op, families, partial(show, done))
    refusals = list(run.notes)

    show(len(chosen), "Training caps and clocks")
    bundle = run.bundle(load_power_limit_runs(paths), load_clock_runs(paths))
    show(len(chosen), "Training power, tiles, graphs and LLMs")
    if asked & KERNELS.keys():
        asked |= {POWER.name, LABS.name}
    wanted = [part.name for part in PARTS if not asked or asked & {part.name, *part.ops}]
    bundle, fitted = fit_parts(bundle, paths, wanted)
    # The compilers' part comes from labels that gpucast ships, so it is always up to date.
    learned = set(fitted) - ({"compiled"} - set(base.parts))
    if not (run.families or learned or recalibration.usable(run.dropped)):
        refusals += [f"{count:,} rows were {rule}." for rule, count in run.dropped.items()]
        raise InputError("data", " ".join(["The data has no rows to train on.", *refusals]))
    if carried := sorted(set(bundle.parts) - {*fitted, "compiled"}):
        run.notes.append(f"These parts are carried over: {', '.join(carried)}.")
    bundle, notes = recalibration.applied_to(bundle)
    run.notes += notes
    show(len(chosen) + 1, "Trained")
    settings = {"sample": sample, "ops": ",".join(chosen)} | run.settings
    provenance = {"data_digests": digests, "settings": settings, "rows": run.rows}
    return replace(bundle, provenance={**provenance, "dropped": dict(run.dropped), "carried_over": run.notes})


@dataclass
class _Run:
    """What one training run has gathered so far."""

    base: Bundle
    sample: float
    families: dict[str, Family] = field(default_factory=dict)
    summaries: list[KernelScores] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    settings: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def train_op(self, op: str, families: dict[str, list[Rows]], show: Callable[[str], None]) -> None:
        jobs = {name: job for name, data in families.items() if (job := self._plan(name, data))[0]}
        if not jobs:
            return
        self.rows[op] = sum(len(rows) for data, _ in jobs.values() for rows in data)

        def work(name: str) -> Trained:
            show(f"Training {name}")
            data, extends = jobs[name]
            return train_family(name, data, effort_for(name), extends)

        largest_first = sorted(jobs, key=lambda name: -sum(map(len, jobs[name][0])))
        with ThreadPoolExecutor(_WORKERS) as pool:
            trained = dict(zip(largest_first, pool.map(work, largest_first), strict=True))
        unseen_gpus = with_coverage(joined(one.unseen_gpus for one in trained.values()))
        for name, one in trained.items():
            extends = jobs[name][1]
            self.families[name] = one.family if extends else with_transfer_intervals(one.family, unseen_gpus)
            self.settings[name] = repr(effort_for(name))
        self.summaries += [
            score_predictions(joined(one.unseen_shapes for one in trained.values())),
            score_predictions(unseen_gpus),
        ]

    def _plan(self, name: str, data: list[Rows]) -> tuple[list[Rows], Family | None]:
        """The rows to train this family on, and the family that they extend if they do not cover it."""
        base = self.base.families.get(name)
        usable = []
        for rows in data:
            if larger := outranking(base, rows):
                self.notes.append(
                    f"{name}: {len(rows):,} rows of {rows.backend} on {rows.gpu.name} are too few to replace "
                    f"the base bundle's {larger.rows:,}, and were not used. Train on the public data too."
                )
            elif rows.from_l2.all():
                self.dropped["faster than DRAM in a whole series"] += len(rows)
            else:
                usable.append(rows.sample(max(math.ceil(self.sample * len(rows)), _LEAST_SAMPLED_ROWS)))
        kept = kept_series(base, usable)
        if usable and kept:
            fitted = ", ".join(f"{rows.backend} on {rows.gpu.name}" for rows in usable)
            self.notes.append(
                f"{name}: fitted {fitted}. Its shared trees and {len(kept)} other series are carried over."
            )
        return usable, base if kept else None

    def bundle(self, capped: pd.DataFrame | None, locked: ClockRuns | None) -> Bundle:
        bundle = replace(self.base, families={**self.base.families, **self.families}, version="unsaved")
        if carried := sorted(set(self.base.families) - set(self.families)):
            self.notes.append(f"Carried over, with no data to train them: {', '.join(carried)}.")
        groups, histograms = (
            [one for one in self.base.scores.get(key, []) if one["op"] in KERNELS.keys() - self.rows]
            for key in ("groups", "histograms")
        )
        summaries = [*self.summaries, KernelScores(headline={}, groups=groups, histograms=histograms)]
        clock_scores = self.base.scores.get("clock_model", {})
        if capped is not None and locked is not None:
            clock_model, clock_scores = fit_clock_model(capped, locked.runs)
            bundle = replace(bundle, clock_model=clock_model)
        else:
            self.notes.append("The effect of power caps and locked clocks is carried over.")
        return replace(bundle, scores={**combine(summaries), "clock_model": clock_scores})
