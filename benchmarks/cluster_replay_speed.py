"""A replay's time for each job, on a history and on ten times as much of it.

Usage: python benchmarks/cluster_replay_speed.py DATA/clusters/thetagpu_jobs.csv.gz
"""

import sys
import time

import pandas as pd

import gpucast

TIMES, NODES = 10, 24
# n log n would make each of ten times ThetaGPU's jobs take 1.24 times as long.
MOST_RATIO = 1.5


def copies(jobs: pd.DataFrame, apart_s: float) -> pd.DataFrame:
    moved = (jobs.assign(submit_time=jobs.submit_time + copy * apart_s) for copy in range(TIMES))
    return pd.concat(moved)


def us_per_job(jobs: pd.DataFrame, nodes: int) -> float:
    history, inventory = jobs.to_csv(index=False), f"node,gpu,gpus\nn[1-{nodes}],a100,8\n"
    started_s = time.process_time()
    gpucast.cluster_whatif(jobs=history.encode(), nodes=inventory.encode(), gpu="a100")
    return (time.process_time() - started_s) / len(jobs) * 1e6


def main(path: str) -> None:
    jobs = pd.read_csv(path)
    us_per_job(jobs[:100], NODES)
    span_s = jobs.submit_time.max() - jobs.submit_time.min()
    cases = {
        "as long": (NODES, copies(jobs, span_s), NODES),
        "as large": (NODES, copies(jobs, 86_400), NODES * TIMES),
        # With a sixth of the nodes, the queue grows for as long as the history lasts.
        "as long, overloaded": (NODES // 6, copies(jobs, span_s), NODES // 6),
    }
    worst = 0.0
    for name, (nodes, more_jobs, more_nodes) in cases.items():
        one_us, many_us = us_per_job(jobs, nodes), us_per_job(more_jobs, more_nodes)
        print(f"{one_us:5.0f} µs a job, and {many_us:5.0f} at {TIMES} times {name}", flush=True)
        worst = max(worst, many_us / one_us)
    if worst > MOST_RATIO:
        sys.exit(f"A job may take {MOST_RATIO} times as long.")


if __name__ == "__main__":
    main(sys.argv[1])
