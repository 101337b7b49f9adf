"""The tables here are made up, in the public ones' layout, from the shipped model's own answers."""

import itertools

import pandas as pd
import pytest

from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.fit import fit

MODELS = ("Qwen/Qwen3-8B", "Qwen/Qwen3-14B", "meta-llama/Llama-3.1-8B")
SLOWER = 1.3


@pytest.fixture(scope="module")
def shipped():
    return Predictor(load_bundle(SHIPPED))


def query(model, concurrency, input_tokens=512):
    load = {"concurrency": concurrency, "input_tokens": input_tokens, "output_tokens": 256}
    return {"op": "llm_inference", "model": model, "gpu": "h100-sxm", **load}


def write_tables(folder, predictor):
    serving, power, memory = [], [], []
    for model, concurrency, length in itertools.product(MODELS, (1, 4, 16, 64), (512, 2048)):
        asked = query(model, concurrency, length)
        answer = predictor.predict(asked)
        readings = {name: SLOWER * answer[name]["value"] for name in ("ttft_ms", "tpot_ms")}
        readings["output_tokens_per_s"] = answer["output_tokens_per_s"]["value"] / SLOWER
        serving.append(asked | readings | {"source": "made up", "framework": "vllm", "mode": "closed_loop"})
        one_gpu = {"model": model, "gpu": "H100", "num_gpus": 1, "expert_parallel": 1, "weight_dtype": "bf16"}
        load = {"task": "lm-arena-chat", "mean_batch": concurrency, "mean_output_tokens": 256}
        power.append(one_gpu | load | {"total_power_w": 400})
    for model in (*MODELS, "nobody/unknown"):
        split = {"model": model, "gpu": "H100-80GB", "tensor_parallel": 1, "pipeline_parallel": 1}
        engine = {"max_model_len": 4096, "kv_cache_dtype": "auto", "gpu_memory_utilization": 0.9}
        sizes = {"gpu_total_gib": 79, "weights_gib": 15, "activation_gib": 2, "non_torch_gib": 1}
        sizes |= {"context_gib": 0.5, "cuda_graph_gib": 0.9}
        memory.append(split | engine | sizes | {"kv_cache_tokens": 400_000})
    tables = {"serving/serving": serving, "mlenergy/v3": power, "llm-d-planner/vllm_memory": memory}
    for name, rows in tables.items():
        (folder / name).parent.mkdir()
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False)


def test_fitting_learns_what_the_runs_show(shipped, tmp_path):
    write_tables(tmp_path, shipped)

    part = fit([tmp_path], shipped)

    unseen = query("mistralai/Mistral-7B-v0.1", 8)
    answer = Predictor(shipped.bundle.with_parts({"llm_inference": part})).predict(unseen)
    expected_ms = SLOWER * shipped.predict(unseen)["tpot_ms"]["value"]
    # Three sweeps move it most of the way.
    assert expected_ms / SLOWER**0.5 < answer["tpot_ms"]["value"] < 1.05 * expected_ms
    assert answer["power_w"]["value"] == pytest.approx(400, rel=0.08)
    assert answer["memory_breakdown"]["runtime"] == 2**30
    assert part.scores["rows"]["llm-d-planner"] == {"rows": 4, "answered": 3}
    assert part.scores["unseen_groups"]["tpot_ms"]["made up"]["groups"] == 3


def test_without_data_there_is_nothing_to_fit(shipped, tmp_path):
    assert fit([tmp_path], shipped) is None


def test_the_shipped_scores_hold_their_targets(shipped):
    scores = shipped.bundle.parts["llm_inference"].scores
    unseen = {name: figures["all"] for name, figures in scores["unseen_groups"].items()}

    assert max(unseen[name]["median"] for name in ("tpot_ms", "output_tokens_per_s")) <= 0.11
    assert unseen["ttft_ms"]["median"] <= 0.23
    assert unseen["power_w"]["mean"] <= 0.11
    assert scores["unseen_lab"]["tpot_ms"]["all"]["median"] <= 0.15
    assert all(0.85 <= figures["all"]["coverage"] <= 0.95 for figures in scores["unseen_lab"].values())
    assert scores["memory"]["kv_cache_tokens"]["mean"] <= 0.05
