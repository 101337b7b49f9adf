"""A real Slurm runs a seeded mix of jobs. We read what it says, replay it, and ask it for jobs."""

import itertools
import json
import re
import tempfile
from pathlib import Path

import pytest

import gpucast
from gpucast._cluster_api import cluster_from
from gpucast_data.readers.cluster.exports import SACCT, SCONTROL, SINFO
from gpucast_planner.cluster.scheduler import Placement, QueuedJob, bitmap, schedule
from tests.real_slurm.daemons import GPUS_PER_NODE, NODES, PROGRAMS, running_slurm
from tests.real_slurm.seeded_mix import run_in_rounds, seeded_mix

pytestmark = pytest.mark.slow

MIX = seeded_mix(16)
GEMM = '{"op": "gemm", "m": 4096, "n": 4096, "k": 4096}'
TRAINING = '{"op": "llm_training", "model": "Qwen/Qwen3-8B", "gpus": 8, "seq_len": 2048, "zero": 3}'


def exported(slurm, command):
    slurm.run("sh", "-c", command)
    return slurm.folder / command.split()[-1]


# One test, so that only one of several workers starts a Slurm.
def test_slurm_is_read_replayed_and_asked(program, cli):
    for name in PROGRAMS:
        program(name)
    # The paths of sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, running_slurm(Path(folder)) as slurm:
        rounds = run_in_rounds(slurm, MIX)
        slurm.cancel_all()
        slurm.wait_for(
            lambda: slurm.run("sacct", "-Xn", "-o", "State").count("CANCELLED") == len(MIX), "sacct"
        )
        cluster = cluster_from(jobs=exported(slurm, SACCT), nodes=exported(slurm, SCONTROL))
        check_what_is_read(slurm, cluster, list(rounds))
        check_the_order(cluster, list(rounds.values()))
        check_requests(slurm, cli)


def check_what_is_read(slurm, cluster, names):
    asked = [
        [name, job.nodes, job.nodes * job.gpus_per_node, 60 * job.limit_minutes, "batch", "cancelled"]
        for name, job in zip(names, MIX, strict=True)
    ]
    for command in (SACCT, "sacct -a -P --format=ALL > all.txt", "sacct -a --json > jobs.json"):
        history = cluster_from(jobs=exported(slurm, command)).jobs()
        assert (
            history.jobs[["job", "nodes", "gpus", "limit_s", "queue", "state"]].to_numpy().tolist() == asked
        )
        assert all(gpu.startswith("a100") for gpu in history.jobs.gpu), command
    for command in (SCONTROL, SINFO):
        inventory = cluster_from(nodes=exported(slurm, command)).inventory
        assert [(node.name, node.gpus) for node in inventory.nodes] == [(it, GPUS_PER_NODE) for it in NODES]
    assert inventory.queue_limits_s == {"batch": 2 * 86_400, "short": 1800}
    answer = gpucast.cluster_whatif(jobs=slurm.folder / "jobs.txt", nodes=slurm.folder / "nodes.txt")
    assert (answer["before"]["gpus"], answer["before"]["jobs"]) == (len(NODES) * GPUS_PER_NODE, len(MIX))


def check_the_order(cluster, real_rounds):
    """A round is a second here. The jobs' sizes and limits are those that were read."""
    node_gpus = [node.gpus for node in cluster.inventory.nodes]
    anywhere = bitmap(range(len(node_gpus)))
    jobs = [
        QueuedJob(
            it.submit_round,
            0,
            (Placement(anywhere, job.nodes, job.gpus // job.nodes, it.rounds, job.limit_s),),
        )
        for it, job in zip(MIX, cluster.jobs().jobs.itertuples(), strict=True)
    ]
    our_rounds = [started.start_s for started in schedule(node_gpus, jobs, backfill_interval_s=0)]
    same = [ours == real for ours, real in zip(our_rounds, real_rounds, strict=True)]
    assert sum(same) >= 0.95 * len(MIX), (our_rounds, real_rounds)
    # Order of submission alone would not pass: many jobs were backfilled past an earlier one.
    latest = itertools.accumulate(real_rounds, max)
    assert sum(own < last for own, last in zip(real_rounds, latest, strict=True)) >= len(MIX) / 4


def check_requests(slurm, cli):
    nodes = ("--nodes", exported(slurm, SINFO))
    history = ("--jobs", slurm.folder / "jobs.txt", *nodes, "--gres-type", "a100")
    for flags, node_count, gpus in (
        ((GEMM, "--gpu", "a100"), 1, 1),
        ((TRAINING, "--gpu", "a100", "--gpus-per-node", 4, "--steps", 100_000), 2, 8),
        ((*history, "--gpus", 12), 3, 12),
        ((*history, "--gpus", 2, "--partition", "short"), 1, 2),
    ):
        answer = json.loads(cli("slurm", *flags, "--json").out)
        (script := slurm.folder / "job.sh").write_text(
            f"#!/bin/sh\n{cli('slurm', *flags, '--directives').out}sleep 3600"
        )
        by_script = slurm.run("sbatch", "--parsable", "--output=/dev/null", script).strip()
        for name in (by_script, slurm.submit(*cli("slurm", *flags).out.split())):
            job = dict(re.findall(r"(\w+)=(\S+)", slurm.run("scontrol", "show", "job", name)))
            assert (job["TimeLimit"], int(job["NumNodes"].split("-")[0])) == (answer["time"], node_count)
            assert f"gres/gpu:a100={gpus}" in job["TRES"]
    assert (job["Partition"], job["TimeLimit"]) == ("short", "00:30:00")
