"""What a plan owes to someone who must defend it: laws, money, spares, advice and plain words."""

import json
import re
from dataclasses import replace

import pytest

from gpucast_planner.spec import traffic

L40S = {"gpus": ["l40s"], "traffic": {"rate_rps": 4, "input_tokens": 1000, "output_tokens": 50}}
EXAMPLE = {"traffic": {"rate_rps": 20, "input_tokens": 1000, "output_tokens": 200}, "serving": None}
SMALL_MODELS = {
    "model": None,
    "traffic": None,
    "gpus": ["l40s"],
    "workloads": [
        {"model": name, "traffic": {"rate_rps": 1, "input_tokens": 500, "output_tokens": 20}}
        for name in ("Qwen/Qwen3-0.6B", "meta-llama/Llama-3.2-1B")
    ],
}


@pytest.mark.slow
def test_more_candidates_never_cost_more(plan):
    prices = {"h100-sxm": 2.49, "l4": 0.43, "a100-sxm-80gb": 1.39, "l40s": 0.86}
    costs = [
        plan("fleet", **EXAMPLE, prices=dict([*prices.items()][:count]))["usd_per_hour"]
        for count in (1, 2, 3, 4)
    ]
    assert costs == sorted(costs, reverse=True)


@pytest.mark.slow
def test_a_fleet_has_no_sliver_beats_its_doubt_and_holds_under_other_seeds(plan, monkeypatch):
    given = EXAMPLE | {"prices": {"h100-sxm": 2.99, "l40s": 0.99}}
    answer = plan("fleet", **given)
    assert min(pool["traffic_share"] for pool in answer["pools"]) > 0.1
    assert len(answer["pools"]) == 1 or answer["saving"] > 1 - 1 / answer["pools"][0]["headroom"]
    pools = [{name: pool[name] for name in ("gpu", "replicas", "tp")} for pool in answer["pools"]]
    drawn = traffic.SteadyTraffic.requests
    for seed in (11, 12, 13):
        monkeypatch.setattr(
            traffic.SteadyTraffic,
            "requests",
            lambda it, scale=1, seed=seed: drawn(replace(it, seed=seed), scale),
        )
        assert plan("replay", **given, pools=pools)["slo_attainment"] >= 0.95


def test_what_was_not_tried_is_named_and_saves_what_it_says(plan):
    given = L40S | {"traffic": L40S["traffic"] | {"rate_rps": 25}}
    answer = plan("fleet", **given)
    (advice,) = [one for one in answer["alternatives"] if one["serving"] == {"dtype": "fp8"}]
    assert {pool["dtype"] for pool in answer["pools"]} == {"bf16"}
    assert any("FP8 weights" in sentence and "`dtype: fp8`" in sentence for sentence in answer["headline"])
    taken = plan("fleet", **given, serving={"tp": 1, "dtype": "fp8"})
    assert abs(taken["gpus"] - advice["gpus"]) <= 1 and taken["gpus"] < answer["gpus"]


def test_a_search_never_changes_precision_unasked(plan):
    answer = plan("search", gpus=["l40s"])
    assert {point["dtype"] for point in (answer["choice"], *answer["front"])} == {"bf16"}
    assert {"dtype": "fp8"} in [one["serving"] for one in answer["alternatives"]]
    assert plan("search", gpus=["l40s"], serving={"dtype": ["bf16", "fp8"]})["choice"]["dtype"] == "fp8"


def test_pools_add_up_to_the_headline_and_a_budget_binds_on_it(plan, refusal):
    day = L40S | {"prices": {"l40s": {"on_demand": 1, "reserved": 0.6}}, "daily_curve": [0.3, 3]}
    error = refusal("fleet", **day, budget_usd_per_month="$100")
    assert (error.field, error.code) == ("budget_usd_per_month", "over_limit")
    answer = plan("fleet", **day, budget_usd_per_month=re.search(r"costs (\S+) a month", error.message)[1])
    assert sum(pool["usd_per_hour"] for pool in answer["pools"]) == pytest.approx(answer["usd_per_hour"])
    assert answer["usd_per_month"] == pytest.approx(730 * answer["usd_per_hour"])
    assert "100% of the budget" in answer["headline"][1]


def test_spares_are_paid_for_and_the_fleet_holds_without_them(plan, refusal):
    bare, spared = plan("fleet", **L40S), plan("fleet", **L40S, spares=1)
    assert spared["gpus"] == spared["pools"][0]["replicas"] == bare["gpus"] + 1
    assert spared["usd_per_hour"] == pytest.approx(bare["usd_per_hour"] + 0.99)
    assert spared["replay"] == bare["replay"]
    given = plan("replay", **L40S, spares=1, pools=[{"gpu": "l40s", "replicas": spared["gpus"]}])
    assert (given["replay"], given["gpus"]) == (bare["replay"], spared["gpus"])
    assert refusal("fleet", **L40S, spares=1, available={"l40s": bare["gpus"]}).field == "available"
    assert refusal("replay", **L40S, spares=1, pools=[{"gpu": "l40s"}]).field == "spares"


def test_small_models_share_a_gpu_while_both_hold_their_slo(plan):
    shared, apart = plan("fleet", **SMALL_MODELS), plan("fleet", **SMALL_MODELS, share_gpus=False)
    assert (shared["gpus"], shared["usd_per_hour"], apart["gpus"]) == (1, 0.99, 2)
    assert all("--gpu-memory-utilization=0.45" in pool["command"] for pool in shared["pools"])
    assert shared["replay"]["power_w"]["peak"] <= shared["provisioned_w"] == apart["provisioned_w"] / 2
    slowest_ms = max(model["tpot_ms"]["p99"] for model in apart["models"])
    assert plan("fleet", **SMALL_MODELS, slo={"tpot_ms": 1.6 * slowest_ms})["gpus"] == 2


def test_the_terminal_shows_sentences_and_one_table(cli, base, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(base | L40S))
    sentences, table, *_ = cli("plan", "fleet", tmp_path / "plan.json").out.split("\n\n")
    assert re.match(r"\d x l40s: \$[\d.]+ an hour, or \$[\d,]+ a month.\nIt meets the SLO", sentences)
    assert "$ an hour" in table and "_" not in table.splitlines()[0]
