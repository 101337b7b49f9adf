"""The accuracy guard: refit on a seeded share of the public data and score its held-out sites."""

from pathlib import Path

import pytest

from gpucast_models.learning.train import train

DATASETS = Path(__file__).parents[3] / "shared" / "datasets"
SAMPLE = 0.02
# What this refit scores today. Lower a figure when the model improves.
MEAN_ERRORS = {
    "attention_unseen_gpu_mean": 0.1862,
    "attention_unseen_shapes_mean": 0.0844,
    "gemm_bf16_unseen_gpu_mean_over_gpus": 0.1821,
    "gemm_bf16_unseen_shapes_mean": 0.0744,
    "gemm_unseen_gpu_mean": 0.1807,
    "gemm_unseen_shapes_mean": 0.1035,
    "moe_unseen_gpu_mean": 0.1901,
    "moe_unseen_shapes_mean": 0.3557,
}
TOLERANCE = 1.05


@pytest.mark.slow
@pytest.mark.skipif(not DATASETS.is_dir(), reason="needs the public measurements in ../shared/datasets")
def test_a_refit_is_no_worse_than_before():
    headline = train([DATASETS], base=None, sample=SAMPLE, ops=["gemm", "attention", "moe"]).scores[
        "headline"
    ]
    assert {
        name: headline[name] for name, limit in MEAN_ERRORS.items() if headline[name] > TOLERANCE * limit
    } == {}
    for op in ("gemm", "attention"):
        assert 0.85 < headline[f"{op}_unseen_shapes_coverage"] < 0.95
        assert headline[f"{op}_unseen_gpu_coverage"] > 0.8
