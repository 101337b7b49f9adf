"""Fit and score the slowdown of two jobs on one GPU: ``python -m research.gpu_sharing DATA``."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.errors import log_errors, summarise
from gpucast_models.stats.holdout import held_out


def measured_pairs(data: Path) -> pd.DataFrame:
    """Gavel's pairs, but for those that did not fit in memory together."""
    pairs = pd.read_csv(data / "clusters/gavel_sharing.csv").query("shared > 0 and other_shared > 0")
    return pairs.assign(slowdown=pairs["alone"] / pairs["shared"], model=pairs["job"].str.split(" ").str[0])


def fitted(pairs: pd.DataFrame) -> Floats:
    """The usual slowdown and the top of its interval."""
    return np.asarray(np.quantile(pairs["slowdown"], [0.5, 0.95]))


def main(data: Path) -> None:
    pairs = measured_pairs(data)
    print(len(pairs), "pairs:", fitted(pairs).round(2))
    usual, high = held_out(
        lambda kept, out: np.outer(fitted(pairs[kept]), np.ones(out.sum())), pairs["gpu"], pairs["model"]
    )
    coverage = pairs["slowdown"].between(1, high).mean()
    print(
        "Unseen GPU and model:", summarise(log_errors(usual, pairs["slowdown"])), f"coverage {coverage:.3f}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
