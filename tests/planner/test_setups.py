"""In a ranking, each GPU gets the setup that carries an LLM's whole load."""

import random

import pytest

import gpucast

LARGE = {
    "op": "llm_inference",
    "model": "meta-llama/Llama-3.1-70B",
    "input_tokens": 1000,
    "output_tokens": 200,
}
SMALL = LARGE | {"model": "meta-llama/Llama-3.1-8B"}
TRAINING = {"op": "llm_training", "model": "Qwen/Qwen3-8B", "seq_len": 4096, "train_tokens": 1e10}
PRICES = {"b200-sxm": 6, "h200-sxm": 4, "h100-sxm": 3, "l40s": 1}


def ranked(workload, *gpus, **slo):
    return gpucast.rank(workload, gpus, objective="cost", prices=PRICES, slo=slo)


def predicted(workload, entry, **changes):
    own = {"gpu": entry["gpu"], "usd_per_gpu_hour": PRICES[entry["gpu"]]}
    return gpucast.predict(workload | own | entry["setup"]["layout"] | changes)


def test_one_b200_stands_beside_two_h200s_and_four_h100s(cli):
    flags = ("compare", LARGE["model"], "--concurrency", "32", "--prices", "b200=6, h200=4, h100=3")
    (entries,) = cli(*flags, "--json").json_lines
    assert [(it["label"], it["answer"]["gpus"]) for it in entries if it["label"] != "h100-sxm"] == [
        ("b200-sxm", 1),
        ("h200-sxm", 2),
    ]
    assert sorted(it["setup"]["usd_per_hour"] for it in entries) == [6, 8, 12]
    assert {it["answer"]["running_requests"] for it in entries} == {32}
    assert cli(*flags).out.startswith("Cheapest: 1 x b200-sxm: $6.00 an hour, or $4,380 a month;")


@pytest.mark.parametrize("seed", range(4))
def test_no_plain_layout_carries_the_load_for_less(seed):
    draw = random.Random(seed)
    workload = draw.choice([SMALL, LARGE]) | {"concurrency": draw.choice([8, 100, 700])}
    gpu, tpot_ms = draw.choice(["h100-sxm", "h200-sxm"]), draw.choice([25, 60, 1000])
    (entry,) = ranked(workload, gpu, tpot_ms=tpot_ms)["ranking"]

    def cost(answer):
        carries = answer["fits"] and answer["running_requests"] == workload["concurrency"]
        is_in_time = answer["tpot_ms"]["value"] <= tpot_ms
        return answer["usd_per_million_tokens"]["value"] if carries and is_in_time else float("inf")

    others = [
        predicted(workload, entry, tp=tp, replicas=count) for tp in (1, 2, 4, 8) for count in range(1, 7)
    ]
    assert cost(predicted(workload, entry)) <= min(1e9, *map(cost, others))


def test_a_setup_that_cannot_carry_the_load_never_wins_and_shows_no_price(cli):
    flags = ("--tp", "2", "--concurrency", "32", "--by", "cost", "--prices", "h100=0.01, h200=4", "--json")
    ((carrying, short),) = cli("compare", LARGE["model"], *flags).json_lines
    assert (carrying["label"], carrying["rank"], short["rank"]) == ("h200-sxm", 1, None)
    assert "of the 32 requests at once" in short["obstacle"]
    assert short["setup"] is short["answer"]["price"] is short["answer"]["usd_per_million_tokens"] is None


def test_a_latency_out_of_reach_or_a_small_node_drops_the_gpu():
    workload = LARGE | {"concurrency": 32}
    node = {"name": "pair", "gpu": "h100-sxm", "gpus": 2}
    answer = ranked(workload, "l40s", node, "h100-sxm", tpot_ms=22)
    assert [(it["name"], it["cause"]) for it in answer["dropped"]] == [("l40s", "load"), ("pair", "load")]
    assert "against a limit of 22" in answer["dropped"][0]["reason"]
    assert answer["ranking"][0]["gpus"] > 4


def test_input_and_output_prices_add_up_to_the_rent():
    workload = SMALL | {"concurrency": 64}
    (entry,) = ranked(workload, "h100-sxm")["ranking"]
    answer, setup = predicted(workload, entry), entry["setup"]
    each = {side: setup[f"usd_per_million_{side}_tokens"] for side in ("input", "output")}
    assert sum(
        usd * answer[f"{side}_tokens_per_s"]["value"] for side, usd in each.items()
    ) * 0.0036 == pytest.approx(3)
    # A busy GPU that only reads prompts sets the price of input.
    reading = predicted(workload, entry, output_tokens=1, concurrency=32)["input_tokens_per_s"]["value"]
    assert each["input"] == pytest.approx(3 / 0.0036 / reading, rel=0.25)


def test_a_rate_gets_the_fewest_replicas_that_hold_its_tail():
    workload = SMALL | {"rate_rps": 12}
    (entry,) = ranked(workload, "l40s", tpot_ms=45)["ranking"]
    fewer = predicted(workload, entry, replicas=entry["setup"]["layout"]["replicas"] - 1)
    assert (
        predicted(workload, entry)["percentiles"]["tpot_ms"]["p95"]
        <= 45
        < fewer["percentiles"]["tpot_ms"]["p95"]
    )
    assert entry["cost_usd"]["value"] == pytest.approx(entry["gpus"] / 3600 / 12)


def test_training_gets_the_gpus_for_its_deadline_with_its_days_and_dollars():
    (cheap,), (soon,) = (
        ranked(TRAINING, "h100-sxm", **slo)["ranking"] for slo in ({}, {"deadline_days": 0.5})
    )
    assert soon["setup"]["days"] <= 0.5 < cheap["setup"]["days"] and soon["gpus"] > cheap["gpus"]
    answer = predicted(TRAINING, soon)
    assert answer["fits"] and soon["setup"]["usd"] == pytest.approx(answer["budget"]["usd"]["value"])
    (late,) = ranked(TRAINING | {"gpus": 8}, "h100-sxm", deadline_days=0.5)["dropped"]
    assert late["cause"] == "load" and "deadline of 0.5" in late["reason"]


@pytest.mark.parametrize(
    ("workload", "slo", "field"),
    [
        (SMALL, {"deadline_days": 1}, "slo.deadline_days"),
        (SMALL, {"tpot_ms": "soon"}, "slo.tpot_ms"),
        (SMALL | {"concurrency": 0}, {}, "concurrency"),
        (TRAINING | {"train_tokens": None}, {"deadline_days": 1}, "train_tokens"),
        ({"op": "gemm", "m": 8, "n": 8, "k": 8}, {"ttft_ms": 5}, "slo.ttft_ms"),
    ],
)
def test_a_bad_goal_or_load_names_its_field(workload, slo, field):
    with pytest.raises(gpucast.InputError) as caught:
        ranked(workload, "h100-sxm", **slo)
    assert caught.value.field == field
