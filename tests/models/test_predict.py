"""The public Python API, on the shipped model."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import gpucast
from gpucast_data.gpus import catalogue
from gpucast_data.schema.answers import ESTIMATES, TARGETS

GEMM = {"op": "gemm", "gpu": "h100-sxm", "m": 4096, "n": 14336, "k": 4096}
DECODE = {
    "op": "attention",
    "gpu": "h100-sxm",
    "batch": 64,
    "q_len": 1,
    "kv_len": 8192,
    "heads": 32,
    "kv_heads": 8,
    "head_dim": 128,
}
ALL_REDUCE = {"op": "collective", "gpu": "h100-sxm", "kind": "all_reduce", "bytes": 2**28, "gpus": 8}


def value(query, name="runtime_ms", **changes):
    return gpucast.predict(query | changes)[name]["value"]


def width(answer, name):
    return answer[name]["high"] / answer[name]["low"]


def test_a_large_gemm_runs_short_of_the_peak():
    answer = gpucast.predict(GEMM)
    assert answer["flops"] == 2 * 4096 * 14336 * 4096
    assert answer["speed_of_light_ms"] == pytest.approx(answer["flops"] / 989.4e9)
    assert 0.65 < answer["speed_of_light_ms"] / answer["runtime_ms"]["value"] < 0.9
    assert answer["memory_bytes"]["value"] == 2 * (4096 * 4096 + 2 * 4096 * 14336)
    assert (answer["bound"], answer["basis"]["runtime"], answer["fits"]) == ("compute", "measured_gpu", True)
    assert json.loads(json.dumps(answer, allow_nan=False)) == answer


@pytest.mark.parametrize(
    ("query", "bound"),
    [(GEMM | {"m": 1}, "memory"), (GEMM | {"m": 8, "n": 64, "k": 64}, "launch"), (ALL_REDUCE, "network")],
)
def test_the_bound(query, bound):
    assert gpucast.predict(query)["bound"] == bound


@pytest.mark.parametrize("gpu", ["mi300x", "mi325x"])
def test_a_gpu_with_a_handful_of_rows_is_not_called_measured(gpu):
    answer = gpucast.predict(GEMM | {"gpu": gpu})
    assert answer["basis"]["runtime"] == "transferred"
    assert "few_measurements" in [notice["code"] for notice in answer["notices"]]
    assert width(gpucast.predict(GEMM), "runtime_ms") < width(answer, "runtime_ms") < 5


def test_amds_kernels_teach_nothing_about_an_unmeasured_nvidia_gpu():
    warnings = gpucast.predict(GEMM | {"gpu": "rtx-3090"})["warnings"]
    assert any("transferred" in text and "chiefly mi" not in text for text in warnings)


def test_an_interval_allows_for_another_lab_and_more_so_for_a_short_kernel():
    long, short = (gpucast.predict(GEMM | {"m": m, "n": m}) for m in (4096, 64))
    assert 1.5 < width(long, "runtime_ms") < width(short, "runtime_ms") < 3


def test_flops_are_exact_past_a_doubles_range():
    assert (
        gpucast.predict(GEMM | {"m": 9_999_991, "n": 9_999_973, "k": 9_999_971})["flops"]
        == 2 * 9_999_991 * 9_999_973 * 9_999_971
    )
    long = 2**27 + 1
    assert gpucast.predict(DECODE | {"q_len": long, "kv_len": long})["flops"] == 2 * 64 * 32 * 128 * long * (
        long + 1
    )


def test_weights_that_fit_in_l2_still_come_from_dram():
    assert value(GEMM, gpu="l40s", m=8, n=1024) > 1024 * 4096 * 2 / 864e6


def test_a_family_name_says_which_variant_answered():
    answer = gpucast.predict(GEMM | {"gpu": "h100"})
    assert answer["gpu"] == "h100-sxm"
    assert "h100-sxm" in answer["warnings"][0]


def test_an_unmeasured_gpu_is_transferred_and_less_sure():
    measured, unmeasured = gpucast.predict(GEMM), gpucast.predict(GEMM | {"gpu": "a40"})
    assert unmeasured["basis"]["runtime"] == "transferred"
    assert width(unmeasured, "runtime_ms") > 1.15 * width(measured, "runtime_ms")


def test_power_is_measured_only_where_there_are_readings():
    h200, h100 = (gpucast.predict(GEMM | {"gpu": gpu, "m": 1}) for gpu in ("h200", "h100"))
    assert (h200["basis"]["power"], h100["basis"]["power"]) == ("measured_gpu", "transferred")
    assert width(h100, "power_w") > width(h200, "power_w")


def test_more_watts_for_each_flop_get_closer_to_the_peak():
    sheet = {"name": "mine", "like": "a40"}
    assert value(GEMM, gpu=sheet | {"limit_w": 150}) > 1.15 * value(GEMM, gpu=sheet | {"limit_w": 300})


def test_a_spec_sheet_under_a_measured_name_is_not_measured():
    sheet = catalogue()["h100-sxm"].to_json() | {"bandwidth_gb_s": 1000}
    answer = gpucast.predict(GEMM | {"gpu": sheet, "m": 1})
    assert answer["basis"]["runtime"] == "transferred"
    assert answer["runtime_ms"]["value"] > 2.5 * value(GEMM, m=1)


@pytest.mark.parametrize(
    ("change", "named"), [({"m": 2**20}, " m,"), ({"n": 50257}, "alignment"), ({"tile": "64x64"}, "tile")]
)
def test_a_shape_outside_the_measurements_is_extrapolated(change, named):
    answer = gpucast.predict(GEMM | change)
    assert answer["basis"]["runtime"] == "extrapolated"
    assert any(named in warning for warning in answer["warnings"])
    assert width(answer, "runtime_ms") > width(gpucast.predict(GEMM), "runtime_ms")


def test_a_small_tile_slows_a_large_gemm():
    assert value(GEMM, tile="16x16") > 1.5 * value(GEMM, tile="128x256")


def test_fp16_borrows_from_bf16():
    answer = gpucast.predict(GEMM | {"dtype": "fp16"})
    assert answer["basis"]["runtime"] == "transferred"
    assert answer["runtime_ms"]["value"] == pytest.approx(value(GEMM))


def test_weight_only_formats_compute_in_16_bits():
    int4, bf16 = (gpucast.predict(GEMM | {"gpu": "a100", "dtype": dtype}) for dtype in ("int4", "bf16"))
    assert int4["speed_of_light_ms"] == bf16["speed_of_light_ms"]
    assert value(GEMM, gpu="a100", m=1, dtype="int4") < 0.6 * value(GEMM, gpu="a100", m=1)


def test_a_missing_compute_type_names_those_the_gpu_has():
    with pytest.raises(gpucast.InputError, match=r"cannot compute in fp8.*fp32, tf32, fp16, bf16") as caught:
        gpucast.predict(GEMM | {"gpu": "a100", "dtype": "fp8"})
    assert caught.value.field == "dtype"


def test_an_unmeasured_backend_says_which_one_answered():
    answer = gpucast.predict(GEMM | {"backend": "triton"})
    assert answer["backend"] == "vllm"
    assert any("triton" in warning for warning in answer["warnings"])


def test_reading_less_cache_is_faster():
    assert value(DECODE, kv_dtype="fp8") < 0.85 * value(DECODE)
    assert value(DECODE, window=1024) < 0.3 * value(DECODE)
    assert value(DECODE, kv_heads=32) > 3 * value(DECODE)


def test_chunks_of_a_prompt_add_up_to_about_the_whole():
    prompt = DECODE | {"batch": 1, "q_len": 8192}
    chunks = sum(value(prompt, q_len=2048, kv_len=end) for end in range(2048, 8193, 2048))
    assert 0.9 < chunks / value(prompt) < 1.35


def test_crossing_nodes_costs_the_networks_time():
    slow = gpucast.predict(ALL_REDUCE | {"gpus": 16, "network_gbps": 25})
    assert slow["speed_of_light_ms"] == pytest.approx(2**28 / 8 / (25e9 / 8) * 1000)
    assert slow["basis"]["runtime"] == "extrapolated"
    assert value(ALL_REDUCE, network_gbps=25) == value(ALL_REDUCE)


def test_a_cap_slows_only_what_would_exceed_it():
    times = [value(GEMM, power_limit_w=cap_w) for cap_w in (700, 500, 350, 200, 120)]
    assert times[0] == pytest.approx(value(GEMM))
    assert times == sorted(set(times))
    assert value(GEMM, "power_w", power_limit_w=350) == pytest.approx(350, rel=1e-3)
    tiny = GEMM | {"m": 8, "n": 64, "k": 64}
    assert value(tiny, power_limit_w=400) == pytest.approx(value(tiny))


def test_a_cap_under_idle_power_is_refused():
    with pytest.raises(gpucast.InputError, match="when idle"):
        gpucast.predict(GEMM | {"power_limit_w": 20})


def test_a_low_clock_slows_arithmetic_more_than_streaming():
    compute, stream = (value(query, sm_clock_mhz=990) / value(query) for query in (GEMM, DECODE))
    assert compute > 1.3
    assert compute > stream > 1
    assert value(GEMM, "power_w", sm_clock_mhz=990) < 0.8 * value(GEMM, "power_w")


def test_what_does_not_fit_says_so():
    answer = gpucast.predict(GEMM | {"gpu": "l4", "n": 2**17, "k": 2**17})
    assert not answer["fits"]
    assert "does not fit" in answer["warnings"][-1]


def test_a_bad_query_leaves_the_others_answered():
    good, bad, last = gpucast.predict_many([GEMM, GEMM | {"m": 0}, DECODE])
    assert (good, last) == (gpucast.predict(GEMM), gpucast.predict(DECODE))
    assert bad["error"]["field"] == "m"
    with pytest.raises(gpucast.InputError, match="list or a DataFrame"):
        gpucast.predict_many(GEMM)


def test_changing_an_answer_does_not_change_the_next():
    first = gpucast.predict(GEMM)
    expected = json.dumps(first)
    first["warnings"].clear()
    first["basis"].clear()
    assert json.dumps(gpucast.predict(GEMM)) == expected


def test_threads_get_the_same_answers(example_queries):
    queries = [
        query | {"gpu": gpu} for query in example_queries.values() for gpu in ("h100", "l40s", "a40")
    ] * 4
    fresh = gpucast.load_model()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fresh.predict, queries)) == gpucast.predict_many(queries)


def assert_same_as_one_by_one(queries):
    frame = pd.DataFrame(queries, index=[f"job {number}" for number in range(len(queries))])
    answers = gpucast.predict_many(frame)
    assert answers.index.equals(frame.index)
    for row, answer in zip(answers.to_dict("records"), gpucast.predict_many(queries), strict=True):
        if "error" in answer:
            assert row["error_field"] == answer["error"]["field"]
            assert math.isnan(row["runtime_ms"])
            continue
        for name in ESTIMATES:
            assert [row[name + end] for end in ("", "_low", "_high")] == pytest.approx(
                list(answer[name].values()), rel=1e-9
            )
        assert {target: row[f"basis_{target}"] for target in TARGETS} == answer["basis"]
        assert list(row["warnings"]) == answer["warnings"]
        for name in ("gpu", "backend", "bound", "fits", "model_version"):
            assert row[name] == answer[name]


def test_a_dataframe_gets_the_same_answers(random_queries):
    limits = [{}, {}, {"power_limit_w": 300}, {"sm_clock_mhz": 2100}]
    assert_same_as_one_by_one([query | limits[row % 4] for row, query in enumerate(random_queries[:100])])


def test_a_dataframe_may_mix_ops_sheets_and_bad_rows(example_queries):
    sheet = {"name": "mine", "like": "l4", "limit_w": 60}
    bad = [GEMM | {"m": -1}, GEMM | {"gpu": "t4"}, GEMM | {"power_limit_w": 5}, GEMM | {"op": "nope"}]
    assert_same_as_one_by_one([*example_queries.values(), GEMM | {"gpu": sheet}, *bad])


@pytest.mark.parametrize("column", ["Layer", "tp"])
def test_an_extra_column_only_warns(column):
    with pytest.warns(UserWarning, match=column.lower()):
        answers = gpucast.predict_many(pd.DataFrame([GEMM | {column: 2}]))
    assert answers["runtime_ms"][0] == value(GEMM)


def test_a_table_large_enough_for_threads_keeps_its_order():
    answers = gpucast.predict_many(pd.DataFrame(GEMM | {"m": range(1, 5001)}))
    assert answers["flops"].tolist() == [2 * m * 14336 * 4096 for m in range(1, 5001)]
    assert answers["runtime_ms"].iloc[-1] == value(GEMM, m=5000)


def test_an_empty_dataframe_gets_an_empty_one():
    answers = gpucast.predict_many(pd.DataFrame(columns=list(GEMM)))
    assert answers.empty
    assert "runtime_ms" in answers


def test_a_sparse_mask_says_its_speed_up_alone_and_in_a_frame():
    dense = DECODE | {"batch": 1, "q_len": 8192}
    queries = [dense, *(dense | {"pattern": "block_sparse", "density": share} for share in (0.1, 0.5))]
    answers, frame = gpucast.predict_many(queries), gpucast.predict_many(pd.DataFrame(queries))
    assert list(frame["warnings"]) == [tuple(answer["warnings"]) for answer in answers]
    assert ["sparse_speedup" in codes for codes in frame["notices"]] == [False, True, True]
