"""Calibration, on made-up GPUs whose true behaviour the tests know."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpucast
from gpucast_data.gpus import catalogue
from gpucast_data.kernels import KERNELS
from gpucast_data.kernels.base import Call
from gpucast_data.queries.parsing import parse_query
from gpucast_data.readers.measurements import read_measured
from gpucast_models.bundle.storage import SHIPPED, Part, load_bundle, save_bundle
from gpucast_models.kernels.calibration.planning import candidates, shapes_to_measure
from gpucast_models.kernels.device import Device
from gpucast_models.kernels.frames import predict_frame
from gpucast_models.learning.calibrate import calibrate
from gpucast_models.learning.train import train
from gpucast_models.learning.upgrading import up_to_date
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.registry import MEASURED_OPS

BASE = load_bundle(SHIPPED)
PLAIN = Predictor(BASE)
SHEET = {"name": "lab-card", "like": "l40s", "sms": 120, "bandwidth_gb_s": 700}
GEMM = {"op": "gemm", "gpu": "a10", "m": 700, "n": 6144, "k": 4096}
PICKED = {}


def shapes(count, op="gemm", gpu="a10", **fields):
    key = repr((count, op, gpu))
    if key not in PICKED:
        PICKED[key] = shapes_to_measure(BASE, {"op": op, "gpu": gpu}, count)
    return [shape | fields for shape in PICKED[key]]


def others(count, op="gemm", gpu="a10", **fields):
    return [{"op": op, "gpu": gpu, **fields, **shape} for shape in candidates(op, 2 * count)[-count:]]


def values(predictor, queries, name="runtime_ms", end="value"):
    return np.array([predictor.predict(query)[name][end] for query in queries])


def timed(queries, factor=1.3, **more):
    times = factor * values(PLAIN, queries)
    return [
        query | {"runtime_ms": ms, "timing": "graph"} | more for query, ms in zip(queries, times, strict=True)
    ]


def ratios(predictor, queries, name="runtime_ms"):
    return values(predictor, queries, name) / values(PLAIN, queries, name)


def true_ms(query):
    """A slow launch, poor tensor cores and good DRAM, with 5% of scatter for each shape."""
    m, n, k = (query[name] for name in "mnk")
    scatter = np.random.default_rng([m, n, k]).lognormal(0, 0.05)
    return scatter * (0.009 + np.hypot(2 * max(m, 32) * n * k / 55e9, 2 * (m * k + k * n + m * n) / 520e6))


@pytest.fixture
def calibrated(tmp_path):
    def run(rows, base=BASE):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        bundle, run.report = calibrate(base, read_measured([path], {}, MEASURED_OPS))
        return Predictor(bundle)

    return run


@pytest.mark.parametrize("gpu", ["a10", "h100-sxm", SHEET], ids=["unmeasured", "measured", "sheet"])
def test_rows_that_are_all_slower_make_answers_as_much_slower(calibrated, gpu):
    predictor = calibrated(timed(shapes(10, gpu=gpu)))
    assert ratios(predictor, others(40, gpu=gpu)) == pytest.approx(1.3, rel=0.04)
    answer = predictor.predict(GEMM | {"gpu": gpu})
    assert answer["basis"]["runtime"] == "calibrated"
    assert not any("no measurements" in warning for warning in answer["warnings"])
    (improvement,) = calibrated.report.improvements
    assert improvement.before == pytest.approx(0.3 / 1.3)
    assert improvement.after < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in KERNELS if op != "gemm"])
def test_every_kernel_calibrates(calibrated, op):
    predictor = calibrated(timed(shapes(12, op, "rtx-4090")))
    queries = others(12, op, "rtx-4090")
    assert np.median(ratios(predictor, queries)) == pytest.approx(1.3, rel=0.04)
    assert np.isfinite(values(predictor, queries, end="high")).all()
    assert "calibrated" in {predictor.predict(query)["basis"]["runtime"] for query in queries}


@pytest.mark.parametrize(("count", "most_error"), [(10, 0.13), (100, 0.08)])
def test_it_learns_another_machine_with_intervals_that_cover(calibrated, count, most_error):
    rows = shapes(count)
    predictor = calibrated([query | {"runtime_ms": true_ms(query)} for query in rows])
    queries = [query for query in others(200) if query not in rows]
    truth = np.array([true_ms(query) for query in queries])
    before, after = (np.abs(values(one, queries) / truth - 1).mean() for one in (PLAIN, predictor))
    assert after < most_error < before / 2
    low, high = (values(predictor, queries, end=end) for end in ("low", "high"))
    assert 0.8 < ((low <= truth) & (truth <= high)).mean() < 1
    assert np.median(high / low) < 1 + 6 * most_error


def test_the_interval_stays_wide_far_from_what_was_measured(calibrated):
    large = [GEMM | {"m": m, "n": n} for m in (2048, 4096, 8192) for n in (4096, 8192, 12288)]
    predictor = calibrated([query | {"runtime_ms": true_ms(query)} for query in large])
    near, far = (
        predictor.predict(GEMM | sizes)["runtime_ms"] for sizes in ({"m": 3072}, {"m": 1, "n": 128, "k": 128})
    )
    assert np.log(far["high"] / far["value"]) > 2 * np.log(near["high"] / near["value"])


def test_answers_stay_physical_whatever_the_rows_say(calibrated):
    rows = shapes(30)
    factors = np.random.default_rng(1).lognormal(0, 0.5, len(rows))
    predictor = calibrated([row | {"power_w": 175} for row in timed(rows, factors)])
    gpu = catalogue()["a10"]
    for query in others(60):
        answer = predictor.predict(query)
        assert answer["speed_of_light_ms"] <= answer["runtime_ms"]["low"] <= answer["runtime_ms"]["value"]
        assert gpu.idle_w <= answer["power_w"]["low"] <= answer["power_w"]["high"] <= gpu.limit_w
    for fixed in ({"m": 1}, {"m": 48}, {"m": 1000, "n": 768}):
        for name in "mnk":
            times = values(predictor, [GEMM | fixed | {name: 2**power} for power in range(16)])
            assert list(times) == sorted(times), (fixed, name)


def test_single_frame_and_composed_answers_agree_after_saving(calibrated, tmp_path):
    fresh = calibrated(timed(shapes(10), power_w=100))
    predictor = Predictor(save_bundle(fresh.bundle, tmp_path / "bundle"))
    answer = predictor.predict(GEMM)
    assert answer == fresh.predict(GEMM) | {"model_version": predictor.model_version}
    row = predict_frame(predictor, pd.DataFrame([GEMM])).iloc[0]
    assert (row["runtime_ms_high"], row["basis_power"]) == (answer["runtime_ms"]["high"], "calibrated")
    costs = Device(predictor=predictor, gpu=catalogue()["a10"]).costs(
        [Call(parse_query(GEMM).kernel, "bf16")]
    )
    assert (costs.total("runtime_ms"), costs.basis()) == (answer["runtime_ms"]["value"], "calibrated")


def test_other_gpus_and_what_was_measured_keep_their_answers(calibrated, example_queries):
    predictor = calibrated(timed(shapes(10, gpu="h100-sxm")) + timed(shapes(10, gpu=SHEET)))
    untouched = [GEMM, GEMM | {"gpu": "l40s"}, GEMM | {"gpu": SHEET | {"sms": 100}}]
    untouched += [example_queries["gemm"] | {"dtype": "fp8"}, example_queries["attention"]]
    for query in untouched:
        assert predictor.predict(query) == PLAIN.predict(query) | {"model_version": "unsaved"}


def test_part_of_it_carries_over_to_other_libraries_and_dtypes(calibrated):
    predictor = calibrated(timed(shapes(10, gpu="rtx-4090", backend="torch")))
    query = GEMM | {"gpu": "rtx-4090"}
    assert predictor.predict(query)["backend"] == "torch"
    usual, half, vllm, fp8 = ratios(
        predictor, [query | more for more in ({}, {"dtype": "fp16"}, {"backend": "vllm"}, {"dtype": "fp8"})]
    )
    assert 1 < fp8 <= vllm <= usual == half
    borrowed = predictor.predict(query | {"dtype": "fp8"})
    assert borrowed["basis"]["runtime"] == "transferred"
    assert "of the calibration of bf16 gemm with torch" in " ".join(borrowed["warnings"])


def test_a_slow_unmeasured_library_does_not_slow_a_serving_engines_attention(calibrated):
    predictor = calibrated(timed(shapes(10, "attention", backend="torch"), 3))
    assert ratios(predictor, others(6, "attention", backend="vllm")) == pytest.approx(1)


@pytest.mark.parametrize("gpu", ["a10", "h200-sxm"])
def test_power_calibrates(calibrated, gpu):
    rows = shapes(10, gpu=gpu)
    watts = 0.8 * values(PLAIN, rows, "power_w")
    predictor = calibrated([row | {"power_w": w} for row, w in zip(timed(rows, 1), watts, strict=True)])
    expected = np.maximum(0.8 * values(PLAIN, others(20, gpu=gpu), "power_w"), catalogue()[gpu].idle_w)
    assert values(predictor, others(20, gpu=gpu), "power_w") == pytest.approx(expected, rel=0.06)
    answer = predictor.predict(GEMM | {"gpu": gpu})
    assert (answer["basis"]["power"], answer["warnings"]) == ("calibrated", [])


@pytest.mark.parametrize("position", [0, 1, 4])
def test_one_wild_row_is_named_and_hardly_counts(calibrated, position):
    rows = timed(shapes(10))
    rows[position]["runtime_ms"] *= 1000
    assert ratios(calibrated(rows), others(40)) == pytest.approx(1.3, rel=0.08)
    (warning,) = calibrated.report.warnings
    assert "the row with m {m}, n {n}, k {k} takes".format(**rows[position]) in warning


def test_one_row_helps_and_says_that_it_is_alone(calibrated):
    predictor = calibrated(timed([GEMM]))
    assert 1.15 < ratios(predictor, [GEMM])[0] <= 1.3
    assert calibrated.report.improvements[0].after is None
    assert "rests on only 1 shape" in predictor.predict(GEMM)["warnings"][0]


@pytest.mark.parametrize("setting", [{"power_limit_w": 100}, {"sm_clock_mhz": 900}])
def test_a_cap_or_clock_is_not_mistaken_for_a_slow_gpu(calibrated, setting):
    assert ratios(calibrated(timed(shapes(10, **setting), 1)), others(20)) == pytest.approx(1, abs=0.01)
    slower = calibrated(timed(shapes(10, **setting)))
    assert np.median(ratios(slower, others(20, **setting))) == pytest.approx(1.3, rel=0.06)


def test_the_launch_in_an_eager_timing_is_not_device_time(calibrated):
    rows = [row | {"runtime_ms": row["runtime_ms"] + 0.015} for row in timed(shapes(10), 1, timing="eager")]
    assert np.median(ratios(calibrated(rows), others(40))) == pytest.approx(1, abs=0.04)


def test_rows_that_cannot_be_learned_from_are_counted(calibrated):
    good = timed(shapes(10))
    expected = calibrated(good).predict(GEMM)
    bad = [
        GEMM | {"runtime_ms": 9, "simulated": True},
        GEMM | {"runtime_ms": 0.001},
        GEMM | {"m": 1, "runtime_ms": 0.02, "cache": "warm"},
        GEMM | {"runtime_ms": 9, "dtype": "fp8"},
        GEMM | {"runtime_ms": 9, "tile": "64x64"},
    ]
    assert calibrated(good + bad).predict(GEMM) == expected
    assert sum(warning.startswith("Left out 1 row:") for warning in calibrated.report.warnings) == len(bad)


def test_calibrating_again_adds_rows_and_counts_none_twice(calibrated):
    rows = timed(shapes(10))
    once = calibrated(rows)
    assert calibrated(rows, once.bundle).predict(GEMM) == once.predict(GEMM)
    assert ratios(calibrated(timed(shapes(10), 1.6), once.bundle), [GEMM]) == pytest.approx(1.6, rel=0.04)
    more = shapes_to_measure(once.bundle, {"op": "gemm", "gpu": "a10"}, 5)
    calibrated(timed(more), once.bundle)
    assert calibrated.report.improvements[0].runs == 15
    assert calibrated(timed(shapes(10, gpu="l4")), once.bundle).predict(GEMM) == once.predict(GEMM)


@pytest.mark.slow
def test_training_calibrates_on_a_few_rows_and_keeps_that_once(tmp_path):
    def trained(rows, base):
        pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
        return train([tmp_path / "rows.csv"], base=base, ops=["gemm"])

    few = timed(shapes(10))
    first = trained(few, BASE)
    assert "Calibrated bf16 gemm with vllm on a10 on 10 of your rows" in " ".join(
        first.provenance["carried_over"]
    )
    second = trained(few + timed(shapes(10, gpu="h100-sxm", backend="vllm"), 1.5), first)
    queries = [GEMM, GEMM | {"gpu": "h100-sxm"}]
    assert ratios(Predictor(second), queries) == pytest.approx([1.3, 1.5], rel=0.04)

    # The a10 is now trained to be slower, so its old correction would apply twice.
    third = trained(few + timed(others(700)), second)
    assert ratios(Predictor(third), queries) == pytest.approx([1.3, 1.5], rel=0.12)
    assert [Predictor(third).predict(query)["basis"]["runtime"] for query in queries] == [
        "measured_gpu",
        "calibrated",
    ]


def test_a_stored_calibration_is_fitted_again_and_stays_within_its_intervals():
    """The files are as the first release wrote them. Never write them again."""
    stored = Path(__file__).parent
    case = json.loads((stored / "calibration-format-1.json").read_text())
    bundle = load_bundle(stored / "stored/format-1/bundle")
    bundle = bundle.with_parts({"calibration": Part(data=case["data"])})
    predictor = Predictor(up_to_date(replace(bundle, methods={})))
    for query, expected in case["answers"]:
        answer = predictor.predict(query)
        for name, estimate in expected.items():
            if name != "power_w" or answer["basis"]["power"] == "calibrated":
                assert estimate["low"] <= answer[name]["value"] <= estimate["high"]
    assert predictor.predict(case["answers"][0][0])["basis"]["runtime"] == "calibrated"


def test_a_damaged_or_newer_calibration_is_refused(calibrated):
    data = calibrated(timed([GEMM])).bundle.parts["calibration"].data
    with pytest.raises(gpucast.GpucastError, match="Upgrade gpucast"):
        Predictor(BASE.with_parts({"calibration": Part(data=data | {"version": 999})})).predict(GEMM)
    data["fits"][0]["corrections"]["runtime"]["weights"].pop()
    with pytest.raises(gpucast.InputError, match="calibration is damaged"):
        Predictor(BASE.with_parts({"calibration": Part(data=data)})).predict(GEMM)


@pytest.mark.parametrize("repeats", [1, 30])
def test_one_shape_never_gives_an_interval_of_under_three_percent(calibrated, repeats):
    query = {"op": "collective", "gpu": "l4", "kind": "all_reduce", "bytes": 2**28, "gpus": 4}
    runtime = calibrated(timed([query] * repeats)).predict(query)["runtime_ms"]
    assert 1.03 < runtime["high"] / runtime["value"] < 1.2


@pytest.mark.parametrize("dtype", ["int8_wo", "int8"])
def test_pytorchs_plain_quantised_kernels_do_not_calibrate_an_engines(dtype, tmp_path):
    table = tmp_path / "rows.csv"
    pd.DataFrame(timed(shapes(10, dtype=dtype), 30, backend="torch")).to_csv(table, index=False)
    calibrated = Predictor(calibrate(BASE, read_measured([table], {}, MEASURED_OPS))[0])
    assert ratios(calibrated, [GEMM | {"dtype": dtype, "backend": "torch"}]) > 5
    assert ratios(calibrated, [GEMM | {"dtype": dtype, "backend": "vllm"}]) == pytest.approx(1)
    serving = {"op": "llm_inference", "model": "llama-3.1-8b", "gpu": "a10", "dtype": dtype}
    serving |= {"input_tokens": 512, "output_tokens": 128, "concurrency": 4}
    assert ratios(calibrated, [serving], "tpot_ms") == pytest.approx(1, rel=0.01)
