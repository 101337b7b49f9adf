"""Writes the made-up cluster of ``examples/``: four weeks of jobs, its nodes, and a day of DCGM's metrics."""

import gzip
import heapq
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpucast_data.readers.cluster.exports import SACCT_FIELDS

MARK = "# Made up by benchmarks/made_up_cluster.py. No real cluster ran this.\n"
HOUR_S, START_S = 3600, 1_793_577_600  # Monday, 2 November 2026
END_S = START_S + 28 * 24 * HOUR_S
# Slurm's name, the driver's, GPUs in a node, nodes, partition, idle and busy watts.
TYPES = {
    "h100": ("NVIDIA H100 80GB HBM3", 8, 4, "train", 75, 620),
    "a100": ("NVIDIA A100-SXM4-80GB", 4, 4, "train", 60, 360),
    "v100": ("Tesla V100-SXM2-32GB", 4, 2, "dev", 45, 260),
}
# Each user's account, job, GPU type, GPUs, usual hours, limit in hours, utilisation, GiB, and jobs a day.
HABITS = [
    ("language", "pretrain", "h100", 16, 14, 24, 0.97, 74, 0.6),
    ("language", "finetune", "h100", 8, 5, 8, 0.92, 66, 3),
    ("vision", "diffusion", "h100", 4, 7, 12, 0.88, 58, 3),
    ("speech", "evaluate", "h100", 1, 5, 12, 0.12, 14, 9),
    ("vision", "segment", "a100", 4, 6, 10, 0.85, 52, 4.5),
    ("speech", "sweep", "a100", 2, 3, 4, 0.8, 35, 6),
    ("teaching", "notebook", "a100", 1, 7, 8, 0.0, 6, 6),
    ("teaching", "debug", "v100", 1, 1.5, 4, 0.55, 20, 12),
]
DOWN = "v100-2"
ACCOUNTS = "made-up-{}"


@dataclass
class MadeUpJob:
    user: int
    submit_s: int
    runtime_s: int
    state: str
    start_s: int | None = None
    held: list[tuple[str, int]] = field(default_factory=list)


def scheduled_jobs(rng: np.random.Generator) -> list[MadeUpJob]:
    """Each job starts once it fits, but none passes one of its type that has waited for six hours."""
    jobs = []
    for user, (*_, hours, limit_h, _, _, a_day) in enumerate(HABITS):
        for submit_s in rng.integers(START_S, END_S, round(a_day * 28)):
            runtime_s, state = int(hours * HOUR_S * rng.lognormal(0, 0.3)), "COMPLETED"
            if rng.random() < 0.12:
                runtime_s = int(runtime_s * rng.random() ** 2) + 20
                state = rng.choice(
                    ["FAILED", "OUT_OF_MEMORY", "CANCELLED", "NODE_FAIL"], p=[0.5, 0.2, 0.25, 0.05]
                )
            if runtime_s > limit_h * HOUR_S:
                runtime_s, state = limit_h * HOUR_S + 10, "TIMEOUT"
            jobs.append(MadeUpJob(user, int(submit_s), runtime_s, state))
    jobs.sort(key=lambda job: job.submit_s)
    free = {f"{gpu}-{n + 1}": set(range(it[1])) for gpu, it in TYPES.items() for n in range(it[2])}
    del free[DOWN]
    events, waiting = [(job.submit_s, at) for at, job in enumerate(jobs)], []
    while events and events[0][0] < END_S:
        now_s, at = heapq.heappop(events)
        for node, index in jobs[at].held:
            free[node].add(index)
        waiting += [at] * (not jobs[at].held)
        blocked = set()
        for at in list(waiting):
            job, (gpu, gpus) = jobs[at], HABITS[jobs[at].user][2:4]
            each = min(gpus, TYPES[gpu][1])
            roomy = [node for node, own in free.items() if node.startswith(gpu) and len(own) >= each]
            if gpu not in blocked and len(roomy) * each >= gpus:
                nodes = sorted(rng.permutation(roomy)[: gpus // each])
                job.start_s, job.held = (
                    now_s,
                    [(node, free[node].pop()) for node in nodes for _ in range(each)],
                )
                waiting.remove(at)
                heapq.heappush(events, (now_s + job.runtime_s, at))
            elif now_s - job.submit_s > 6 * HOUR_S:
                blocked.add(gpu)
    return jobs


def sacct_line(number: int, job: MadeUpJob, shift_s: int = 0) -> str:
    account, name, gpu, gpus, _, limit_h, *_ = HABITS[job.user]
    nodes, start_s = max(gpus // TYPES[gpu][1], 1), job.start_s
    tres = f"cpu={8 * gpus},gres/gpu:{gpu}={gpus},gres/gpu={gpus},node={nodes}"
    elapsed_s = 0 if start_s is None else min(job.runtime_s, END_S - start_s)
    end_s = start_s + elapsed_s if start_s is not None and elapsed_s == job.runtime_s else None
    times = (job.submit_s, job.submit_s, start_s, end_s)
    cells = (
        *(number, f"user{job.user + 1}", ACCOUNTS.format(account), TYPES[gpu][3], "normal"),
        job.state if end_s else "RUNNING" if start_s else "PENDING",
        *("Unknown" if it is None else np.datetime64(it + shift_s, "s") for it in times),
        *(
            elapsed_s,
            f"{limit_h // 24}-{limit_h % 24:02}:00:00".removeprefix("0-"),
            nodes,
            tres * bool(start_s),
            tres,
            1000,
        ),
        *(",".join(dict.fromkeys(node for node, _ in job.held)) or "None assigned", name),
    )
    return "|".join(map(str, cells)) + "\n"


def dcgm_text(jobs: list[MadeUpJob], rng: np.random.Generator) -> str:
    times_s = np.arange(END_S - 24 * HOUR_S, END_S, 600)
    lines = []
    for gpu, (model, gpus, nodes, _, idle_w, busy_w) in TYPES.items():
        for node, index in ((f"{gpu}-{n + 1}", index) for n in range(nodes) for index in range(gpus)):
            busy, gib = np.zeros((2, len(times_s)))
            for job in (job for job in jobs if (node, index) in job.held and job.start_s):
                runs = (times_s - job.start_s >= 0) & (times_s - job.start_s < job.runtime_s)
                busy[runs], gib[runs] = HABITS[job.user][6:8]
            busy = (busy * rng.choice([0.9, 1], len(busy))).round(2)
            readings = {
                "GPU_UTIL": 100 * busy,
                "FB_USED": 1024 * gib,
                "POWER_USAGE": idle_w + (busy_w - idle_w) * busy,
            }
            labels = f'gpu="{index}",modelName="{model}",Hostname="{node}"'
            for name, values in readings.items() if node != DOWN else ():
                lines += (
                    f"DCGM_FI_DEV_{name}{{{labels}}} {v:.0f} {t}000\n"
                    for t, v in zip(times_s, values, strict=True)
                )
    return "".join(lines)


def nodes_text() -> str:
    lines = ["NODELIST|PARTITION|TIMELIMIT|STATE|GRES|AVAIL_FEATURES|REASON\n"]
    for gpu, (model, gpus, nodes, queue, *_) in TYPES.items():
        features = "sxm," + ("32gb" if "32GB" in model else "80gb")
        for node in (f"{gpu}-{n + 1}" for n in range(nodes)):
            state, reason = ("down*", "Power supply") if node == DOWN else ("mixed", "none")
            lines.append(f"{node}|{queue}|1-00:00:00|{state}|gpu:{gpu}:{gpus}|{features}|{reason}\n")
    return "".join(lines)


HEADER = SACCT_FIELDS.replace(",", "|") + "\n"

if __name__ == "__main__":
    rng, folder = np.random.default_rng(0), Path(__file__).parents[1] / "examples"
    jobs = scheduled_jobs(rng)
    lines = (sacct_line(number, job) for number, job in enumerate(jobs, 1001))
    (folder / "made-up-jobs.txt").write_text(MARK + HEADER + "".join(lines))
    (folder / "made-up-nodes.txt").write_text(MARK + nodes_text())
    (folder / "made-up-dcgm.prom.gz").write_bytes(
        gzip.compress((MARK + dcgm_text(jobs, rng)).encode(), mtime=0)
    )
