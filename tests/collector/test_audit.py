"""The audit's plan, its limits of time, and its scores on made-up rows."""

import json
import threading

import pytest

import gpucast
from gpucast_collector.cases import Outcome
from gpucast_collector.failures import Failure
from gpucast_collector.recorder import OutcomeRecorder
from gpucast_collector.supervisor import Supervisor
from gpucast_collector.sweeps.audit import LIMITS_S, audit_parts
from gpucast_data.stores import measurements, parquet_store
from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.tiles.ranking import rank_tiles

ORDER = ["power", "graphs", "attention", "operators", "tiles"]


@pytest.mark.parametrize("gpu", ["h100-sxm", "l4"])
def test_each_part_fits_its_limit_and_all_of_them_25_minutes(driver, run_cli, gpu):
    driver.set(Init=12)
    plan = json.loads(run_cli("collect", "audit", "--dry-run", "--json", "--gpu", gpu)[1])
    assert list(plan["parts"]) == list(dict.fromkeys(case["part"] for case in plan["cases"])) == ORDER
    assert all(60 < plan["parts"][name] < LIMITS_S[name] < 9 * 60 for name in ORDER)
    assert sum(LIMITS_S.values()) < 25 * 60
    assert {case.get("pattern") for case in plan["cases"]} >= {"strided", "neighbourhood", "block_sparse"}


def test_parts_are_chosen_by_name(run_cli):
    plan = json.loads(run_cli("collect", "Audit", "--part", "tiles,Power", "--dry-run", "--json")[1])
    assert list(plan["parts"]) == ["power", "tiles"]
    assert "Did you mean 'graphs'" in run_cli("collect", "audit", "--part", "graph")[2]
    assert "goes with the audit" in run_cli("collect", "quick", "--part", "power")[2]
    assert "Did you mean 'audit'" in run_cli("collect", "audt")[2]


def test_a_part_that_runs_out_of_time_gives_way_and_a_rerun_finishes_it(run_cli, monkeypatch):
    first, second = audit_parts(["graphs", "attention"])
    stuck, aborted, tried = {first.cases[0].id}, threading.Event(), []

    def measure(self, case):
        if case.id in stuck:
            assert aborted.wait(60)
        tried.append(case.id)
        return Outcome(case, "cpu-twin", True, failure=Failure("unsupported", "Made up."))

    monkeypatch.setattr(Supervisor, "measure", measure)
    monkeypatch.setattr(Supervisor, "abort", lambda _: aborted.set())
    command = ("collect", "audit", "--part", "attention,graphs", "--simulate", "--json")
    with monkeypatch.context() as hurried:
        hurried.setitem(LIMITS_S, "graphs", 0.5)
        assert json.loads(run_cli(*command)[1])["unfinished_parts"] == ["graphs"]
    assert set(tried[-len(second.cases) :]) == {case.id for case in second.cases}
    recorded, dropped = len(tried) - 1, stuck.pop()
    tried.clear()
    again = json.loads(run_cli(*command)[1])
    assert (again["unfinished_parts"], again["skipped"], tried[0]) == ([], recorded, dropped)
    assert recorded + len(tried) == len(first.cases) + len(second.cases)


def row_of(case, runtime_ms, **more):
    told = {"gpu": "h100-sxm", "case_id": case.id, "power_limit_w": 700, "measured_at": "2026-01-01"}
    return case.query | case.options | told | {"runtime_ms": runtime_ms, "simulated": False} | more


def store(folder, rows):
    for op in {row["op"] for row in rows}:
        appender = parquet_store.Appender(folder, op)
        appender.append(measurements.from_rows(op, [row for row in rows if row["op"] == op]))
        appender.close()


def test_every_part_is_scored_against_what_gpucast_answers(run_cli, tmp_path):
    """This GPU takes a quarter longer than we say, and draws as we say."""
    *others, tiles = audit_parts()
    rows = []
    for case in (case for part in others for case in part.cases):
        answer = gpucast.predict(case.query | {"gpu": "h100-sxm"})
        power_w = answer["power_w"]["value"] if case.power else None
        rows.append(row_of(case, 1.25 * answer["runtime_ms"]["value"], power_w=power_w))
    shape = {"op": "gemm", "gpu": "h100-sxm", "m": 1024, "n": 1024, "k": 1024}
    for tile in rank_tiles(load_bundle(SHIPPED), shape, "runtime")["tiles"]:
        for case in tiles.cases:
            if (case.query | case.options).items() >= {
                "m": 1024,
                **{name: tile[name] for name in ("tile", "num_warps", "num_stages")},
            }.items():
                rows.append(row_of(case, 0.01 * tile["relative_runtime"]))
    wild = [{"simulated": True}, {"disturbance": "throttled"}, {"measured_at": "2025-01-01"}]
    store(
        tmp_path / "rows", rows + [rows[0] | {"runtime_ms": 1e6, "measured_at": "2027"} | it for it in wild]
    )

    status, out, err = run_cli("audit", "--store", "rows", "--json")
    scores = {(score["part"], score["reading"]): score for score in json.loads(out)["scores"]}
    assert status == 0
    for part in others:
        score = scores.pop((part.name, "runtime"))
        assert (score["rows"], score["mean"], score["bias"]) == (len(part.cases), 0.2, -0.2)
    assert {key: score["mean"] for key, score in scores.items()} == {
        ("power", "power of short kernels"): 0,
        ("power", "power of long kernels"): 0,
        ("graphs", "power"): 0,
        ("tiles", "relative runtime"): 0,
        ("tiles", "first choice over best"): 0,
    }
    for words in ("1 row: simulated", "1 row: throttled", "of the 80 cases of tiles"):
        assert words in err


def test_a_capped_gpu_is_scored_apart_and_under_its_cap(run_cli, tmp_path):
    case = next(case for case in audit_parts(["power"])[0].cases if case.query.get("m") == 8192)
    capped = gpucast.predict(case.query | {"gpu": "h100-sxm", "power_limit_w": 300})["runtime_ms"]["value"]
    assert "no rows of the audit" in run_cli("audit", "--store", "rows")[2]
    with OutcomeRecorder(tmp_path / "rows") as recorder:
        recorder.record(Outcome(case, "h100-sxm", False, row=row_of(case, capped / 2, power_limit_w=300)))
    [line] = [line for line in run_cli("audit", "--store", "rows")[1].splitlines() if "runtime" in line]
    assert line.startswith("h100-sxm at 300 W")
    assert "+100%" in line
