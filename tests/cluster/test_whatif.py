"""Replays that are small enough to work out by hand, and the scheduler's laws."""

import random
from pathlib import Path

import pytest
import yaml
from pytest import approx

import gpucast
from gpucast_planner.cluster.scheduler import Placement, QueuedJob, bitmap, schedule

EXAMPLES = Path(__file__).parents[2] / "examples"
MADE_UP = ("--jobs", EXAMPLES / "made-up-jobs.txt", "--nodes", EXAMPLES / "made-up-nodes.txt")
MONDAY_S, HOUR_S, DAY_S = 1_777_852_800, 3600, 86_400
ONE_NODE = b"node,gpu,gpus\nn1,a100-sxm-80gb,8\n"
GEMM = {"op": "gemm", "m": 8192, "n": 8192, "k": 8192}


def jobs(*rows, state="completed"):
    """Each is its hours of submission, start and end, its GPUs and its priority."""
    lines = [
        f"{job},train,{','.join(str(round(MONDAY_S + HOUR_S * it)) for it in hours)},{gpus},{priority},"
        f"{round(HOUR_S * (hours[2] - hours[1]))},{state},a100-sxm-80gb"
        for job, (*hours, gpus, priority) in enumerate(rows)
    ]
    return "\n".join(["job,name,submit,start,end,gpus,priority,limit_s,state,gpu", *lines]).encode()


IN_LINE = jobs((0, 0, 2, 8, 0), (0, 2, 4, 8, 0), (0, 4, 6, 8, 0))


def hours(replayed, figure="mean_wait_s"):
    return replayed[figure]["value"] / HOUR_S


def starts(node_gpus, *rows):
    """Each is its submission, nodes, GPUs on each, runtime and limit."""
    anywhere = bitmap(range(len(node_gpus)))
    queued = [QueuedJob(submit, 0, (Placement(anywhere, *rest),)) for submit, *rest in rows]
    return [started.start_s for started in schedule(node_gpus, queued, backfill_interval_s=0)]


def test_backfill_goes_by_limits_and_delays_no_earlier_job():
    running, wide = (0, 1, 8, 100, 100), (1, 2, 8, 50, 50)
    assert starts([8, 8], running, wide, (2, 1, 8, 10, 90)) == [0, 100, 2]
    assert starts([8, 8], running, wide, (2, 1, 8, 10, 110)) == [0, 100, 150]


def test_single_gpus_are_packed_so_that_a_whole_node_stays_free():
    assert starts([4, 4], *[(0, 1, 1, 100, 100)] * 3, (1, 1, 4, 9, 9), (2, 1, 2, 9, 9)) == [0, 0, 0, 1, 10]


@pytest.mark.parametrize("seed", range(5))
def test_no_job_starts_early_and_no_gpu_is_given_twice(seed):
    draw = random.Random(seed)
    shapes = [(1, 1), (1, 2), (1, 4), (2, 4), (3, 2)]
    rows = [
        (draw.randrange(900), *draw.choice(shapes), draw.randint(1, 60), draw.randint(30, 200))
        for _ in range(300)
    ]
    placed = list(zip(starts([4, 4, 4], *rows), rows, strict=True))
    assert all(start >= row[0] for start, row in placed)
    held = [sum(it[1] * it[2] for start, it in placed if start <= now < start + it[3]) for now, _ in placed]
    assert max(held) == 12


def test_an_unchanged_cluster_replays_its_waits():
    answer = gpucast.cluster_whatif(jobs=IN_LINE, nodes=ONE_NODE)
    assert (answer["fidelity"]["mean_wait_ratio"], answer["fidelity"]["within_2x"]) == (1, 1)
    assert answer["before"] == answer["after"]
    assert hours(answer["before"]) == 2


def test_waits_that_the_replay_cannot_explain_are_named_first():
    answer = gpucast.cluster_whatif(jobs=jobs((0, 5, 6, 1, 0), (1, 9, 10, 1, 0)), nodes=ONE_NODE)
    assert answer["notices"][0]["code"] == "replay_differs"


def test_priorities_are_used_where_they_explain_the_waits():
    history = jobs((0, 0, 2, 8, 1), (0.5, 9, 10, 8, 1), (1, 2, 9, 8, 5))
    answer = gpucast.cluster_whatif(jobs=history, nodes=ONE_NODE)
    assert (answer["order"], answer["fidelity"]["mean_wait_ratio"]) == ("priority", 1)


@pytest.mark.parametrize("add", ["8 h100", "8 more H100s", "8x h100", "gpu:h100:8"])
def test_added_gpus_take_the_jobs_that_would_wait(add):
    answer = gpucast.cluster_whatif(jobs=IN_LINE, nodes=ONE_NODE, add=add, speed="h100=2")
    # The H100s run the second job in an hour, and then the third.
    assert hours(answer["after"]) == approx(1 / 3)
    assert [(it["basis"], it["jobs"], it["speed"]["value"]) for it in answer["speeds"]] == [("given", 2, 2)]


def test_moved_jobs_go_by_their_profile_or_else_a_ratio_with_its_interval():
    swap = {"jobs": IN_LINE, "nodes": ONE_NODE, "add": "8 h100", "retire": "a100"}
    (profiled,) = gpucast.cluster_whatif(**swap, profiles={"tr*": GEMM})["speeds"]
    old, new = (gpucast.predict(GEMM | {"gpu": gpu})["runtime_ms"]["value"] for gpu in ("a100", "h100"))
    assert (profiled["basis"], profiled["speed"]["value"]) == ("profile", approx(old / new))

    answer = gpucast.cluster_whatif(**swap)
    ((basis, speed),) = ((it["basis"], it["speed"]) for it in answer["speeds"])
    assert basis == "ratio"
    assert speed["low"] < old / new < speed["high"]
    waits = answer["after"]["mean_wait_s"]
    assert (waits["low"], waits["high"]) == approx((7200 / speed["high"], 7200 / speed["low"]))


def test_jobs_of_an_unknown_type_stay_where_they_are():
    history = IN_LINE.replace(b"a100-sxm-80gb", b"homemade", 2)
    answer = gpucast.cluster_whatif(jobs=history, add="8 h100")
    assert [it["jobs"] for it in answer["after"]["types"] if it["gpu"] == "homemade"] == [2]
    assert any("No job moves to or from homemade" in warning for warning in answer["warnings"])
    with pytest.raises(gpucast.InputError, match="cannot tell the speed"):
        gpucast.cluster_whatif(jobs=history, retire="homemade")


def test_a_job_that_timed_out_gains_nothing_from_a_faster_gpu():
    history = jobs((0, 0, 2, 8, 0), state="timeout")
    answer = gpucast.cluster_whatif(jobs=history, nodes=ONE_NODE, add="8 h100", retire="a100")
    assert hours(answer["after"], "mean_turnaround_s") == 2


def test_a_cap_slows_jobs_and_a_smaller_cluster_names_those_it_cannot_hold():
    capped = gpucast.cluster_whatif(jobs=IN_LINE, nodes=ONE_NODE, power_limit_w=200)["after"]
    assert (capped["gpu_limit_kw"], capped["mean_wait_s"]["low"]) == (1.6, 7200)
    assert hours(capped) > 2
    answer = gpucast.cluster_whatif(
        jobs=jobs((0, 0, 2, 8, 0), (3, 3, 4, 1, 0)), nodes=ONE_NODE, retire="4 a100"
    )
    assert answer["after"]["unplaced_jobs"] == 1
    assert "does_not_fit" in [notice["code"] for notice in answer["notices"]]


@pytest.mark.parametrize("demand", [0.5, 1.2, 2.5])
def test_demand_scales_the_work(demand):
    history = jobs(*((24 * day, 24 * day, 24 * day + 3, 4, 0) for day in range(60)))
    answer = gpucast.cluster_whatif(jobs=history, nodes=ONE_NODE, demand=demand)
    assert answer["after"]["types"][0]["gpu_hours"] == approx(demand * 720)


def test_a_rising_line_is_not_compounded():
    history = jobs(*((24 * day, 24 * day, 24 * day + (day + 1) / 10, 8, 0) for day in range(183)))
    demand = gpucast.cluster_whatif(jobs=history, nodes=ONE_NODE)["demand"]
    # The last quarter's middle is 1.5 quarters from nothing, and the plan's last quarter is 7 more.
    assert demand["trend_per_quarter"]["value"] == approx(1 / 1.5, rel=0.03)
    assert (1 + demand["growth_per_quarter"]) ** 7 == approx(8.5 / 1.5, rel=0.03)


def test_plan_buy_adds_nothing_until_demand_grows(cli, tmp_path):
    def servers_added(name, *flags):
        run = cli("cluster", "whatif", *MADE_UP, "--plan", tmp_path / name, *flags)
        assert run.out.startswith("Replayed unchanged")
        plan = yaml.safe_load((tmp_path / name).read_text())
        plan["buy"]["servers"]["h100-sxm"]["usd"] = 250_000
        (tmp_path / name).write_text(yaml.safe_dump(plan))
        (answer,) = cli("plan", "buy", tmp_path / name, "--json").json_lines
        return sum(it["buy"] + it["rent"] for it in answer["quarters"])

    assert servers_added("same.yaml") == 0 < servers_added("more.yaml", "--growth-per-quarter", 0.1)
    assert "may hold your prices" in cli("cluster", "whatif", *MADE_UP, "--plan", tmp_path / "same.yaml").err


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("add", "h100"),
        ("add", "8 h1000"),
        ("add", "99999999 h100"),
        ("retire", "v100"),
        ("retire", "16 a100"),
        ("retire", "a100"),
        ("speed", "h100=2"),
        ("demand", 0),
        ("power_limit_w", 1),
        ("profiles", {"serve": GEMM}),
    ],
)
def test_a_bad_change_is_named(field, value):
    with pytest.raises(gpucast.InputError) as refused:
        gpucast.cluster_whatif(jobs=IN_LINE, nodes=ONE_NODE, **{field: value})
    assert refused.value.field == field


def test_a_plural_retires_its_type():
    nodes = ONE_NODE + b"n2,v100-sxm-32gb,4\n"
    assert gpucast.cluster_whatif(jobs=IN_LINE, nodes=nodes, retire="V100s")["after"]["gpus"] == 8


def test_a_cap_leaves_out_gpus_of_unknown_type():
    known, mixed = (
        gpucast.cluster_whatif(jobs=IN_LINE, nodes=ONE_NODE + more, power_limit_w=250)
        for more in (b"", b"n2,1g.10gb,7\n")
    )
    assert hours(mixed["after"]) == hours(known["after"]) > hours(known["before"])
    assert any("leaves out 7 GPUs" in text for text in mixed["warnings"])
    with pytest.raises(gpucast.InputError, match="needs the type"):
        gpucast.cluster_whatif(jobs=IN_LINE.replace(b"a100-sxm-80gb", b""), power_limit_w=250)
