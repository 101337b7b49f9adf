"""Benchmarks' results. Each has the layout that its tool writes, and the figures of one made-up run."""

import json
import math

import pytest

from gpucast_data.readers.measurements import read_measured
from gpucast_data.schema.errors import InputError
from gpucast_models.workloads.registry import MEASURED_OPS

MODEL = "Qwen/Qwen3-8B"
QUERY = {"op": "llm_inference", "model": MODEL, "gpu": "h100-sxm", "input_tokens": 1000, "output_tokens": 201}
LOAD = {"concurrency": 8, "requests_per_client": 5, "equal_lengths": True}
READINGS = {"ttft_ms": 100, "tpot_ms": 10, "output_tokens_per_s": 760}
FLAT = {
    "max_concurrency": 8,
    "completed": 40,
    "total_input_tokens": 40_000,
    "total_output_tokens": 8_040,
    "request_throughput": 3.8,
    "output_throughput": 760.0,
    "mean_ttft_ms": 100.0,
    "median_ttft_ms": 60.0,
    "mean_tpot_ms": 10.0,
    "mean_itl_ms": 20.0,
}
VLLM = FLAT | {
    "backend": "openai",
    "model_id": MODEL,
    "request_rate": "inf",
    "num_prompts": 40,
    "label": None,
}
SERVER = {"model_path": MODEL, "dp_size": 1, "dtype": "auto", "kv_cache_dtype": "auto", "quantization": None}
SGLANG = FLAT | {
    "backend": "vllm",
    "request_rate": math.inf,
    "mean_e2e_latency_ms": 2100,
    "server_info": SERVER,
}
NVIDIA = {
    "request_throughput": {"unit": "requests/sec", "avg": 3.8},
    "request_count": {"unit": "count", "avg": 40},
    "time_to_first_token": {"unit": "ms", "avg": 100, "p50": 60},
    "inter_token_latency": {"unit": "ms", "avg": 10},
    "output_token_throughput": {"unit": "tokens/sec", "avg": 760},
    "input_sequence_length": {"unit": "tokens", "avg": 1000, "min": 999, "max": 1001},
    "output_sequence_length": {"unit": "tokens", "avg": 201, "min": 201, "max": 201},
}
PHASES = [
    {"kind": "warmup", "concurrency": 1},
    {"kind": "profiling", "type": "concurrency", "concurrency": 8},
]
AIPERF = NVIDIA | {"input_config": {"models": {"items": [{"name": MODEL}]}, "phases": PHASES}}
MEANS = {
    "prompt_token_count": 1000,
    "output_token_count": 201,
    "time_to_first_token_ms": 100,
    "inter_token_latency_ms": 10,
    "time_per_output_token_ms": 10.45,
    "output_tokens_per_second": 760,
    "requests_per_second": 3.8,
}
METRICS = {name: {"successful": {"mean": mean, "median": 1}} for name, mean in MEANS.items()}
STREAMS = {"type_": "concurrent", "streams": 8}
TIMES = {"time_to_first_token": 0.1, "time_per_output_token": 0.01, "inter_token_latency": 0.02}
INFERENCE_PERF = {
    "load_summary": {"count": 40, "requested_rate": 40.0, "concurrency": 8},
    "successes": {
        "count": 40,
        "latency": {name: {"mean": seconds} for name, seconds in TIMES.items()},
        "throughput": {"output_tokens_per_sec": 760, "requests_per_sec": 3.8},
        "prompt_tokens": {"total": 40_000, "cached": 0, "mean": 1000},
        "output_len": {"mean": 201},
    },
    "failures": {"count": 0},
}


def guidellm(strategy=STREAMS, **totals):
    metrics = METRICS | {"request_totals": {"successful": 40, "errored": 0, "incomplete": 0} | totals}
    return {"config": {"strategy": strategy, "backend": {"model": MODEL}}, "metrics": metrics}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "config.yaml").write_text(f"server: {{type: vllm, model_name: {MODEL}}}")

    def read(result, name="result.json", **given):
        (tmp_path / name).write_text(result if isinstance(result, str) else json.dumps(result, indent=2))
        measured = read_measured([tmp_path / name], {"gpu": "h100-sxm"} | given, MEASURED_OPS)
        return (*measured.runs, " ".join(measured.warnings))

    return read


@pytest.mark.parametrize(
    "result",
    [
        VLLM,
        VLLM | {"burstiness": math.inf, "num_prompts": "40"},
        SGLANG,
        AIPERF,
        NVIDIA | {"input_config": {"endpoint": {"model_names": [MODEL]}, "loadgen": {"concurrency": 8}}},
        NVIDIA
        | {"input_config": {"model_names": [MODEL], "perf_analyzer": {"stimulus": {"concurrency": 8}}}},
        NVIDIA | {"input_config": {"model": [MODEL], "concurrency": 8, "request_rate": None}},
        {"benchmarks": [guidellm()]},
        {
            "benchmarks": [
                {"args": {"strategy": STREAMS}, "worker": {"backend_model": MODEL}, "metrics": METRICS}
                | {"request_totals": {"successful": 40}}
            ]
        },
        INFERENCE_PERF,
    ],
)
def test_every_tool_gives_the_same_run(read, result):
    run, warnings = read(result)
    assert (run.query, run.readings, warnings) == (QUERY | LOAD, READINGS, "")


@pytest.mark.parametrize(
    "result",
    [
        VLLM | {"max_concurrency": None, "request_rate": 4.0},
        SGLANG | {"max_concurrency": 64, "request_rate": 4.0},
        NVIDIA | {"input_config": {"model": [MODEL], "phases": [{"type": "poisson", "rate": 4.0}]}},
        {"benchmarks": [guidellm({"type_": "constant", "rate": 4.0, "max_concurrency": 512})]},
        INFERENCE_PERF | {"load_summary": {"requested_rate": 4.0}},
    ],
)
def test_a_run_at_a_rate_is_said_to_be_taken_as_a_closed_loop(read, result):
    run, warnings = read(result)
    assert (run.query["concurrency"], run.readings) == (9, {"ttft_ms": 100, "tpot_ms": 10})
    assert "4 requests a second, and is taken as the closed loop of 9" in warnings


@pytest.mark.parametrize("change", [{"mean_ttft_ms": 5000}, {"burstiness": 0.1}])
def test_the_ttft_of_a_growing_queue_or_of_bursts_is_left_out(read, change):
    run, warnings = read(VLLM | {"max_concurrency": None, "request_rate": 4.0} | change)
    assert (run.readings, "TTFT is left out" in warnings) == ({"tpot_ms": 10}, True)


def test_a_result_that_gives_no_load_gets_that_of_littles_law(read):
    run, warnings = read(NVIDIA, model=MODEL)
    assert (run.query["concurrency"], "It gives no load" in warnings) == (8, True)


@pytest.mark.parametrize(
    "change", [{"mean_ttft_ms": None, "mean_tpot_ms": None}, {"mean_ttft_ms": 2100, "mean_tpot_ms": 1e-6}]
)
def test_with_only_medians_or_no_streaming_the_mean_latency_is_used(read, change):
    run, warnings = read(SGLANG | change)
    assert (run.readings, "mean latency" in warnings) == (
        {"runtime_ms": 2100, "output_tokens_per_s": 760},
        True,
    )


@pytest.mark.parametrize(
    ("result", "equal"),
    [
        (VLLM | {"total_output_tokens": 8_033}, False),
        (VLLM | {"random_range_ratio": 0.5}, False),
        (VLLM | {"input_lens": [500, 1500] * 20, "output_lens": [201] * 40}, False),
        (VLLM | {"input_lens": [999, 1001] * 20, "output_lens": [201] * 40}, True),
        (SGLANG | {"dataset_name": "random", "random_range_ratio": 0.0}, False),
        (SGLANG | {"dataset_name": "random", "random_range_ratio": 1.0}, True),
        (SGLANG | {"dataset_name": "sharegpt"}, False),
    ],
)
def test_lengths_are_equal_unless_the_result_shows_otherwise(read, result, equal):
    assert read(result)[0].query["equal_lengths"] is equal


@pytest.mark.parametrize(
    "result",
    [
        VLLM | {"spec_decode_acceptance_length": 1.875, "spec_decode_acceptance_rate": 87.5 / 3},
        SGLANG | {"accept_length": 1.875, "server_info": SERVER | {"speculative_num_steps": 3}},
    ],
)
def test_speculation_is_used(read, result):
    run, warnings = read(result)
    assert (run.query, warnings) == (QUERY | LOAD | {"speculative_tokens": 3, "acceptance_rate": 0.5}, "")


@pytest.mark.parametrize(
    ("metadata", "fields"),
    [
        ({"tensor-parallel-size": "2", "dtype": "auto"}, {"tp": 2}),
        ({"model_id": "chat", "model": MODEL, "framework": "vLLM"}, {"backend": "vllm"}),
        (
            {"TP_SIZE": "4", "max_num_seqs": "8", "quantization": "fp8"},
            {"tp": 4, "max_batch": 8, "dtype": "fp8"},
        ),
        ({"--kv-cache-dtype": "fp8_e5m2", "dtype": "bfloat16"}, {"kv_dtype": "fp8"}),
        ({"quantization": "awq_marlin", "engine": "TensorRT-LLM"}, {"dtype": "int4", "backend": "trtllm"}),
        (
            {"tp": 2, "enable_expert_parallel": True, "gpu_type": "H100 SXM"},
            {"tp": 2, "ep": 2, "gpu": "H100 SXM"},
        ),
    ],
)
def test_metadata_is_read_under_the_engines_names(read, metadata, fields):
    run, warnings = read(VLLM | metadata)
    assert (run.query, warnings) == (QUERY | LOAD | fields, "")


WIDE = SERVER | {"tp_size": 8, "dp_size": 4, "ep_size": 8, "enable_dp_attention": True}


@pytest.mark.parametrize(
    ("result", "fields"),
    [
        (
            VLLM | {"data_parallel_size": "4", "tp": "2", "enable_expert_parallel": "true"},
            {"tp": 2, "dp": 4, "ep": 8},
        ),
        (VLLM | {"tp_size": "8", "enable_attention_dp": "true"}, {"tp": 1, "dp": 8}),
        (
            VLLM | {"replicas": "3", "prefill": "replicas=2,tp=4"},
            {"replicas": 3, "prefill": "replicas=2,tp=4"},
        ),
        (SGLANG | {"server_info": SERVER | {"tp_size": 2, "dp_size": 4}}, {"tp": 2, "replicas": 4}),
        (
            SGLANG | {"server_info": WIDE | {"max_running_requests": 256}},
            {"tp": 2, "dp": 4, "ep": 8, "max_batch": 64},
        ),
        (
            SGLANG | {"server_info": {"prefill": [SERVER | {"tp_size": 4}] * 3, "decode": [WIDE] * 2}},
            {"tp": 2, "dp": 4, "ep": 8, "replicas": 2, "prefill": {"tp": 4, "replicas": 3}},
        ),
    ],
)
def test_ranks_replicas_and_pools_are_read_as_each_engine_means_them(read, result, fields):
    run, warnings = read(result)
    assert (run.query, warnings) == (QUERY | LOAD | fields, "")


def test_the_results_own_settings_win_and_what_is_not_used_is_named(read):
    metadata = {"tp": "4", "gpu": "l40s", "enforce_eager": True, "device": "cuda"}
    run, warnings = read(VLLM | metadata, tp=2, kv_dtype="fp8", model="Qwen/Qwen3-32B")
    assert run.query == QUERY | LOAD | {"tp": 4, "gpu": "l40s", "kv_dtype": "fp8"}
    for words in ("of --tp", "of --gpu", "of --llm", "enforce_eager=True", "device=cuda"):
        assert words in warnings
    run, warnings = read(VLLM | {"model_id": "chat", "backend": "vllm"}, model=MODEL, backend="sglang")
    assert (run.query, warnings) == (QUERY | LOAD | {"backend": "sglang"}, "")


def test_a_sweep_loses_only_its_failed_runs(read):
    sweep = [guidellm({"type_": "synchronous"}), guidellm(incomplete=500), guidellm(incomplete=8, errored=1)]
    alone, timed, warnings = read({"benchmarks": sweep})
    assert (alone.query["concurrency"], "output_tokens_per_s" in timed.readings) == (1, False)
    assert "run 2: It was left out. Only 40 of its 540" in warnings
    assert "run 3: Only 40 of its 41" in warnings


def test_appended_results_with_no_limit(read):
    results = [VLLM, VLLM | {"max_concurrency": None}]
    _, at_once, _ = read("\r\n\r\n".join(map(json.dumps, results)))
    assert (at_once.query["concurrency"], at_once.query["requests_per_client"]) == (40, 1)
    assert at_once.place.endswith("line 3")


@pytest.mark.parametrize(
    ("result", "given", "field"),
    [
        (VLLM, {"gpu": None}, "gpu"),
        (NVIDIA, {}, "model"),
        (VLLM | {"model_id": "/models/absent"}, {}, "model"),
        (VLLM | {"completed": 0}, {}, "completed"),
        (VLLM | {"failed": 30}, {}, "failed"),
        (VLLM | {"num_prompts": 100}, {}, "failed"),
        (SGLANG | {"backend": "sglang"}, {"name": "sglang_0513_100_1000_201.jsonl"}, "failed"),
        (SGLANG | {"output_lens": [201] * 40 + [0] * 9}, {}, "failed"),
        (AIPERF | {"error_request_count": {"avg": 9}}, {}, "failed"),
        (AIPERF | {"was_cancelled": True}, {}, "completed"),
        ({"benchmarks": [guidellm(errored=9)]}, {}, "failed"),
        (INFERENCE_PERF | {"failures": {"count": 9}}, {}, "failed"),
        (VLLM | {"mean_tpot_ms": "fast"}, {}, "mean_tpot_ms"),
        (VLLM | {"mean_ttft_ms": None}, {}, "file"),
        (VLLM | {"ramp_up_strategy": "linear"}, {}, "file"),
        (VLLM | {"tp": "four"}, {}, "tp"),
        (VLLM | {"tp": "4", "tp_size": "2"}, {}, "tp"),
        (VLLM | {"tp_size": "8", "attn_dp_size": "3"}, {}, "tp"),
        (SGLANG | {"server_info": {"decode": [SERVER]}}, {}, "file"),
        (SGLANG | {"server_info": {"prefill": [SERVER], "decode": [SERVER, {"tp_size": 2}]}}, {}, "file"),
        ("[1]", {}, "query"),
        ("", {}, "file"),
    ],
)
def test_a_bad_result_names_its_file_and_field(read, result, given, field):
    with pytest.raises(InputError, match=given.get("name", "result.json")) as refusal:
        read(result, **given)
    assert refusal.value.field == field


def damaged(value):
    """Each copy of ``value`` with one of its parts replaced."""
    yield from (None, "text", [], [[]], {}, 0, 1, -1, 1e-300, math.nan, math.inf, True)
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in damaged(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:-1], other] for other in damaged(value[-1]))


@pytest.mark.parametrize("result", [VLLM, SGLANG, AIPERF, {"benchmarks": [guidellm()]}, INFERENCE_PERF])
def test_a_damaged_result_is_read_or_refused_in_words(read, result):
    for copy in damaged(result):
        try:
            *runs, _ = read(json.dumps(copy))
        except InputError:
            continue
        assert all(0 < value < math.inf for run in runs for value in run.readings.values())
