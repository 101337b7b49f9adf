import json
import random

import jsonschema
import numpy as np
import pytest

import gpucast
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.json_schema import schema_of
from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.spec import LLM_INFERENCE

GIB = 2**30
QUERY = {
    "op": "llm_inference",
    "model": "meta-llama/Llama-3.1-8B",
    "gpu": "h100-sxm",
    "input_tokens": 1000,
    "output_tokens": 200,
    "concurrency": 16,
}
LARGE = "meta-llama/Llama-3.1-70B"
EXPERTS = "Qwen/Qwen3-30B-A3B"
UNMEASURED = [
    {"speculative_tokens": 3, "acceptance_rate": 0.7},
    {"speculative_tokens": 2, "acceptance_rate": 0.7, "draft_model": "meta-llama/Llama-3.2-1B"},
    {"offload_weights_gib": 4},
    {"offload_cache": True},
    {"prefix_cache_hit_rate": 1},
    {"ffn_gpus": 2},
    {"ffn_gpus": 4, "ep": 4, "model": EXPERTS, "speculative_tokens": 1, "acceptance_rate": 1},
    {"tp": 2, "gpus_per_node": 1},
    {"pp": 2, "gpus_per_node": 1},
    {"gpu": "a100-sxm-80gb", "dtype": "fp8"},
]
OTHERS = [
    {},
    {"batching": "static"},
    {"output_tokens": 1, "input_tokens": 1},
    {"output_tokens": 2**24, "input_tokens": 2**24, "concurrency": 2**20},
    {"model": EXPERTS, "tp": 2, "ep": 2, "pp": 2, "backend": "sglang", "equal_lengths": True},
    {"model": "deepseek-ai/DeepSeek-V3.2", "gpu": "b200-sxm", "tp": 8},
    {"model": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"},
    {"gpu": "t4", "dtype": "int4"},
    {"power_limit_w": 300},
    {"sm_clock_mhz": 900, "usd_per_gpu_hour": 0},
    {"concurrency": 600, "requests_per_client": 2.5},
    {"concurrency": 3, "replicas": 8, "dp": 2},
    {"concurrency": 1, "rate_rps": 10**6, "output_tokens": 1},
    {"concurrency": 1, "rate_rps": 1, "model": LARGE},
    {"concurrency": 1, "rate_rps": 2, "length_cv": 5, "input_tokens": 20_000, "backend": "trtllm"},
    {"turns": 3, "samples": 2, "system_prompt_tokens": 900, "system_prompts": 5, "backend": "sglang"},
    {
        "model": EXPERTS,
        "dp": 2,
        "ep": 2,
        "prefill": {"gpu": "l4"},
        "prefix_cache_hit_rate": 0.5,
        "samples": 2,
    },
]


def ask(**changes):
    return gpucast.predict(QUERY | changes)


def value(name, **changes):
    return ask(**changes)[name]["value"]


@pytest.mark.parametrize("changes", [*OTHERS, *UNMEASURED], ids=str)
def test_an_answer_is_whole_and_physical(changes):
    answer = json.loads(json.dumps(ask(**changes), allow_nan=False))

    jsonschema.validate(answer, schema_of(LLM_INFERENCE.answer))
    assert answer.keys() == LLM_INFERENCE.answer.__annotations__.keys()
    for estimate in (each for each in answer.values() if isinstance(each, dict) and "low" in each):
        assert 0 <= estimate["low"] <= estimate["value"] <= estimate["high"]
    runtime_ms = answer["runtime_ms"]["value"]
    later_ms = ((QUERY | changes)["output_tokens"] - 1) * answer["tpot_ms"]["value"]
    # TPOT is a mean over requests, so where lengths differ, long outputs weigh less in it than in runtime_ms.
    if "length_cv" not in changes:
        assert runtime_ms == pytest.approx(answer["ttft_ms"]["value"] + later_ms, rel=0.005)
    assert runtime_ms == pytest.approx(sum(answer["time_breakdown_ms"].values()))
    assert answer["speed_of_light_ms"] <= answer["runtime_ms"]["low"]
    assert answer["memory_bytes"]["value"] == sum(answer["memory_breakdown"].values())


def test_throughput_cost_and_energy_follow_from_latency():
    answer = ask(tp=2, usd_per_gpu_hour=3.6)

    rate = answer["output_tokens_per_s"]["value"]
    assert rate == pytest.approx(16 * 200 * 1000 / answer["runtime_ms"]["value"])
    assert answer["usd_per_million_tokens"]["value"] == pytest.approx(2 * 0.001 * 1e6 / rate)
    assert answer["joules_per_token"]["value"] == pytest.approx(2 * answer["power_w"]["value"] / rate)
    assert ask()["price"]["date"]


def test_one_request_is_bound_by_reading_the_weights():
    answer = ask(concurrency=1, input_tokens=16, output_tokens=1000)

    streaming_ms = 15.01e9 / 3.35e9
    assert answer["bound"] == "memory"
    assert answer["speed_of_light_ms"] == pytest.approx(1000 * streaming_ms, rel=0.02)
    assert streaming_ms < answer["tpot_ms"]["low"] < answer["tpot_ms"]["value"] < 2 * streaming_ms
    assert answer["flops"] == pytest.approx(1015 * 15.01e9, rel=0.03)


def test_more_load_or_length_is_never_faster():
    rng = random.Random(0)
    for _ in range(40):
        query = {
            "model": rng.choice([QUERY["model"], EXPERTS, "google/gemma-3-12b-it"]),
            "tp": rng.choice([2, 4]),
            "batching": rng.choice(["continuous", "static"]),
            "input_tokens": int(2 ** rng.uniform(2, 12)),
            "output_tokens": int(2 ** rng.uniform(6, 11)),
            "concurrency": int(2 ** rng.uniform(0, 5)),
        }
        for field in ("concurrency", "input_tokens"):
            less, more = ask(**query), ask(**query | {field: int(query[field] * rng.choice([1.1, 2])) + 1})
            for name in ("ttft_ms", "tpot_ms"):
                assert more[name]["value"] >= less[name]["value"], (query, field, name)
            gain = more["output_tokens_per_s"]["value"] - less["output_tokens_per_s"]["value"]
            assert (gain > 0) == (field == "concurrency"), (query, field)


def test_the_cache_is_as_in_vllms_log():
    answer = ask(model="Qwen/Qwen2.5-7B-Instruct", gpu_memory_utilization=0.95, input_tokens=7992)

    assert answer["kv_bytes_per_token"] == 28 * 2 * 4 * 128 * 2
    assert answer["kv_cache_tokens"] == pytest.approx(1_096_000, rel=0.01)
    assert answer["max_concurrency"] == answer["kv_cache_tokens"] // 8192
    assert ask(kv_dtype="fp8")["kv_cache_tokens"] // 2 == ask()["kv_cache_tokens"]


def test_requests_beyond_the_cache_queue():
    held = ask(input_tokens=30_000)["max_concurrency"]
    full, over = (ask(input_tokens=30_000, concurrency=count) for count in (held, 3 * held))

    assert (over["fits"], over["running_requests"]) == (True, held)
    assert over["output_tokens_per_s"]["value"] == pytest.approx(
        full["output_tokens_per_s"]["value"], rel=0.05
    )
    assert over["ttft_ms"]["value"] > 1.5 * full["runtime_ms"]["value"]
    assert any("requests queue, as the KV cache holds" in warning for warning in over["warnings"])
    assert ask(max_batch=4)["running_requests"] == 4


@pytest.mark.parametrize(
    ("changes", "part", "smallest"),
    [
        ({"model": LARGE, "gpu": "l40s"}, "weights", {"tp": 4}),
        ({"model": LARGE, "tp": 2}, "activations", {"gpu_memory_utilization": 0.88}),
        (
            {"gpu": "l4", "input_tokens": 50_000, "gpu_memory_utilization": None},
            "kv_cache",
            {"kv_dtype": "fp8"},
        ),
        ({"model": "meta-llama/Llama-3.1-405B"}, "weights", {"tp": 8, "pp": 2}),
        ({"offload_weights_gib": 10, "host_memory_gib": 8}, "host_memory", {"host_memory_gib": 10}),
    ],
)
def test_an_overflow_is_named_with_changes_that_fit(changes, part, smallest):
    changes = {"gpu_memory_utilization": 0.85} | changes
    answer = ask(**changes)

    assert (answer["fits"], answer["max_concurrency"], answer["overflow"]["part"]) == (False, 0, part)
    assert answer["overflow"]["changes"][0] == pytest.approx(smallest, abs=0.011)
    assert "does not fit" in answer["warnings"][0]
    assert all(ask(**changes | change)["fits"] for change in answer["overflow"]["changes"])


@pytest.mark.parametrize("changes", UNMEASURED, ids=str)
def test_what_nobody_measured_says_so(changes):
    plain, answer = ask(), ask(**changes)

    assert (plain["basis"]["runtime"], answer["basis"]["runtime"]) == ("measured_gpu", "extrapolated")
    assert answer["tpot_ms"]["high"] / answer["tpot_ms"]["value"] > 1.6


@pytest.mark.parametrize(
    ("changes", "basis"),
    [({"dtype": "fp16"}, "measured_gpu"), ({"dtype": "int4"}, "transferred"), ({"gpu": "l4"}, "transferred")],
)
def test_borrowed_kernels_are_named(changes, basis):
    assert ask(**changes)["basis"]["runtime"] == basis


def test_offloaded_weights_cross_the_link_in_every_step():
    plain, answer = ask(concurrency=1), ask(concurrency=1, offload_weights_gib=4, host_gb_s=20)

    assert plain["weights_bytes"] - answer["weights_bytes"] == 4 * GIB
    assert answer["tpot_ms"]["value"] - plain["tpot_ms"]["value"] == pytest.approx(4 * GIB / 20e6, rel=0.01)


def test_an_offloaded_cache_is_read_at_the_hosts_rate():
    lone = {"concurrency": 1, "input_tokens": 100_000}
    answer = ask(**lone, offload_cache=True, host_memory_gib=64, host_memory_gb_s=100)

    assert answer["kv_cache_tokens"] == 64 * GIB // 131_072
    assert answer["tpot_ms"]["value"] == pytest.approx(100_100 * 131_072 / 100e6, rel=0.1)


def test_each_feature_moves_the_answer_its_own_way():
    drafting = {"concurrency": 1, "speculative_tokens": 3}
    never, often = (value("tpot_ms", **drafting, acceptance_rate=rate) for rate in (0, 0.5))
    assert often == pytest.approx(never / 1.875, rel=1e-6)
    assert often < value("tpot_ms", concurrency=1) < never

    long = {"input_tokens": 16_000}
    assert value("ttft_ms", **long, prefix_cache_hit_rate=0.9) < 0.3 * value("ttft_ms", **long)
    assert value("tpot_ms", tp=2, gpus_per_node=1, network_gbps=10) > 2 * value("tpot_ms", tp=2)
    assert value("tpot_ms", dtype="fp8") < value("tpot_ms")
    assert value("tpot_ms", concurrency=1, pp=2) > value("tpot_ms", concurrency=1)
    assert value("output_tokens_per_s", concurrency=256, pp=2) > value("output_tokens_per_s", concurrency=256)
    assert ask(model=EXPERTS, ffn_gpus=2)["kv_cache_tokens"] > 3 * ask(model=EXPERTS)["kv_cache_tokens"]
    assert value("power_w", power_limit_w=300) <= 300 < value("power_w")
    assert value("tpot_ms", power_limit_w=300) > value("tpot_ms")


def test_a_step_takes_arrays_and_agrees_with_the_answer():
    asked = LLM_INFERENCE.parse(QUERY | {"batching": "static"})
    deployment = Deployment(Predictor(load_bundle(SHIPPED)), asked.gpu, asked.workload)

    time_ms, power_w = deployment.step(np.array([[0], [100], [5000]]), np.arange(1, 600), 1100)

    assert time_ms.shape == power_w.shape == (3, 599)
    assert (np.diff(time_ms, axis=0) > 0).all()
    assert (np.diff(time_ms, axis=1) > 0).all()
    assert time_ms[0, 15] == pytest.approx(value("tpot_ms", batching="static"))
    assert deployment.step(100, 7, 1100).time_ms == pytest.approx(time_ms[1, 6])


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"tp": 3}, "tp"),
        ({"tp": 2, "ep": 2}, "ep"),
        ({"model": EXPERTS, "tp": 2, "ep": 4}, "ep"),
        ({"pp": 33}, "pp"),
        ({"pp": 2, "ffn_gpus": 1}, "pp"),
        ({"backend": "torch"}, "backend"),
        ({"gpu": "t4", "dtype": "bf16"}, "dtype"),
        ({"input_tokens": None}, "input_tokens"),
        ({"speculative_tokens": 2}, "acceptance_rate"),
        ({"acceptance_rate": 0.5}, "speculative_tokens"),
        ({"speculative_tokens": 2, "acceptance_rate": 0.5, "draft_model": "nothing"}, "draft_model"),
        ({"draft_model": 7}, "draft_model"),
        ({"power_limit_w": 10}, "power_limit_w"),
    ],
)
def test_a_bad_query_names_its_field(changes, field):
    with pytest.raises(InputError) as refusal:
        ask(**changes)

    assert refusal.value.field == field
