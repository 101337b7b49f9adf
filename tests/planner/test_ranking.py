import json
import math
import random

import pytest

import gpucast
from gpucast_data.gpus import catalogue

GEMM = {"op": "gemm", "m": 4096, "n": 4096, "k": 4096}
SERVING = {
    "op": "llm_inference",
    "model": "meta-llama/Llama-3.1-8B",
    "input_tokens": 500,
    "output_tokens": 50,
}
TRAINING = {"op": "llm_training", "model": "meta-llama/Llama-3.1-8B", "gpus": 16, "seq_len": 2048, "zero": 3}


def names(answer):
    return [entry["name"] for entry in answer["ranking"]]


def causes(answer):
    return {entry["name"]: entry["cause"] for entry in answer["dropped"]}


def test_the_figures_are_the_predictions_for_all_the_gpus():
    (entry,) = gpucast.rank(SERVING | {"tp": 2}, ["l40s"], prices={"L40S": 1.8})["ranking"]
    answer = gpucast.predict(SERVING | {"tp": 2, "gpu": "l40s"})
    assert entry["runtime_ms"] == answer["runtime_ms"]
    assert entry["energy_j"]["value"] == pytest.approx(2 * answer["energy_j"]["value"])
    assert entry["cost_usd"]["value"] == pytest.approx(2 * 1.8 * answer["runtime_ms"]["value"] / 3.6e6)


def test_what_cannot_run_is_dropped_with_its_cause():
    nodes = [{"name": f"of {count}", "gpu": "h100", "gpus": count} for count in (1, 2)]
    answer = gpucast.rank(
        SERVING | {"tp": 2}, [*nodes, "a100-mig-1g.5gb", "h100-sxm-mig-3g.40gb", "h100-smx"]
    )
    assert names(answer) == ["of 2"]
    assert causes(answer) == {
        "of 1": "gpu_count",
        "a100-sxm-40gb-mig-1g.5gb": "gpu_count",
        "h100-sxm-mig-3g.40gb": "gpu_count",
        "h100-smx": "unknown_gpu",
    }
    assert causes(gpucast.rank(SERVING, ["a100-mig-1g.5gb", "v100s"])) == {
        "a100-sxm-40gb-mig-1g.5gb": "memory",
        "v100s": "engine",
    }
    assert causes(gpucast.rank(SERVING | {"input_tokens": 200_000}, ["b200"])) == {"b200-sxm": "engine"}
    assert causes(gpucast.rank(SERVING | {"backend": "trtllm"}, ["mi300x"])) == {"mi300x": "engine"}
    assert causes(gpucast.rank(GEMM | {"dtype": "fp8"}, ["a100"])) == {"a100-sxm-80gb": "dtype"}
    assert names(gpucast.rank(TRAINING, [{"gpu": "h100", "gpus": 8}])) == ["h100-sxm"]
    assert names(gpucast.rank(TRAINING, [{"gpu": "gb200", "gpus": 4}])) == ["gb200"]


@pytest.mark.parametrize(
    ("change", "refusing", "words"),
    [
        ({"kv_dtype": "fp8"}, "t4", "no FP8 cache"),
        ({"max_batch": 4096}, "l40s", "at most max_batched_tokens"),
        ({"model": "Qwen/Qwen3.5-27B", "max_batch": 1024, "tp": 1}, "h100-sxm", "recurrent states"),
    ],
)
def test_a_gpu_whose_engine_refuses_a_setting_is_dropped_with_the_reason(change, refusing, words):
    answer = gpucast.rank(SERVING | change, [refusing, "b200-sxm"])
    assert names(answer) == ["b200-sxm"]
    assert words in answer["dropped"][0]["reason"]
    assert gpucast.rank(SERVING | change, [refusing])["dropped"] == answer["dropped"]


def test_a_setting_that_every_gpu_refuses_drops_them_all():
    answer = gpucast.rank(
        SERVING | {"model": "Qwen/Qwen3.5-27B", "max_batch": 4096, "tp": 1}, ["h100", "b200"]
    )
    assert causes(answer) == {"h100-sxm": "engine", "b200-sxm": "engine"}
    assert [notice["code"] for notice in answer["notices"]] == ["none_can_run"]


def test_requests_longer_than_the_context_are_dropped_with_its_length():
    (dropped,) = gpucast.rank(SERVING | {"input_tokens": 200_000}, ["b200"])["dropped"]
    assert "accepts 131,072 tokens" in dropped["reason"]


def test_a_missing_price_is_not_cheap():
    answer = gpucast.rank(GEMM, ["b200", "h100", "l4"], objective="cost", prices={"h100": 9, "l4": 0.1})
    assert [(it["gpu"], it["rank"]) for it in answer["ranking"]] == [
        ("l4", 1),
        ("h100-sxm", 2),
        ("b200-sxm", None),
    ]
    assert "No price is known for b200-sxm" in answer["warnings"][-1]
    free = gpucast.rank(GEMM, ["h100", {"gpu": "a30", "usd_per_gpu_hour": 0}], objective="cost")
    assert [(it["gpu"], it["rank"]) for it in free["ranking"]] == [("h100-sxm", 1), ("a30", None)]


def test_prices_are_text_or_files_too_and_none_goes_unused_in_silence(tmp_path):
    (tmp_path / "mine.csv").write_text("GPU,Price ($/hr)\nh100,2.50\n")
    for prices in ({"h100": "$2.50"}, "h100=2.5", tmp_path / "mine.csv"):
        (entry,) = gpucast.rank(SERVING, ["h100-sxm"], prices=prices)["ranking"]
        assert entry["price"]["usd_per_gpu_hour"] == 2.5
        answer = gpucast.rank(SERVING, ["h100-pcie"], objective="cost", prices=prices)
        assert answer["ranking"][0]["price"] is None
        assert "'h100' was taken as h100-sxm" in answer["warnings"][0]
        assert "h100-sxm was not used" in answer["warnings"][1]


def test_a_spec_sheet_is_priced_by_its_name_and_never_by_the_table():
    sheets = [{"like": "l40s", "name": name} for name in ("ours", "h100-sxm")]
    assert [it["price"] for it in gpucast.rank(GEMM, sheets)["ranking"]] == [None, None]
    first, _ = gpucast.rank(GEMM, sheets, objective="cost", prices={"ours": 1})["ranking"]
    assert (first["gpu"], first["price"]["usd_per_gpu_hour"]) == ("ours", 1)


def test_intervals_that_overlap_are_pointed_out():
    answer = gpucast.rank(GEMM, ["h100-sxm", "h200-sxm", "l4"])
    assert [entry["tied_with_first"] for entry in answer["ranking"]] == [True, True, False]
    assert [tuple(it["could_rank"].values()) for it in answer["ranking"]] == [(1, 2), (1, 2), (3, 3)]
    assert "cannot tell" in answer["warnings"][0]


@pytest.mark.parametrize(("objective", "measure"), [("runtime", "runtime_ms"), ("energy", "energy_j")])
def test_the_order_is_the_objectives_however_candidates_are_listed(objective, measure):
    chosen = random.Random(0).sample(list(catalogue()), 30)
    answer, again = (gpucast.rank(GEMM, it, objective=objective) for it in (chosen, chosen[::-1]))
    values = [entry[measure]["value"] for entry in answer["ranking"]]
    assert values == sorted(values)
    assert {*names(answer), *causes(answer)} == set(chosen)
    assert {it["name"]: it["rank"] for it in answer["ranking"]} == {
        it["name"]: it["rank"] for it in again["ranking"]
    }
    assert all(
        it["could_rank"]["best"] <= it["rank"] <= it["could_rank"]["worst"] for it in answer["ranking"]
    )


@pytest.mark.parametrize(
    ("product", "memory", "gpu"),
    [
        ("NVIDIA-H100-80GB-HBM3", "81559", "h100-sxm"),
        ("A100-PCIE-40GB", "40536", "a100-pcie-40gb"),
        ("NVIDIA-A100-SXM4-40GB-MIG-7g.40gb", "40192", "a100-sxm-40gb-mig-7g.40gb"),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb-SHARED", "4864", "a100-sxm-40gb-mig-1g.5gb"),
        ("NVIDIA-A100", "40960", "a100-sxm-40gb"),
        ("NVIDIA-GeForce-RTX-4090", "49140", "rtx-4090-48gb"),
        ("NVIDIA-L4", "lots", "l4"),
        ("NVIDIA-A100-SXM4-40GB-MIG-INVALID", "0", None),
    ],
)
def test_labels_name_the_gpu(product, memory, gpu):
    labels = {"nvidia.com/gpu.product": product, "nvidia.com/gpu.memory": memory}
    answer = gpucast.rank(GEMM, [{"name": "node", "labels": labels}])
    assert [entry["gpu"] for entry in answer["ranking"] + answer["dropped"]] == [gpu]


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        ({"workload": GEMM | {"m": 0}}, "m"),
        ({"workload": GEMM | {"m": 0}, "candidates": ["no-such-gpu"]}, "m"),
        ({"workload": GEMM | {"dtype": "fp7"}}, "dtype"),
        ({"workload": SERVING | {"model": "no-such-model"}, "candidates": ["l4"]}, "model"),
        ({"workload": SERVING | {"max_batch": 0}, "candidates": ["l4"]}, "max_batch"),
        ({"workload": [GEMM]}, "workload"),
        ({"candidates": []}, "candidates"),
        ({"candidates": "h100"}, "candidates"),
        ({"candidates": [f"gpu {at}" for at in range(300)]}, "candidates"),
        ({"candidates": ["l4", {"gpu": "l4", "gpus": -1}]}, "candidates[1].gpus"),
        ({"candidates": [{"gpu": "l4", "price": 1}]}, "candidates[0].price"),
        ({"objective": "vibes"}, "objective"),
        ({"prices": {"l4": math.nan}}, "prices.l4"),
    ],
)
def test_a_bad_request_names_its_field(request_, field):
    with pytest.raises(gpucast.InputError) as raised:
        gpucast.rank(**{"workload": GEMM} | request_)
    assert raised.value.field == field


def test_the_command_gives_pythons_answer(cli, tmp_path):
    metadata = [{"name": "a", "labels": {"nvidia.com/gpu.product": "NVIDIA-L4"}}, {"name": "cpu"}]
    (tmp_path / "nodes.json").write_text(json.dumps({"items": [{"metadata": it} for it in metadata]}))
    (tmp_path / "gemm.yaml").write_text("op: gemm\nm: 4096\nn: 4096\nk: 4096\n")
    arguments = ("rank", tmp_path / "gemm.yaml", "--gpu", "h100", "--nodes", tmp_path / "nodes.json")
    expected = gpucast.rank(GEMM, ["h100", metadata[0], {"name": "cpu", "labels": {}}], objective="cost")
    assert cli(*arguments, "--objective", "cost", "--json").json_lines == [expected]
    assert "No label names its GPU" in cli(*arguments).out
    nowhere = cli("rank", json.dumps(GEMM), "--gpu", "t4")
    assert (nowhere.status, "cannot compute in bf16" in nowhere.out) == (1, True)
