"""Plans choose only what starts, and print the command of their own engine."""

import json
import shlex

import pytest

import gpucast

LIGHT = {"rate_rps": 0.5, "input_tokens": 800, "output_tokens": 100}
CLASSIFIER = {
    "model_type": "llama",
    "architectures": ["LlamaForSequenceClassification"],
    "num_labels": 2,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "vocab_size": 16000,
}


@pytest.fixture
def command(plan):
    """A given pool's program and model, and its flags."""

    def printed(model="meta-llama/Llama-3.1-8B", gpu="h100-sxm", **serving):
        answer = plan(
            "replay", model=model, traffic=LIGHT, prices={gpu: 1}, serving=serving, pools=[{"gpu": gpu}]
        )
        if (text := answer["pools"][0]["command"]) is None:
            return None
        words = shlex.split(text)
        flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
        return [word for word in words if not word.startswith("--")], flags

    return printed


def test_a_search_passes_over_layouts_that_would_not_start(plan, refusal):
    search = {"model": "microsoft/phi-4", "prices": {"h100-sxm": 3}}

    assert {row["tp"] for row in plan("search", **search, serving=None)["front"]} == {1, 2}
    assert "nearest layout that vLLM takes has tp 2" in refusal("search", **search, serving={"tp": 8}).message


def test_slices_are_never_joined(plan):
    prices = {"h100-sxm-mig-1g.10gb": 0.1, "h100-sxm": 3}
    (pool,) = plan("fleet", traffic=LIGHT, prices=prices, serving=None)["pools"]

    assert (pool["gpu"], pool["gpus_per_replica"], pool["replicas"]) == ("h100-sxm", 1, 1)


@pytest.mark.parametrize("kind", ["search", "fleet"])
def test_a_gpu_too_old_is_left_out_or_has_no_command(plan, kind):
    def chosen(prices):
        answer = plan(kind, traffic=LIGHT, prices=prices)
        (row,) = answer.get("pools") or [answer["choice"]]
        assert any("compute capability 7.5" in warning for warning in answer["warnings"])
        return row["gpu"], row["command"] is None

    assert chosen({"v100-sxm-32gb": 0.01, "h100-sxm": 3}) == ("h100-sxm", False)
    assert chosen({"v100-sxm-32gb": 0.01}) == ("v100-sxm-32gb", True)


def test_a_command_names_the_full_id_or_the_folder(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CLASSIFIER))

    assert command("llama-3.1-8b")[0] == ["vllm", "serve", "meta-llama/Llama-3.1-8B"]
    assert command(str(tmp_path / "config.json"))[0][2] == str(tmp_path)
    assert command(dtype="int4")[0][2] == "INT4_CHECKPOINT"


def test_vllms_limits_are_ones_that_it_starts_with(command):
    assert command("google/gemma-3-12b-it", "b200-sxm")[1]["max-model-len"] == "131072"
    assert int(command(gpu="l4")[1]["max-model-len"]) < 40_000
    assert command("google/gemma-4-26B-A4B", "a100-sxm-80gb")[1]["max-num-batched-tokens"] == "2496"
    query = {"op": "llm_inference", "model": "Qwen/Qwen3.5-27B", "gpu": "h100-sxm"}
    held = gpucast.predict(query | {"input_tokens": 800, "output_tokens": 100})["max_concurrency"]
    assert held / 2 < int(command("Qwen/Qwen3.5-27B")[1]["max-num-seqs"]) <= held


def test_vllm_is_told_what_it_cannot_find_out(command):
    assert not {"gpu-memory-utilization", "trust-remote-code", "quantization"} & command()[1].keys()
    flags = command("moonshotai/Kimi-K2-Instruct", "h200-sxm", tp=8, pp=2, ep=8)[1]
    assert {"trust-remote-code", "enable-expert-parallel", "nnodes"} <= flags.keys()
    assert "quantization" not in flags


def test_each_engine_gets_its_own_command_and_share(command):
    serving = {"tp": 2, "dtype": "fp8", "gpu_memory_utilization": 0.8}

    words, flags = command(backend="sglang", **serving)
    assert words == ["sglang", "serve", "meta-llama/Llama-3.1-8B"]
    assert (flags["tp-size"], flags["quantization"]) == ("2", "fp8")
    # Its share leaves out the activations and the runtime, which take about 4 GiB.
    assert float(flags["mem-fraction-static"]) == pytest.approx(0.75, abs=0.01)

    words, flags = command(backend="trtllm", **serving)
    assert words == ["trtllm-serve", "FP8_CHECKPOINT"]
    assert (flags["tp_size"], flags["kv_cache_dtype"], flags["enable_chunked_prefill"]) == ("2", "fp8", "")
    assert float(flags["kv_cache_free_gpu_memory_fraction"]) == pytest.approx(55.1 / 68, abs=0.01)


@pytest.mark.parametrize(
    "serving",
    [
        {"offload_cache": True},
        {"backend": "trtllm", "offload_weights_gib": 2},
        {"backend": "sglang", "kv_dtype": "int8"},
    ],
    ids=str,
)
def test_there_is_no_command_where_the_engine_has_no_flag(command, serving):
    assert command(**serving) is None


def test_a_model_that_generates_nothing_is_planned_without_a_tpot(plan):
    choice = plan("search", model=CLASSIFIER, slo={"ttft_ms": 100, "tpot_ms": 0.01})["choice"]

    assert choice["tpot_ms"] is None
    assert choice["ttft_ms"] == pytest.approx(gpucast.predict(choice["query"])["ttft_ms"]["value"])
    assert plan("fleet", model=CLASSIFIER)["pools"][0]["replicas"] == 1
