from pathlib import Path

import pytest

import gpucast
from gpucast_planner.ranking.sharing import HIGH_PAIR_SLOWDOWN, USUAL_PAIR_SLOWDOWN
from research.gpu_sharing import fitted, measured_pairs

DATASETS = Path(__file__).parents[3] / "shared/datasets"


def test_each_further_workload_on_a_gpu_adds_what_the_second_did():
    gemm = {"op": "gemm", "m": 4096, "n": 4096, "k": 4096, "dtype": "fp16"}
    ranking = gpucast.rank(gemm, [{"gpu": "h100-sxm", "name": f"{n}", "shared_by": n} for n in (4, 1, 2)])
    alone, pair, four = (entry["runtime_ms"] for entry in ranking["ranking"])
    assert (pair["value"], four["value"]) == pytest.approx((1.72 * alone["value"], 3.16 * alone["value"]))
    assert pair["low"] == alone["low"]
    assert 3.13 * alone["value"] < pair["high"] < 3.13 * alone["high"]


@pytest.mark.skipif(not DATASETS.is_dir(), reason="needs ../shared/datasets")
def test_the_slowdowns_are_those_of_the_measured_pairs():
    expected = (USUAL_PAIR_SLOWDOWN, HIGH_PAIR_SLOWDOWN)
    assert fitted(measured_pairs(DATASETS)) == pytest.approx(expected, abs=0.005)
