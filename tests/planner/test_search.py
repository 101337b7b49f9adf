import shlex

import numpy as np
import pytest

import gpucast
from gpucast_planner.plans.search import pareto_front
from gpucast_planner.spec.slo import rounded_up

JOB = {
    "gpus": [8, 64],
    "seq_len": 4096,
    "global_batch": 64,
    "train_tokens": 1e10,
    "micro_batch": [1, 2],
    "pp": [1, 2],
}


def test_the_choice_is_the_cheapest_within_the_slo_and_is_what_predict_says(plan):
    answer = plan("search", serving=None)
    choice = answer["choice"]
    predicted = gpucast.predict(choice["query"])
    for name in ("ttft_ms", "tpot_ms", "output_tokens_per_s", "usd_per_million_tokens"):
        assert choice[name] == pytest.approx(predicted[name]["value"])
    assert choice["tpot_ms"] < 50
    assert choice["usd_per_million_tokens"] == min(
        row["usd_per_million_tokens"] for row in answer["front"] if row["meets_slo"]
    )
    assert len({(row["gpu"], row["tp"]) for row in answer["front"]}) > 2
    words = shlex.split(choice["command"])
    assert words[:3] == ["vllm", "serve", "meta-llama/Llama-3.1-8B"]
    assert f"--max-num-seqs={choice['batch']}" in words


@pytest.mark.parametrize("seed", range(5))
def test_the_front_is_what_nothing_beats(seed):
    random = np.random.default_rng(seed)
    latency, cost, allowed = (
        random.random(200),
        random.integers(1, 50, 200).astype(float),
        random.random(200) < 0.8,
    )
    unbeaten = [
        at
        for at in range(200)
        if allowed[at] and not (allowed & (latency < latency[at]) & (cost <= cost[at])).any()
    ]
    assert sorted(pareto_front(latency, cost, allowed)) == unbeaten


def test_training_takes_more_gpus_only_for_a_deadline(plan, refusal):
    def search(**more):
        return plan("search", prices={"h100-sxm": 3}, training=JOB | more)["choice"]

    cheapest, fastest = search(), search(goal="fastest")
    assert (cheapest["gpus"], fastest["gpus"]) == (8, 64)
    assert search(deadline_days=0.9 * cheapest["days"])["gpus"] == 64
    predicted = gpucast.predict(fastest["query"])
    assert predicted["fits"]
    assert predicted["runtime_ms"]["value"] == fastest["step_ms"]
    error = refusal("search", prices={"h100-sxm": 3}, training=JOB | {"deadline_days": 0.01})
    assert error.field == "training.deadline_days"
    assert f"takes {rounded_up(fastest['days'], 3)} days" in error.message


def test_training_that_cannot_fit_says_what_it_needs(refusal):
    error = refusal(
        "search", model="meta-llama/Llama-3.1-405B", prices={"l40s": 1}, training=JOB | {"gpus": 8}
    )
    assert "The most frugal needs" in error.message


def test_a_search_stays_within_the_power_budget(plan, refusal):
    # At the wall an L40S takes 588 W, and an H100 1,176 W.
    front = plan("search", serving={"tp": [1, 2]}, power_budget_w=700)["front"]
    assert {(row["gpu"], row["gpus_per_replica"]) for row in front} == {("l40s", 1)}
    assert "takes 588 W" in refusal("search", power_budget_w=500).message
    training = {"prices": {"h100-sxm": 3}, "training": JOB | {"goal": "fastest"}}
    assert plan("search", **training, power_budget_w=8 * 1176)["choice"]["gpus"] == 8
    assert refusal("search", **training, power_budget_w=9000).field == "power_budget_w"
