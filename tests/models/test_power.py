"""Kernels' power: the shipped model's physics, the rule for trusted readings, and training on a user's."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import gpucast
from gpucast_data.gpus import catalogue
from gpucast_data.gpus.entries import whole_gpus
from gpucast_models.bundle.power import PART
from gpucast_models.bundle.storage import SHIPPED, load_bundle, save_bundle
from gpucast_models.kernels.fitting import power_readings as rule
from gpucast_models.learning.parts import fit_parts
from gpucast_models.mlops.report.content import Report
from gpucast_models.mlops.report.markdown import render

GEMM = {"op": "gemm", "dtype": "fp16", "m": 4096, "n": 8192, "k": 8192}
# Sizes of which one more changes the work by under 2%.
NEIGHBOURS = {
    "m": {"op": "gemm", "n": 8192, "k": 4096},
    "k": {"op": "gemm", "m": 96, "n": 4096},
    "q_len": {"op": "attention", "batch": 2, "kv_len": 8192, "heads": 32, "head_dim": 128},
    "kv_len": {"op": "attention", "batch": 16, "q_len": 1, "heads": 32, "kv_heads": 8, "head_dim": 128},
    "tokens": {"op": "moe", "hidden": 4096, "intermediate": 1536, "experts": 64, "top_k": 4},
}


def watts(query, **changes):
    return gpucast.predict(query | changes)["power_w"]


@pytest.mark.parametrize("gpu", ["b200-sxm", "h200-sxm", "gb200", "a100-sxm-80gb", "l4", "mi300x"])
@pytest.mark.parametrize("size", NEIGHBOURS)
def test_one_more_row_moves_power_only_as_far_as_it_moves_runtime(gpu, size):
    sizes = np.array([64, 128, 256, 512, 1024, *np.random.default_rng(0).integers(64, 4096, 60)])
    before, after = (
        gpucast.predict_many(pd.DataFrame({**NEIGHBOURS[size], "gpu": gpu, size: sizes + more}))
        for more in (0, 1)
    )
    power, runtime = (np.log(after[name] / before[name]) for name in ("power_w", "runtime_ms"))
    assert (abs(power) <= abs(runtime) + np.log(1.03)).all()


def test_there_is_no_cliff_where_the_public_sensors_lagged():
    for gpu, m in (("b200-sxm", 256), ("h200-sxm", 128)):
        low, high = (watts(GEMM, gpu=gpu, dtype="bf16", m=rows, k=4096)["value"] for rows in (m, m + 1))
        assert low == pytest.approx(high, rel=0.05)


def test_every_card_goes_from_near_idle_to_near_its_limit():
    for gpu in whole_gpus().values():
        query = GEMM | {"gpu": gpu.name, "dtype": "fp16" if "fp16" in gpu.peak_tflops else "fp32"}
        tiny, streaming, large = (
            (watts(query, **sizes)["value"] - gpu.idle_w) / (gpu.limit_w - gpu.idle_w)
            for sizes in ({"m": 8, "n": 64, "k": 64}, {"m": 1}, {})
        )
        assert 0 < tiny < 0.15, gpu.name
        assert 0.35 < streaming < 1, gpu.name
        assert 0.55 < large < 1, gpu.name


def test_a_card_whose_arithmetic_is_cut_down_stays_below_its_limit():
    assert watts(GEMM, gpu="h20")["value"] < 0.9 * catalogue()["h20"].limit_w
    assert watts(GEMM, gpu="h100-sxm")["value"] > 0.97 * catalogue()["h100-sxm"].limit_w


def test_the_interval_is_narrow_at_the_limit_and_wider_below_it():
    large, small = watts(GEMM, gpu="h100-sxm"), watts(GEMM, gpu="h100-sxm", m=64, n=2048, k=2048)
    assert large["low"] > 0.88 * large["high"]
    assert 0.4 * small["high"] < small["low"] < 0.6 * small["high"]


def test_the_shipped_model_holds_on_gpus_that_it_never_saw():
    scores = PART.read(load_bundle(SHIPPED)).scores
    assert scores["unseen_gpu"]["gemm"]["all"]["mean"] < 0.15
    assert 0.85 <= scores["unseen_gpu"]["gemm"]["all"]["coverage"] <= 0.95
    assert all(scores["unseen_gpu_low_answers"][op]["coverage"] > 0.8 for op in ("gemm", "attention"))
    page = render(Report.of_training(load_bundle(SHIPPED)), _NoPlots())
    assert f"| gemm: trusted | {scores['readings']['gemm']['trusted']:,} |" in page


class _NoPlots(dict):
    def __missing__(self, section):
        return {}


def public_table(folder, m, latency_ms, power_w):
    """A table of AIConfigurator's, with made-up readings."""
    path = folder / "data/h200_sxm/gemm/vllm/0.1.0/gemm_perf.parquet"
    path.parent.mkdir(parents=True)
    labels = {"kernel_source": "made_up", "gemm_dtype": "bfloat16", "n": 4096, "k": 4096, "power_limit": 700}
    pd.DataFrame({**labels, "m": m, "latency": latency_ms, "power": power_w}).to_parquet(path)
    readings = rule.kernel_readings([folder], Counter())
    return dict(zip(readings["power_w"], readings["verdict"], strict=True))


def test_a_public_reading_is_trusted_if_its_loop_was_long_and_its_neighbours_agree(tmp_path):
    rows = [(1, 0.04, 450), (2, 0.1, 460), (4096, 0.3, 690), (4097, 0.3, 420), (5000, 0.4, 688)]
    verdicts = public_table(tmp_path, *zip(*rows, (6000, 0.45, 692), (90_000, 6.0, 691), strict=True))
    assert verdicts == {
        450: rule.SHORT_LOOP,
        460: rule.HOST_BOUND,
        420: rule.UNCONFIRMED,
        691: rule.UNCONFIRMED,
        **dict.fromkeys([688, 690, 692], rule.TRUSTED),
    }


def test_readings_that_agree_only_in_being_low_are_not_trusted(tmp_path):
    verdicts = public_table(tmp_path, [1, 4096, 4097, 5000], [0.02, 0.3, 0.3, 0.4], [200, 400, 401, 402])
    assert set(verdicts.values()) == {rule.NEVER_SETTLED}


def test_a_users_readings_teach_their_gpu_and_no_other(tmp_path):
    """Their card draws 60% of the watts above idle that we expect."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"op": "gemm", "gpu": "a40", "m": rng.integers(1, 16, 60)})
    table["n"], table["k"] = 512 * rng.integers(1, 17, (2, 60))
    before = gpucast.predict_many(table)
    true_w = 75 + 0.6 * (before["power_w"] - 75)
    noise = rng.lognormal(0, 0.01, 60)
    table.assign(runtime_ms=before["runtime_ms"], power_w=true_w * noise).to_csv(
        tmp_path / "a.csv", index=False
    )
    bundle, fitted = fit_parts(load_bundle(SHIPPED), [tmp_path / "a.csv"], [PART.name])
    save_bundle(bundle, tmp_path / "mine")
    model = gpucast.load_model(tmp_path / "mine")
    assert fitted == [PART.name]
    assert model.predict_many(table)["power_w"].to_numpy() == pytest.approx(true_w, rel=0.06)
    assert PART.read(bundle).scores["your_gpus"]["gemm"]["a40"]["mean"] < 0.04
    for gpu in ("a10", "h200-sxm"):
        assert model.predict(GEMM | {"gpu": gpu})["power_w"] == watts(GEMM, gpu=gpu)
