"""Drive a seeded mix of jobs through a real Slurm in rounds, so that a slow machine changes no decision.

In a round the partition is closed, jobs are ended and submitted, and then it is opened until both of Slurm's
schedulers have had their turn. Limits are many minutes apart, so the seconds that this takes do not count.
"""

import random
from typing import NamedTuple

from tests.real_slurm.daemons import GPUS_PER_NODE

# Nodes, and GPUs on each.
_SHAPES = [(1, 1)] * 4 + [(1, 2)] * 2 + [(nodes, GPUS_PER_NODE) for nodes in (1, 1, 2, 2, 3, 4)]


class MixedJob(NamedTuple):
    submit_round: int
    rounds: int
    nodes: int
    gpus_per_node: int
    limit_minutes: int


def seeded_mix(seed, count=40):
    draw = random.Random(seed)
    limits = draw.sample(range(60, 1400, 23), count)
    submits = sorted(draw.randrange(count // 4) for _ in range(count))
    return [
        MixedJob(submit, draw.randint(1, 1 + limit // 600), *draw.choice(_SHAPES), limit)
        for submit, limit in zip(submits, limits, strict=True)
    ]


def run_in_rounds(slurm, mix):
    """The round in which each job started, by its ID, in the order of the mix."""
    jobs, started, round_now = {}, {}, 0
    while len(started) < len(mix):
        slurm.run("scontrol", "update", "partition=batch", "state=down")
        _end(slurm, [name for name, start in started.items() if start + jobs[name].rounds == round_now])
        for job in mix:
            if job.submit_round == round_now:
                shape = f"--nodes={job.nodes}", f"--gres=gpu:a100:{job.gpus_per_node}"
                jobs[slurm.submit(*shape, f"--time={job.limit_minutes}")] = job
        _open_and_schedule(slurm)
        started = {name: round_now for name, state in slurm.states().items() if state != "PENDING"} | started
        round_now += 1
    return {name: started[name] for name in jobs}


def _end(slurm, names):
    if names:
        slurm.run("scancel", *names)
        slurm.wait_for(lambda: not slurm.states().keys() & names, "jobs to end")


def _open_and_schedule(slurm):
    cycles = slurm.backfill_cycles()
    slurm.run("scontrol", "update", "partition=batch", "state=up")
    slurm.wait_for(
        lambda: slurm.backfill_cycles() > cycles or "PENDING" not in slurm.states().values(), "backfill"
    )
