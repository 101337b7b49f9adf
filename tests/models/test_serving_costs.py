"""What formats, links and wide layouts do to a step's cost."""

import pytest

import gpucast

DEEPSEEK = {"model": "deepseek-ai/DeepSeek-V3", "input_tokens": 1000, "output_tokens": 1000}
DENSE = {"model": "Qwen/Qwen3-8B", "gpu": "l40s", "input_tokens": 8000, "output_tokens": 100}


def answer(query, **changes):
    return gpucast.predict({"op": "llm_inference", **query, **changes})


def width(estimate):
    return estimate["high"] / estimate["low"]


def test_four_bit_weights_speed_up_decoding_but_not_a_prompt():
    plain, packed = (answer(DENSE, dtype=dtype) for dtype in ("bf16", "int4"))
    assert packed["tpot_ms"]["value"] < 0.6 * plain["tpot_ms"]["value"]
    assert packed["ttft_ms"]["value"] > 0.93 * plain["ttft_ms"]["value"]


def test_wide_experts_are_faster_balanced_and_in_one_rack():
    wide = DEEPSEEK | {"gpu": "gb200", "dp": 32, "ep": 32, "concurrency": 4096}
    rack, balanced, nodes = (
        answer(wide, **changes)["tpot_ms"]["value"]
        for changes in ({}, {"balanced_experts": True}, {"gpus_per_node": 4})
    )
    assert balanced < rack < nodes
    assert 4096 / 32 / rack * 1000 > 1000, "tokens a second for each GPU"


def test_a_sum_across_nodes_waits_for_the_network():
    parts = answer(DEEPSEEK, gpu="h100-sxm", tp=16)["time_breakdown_ms"]
    assert parts["communication"] / 1000 > 2 * 61 * 0.02


def test_the_doubt_of_a_prefix_cache_grows_with_its_hits():
    none, few, most = (answer(DENSE, gpu="h100-sxm", prefix_cache_hit_rate=rate) for rate in (0, 0.01, 0.9))
    assert width(few["tpot_ms"]) == pytest.approx(width(none["tpot_ms"]), rel=0.02)
    assert width(most["tpot_ms"]) > 1.2 * width(none["tpot_ms"])
    assert (few["basis"], most["basis"]["runtime"]) == (none["basis"], "extrapolated")


def test_four_bit_activations_are_unpacked_where_the_gpu_lacks_them():
    narrow, wide = (answer(DENSE, gpu="mi355x", dtype=dtype) for dtype in ("mxfp4_fp4", "fp8"))
    assert narrow["ttft_ms"]["value"] < wide["ttft_ms"]["value"]
    assert "unpack" in " ".join(answer(DENSE, gpu="mi300x", dtype="mxfp4_fp4")["warnings"])
