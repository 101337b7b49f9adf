"""Plans with data-parallel attention, replicas, a prefill pool and drafting."""

import pytest

import gpucast

DEEPSEEK = {
    "model": "deepseek-ai/DeepSeek-V3",
    "traffic": {"rate_rps": 2, "input_tokens": 1000, "output_tokens": 50},
    "slo": {"ttft_ms": 5000, "tpot_ms": 100},
    "prices": {"h200-sxm": 4},
}
LIGHT = {"gpus": ["l40s"], "traffic": {"rate_rps": 2, "input_tokens": 1000, "output_tokens": 50}}


@pytest.mark.slow
def test_a_search_serves_deepseek_with_wide_experts_as_predict_does(plan):
    long = {"traffic": {"input_tokens": 1000, "output_tokens": 1000}}
    choice, narrow = (plan("search", **DEEPSEEK | long, serving=it)["choice"] for it in (None, {"tp": 8}))
    assert choice["dp"] > 1 and choice["ep"] == choice["tp"] * choice["dp"]
    assert choice["usd_per_million_tokens"] < narrow["usd_per_million_tokens"]
    cost = gpucast.predict(choice["query"])["usd_per_million_tokens"]
    assert choice["usd_per_million_tokens"] == pytest.approx(cost["value"])
    assert f"--data-parallel-size={choice['dp']}" in choice["command"]


def test_a_search_takes_replicas_and_a_prefill_pool(plan):
    serving = {"tp": 1, "replicas": 2, "prefill": {"tp": 1, "replicas": 3}}
    choice = plan("search", **LIGHT, serving=serving)["choice"]
    assert (choice["replicas"], choice["prefill"]["replicas"]) == (2, 3)
    assert gpucast.predict(choice["query"])["gpus"] == 5
    assert "kv_producer" in choice["prefill"]["command"] and "kv_consumer" in choice["command"]


def test_the_depth_of_drafts_follows_their_acceptance(plan):
    poor, good = (
        plan("search", **LIGHT, slo={"tpot_ms": 30}, serving={"tp": 1, "acceptance_rate": rate})["choice"]
        for rate in (0.01, 0.9)
    )
    assert poor["speculative_tokens"] == 0 and good["speculative_tokens"] >= 2


def test_a_split_fleet_can_be_given_back_as_pools(plan):
    planned = plan("fleet", **LIGHT, serving={"tp": 1, "prefill": {"tp": 1}})
    reading, decoding = planned["pools"]
    assert (reading["phase"], decoding["phase"]) == ("prefill", "decode")
    pool = {"gpu": "l40s", "replicas": decoding["replicas"], "prefill": {"replicas": reading["replicas"]}}
    given = plan("replay", **LIGHT, pools=[pool])
    assert (given["replay"], given["usd_per_hour"]) == (planned["replay"], planned["usd_per_hour"])


@pytest.mark.slow
def test_a_fleet_takes_dp_with_wide_experts(plan):
    answer = plan("fleet", **DEEPSEEK, serving={"tp": 1, "dp": [8, 16]})
    (pool,) = answer["pools"]
    assert pool["dp"] == pool["ep"] == pool["gpus_per_replica"] >= 8
    assert answer["slo_attainment"] >= 0.95


@pytest.mark.parametrize(
    ("serving", "field"),
    [
        ({"prefill": 3}, "serving.prefill"),
        ({"prefill": {"tq": 2}}, "serving.prefill.tq"),
        ({"prefill": {"gpu": "b200"}}, "serving.prefill.gpu"),
        ({"dp": 0}, "serving.dp"),
    ],
)
def test_a_bad_layout_names_its_field(refusal, serving, field):
    assert refusal("fleet", **LIGHT, serving=serving).field == field
