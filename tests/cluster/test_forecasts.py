"""``backtest``, and ``slurm`` for a history."""

import csv
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import gpucast
from gpucast_models.loading import load_predictor
from gpucast_service.app import create_app

EXAMPLES = Path(__file__).parents[2] / "examples"
JOBS, NODES = EXAMPLES / "made-up-jobs.txt", EXAMPLES / "made-up-nodes.txt"
MONDAY_S = 1_777_852_800
FORECAST = ["job", "runtime_s", "limit_s", "wait_s", "chance_cut"]


def history(count=700):
    """Three users, who take about 10 minutes, an hour and 3 hours, and all ask for 12."""
    draw = np.random.default_rng(0)
    user, submit = draw.integers(3, size=count), MONDAY_S + 1800 * np.arange(count)
    start = submit + (user * 1000 * draw.lognormal(0, 0.2, count)).round()
    end = start + (np.array([600, 3600, 10_800])[user] * draw.lognormal(0, 0.1, count)).round()
    columns = {"job": np.arange(count), "user": user, "submit": submit, "start": start, "end": end}
    return pd.DataFrame(columns).assign(gpus=8, nodes=1, limit_s=43_200, state="completed", gpu="h100-sxm")


def as_file(jobs):
    return jobs.to_csv(index=False).encode()


def forecasts(jobs, since):
    answer = gpucast.cluster_backtest(jobs=as_file(jobs), since=int(since), each_job=True)
    return pd.DataFrame(answer["forecasts"])[FORECAST]


def test_steady_users_get_their_runtimes_and_waits_and_shorter_limits():
    answer = gpucast.cluster_backtest(jobs=as_file(history()))
    assert answer["jobs"] == answer["scored_jobs"] == 234
    for outcome in ("runtime", "wait"):
        ours, *rules = (it["accuracy"] for it in answer[outcome]["rules"])
        assert ours > max(0.85, *rules)
    assert answer["limits"]["newly_cut"] <= 0.03  # Among so few jobs, 2% varies by a point.
    assert answer["limits"]["used"] < answer["limits"]["reserved"] < 0.25


@pytest.mark.parametrize("row", [150, 420])
def test_a_forecast_uses_nothing_that_had_not_ended(row):
    jobs, draw = history(row + 20), np.random.default_rng(row)
    now = jobs.submit[row]
    expected = forecasts(jobs, now).iloc[0].tolist()
    unknown = jobs.end >= now
    assert unknown[:row].any()

    other = jobs.copy()
    other.loc[unknown, "start"] += draw.integers(9000, size=unknown.sum())
    other.loc[unknown, "end"] = other.start[unknown] + 43_200
    other.loc[unknown, "state"] = "timeout"
    alone = jobs[~unknown | (jobs.index == row)]
    assert forecasts(other, now).iloc[0].tolist() == forecasts(alone, now).iloc[0].tolist() == expected
    # Nor does it matter where the backtest starts.
    assert forecasts(jobs, jobs.submit[row - 30]).iloc[30].tolist() == expected


def test_a_job_that_timed_out_had_more_to_do():
    jobs = history(300).assign(user=0, limit_s=[3600] * 299 + [7200])
    jobs["end"] = jobs.start + 3600
    ended, timed_out = (
        forecasts(jobs.assign(state=state), jobs.submit[299]).iloc[0] for state in ("completed", "timeout")
    )
    assert (ended.runtime_s, timed_out.runtime_s, timed_out.limit_s) == (3600, 7200, 7200)


def test_a_short_history_keeps_the_limits_and_jobs_that_wait_are_forecast():
    jobs = history(20)
    jobs.loc[19, ["start", "end", "state"]] = [None, None, "pending"]
    answer = gpucast.cluster_backtest(jobs=as_file(jobs), since="2026-05-04", each_job=True)
    assert (answer["jobs"], answer["scored_jobs"]) == (20, 19)
    assert {row["limit_s"] for row in answer["forecasts"]} == {43_200}
    assert "short_history" in [notice["code"] for notice in answer["notices"]]


def test_a_job_with_no_limit_has_its_partitions():
    jobs = as_file(history(20).assign(limit_s=None, queue="dev"))
    nodes = b"NODELIST|PARTITION|TIMELIMIT|STATE|GRES\nn1|dev|5:00:00|idle|gpu:h100:8\n"
    answer = gpucast.cluster_backtest(jobs=jobs, nodes=nodes, each_job=True)
    assert {row["limit_s"] for row in answer["forecasts"]} == {18_000}


def test_the_csv_has_a_row_for_each_job_and_replaces_no_input(cli, tmp_path):
    (path := tmp_path / "jobs.csv").write_bytes(as_file(history(60)))
    run = cli("cluster", "backtest", "--jobs", path, "--since", "2026-05-05", "--csv", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["job"] for row in rows] == [str(job) for job in range(48, 60)]
    assert all(0 < float(row["runtime_s"]) <= float(row["limit_s"]) for row in rows)
    assert "the user's last like job" in run.out
    assert cli("cluster", "backtest", "--jobs", path, "--csv", path).status
    assert path.read_bytes() == as_file(history(60))
    assert "earlier since" in cli("cluster", "backtest", "--jobs", path, "--since", "2030-01-01").err


def test_slurm_asks_for_the_backtests_limit():
    jobs = history(400)
    request = gpucast.cluster_slurm(jobs=as_file(jobs), user="1")
    now = int(jobs.end.max()) + 1
    next_job = jobs[jobs.user == 1].tail(1).assign(job=400, submit=now, start=None, end=None, state="pending")
    expected = forecasts(pd.concat([jobs, next_job]), now).iloc[0]
    assert 60 < request["time_minutes"] == math.ceil(expected.limit_s / 60) < 240
    assert request["runtime_s"]["value"] == approx(expected.runtime_s)
    # Nothing says that a stranger's job is short.
    assert gpucast.cluster_slurm(jobs=as_file(jobs), user="new", time="9:00:00", gpus=8)["time"] == "09:00:00"


def test_slurm_keeps_to_the_partitions_limit(cli):
    def slurm(*flags):
        return cli("slurm", "--jobs", JOBS, "--nodes", NODES, "--gres-type", "h100", *flags)

    assert slurm("--user", "user1").out.startswith("--partition=train --nodes=2 --gres=gpu:h100:8 --time=")
    short = slurm("--user", "user1", "--max-time", "6:00:00")
    assert short.out.endswith("--time=06:00:00\n")
    assert "save checkpoints" in short.err
    assert "limit of 1-00:00:00" in slurm("--user", "user1", "--time", "2-0").err
    assert "no partition 'trian'" in slurm("--user", "user1", "--partition", "trian").err
    assert "no ended job of 'usr1'" in slurm("--user", "usr1").err
    assert "several users" in slurm().err
    assert "only with a WORKLOAD" in slurm("--user", "user1", "--steps", 5).err


@pytest.mark.parametrize(
    ("kind", "command", "options"),
    [
        ("backtest", ("cluster", "backtest"), {"since": "2026-05-05"}),
        ("whatif", ("cluster", "whatif"), {"add": "8 l40s", "demand": 1.5}),
        ("slurm", ("slurm",), {"user": "2", "max_time": "6:00:00"}),
    ],
)
def test_every_door_gives_one_answer(kind, command, options, cli, tmp_path):
    (path := tmp_path / "jobs.csv").write_bytes(as_file(history(80)))
    answer = getattr(gpucast, f"cluster_{kind}")(jobs=path, **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert cli(*command, "--jobs", path, *flags, "--json").json_lines == [answer]
    client = create_app(load_predictor(None)).test_client()
    assert client.post(f"/v1/cluster/{kind}", json={"jobs": path.read_text(), **options}).json == answer
    assert client.post(f"/v1/cluster/{kind}", json={"jobs": str(path), **options}).status_code == 400


@pytest.mark.slow
def test_the_manuals_figures_for_thetagpu(shared_datasets):
    answer = gpucast.cluster_backtest(jobs=shared_datasets / "clusters/thetagpu_jobs.csv.gz")
    page = (EXAMPLES.parent / "docs/accuracy.md").read_text()
    rows = [line.split("|")[2].strip() for line in page.splitlines() if line.startswith("| Runtime: ")]
    ours, *rules = (it["accuracy"] for it in answer["runtime"]["rules"])
    assert [float(cell) for cell in rows] == approx([ours, rules[0], rules[1], max(rules)], abs=0.003)
    assert ours > max(rules)
    assert answer["limits"]["newly_cut"] <= 0.02
