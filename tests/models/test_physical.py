"""What must hold for every answer of the shipped model, for every kind of kernel."""

import jsonschema
import pytest

import gpucast
from gpucast_data.gpus import catalogue
from gpucast_data.kernels import KERNELS
from gpucast_data.queries.parsing import parse_query
from gpucast_data.schema.answers import ESTIMATES, Answer
from gpucast_data.schema.json_schema import schema_of


def assert_physical(answer, cap_w=None):
    gpu = catalogue()[answer["gpu"]]
    for name in ESTIMATES:
        assert 0 < answer[name]["low"] <= answer[name]["value"] <= answer[name]["high"] < float("inf"), answer
    assert answer["runtime_ms"]["low"] >= answer["speed_of_light_ms"]
    assert gpu.idle_w <= answer["power_w"]["low"]
    assert answer["power_w"]["high"] <= min(gpu.limit_w, cap_w or gpu.limit_w)
    joules = answer["power_w"]["value"] * answer["runtime_ms"]["value"] / 1000
    assert answer["energy_j"]["value"] == pytest.approx(joules)
    assert answer["fits"] == (answer["memory_bytes"]["value"] <= gpu.memory_bytes)


def test_answers_stay_within_physics(random_queries):
    for query in random_queries:
        assert_physical(gpucast.predict(query))
    for query in random_queries[:40]:
        assert_physical(gpucast.predict(query | {"power_limit_w": 300, "sm_clock_mhz": 900}), cap_w=300)


@pytest.mark.parametrize("gpu", ["h100-sxm", "b200-sxm", "a100-sxm-80gb", "l40s", "rtx-4090"])
def test_twice_the_work_is_never_faster_in_a_real_models_layers(gpu, example_queries):
    ladders = [
        *(
            (example_queries["gemm"] | {"n": n, "k": k}, "m")
            for n, k in [(4096, 4096), (11008, 4096), (768, 3072)]
        ),
        *((example_queries["gemm"] | {"m": m}, name) for m in (1, 48, 1000) for name in ("n", "k")),
        *((example_queries[op], name) for op in ("attention", "moe") for name in ("batch", "tokens")),
        (example_queries["collective"], "bytes"),
    ]
    for query, name in ladders:
        if name in query:
            answers = gpucast.predict_many([query | {"gpu": gpu, name: 2**power} for power in range(17)])
            times = [answer["runtime_ms"]["value"] for answer in answers]
            assert times == sorted(times), (query, name)


def test_twice_the_work_is_hardly_ever_faster_for_any_shape(random_queries):
    """The search for slower halves is pruned, so a rare one escapes."""
    faster = set()
    doublings = 0
    for query in random_queries:
        runtime_ms = gpucast.predict(query)["runtime_ms"]["value"]
        kernel = parse_query(query).kernel
        for doubling in KERNELS[query["op"]].doublings:
            doubled = query | {name: 2 * query[name] for name in doubling.fields}
            if doubled.get("q_len", 0) > doubled.get("kv_len", 0):
                continue
            larger = parse_query(doubled).kernel
            if doubling.when(larger) and larger.variant() == kernel.variant():
                doublings += 1
                if gpucast.predict(doubled)["runtime_ms"]["value"] < runtime_ms:
                    faster.add(str(doubled))
    assert len(faster) < 0.01 * doublings, faster


@pytest.mark.parametrize("op", KERNELS)
def test_every_gpu_answers_every_kernel(op, example_queries):
    validator = jsonschema.Draft202012Validator(schema_of(Answer))
    for name, gpu in catalogue().items():
        dtype = next(dtype for dtype in ("bf16", "fp16", "fp32") if dtype in gpu.peak_tflops)
        answer = gpucast.predict(example_queries[op] | {"gpu": name, "dtype": dtype})
        assert_physical(answer)
        validator.validate(answer)


@pytest.mark.parametrize("op", KERNELS)
def test_every_dtype_answers(op, example_queries):
    for dtype in KERNELS[op].dtypes:
        assert_physical(gpucast.predict(example_queries[op] | {"gpu": "b200-sxm", "dtype": dtype}))


@pytest.mark.parametrize("op", KERNELS)
@pytest.mark.parametrize("end", ["minimum", "maximum"])
def test_the_ends_of_every_range_answer(op, end, example_queries):
    from gpucast_data.fields import fields_of

    sizes = {
        name: getattr(spec, end) for name, spec in fields_of(KERNELS[op]).items() if spec.type == "integer"
    }
    least = {"gpus": max(sizes["gpus"], 2)} if op == "collective" else {}
    masks = {"stride": {"pattern": "strided"}, "grid_width": {"pattern": "neighbourhood"}}
    masks["block"] = {"pattern": "block_sparse", "density": 0.5, "window": None}
    masks = masks if op == "attention" else {}
    query = example_queries[op] | sizes | least | dict.fromkeys(masks)
    assert_physical(gpucast.predict(query))
    for name in masks:
        assert_physical(gpucast.predict(query | masks[name] | {name: sizes[name]}))


def test_a_cap_inside_the_power_interval_raises_the_top_of_the_runtime():
    query = {"op": "gemm", "gpu": "h20", "m": 4096, "n": 4096, "k": 4096}
    free = gpucast.predict(query)
    cap_w = 1.05 * free["power_w"]["value"]
    assert cap_w < 0.95 * free["power_w"]["high"]
    capped = gpucast.predict(query | {"power_limit_w": cap_w})
    assert capped["runtime_ms"]["value"] == pytest.approx(free["runtime_ms"]["value"], rel=0.01)
    assert capped["runtime_ms"]["high"] > 1.005 * free["runtime_ms"]["high"]


def test_a_pcie_servers_collectives_are_not_taken_for_every_servers():
    query = {"op": "collective", "kind": "all_reduce", "bytes": 2**24, "gpus": 8}
    served = {"op": "llm_inference", "model": "meta-llama/Llama-3.1-70B", "tp": 8, "concurrency": 32}
    for asked in (query, served | {"input_tokens": 1000, "output_tokens": 200}):
        pcie, nvlink = (gpucast.predict(asked | {"gpu": gpu}) for gpu in ("l40s", "h100-sxm"))
        assert pcie["runtime_ms"]["low"] < 0.7 * pcie["runtime_ms"]["value"]
        assert ["over pcie" in str(it["warnings"]).lower() for it in (pcie, nvlink)] == [True, False]
