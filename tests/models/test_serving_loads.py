"""A query's rate, replicas, prefill pool and shared prefixes, and the closed form beside the simulator."""

import random
from itertools import pairwise

import numpy as np
import pytest

import gpucast
from gpucast_data.schema.errors import InputError
from gpucast_models.loading import load_predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.serving import serve
from gpucast_models.workloads.llm_serving.simulated import SimulatedLoad
from gpucast_models.workloads.llm_serving.spec import LLM_INFERENCE

QUERY = {
    "op": "llm_inference",
    "model": "meta-llama/Llama-3.1-8B",
    "gpu": "h100-sxm",
    "input_tokens": 1000,
    "output_tokens": 200,
}
LONG = {"input_tokens": 2000, "output_tokens": 6000}


def ask(**changes):
    return gpucast.predict(QUERY | changes)


def served(**changes):
    asked = LLM_INFERENCE.parse(QUERY | changes)
    return serve(Deployment(load_predictor(None), asked.gpu, asked.workload), asked.workload)


def codes(answer):
    return {notice["code"] for notice in answer["notices"]}


def test_the_closed_form_agrees_with_the_simulator_while_the_cache_has_room():
    rng, errors = random.Random(0), []
    for _ in range(24):
        closed = served(
            **rng.choice([{}, {"tp": 2}, {"model": "Qwen/Qwen3-30B-A3B", "gpu": "h200-sxm"}]),
            backend=rng.choice(["vllm", "trtllm", "sglang"]),
            input_tokens=int(2 ** rng.uniform(7, 12)),
            output_tokens=int(2 ** rng.uniform(7, 10)),
            concurrency=int(2 ** rng.uniform(0, 6)),
            requests_per_client=rng.choice([None, 1, 10]),
            prefix_cache_hit_rate=rng.choice([0, 0, 0.7]),
        )
        assert closed.simulated is None
        simulated = SimulatedLoad(closed.deployment, closed.query, closed.screen.timed).run()
        names = ("tpot_ms", "output_tokens_per_s", "power_w", "ttft_ms")
        errors.append([abs(getattr(simulated, name) / getattr(closed, name) - 1) for name in names])
    assert (np.median(errors, axis=0) < (0.02, 0.02, 0.02, 0.1)).all()
    assert (np.max(errors, axis=0) < (0.1, 0.1, 0.1, 0.5)).all()


def test_a_paged_cache_runs_more_requests_than_it_holds_whole():
    held = ask(**LONG)["max_concurrency"]
    roomy, paged, full = (ask(**LONG, concurrency=round(held * times)) for times in (0.5, 1.3, 2))
    reserving = ask(**LONG, concurrency=round(held * 1.3), backend="trtllm")

    assert paged["ttft_ms"]["value"] < 2 * roomy["ttft_ms"]["value"] < reserving["ttft_ms"]["value"] / 20
    assert paged["preemptions_per_request"] == reserving["preemptions_per_request"] == 0
    assert full["preemptions_per_request"] > 0.1
    assert codes(full) >= {"requests_queue", "requests_preempted"}


def test_latency_rises_smoothly_as_the_simulator_takes_over():
    held = ask(**LONG)["max_concurrency"]
    loads = [served(**LONG, concurrency=count) for count in range(int(0.8 * held), int(1.2 * held), 2)]

    assert (loads[0].simulated, loads[-1].percentiles is None) == (None, False)
    for less, more in pairwise(loads):
        assert 1 < more.tpot_ms / less.tpot_ms < 1.05
        assert 0.98 < more.ttft_ms / less.ttft_ms < 1.08


def test_a_steady_state_is_the_default():
    steady, long_run, rush = (
        served(concurrency=64, requests_per_client=each).ttft_ms for each in (None, 10**6, 1)
    )
    assert steady == pytest.approx(long_run, rel=0.01)
    assert rush > 5 * steady


def test_a_rate_is_served_up_to_what_a_closed_loop_gets():
    capacity_rps = served(concurrency=2000).output_tokens_per_s / 200
    light, heavy, over = (ask(rate_rps=share * capacity_rps) for share in (0.01, 0.9, 1.2))

    assert [answer["overloaded"] for answer in (light, heavy, over)] == [False, False, True]
    assert (codes(light), "may_overload" in codes(heavy), "overloaded" in codes(over)) == (set(), True, True)
    assert heavy["output_tokens_per_s"]["value"] == pytest.approx(0.9 * capacity_rps * 200)
    assert over["output_tokens_per_s"]["value"] == pytest.approx(capacity_rps * 200, rel=0.04)
    assert light["percentiles"]["tpot_ms"]["p50"] == pytest.approx(ask()["tpot_ms"]["value"], rel=0.02)
    assert light["power_w"]["value"] < 0.7 * ask()["power_w"]["value"]
    assert heavy["ttft_ms"]["high"] > 10 * heavy["ttft_ms"]["value"]
    for name in ("ttft_ms", "tpot_ms"):
        assert list(heavy["percentiles"][name].values()) == sorted(heavy["percentiles"][name].values())
        assert light[name]["value"] < heavy[name]["value"] < over[name]["value"]
    assert ask(rate_rps=0.9 * capacity_rps) == heavy


def test_a_rate_waits_as_long_for_a_busy_engine_as_clients_do():
    closed = served(concurrency=32, input_tokens=200, output_tokens=1000)
    opened = served(rate_rps=closed.output_tokens_per_s / 1000, input_tokens=200, output_tokens=1000)
    # A client just misses a step, and a request that comes at random is half way through one.
    assert closed.ttft_ms - opened.ttft_ms == pytest.approx(closed.tpot_ms / 2, abs=closed.tpot_ms / 2)


@pytest.mark.parametrize("copies", [{"replicas": 4}, {"replicas": 2, "dp": 2}])
def test_replicas_share_the_load(copies):
    one, four = ask(concurrency=16), ask(concurrency=64, **copies)

    assert (four["gpus"], four["running_requests"]) == (4, 64)
    assert four["output_tokens_per_s"]["value"] == pytest.approx(4 * one["output_tokens_per_s"]["value"])
    for name in ("tpot_ms", "ttft_ms", "usd_per_million_tokens", "joules_per_token"):
        assert four[name] == pytest.approx(one[name])
    assert served(rate_rps=40, **copies).tpot_ms == pytest.approx(served(rate_rps=10).tpot_ms, rel=0.05)


def test_a_vast_deployment_is_replayed_in_part():
    few, many = (served(rate_rps=10 * n, replicas=n, prefill={"replicas": n // 2}) for n in (8, 8000))
    assert many.output_tokens_per_s == pytest.approx(1000 * few.output_tokens_per_s)
    assert (many.tpot_ms, many.power_w) == pytest.approx((few.tpot_ms, few.power_w), rel=0.03)


def test_a_prefill_pool_spares_decoding_and_is_paid_for():
    load = {"concurrency": 32, "input_tokens": 4000, "usd_per_gpu_hour": 3.6}
    together, split = ask(**load), ask(**load, prefill={"replicas": 2, "usd_per_gpu_hour": 7.2})

    assert split["gpus"] == 3
    assert split["tpot_ms"]["value"] < 0.7 * together["tpot_ms"]["value"]
    assert split["usd_per_million_tokens"]["value"] == pytest.approx(
        5000 / split["output_tokens_per_s"]["value"]
    )
    fast, slow = (served(input_tokens=4000, prefill={}, network_gbps=gbps).ttft_ms for gbps in (10**5, 10))
    assert slow - fast > 4000 * 131_072 * 8 / 10e6
    assert served(rate_rps=15, input_tokens=4000, replicas=4, prefill={}).overloaded


def test_a_prefill_pool_that_does_not_fit_is_named():
    answer = ask(model="meta-llama/Llama-3.1-70B", tp=4, prefill={"tp": 1})
    assert (answer["fits"], answer["overflow"]["part"]) == (False, "weights")
    assert answer["warnings"][0].startswith("For the prefill pool")


def test_a_shared_prefix_is_held_once():
    load = {"input_tokens": 20_000, "concurrency": 100}
    rated, stated = ask(**load, prefix_cache_hit_rate=0.95), ask(**load, system_prompt_tokens=19_000)

    assert ask(**load)["running_requests"] < 30
    assert rated["running_requests"] == stated["running_requests"] == 100
    assert stated["cached_share"] == pytest.approx(0.95, abs=0.01)
    assert stated["tpot_ms"]["value"] == pytest.approx(rated["tpot_ms"]["value"], rel=0.05)


def test_conversations_hit_the_cache_where_the_router_keeps_them():
    load = {"rate_rps": 8, "turns": 4, "turn_gap_s": 10, "replicas": 4}
    kept, spread = (served(**load, router=router) for router in ("prefix_aware", "round_robin"))

    # The prompts have 1,000, 2,200, 3,400 and 4,600 tokens, of which 1,000 are new.
    assert 0.9 < kept.cached_share / (1 - 4000 / 11_200) < 1.01
    assert spread.cached_share < 0.5 * kept.cached_share
    assert kept.ttft_ms < spread.ttft_ms


def test_samples_share_their_prompt():
    apart, sampled = (
        served(input_tokens=8000, concurrency=32),
        served(input_tokens=8000, concurrency=4, samples=8),
    )
    assert sampled.running == apart.running
    assert sampled.output_tokens_per_s > 2 * apart.output_tokens_per_s


def test_a_rare_request_is_as_fast_as_a_lone_client():
    assert served(rate_rps=1e-4).ttft_ms == pytest.approx(served(concurrency=1).ttft_ms, rel=0.05)


WIDE = {"model": "deepseek-ai/DeepSeek-V3", "dp": 64, "ep": 64}


@pytest.mark.parametrize("rate_rps", [4, 6, 8, 10, 12])
def test_a_wide_server_is_not_overloaded_far_below_its_capacity(rate_rps):
    assert not served(**WIDE, rate_rps=rate_rps).overloaded


def test_a_wide_server_past_its_capacity_is_answered():
    assert served(**WIDE, rate_rps=400).overloaded


def test_a_rate_has_no_opening_rush():
    with pytest.raises(InputError, match="goes with concurrency"):
        ask(rate_rps=5, requests_per_client=3)


def test_a_load_that_would_take_minutes_to_replay_is_refused():
    with pytest.raises(InputError) as refusal:
        ask(rate_rps=1000, turns=100, turn_gap_s=3600, input_tokens=10, output_tokens=10)
    assert refusal.value.code == "too_large"


def test_short_outputs_raise_the_mean_tpot_of_a_burst_but_not_its_runtime():
    burst = served(concurrency=500, requests_per_client=1, length_cv=1, backend="sglang")

    assert burst.tpot_ms > 1.2 * (burst.runtime_ms - burst.ttft_ms) / (QUERY["output_tokens"] - 1)


def test_a_rush_that_fits_one_step_waits_for_all_of_it():
    rush = served(concurrency=8, requests_per_client=1, equal_lengths=True).screen.timed

    assert rush.before_first[3] == pytest.approx(7 / 8)


def test_sglang_keeps_recurrent_states_in_32_bits_unless_the_config_names_a_format():
    def state_bytes(backend, **stated):
        sizes = {"hidden_size": 2048, "num_hidden_layers": 8, "vocab_size": 1024, "num_attention_heads": 16}
        model = {"model_type": "qwen3_next", "num_experts": 16, "num_experts_per_tok": 2, **sizes, **stated}
        return served(model=model, backend=backend).deployment.memory.request_bytes(1)

    assert state_bytes("sglang") == state_bytes("vllm", mamba_ssm_dtype="float32") > 1.9 * state_bytes("vllm")
    assert state_bytes("sglang", mamba_ssm_dtype="bfloat16") == state_bytes("vllm")
