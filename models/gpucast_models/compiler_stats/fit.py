"""Fit and score the bundle part ``compiled``, on the shipped labels and any among the training data.

Eight folds each hold out whole families of programs. ``python -m research.compiler_tokens`` scores models
over the token sequence beside it.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpucast_data.gpus.occupancy import SM_LIMITS
from gpucast_data.io.extras import require
from gpucast_data.stores import compiler_labels
from gpucast_data.stores.compiler_labels import LABEL_FILES, TARGETS, Label, read_labels
from gpucast_models.bundle.forest import Forest
from gpucast_models.bundle.storage import SHIPPED, Part, load_bundle
from gpucast_models.compiler_stats.learning import Example, example_of, folds, learn, unseen_kernels, usable
from gpucast_models.compiler_stats.model import (
    PART,
    QUANTITIES,
    StoredCompiler,
    interval_key,
    occupancies,
    of_program,
    shifted,
)
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.stats.errors import ErrorSummary, log_errors, relative_errors, summarise
from gpucast_models.stats.holdout import held_out, held_out_intervals
from gpucast_models.stats.intervals import Interval, conformal

REVISION = 2
"""Raise it with any change to the features or the fit, so that unchanged labels are fitted again."""
# The features that measure a kernel's size.
_SIZES = (
    "cost",
    "before_inputs",
    "after_inputs",
    "largest_share",
    "peak_words",
    "memory_ops",
    "dots",
    "stages",
)
_LIMITS = {limits.target: limits for limits in SM_LIMITS.values()}
_TOO_FEW = Interval(-3, 3)


def fit(paths: Sequence[Path], predictor: KernelPredictor) -> Part | None:
    """None where the bundle's part, or else the shipped one, was fitted to these very labels."""
    files = [compiler_labels.SHIPPED, *(file for path in paths for file in sorted(path.glob(LABEL_FILES)))]
    source = f"{REVISION}-{hashlib.sha256(b''.join(file.read_bytes() for file in files)).hexdigest()[:16]}"
    for bundle in (predictor.bundle, load_bundle(SHIPPED)):
        if (part := PART.find(bundle)) and part.data["source"] == source:
            return None if bundle is predictor.bundle else part
    require(["iree", "triton"], "mlir", "Training on compiler labels")
    return fit_labels([label for file in files for label in read_labels(file)], source)


def fit_labels(labels: Sequence[Label], source: str = "") -> Part:
    stored: dict[str, StoredCompiler] = {}
    forests: dict[str, Forest] = {}
    scores = {}
    for compiler in TARGETS:
        examples = [example_of(label) for label in usable(labels, compiler)]
        unseen = HeldOut(examples, unseen_kernels(examples))
        weights, own = learn(examples)
        rows = [kernel.features for example in examples for kernel in example.sketch.kernels]
        stored[compiler] = {
            **weights,
            "version": examples[0].label.version,
            "ptxas_versions": dict(sorted({e.label.target: e.label.ptxas_version for e in examples}.items())),
            "elements": sorted({element for example in examples for element in example.sketch.elements}),
            "most": {name: float(most) for name in _SIZES if (most := max(row.get(name, 0) for row in rows))},
            "intervals": unseen.intervals(),
        }
        forests |= {f"{compiler}.{name}": forest for name, forest in own.items()}
        scores[compiler] = unseen.scores()
    return PART.make({"source": source, **stored}, forests, scores)


class SizeScore(ErrorSummary):
    coverage: float


class CountScore(SizeScore):
    constant_mean: float
    """The mean error of always guessing the median."""
    by_family: dict[str, float]


class CompilerScores(TypedDict):
    registers: CountScore
    instructions: CountScore
    shared_bytes: SizeScore
    spill_bytes: dict[str, float]
    occupancy: dict[str, float]
    programs: int
    families: int
    kernels_foreseen: float


class HeldOut:
    """Whole programs' predictions beside the truth."""

    def __init__(self, examples: Sequence[Example], kernels: Sequence[Mapping[str, Floats]]) -> None:
        self._examples, self._kernels = examples, kernels
        totals = [of_program(each) for each in kernels]
        self._predicted = pd.DataFrame(totals)
        self._true = pd.DataFrame([of_program(example.truth) for example in examples])
        self._family, self._fold = np.array([example.label.family for example in examples]), folds(examples)
        self._keys = {name: np.array([interval_key(name, each) for each in totals]) for name in QUANTITIES}

    def intervals(self) -> dict[str, list[float]]:
        return {
            key: list(self._interval(name, True, key))
            for name, quantity in QUANTITIES.items()
            for key in ((name, f"large_{name}") if quantity.offset else (name,))
        }

    def scores(self) -> CompilerScores:
        true, predicted, (low, high) = self._true, self._predicted, self._ends()
        least, most = (pd.DataFrame(map(of_program, end)) for end in (low, high))
        coverage = {name: _share(true[name].between(least[name], most[name])) for name in QUANTITIES}
        tiled = true["shared_bytes"] >= 1024
        # A tile that is predicted to need no shared memory is wrong by 100%.
        with np.errstate(divide="ignore"):
            shared = summarise(log_errors(predicted["shared_bytes"][tiled], true["shared_bytes"][tiled]))
        spills, foreseen = true["spill_bytes"] > 0, predicted["spill_bytes"] > 0
        return {
            "registers": self._count_score("registers", coverage["registers"]),
            "instructions": self._count_score("instructions", coverage["instructions"]),
            "shared_bytes": {**shared, "coverage": coverage["shared_bytes"]},
            "spill_bytes": {
                "coverage": coverage["spill_bytes"],
                "programs": int(spills.sum()),
                "foreseen": int((spills & foreseen).sum()),
                "false_alarms": int((~spills & foreseen).sum()),
            },
            "occupancy": self._occupancy(low, high),
            "programs": len(true),
            "families": len(set(self._family)),
            "kernels_foreseen": _share([None not in example.matches() for example in self._examples]),
        }

    def _interval(self, name: str, kept: Mask | bool, key: str) -> Interval:
        offset, rows = QUANTITIES[name].offset, kept & (self._keys[name] == key)
        errors = log_errors(self._predicted[name] + offset, self._true[name] + offset)
        return conformal(errors[rows], self._family[rows], _TOO_FEW)

    def _ends(self) -> list[list[dict[str, Floats]]]:
        """Each program's kernels at the low ends of the other folds' intervals, and at the high ends."""
        found = {
            name: held_out_intervals(partial(self._interval, name), self._fold, keys)
            for name, keys in self._keys.items()
        }
        return [
            [
                shifted(own, {name: found[name][end][at] for name in found})
                for at, own in enumerate(self._kernels)
            ]
            for end in (0, 1)
        ]

    def _count_score(self, name: str, coverage: float) -> CountScore:
        true = self._true[name]
        errors = log_errors(self._predicted[name], true)
        constant = held_out(lambda kept, out: np.full(out.sum(), true[kept].median()), self._fold)
        by_family = pd.Series(relative_errors(errors)).groupby(self._family).mean()
        return {
            **summarise(errors),
            "coverage": coverage,
            "constant_mean": summarise(log_errors(constant, true))["mean"],
            "by_family": {str(family): round(error, 3) for family, error in by_family.items()},
        }

    def _occupancy(self, *ends: Sequence[Mapping[str, Floats]]) -> dict[str, float]:
        rows = []
        for example, kernels, low, high in zip(self._examples, self._kernels, *ends, strict=True):
            true_threads, threads = (
                [k.threads for k in each.kernels] for each in (example.label, example.sketch)
            )
            cases = ((true_threads, example.truth), (threads, kernels), (threads, high), (threads, low))
            rows.append(
                [min(o.share for o in occupancies(_LIMITS[example.label.target], *case)) for case in cases]
            )
        true, predicted, least, most = np.array(rows).T
        return {
            "mean_points": round(float(np.abs(predicted - true).mean() * 100), 1),
            "constant_points": round(float(np.abs(np.median(true) - true).mean() * 100), 1),
            "coverage": _share(Interval(least, most).covers(true)),
        }


def _share(flags: ArrayLike) -> float:
    return round(float(np.asarray(flags).mean()), 3)
