"""Fit ``USUAL_WEIGHTS`` of the cluster forecasts, on the first two thirds of a history.

python -m research.cluster_forecasts DATA/clusters/thetagpu_jobs.csv.gz
"""

import sys

import numpy as np

from gpucast_data.readers.cluster.options import ClusterSources
from gpucast_data.readers.cluster.reading import read_cluster
from gpucast_planner.cluster.forecasts import OUTCOMES, USUAL_WEIGHTS, fitted_weights
from gpucast_planner.cluster.like_jobs import PastJobs

# This history has no names, queues or GPU types, so it says nothing of these.
ASSUMED = ("same_queue", "same_name", "same_stem", "same_gpu")

if __name__ == "__main__":
    jobs = read_cluster(ClusterSources(jobs=sys.argv[1])).jobs().jobs
    past = PastJobs(jobs.iloc[: len(jobs) * 2 // 3])
    none = np.zeros(len(USUAL_WEIGHTS))
    fitted = [
        fitted_weights(
            past.precedents(past.ended, it), past.real_s[it][past.ended], none, firmness=10, steps=30
        )
        for it in OUTCOMES
    ]
    for (name, usual), (runtime, wait) in zip(USUAL_WEIGHTS.items(), np.round(fitted, 2).T, strict=True):
        print(f'    "{name}": {usual if name in ASSUMED else f"({runtime}, {wait})"},')
