"""A ranking and a comparison of the same candidates agree."""

import random
from functools import partial

import pytest

import gpucast
from gpucast_data.gpus import whole_gpus
from gpucast_planner.ranking.comparison import compare_gpus
from gpucast_planner.ranking.sizer import size_many

GEMM = {"op": "gemm", "m": 4096, "n": 4096, "k": 4096}
SERVING = {"op": "llm_inference", "model": "Qwen/Qwen3-8B", "input_tokens": 4000, "output_tokens": 500}
TRAINING = {"op": "llm_training", "model": "Qwen/Qwen3-8B", "gpus": 8, "seq_len": 2048, "zero": 3}


@pytest.mark.parametrize("by", ["runtime", "energy", "cost"])
@pytest.mark.parametrize("workload", [GEMM, SERVING | {"concurrency": 64}, TRAINING], ids=lambda it: it["op"])
def test_both_give_each_gpu_the_same_rank_and_price(predictor, workload, by):
    draw = random.Random(0)
    gpus = draw.sample(list(whole_gpus()), 16)
    prices = {name: round(draw.uniform(0.3, 5), 2) for name in gpus[:13]}
    ranking = gpucast.rank(workload, gpus, objective=by, prices=prices)
    body = {"workload": workload, "candidates": gpus, "prices": prices, "by": by}
    entries = compare_gpus(body, predictor.prices, predictor.predict_many, partial(size_many, predictor))

    ranked = [(it["gpu"], it["rank"], it["price"]) for it in ranking["ranking"]]
    assert len(ranked) > 3
    assert [(it["gpu"], it["rank"], it["price"]) for it in entries[: len(ranked)]] == ranked
    assert {it["gpu"] for it in entries[len(ranked) :]} == {it["gpu"] for it in ranking["dropped"]}
    assert all(it["answer"]["price"] == it["price"] for it in entries if "price" in it["answer"])


def test_one_price_in_the_workload_is_not_taken_for_every_gpu(predictor):
    workload = SERVING | {"usd_per_gpu_hour": 77}
    ranking = gpucast.rank(workload, ["h100-sxm"], objective="cost")
    body = {"workload": workload, "candidates": ["h100-sxm"], "by": "cost"}
    (entry,) = compare_gpus(body, predictor.prices, predictor.predict_many, partial(size_many, predictor))

    assert entry["price"] == ranking["ranking"][0]["price"]
    assert entry["price"]["usd_per_gpu_hour"] != 77
    for answer in (ranking, entry["answer"]):
        assert {"unused_field", "typical_prices"} <= {notice["code"] for notice in answer["notices"]}


def test_the_price_flag_of_compare_is_each_candidates_own(cli):
    flags = ("--gpu", "h100-sxm", "--gpu", "l4", "--usd-per-gpu-hour", "2", "--prices", "l4=9", "--json")
    (entries,) = cli("compare", "Qwen/Qwen3-8B", *flags).json_lines
    assert [entry["answer"]["price"]["usd_per_gpu_hour"] for entry in entries] == [2, 2]
