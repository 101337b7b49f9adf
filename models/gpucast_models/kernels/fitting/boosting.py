"""Fit trees with XGBoost, turn them into a Forest, and say how large each family's forests are."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray

from gpucast_models.bundle.forest import Forest

# Errors above this count by their size, not its square: accuracy is judged by mean absolute error.
_HUBER_SCALE = 0.05


@dataclass(frozen=True)
class Trees:
    count: int
    depth: int
    learning_rate: float
    least_leaf_rows: float = 4
    quantile: float = 0.5
    bins: int = 64

    def for_rows(self, rows: int) -> "Trees":
        """Fewer and shallower trees for few rows, which larger ones would only memorise."""
        return replace(
            self, count=min(self.count, 8 + rows), depth=int(np.clip(np.log2(rows) - 5, 2, self.depth))
        )


def boost(
    samples: NDArray[np.float32], target: NDArray[Any], weight: NDArray[Any], trees: Trees
) -> xgboost.Booster:
    def huber(predicted: NDArray[Any], _: xgboost.DMatrix) -> tuple[NDArray[Any], NDArray[Any]]:
        error = predicted - target
        # Reweighted least squares: Huber's true second derivative vanishes, and its steps explode.
        pull = weight / np.sqrt(1 + (error / _HUBER_SCALE) ** 2)
        if trees.quantile != 0.5:
            pull *= np.where(error < 0, 2 * trees.quantile, 2 - 2 * trees.quantile)
        return pull * error, pull

    target, weight = target.astype(np.float32), weight.astype(np.float32)
    settings = {
        "max_depth": trees.depth,
        "eta": trees.learning_rate,
        "min_child_weight": trees.least_leaf_rows,
        "max_bin": trees.bins,
        "lambda": 2,
        "colsample_bynode": 0.7,
        "base_score": 0,
        "disable_default_eval_metric": True,
        "seed": 0,
        # Families train side by side, and one thread gives the same sums on any machine.
        "nthread": 1,
    }
    return xgboost.train(
        settings, xgboost.QuantileDMatrix(samples, max_bin=trees.bins, nthread=1), trees.count, obj=huber
    )


def to_forest(booster: xgboost.Booster, features: Sequence[str]) -> Forest:
    """The same function as ``booster``. An early leaf becomes a chain of splits that always go left."""
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    starts = np.cumsum([0] + [len(tree["left_children"]) for tree in trees[:-1]])[:, None]
    left, right, feature, value = (
        np.concatenate([tree[key] for tree in trees])
        for key in ("left_children", "right_children", "split_indices", "split_conditions")
    )
    level = starts
    # Position 0 is unused.
    split_features, thresholds = [np.zeros_like(starts)], [np.full(starts.shape, np.inf)]
    while (splits := left[level] >= 0).any() or level.shape[1] == 1:
        split_features.append(np.where(splits, feature[level], 0))
        thresholds.append(np.where(splits, value[level], np.inf))
        children = [np.where(splits, starts + side[level], level) for side in (left, right)]
        level = np.stack(children, axis=2).reshape(len(trees), -1)
    threshold = np.hstack(thresholds).astype(np.float32)
    # Leaves that no sample can reach are zeroed, which makes them cheap to store.
    reachable = np.hstack([np.ones((len(trees), 1), dtype=bool), level[:, 1:] != level[:, :-1]])
    return Forest(
        features=tuple(features),
        split_feature=np.hstack(split_features).astype(np.int32),
        threshold=threshold,
        leaf=np.where(reachable, value[level], 0).astype(np.float32),
    )


def fit_forest(
    samples: NDArray[np.float32],
    target: NDArray[Any],
    weight: NDArray[Any],
    features: Sequence[str],
    trees: Trees,
) -> Forest:
    return _centred(
        to_forest(boost(samples, target, weight, trees.for_rows(len(samples))), features), samples
    ).rounded()


def _centred(forest: Forest, samples: NDArray[np.float32]) -> Forest:
    """Move each threshold to the middle of the gap that it stands in, on a logarithmic scale.

    XGBoost splits just under a measured value, so a size between two measured ones would always be treated
    as the smaller. The samples themselves take the same paths as before.
    """
    threshold = forest.threshold.copy()
    for column in range(samples.shape[1]):
        values = np.unique(samples[:, column])
        nodes = (forest.split_feature == column) & (threshold > values[0]) & (threshold <= values[-1])
        position = np.searchsorted(values, threshold[nodes])
        below, above = values[position - 1], values[position]
        middle = np.where(below > 0, np.sqrt(np.abs(below)) * np.sqrt(np.abs(above)), (below + above) / 2)
        threshold[nodes] = np.where((middle > below) & (middle <= above), middle, above)
    return replace(forest, threshold=threshold)


@dataclass(frozen=True, kw_only=True)
class Effort:
    """The forest that all GPUs share and each series' own, with the most rows that each sees."""

    shared: Trees
    shared_rows: int
    own: Trees
    own_rows: int

    def on_sample(self, share: float) -> "Effort":
        return replace(self, shared_rows=int(self.shared_rows * share), own_rows=int(self.own_rows * share))


_BY_OP = {
    "gemm": Effort(
        shared=Trees(40, 6, 0.3, 30),
        shared_rows=200_000,
        own=Trees(112, 8, 0.22, quantile=0.45),
        own_rows=80_000,
    ),
    "attention": Effort(
        shared=Trees(64, 8, 0.25, 30), shared_rows=200_000, own=Trees(136, 9, 0.25), own_rows=160_000
    ),
    "moe": Effort(
        shared=Trees(80, 8, 0.2, 30), shared_rows=150_000, own=Trees(48, 7, 0.25, 10), own_rows=30_000
    ),
}
_USUAL = Effort(shared=Trees(64, 7, 0.2, 20), shared_rows=100_000, own=Trees(64, 6, 0.25), own_rows=30_000)


def effort_for(family: str) -> Effort:
    return _BY_OP.get(family.partition("-")[0], _USUAL)
