"""Plans for traced models: their batches, their hosts, their doors and their refusals."""

import heapq
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpucast
from gpucast_models.loading import load_predictor
from gpucast_planner.plans.kinds import answer_plan
from gpucast_planner.simulation.traced_model import batched_options
from gpucast_planner.spec.plan import Plan
from gpucast_service.app import create_app

EXAMPLES = Path(__file__).parents[2] / "examples" / "services"
FACTORY = """
import torch

def layer():
    return torch.nn.Sequential(torch.nn.Linear(4096, 16384), torch.nn.Linear(16384, 4096)).half()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    (folder / "mine.py").write_text(FACTORY)
    for batch in (1, 4, 16):
        saved = folder / f"{batch}.json"
        gpucast.predict_module(f"{folder}/mine.py:layer", f"{batch}x16x4096", gpu="l4", save_trace=saved)
    return folder


@pytest.fixture
def traces(folder):
    return {str(batch): json.loads((folder / f"{batch}.json").read_text()) for batch in (1, 4, 16)}


@pytest.fixture
def service(traces):
    return {
        "model": None,
        "traced": {"traces": traces},
        "traffic": {"rate_rps": 3000},
        "slo": {"latency_ms": 50},
        "prices": {"l4": 0.43},
        "serving": None,
    }


def test_a_batch_costs_what_its_prediction_does_and_stages_add_up(plan, service, traces, folder):
    alone, full = (gpucast.predict_module(folder / f"{batch}.json", gpu="l4") for batch in (1, 16))
    stages = [{"traces": traces}, {"traces": traces, "repeats": 3}]
    given = service | {"traced": {"stages": stages}, "serving": {"max_batch": 16}}
    batching = plan("fleet", **given)["pools"][0]["batching"]
    assert batching["single_ms"] == pytest.approx(4 * alone["runtime_ms"]["value"])
    assert batching["full_batch_ms"] == pytest.approx(4 * full["runtime_ms"]["value"])
    assert batching["memory_bytes"] == full["memory_bytes"]["high"] + full["memory_breakdown"]["weights"]


def test_the_fleet_is_the_fewest_that_hold_and_batching_shrinks_it(plan, service):
    service["traced"]["repeats"] = 10
    fleet = plan("fleet", **service, confidence=0.5, spares=1)
    replicas = fleet["pools"][0]["replicas"] - 1
    assert fleet["usd_per_month"] == pytest.approx((replicas + 1) * 0.43 * 730)
    assert fleet["replay"]["latency_ms"]["p95"] <= fleet["target"]["latency_ms"] == 50
    assert "within 50 ms" in " ".join(fleet["headline"])
    assert "TTFT" not in " ".join(fleet["headline"] + fleet["assumptions"])
    for count, misses in ((replicas, False), (replicas - 1, True)):
        assert ("slo_miss" in plan("replay", **service, pools=[{"gpu": "l4", "replicas": count}])) == misses
    assert plan("fleet", **service | {"serving": {"max_batch": 1}})["gpus"] > 1.5 * replicas


def test_unbatched_requests_wait_as_an_m_d_1_queue_does(predictor, service):
    plan = Plan(service | {"serving": {"max_batch": 1, "host_cores": 1000}}, predictor)
    (option,) = batched_options(plan, plan.given, plan.prices)
    service_s = option.batch_ms[1] / 1000
    arrival_s = np.random.default_rng(0).exponential(service_s / 0.6, 60_000).cumsum()
    finish_s, history = option.run(arrival_s, 1)
    waited_s = (finish_s - arrival_s).mean() - service_s - option.host_ms / 1000
    assert waited_s == pytest.approx(0.6 * service_s / (2 * (1 - 0.6)), rel=0.05)
    assert history[-1, 1] / history[-1, 0] == pytest.approx(0.6, rel=0.02)


@pytest.mark.parametrize("seed", range(6))
def test_the_batcher_agrees_with_one_that_goes_request_by_request(predictor, service, seed):
    random = np.random.default_rng(seed)
    most, cores, wait_ms = int(random.integers(1, 17)), int(random.integers(1, 5)), seed % 3 * 2
    serving = {"max_batch": most, "host_cores": cores, "max_wait_ms": wait_ms}
    plan = Plan(service | {"serving": serving}, predictor)
    (option,) = batched_options(plan, plan.given, plan.prices)
    arrival_s = random.exponential(0.0007, 500).cumsum()
    free, queue, expected, gpu_s = [0.0] * cores, [], [], 0
    for arrived in arrival_s:
        queue.append(max(arrived, heapq.heappop(free)) + option.host_ms / 1000)
        heapq.heappush(free, queue[-1])
    while queue:
        deadline, batch = max(gpu_s, queue[0] + wait_ms / 1000), []
        while queue and len(batch) < most and queue[0] <= deadline + 1e-12:
            batch.append(queue.pop(0))
        gpu_s = (max(gpu_s, batch[-1]) if len(batch) == most else deadline) + option.batch_ms[
            len(batch)
        ] / 1000
        expected += [gpu_s] * len(batch)
    assert option.run(arrival_s, 1)[0] == pytest.approx(expected)


def test_a_host_that_cannot_feed_its_gpu_sets_the_size(plan, service, traces):
    photos = service | {"traced": {"traces": traces, "image_megapixels": 2}, "slo": {"latency_ms": 200}}
    few, many = (plan("fleet", **photos | {"serving": {"host_cores": cores}}) for cores in (4, 512))
    assert few["gpus"] * 4 > 3000 * few["pools"][0]["batching"]["host_ms"] / 1000 > many["gpus"] * 4
    assert ["host_bound" in str(one["notices"]) for one in (few, many)] == [True, False]


def test_a_program_beside_the_plan_its_saved_traces_and_http_agree(cli, service, folder):
    answers = []
    for traced in (
        {"program": "mine.py:layer", "inputs": "Bx16x4096", "items": 16},
        {"traces": {1: "16.json"}},
    ):
        given = service | {"traced": traced | {"name": "mine"}, "serving": {"max_batch": 1}}
        (folder / "plan.json").write_text(json.dumps(given))
        answers += cli("plan", "fleet", folder / "plan.json", "--json").json_lines
    client = create_app(load_predictor(None)).test_client()
    given["traced"]["traces"] = {1: service["traced"]["traces"]["16"]}
    assert answers[0] == answers[1] == client.post("/v1/plan/fleet", json=given).json

    (folder / "telltale.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    for traced in (
        {"program": f"{folder}/telltale.py:layer", "inputs": "Bx16x4096"},
        {"stages": [{"program": "telltale:layer", "inputs": "Bx16x4096"}]},
        {"traces": {1: str(folder / "1.json")}},
    ):
        refused = client.post("/v1/plan/fleet", json=service | {"traced": traced})
        assert refused.status_code == 400 and "service r" in refused.text
    assert not (folder / "ran").exists()


def test_a_log_of_times_alone_is_replayed(plan, service):
    log = "time_s,path\n" + "".join(f"{at / 100},/embed\n" for at in range(500))
    answer = plan("replay", **service | {"traffic": {"trace_text": log}}, pools=[{"gpu": "l4"}])
    batching = answer["pools"][0]["batching"]
    assert answer["replay"]["requests"] == 500
    assert answer["replay"]["latency_ms"]["p99"] == pytest.approx(batching["host_ms"] + batching["single_ms"])


def test_an_export_says_what_it_leaves_out(predictor, service, base):
    with pytest.raises(gpucast.InputError, match="cannot write its command"):
        answer_plan("fleet", service, predictor, export=print)
    chat = {key: base[key] for key in ("model", "traffic", "slo", "serving")}
    traced, files = {key: service[key] for key in ("traced", "traffic", "slo")}, {}
    both = {"workloads": [traced, chat], "prices": {"l40s": 1}}
    answer = answer_plan("fleet", both, predictor, export=files.update)
    assert ["batching" in pool for pool in answer["pools"]] == [True, False]
    assert [name for name in files if name.endswith(".yaml")] == ["kubernetes/llama-3-1-8b-l40s.yaml"]
    assert "not_exported" in str(answer["notices"])


def test_an_unreachable_latency_names_one_that_is_reached(plan, refusal, service):
    error = refusal("fleet", **service | {"slo": {"latency_ms": 0.1}})
    assert (error.field, error.code) == ("slo.latency_ms", "slo_unreachable")
    best_ms = float(error.message.split("best latency_ms is ")[1].split(",")[0])
    assert "slo_miss" not in plan("fleet", **service | {"slo": {"latency_ms": best_ms}})


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"model": "Qwen/Qwen3-8B"}, "traced"),
        ({"slo": {"ttft_ms": 5}}, "slo.ttft_ms"),
        ({"traffic": {"rate_rps": 1, "input_tokens": 5}}, "traffic.input_tokens"),
        ({"serving": {"max_batch": 17}}, "serving.max_batch"),
        ({"serving": {"tp": 2}}, "serving.tp"),
        ({"traced": {"program": "mine.py:layer", "inputs": "8x16x4096"}}, "traced.inputs"),
        ({"traced": {"traces": {1: {"format": "other"}}}}, "traced.traces"),
        ({"traced": {"stages": [{}]}}, "traced.stages.0.program"),
        ({"traced": {"repeats": 2, "stages": [{}]}}, "traced.repeats"),
    ],
)
def test_bad_plans_name_their_field(refusal, service, changes, field):
    assert refusal("fleet", **service | changes).field == field


def test_what_cannot_be_planned_is_refused(refusal, service, traces):
    assert refusal("search", **service).code == "unsupported"
    swapped = {"traces": {1: traces["4"], 4: traces["1"]}}
    assert "Check the keys" in refusal("fleet", **service | {"traced": swapped}).message
    traces["1"]["memory"] |= dict.fromkeys(("allocated", "reserved", "reserved_with_workspaces"), 2**36)
    assert refusal("fleet", **service).code == "does_not_fit"


def test_a_sweep_and_a_day(plan, service):
    service["traced"]["repeats"] = 10
    cases = plan("sweep", **service, sweep={"traffic.rate_rps": [300, 9000]})["cases"]
    assert cases[0]["usd_per_hour"] < cases[1]["usd_per_hour"]
    quiet, busy = plan("fleet", **service, daily_curve=[0.1, 2])["schedule"]
    assert quiet["replicas"] < busy["replicas"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedding", "reranking", "speech", "vision", "diffusion"])
def test_each_example_is_planned_and_reported(cli, tmp_path, name):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    run = cli("plan", "fleet", tmp_path / f"{name}.yaml", "--report", tmp_path / "plan.html")
    assert run.status == 0, run.err
    assert "It meets the SLO" in (tmp_path / "plan.html").read_text()
