"""Fit the bundle part ``llm_inference`` to public runs, and score it on held-out groups and labs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from gpucast_data.importers.serving_rows import SHARED_LABS, PublicRun
from gpucast_data.importers.serving_runs import load_memory_runs, load_power_runs, load_serving_runs
from gpucast_data.llm import resolve_model
from gpucast_data.schema.errors import InputError
from gpucast_models.bundle.storage import Part
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.stats.holdout import deal, held_out, splits
from gpucast_models.workloads.llm_serving.calibration import READINGS, Sample, prepare
from gpucast_models.workloads.llm_serving.fit_engine import fit_engine
from gpucast_models.workloads.llm_serving.fit_memory import fit_memory
from gpucast_models.workloads.llm_serving.fit_scores import (
    COLUMNS,
    errors_of,
    intervals_of,
    scores_of,
    slices_of,
)
from gpucast_models.workloads.llm_serving.learned import LearnedServing
from gpucast_models.workloads.llm_serving.memory import Overheads
from gpucast_models.workloads.llm_serving.part import PART
from gpucast_models.workloads.llm_serving.step_time import Engine

_FOLDS = 6
# A sweep's rows are near copies, so together they count as at most so many, and only so many are drawn.
_ROWS_A_SWEEP, _DRAWN_A_SWEEP = 8, 32
_BLANK = LearnedServing(
    base=np.log(Engine()),
    corrections={},
    intervals={},
    measured={},
    overheads=Overheads(0, 0, 0, 0, 0),
)


@dataclass(frozen=True)
class TrainingSet:
    """The public runs that can be answered. ``sample`` has only the readings that are learned from."""

    runs: Sequence[PublicRun]
    sample: Sample
    rows: pd.DataFrame
    blank: LearnedServing

    @classmethod
    def of(cls, predictor: KernelPredictor, overheads: Overheads, runs: Sequence[PublicRun]) -> Self:
        blank, runs = replace(_BLANK, overheads=overheads), _with_configs(runs)
        prepared = [prepare(predictor, blank, each.run) for each in runs]
        sample = Sample.of(prepared)
        to_learn = np.transpose([_readings_to_learn(each) for each in runs])
        sample = replace(sample, measured=np.where(to_learn, sample.measured, np.nan))
        rows = pd.DataFrame(sample.identities).assign(
            source=[each.source for each in runs],
            lab=[SHARED_LABS.get(each.source, each.source) for each in runs],
            has_experts=[bool(each.deployment.model.experts) for each in prepared],
            is_learned=[any(readings) for readings in to_learn.T],
            is_faulty=[bool(each.set_aside and each.set_aside.is_faulty) for each in runs],
            slices=pd.Series(map(slices_of, (each.run for each in runs), sample.identities)),
        )
        rows["group"] = rows["model"] + " " + rows["gpu"]
        # Groups are dealt to the folds by size, so that every fold has large and small ones.
        sizes = Counter(rows["group"])
        rows["fold"] = deal(rows["group"], _FOLDS, sorted(sizes, key=lambda group: (-sizes[group], group)))
        return cls(runs, sample, rows, blank)

    def learned_from(self, kept: Mask) -> LearnedServing:
        sweep = ["group", "backend", "source"]
        shuffled = self.rows[self.rows["is_learned"]].sample(frac=1, random_state=0)
        drawn = shuffled.groupby(sweep).head(_DRAWN_A_SWEEP)
        sizes = drawn.groupby(sweep)["group"].transform("size").reindex(self.rows.index).to_numpy()
        weights, kept = np.minimum(_ROWS_A_SWEEP / sizes, 1), kept & np.isfinite(sizes)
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
    memory_interval = {"overhead_bytes": overhead_interval}
    rows, has_power = data.rows, np.array(["power_w" in each.run.readings for each in data.runs])
    measured = {
        "runtime": sorted(set(rows["gpu"][~has_power & rows["is_learned"]])),
        "memory": sorted({each.run.query["gpu"] for each in started}),
        "power": sorted(set(rows["gpu"][has_power])),
    }

    def errors(kept: Mask, out: Mask) -> Floats:
        learned = replace(data.learned_from(kept), intervals=memory_interval, measured=measured)
        return np.transpose([errors_of(predictor, learned, each.run) for each in compress(data.runs, out)])

    by_group = rows.assign(**dict(zip(COLUMNS, held_out(errors, rows["fold"]), strict=True)))
    # One lab measured power, so only groups can be held out of that.
    by_lab, is_timed = by_group.copy(), ~has_power
    if rows["lab"][is_timed].nunique() > 1:
        for kept, out in splits(rows["lab"]):
            if (out & is_timed).any():
                by_lab.loc[out & is_timed, COLUMNS] = errors(kept & is_timed, out & is_timed).T
        by_lab["fold"] = rows["lab"].where(is_timed, rows["fold"].astype(str))

    learned = replace(
        data.learned_from(np.ones(len(rows), dtype=bool)),
        intervals=intervals_of(by_lab) | memory_interval,
        measured=measured,
    )
    offered, answered = (
        Counter(each.source for each in found) for found in ([*timed, *powered, *started], data.runs)
    )
    answered["llm-d-planner"] = memory_scores["weights_bytes"]["rows"]
    scores = {
        "unseen_groups": scores_of(by_group, by_lab),
        "unseen_lab": scores_of(by_lab[is_timed], by_lab[is_timed]),
        "by_gpu": scores_of(by_lab, by_lab, ["gpu"]),
        "by_gpu_split": "unseen_lab",
        "memory": memory_scores,
        "rows": {source: {"rows": count, "answered": answered[source]} for source, count in offered.items()},
    }
    return PART.make(learned.to_json(), scores=scores)


def _readings_to_learn(each: PublicRun) -> list[bool]:
    return [not each.set_aside or name in each.set_aside.but for name in READINGS]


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
