"""The real runners in a real worker, on the CPU twin and, where there is one, on a GPU."""

import pytest

from gpucast_collector.cases import Case, TimingSettings
from gpucast_collector.devices import local_devices
from gpucast_collector.nvml import NoGpu
from gpucast_collector.session import measure
from gpucast_data.dtypes import DTYPES
from gpucast_data.stores import measurements, parquet_store

GEMM = {"op": "gemm", "m": 32, "n": 128, "k": 256}
ATTENTION = {
    "op": "attention",
    "batch": 2,
    "q_len": 16,
    "kv_len": 16,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 64,
}
MLA = {"op": "mla", "batch": 2, "q_len": 8, "kv_len": 8, "heads": 2}
MOE = {"op": "moe", "tokens": 16, "hidden": 64, "intermediate": 32, "experts": 8, "top_k": 2}
CONV = {"op": "conv", "batch": 2, "in_channels": 4, "out_channels": 8, "height": 9, "kernel_size": 3}
ROWS = {"rows": 40, "cols": 100}
RUNNABLE = [
    *(GEMM | {"dtype": dtype} for dtype in ("fp32", "tf32", "bf16", "fp16", "fp8", "int8", "int4")),
    GEMM | {"dtype": "int8", "m": 1},
    GEMM | {"batch": 3},
    ATTENTION,
    ATTENTION | {"q_len": 1},
    ATTENTION | {"q_len": 1, "window": 4},
    ATTENTION | {"causal": False, "kv_len": 8, "kv_heads": 4, "dtype": "fp32"},
    MLA,
    MLA | {"q_len": 1},
    MOE,
    MOE | {"tokens": 1, "ep": 2, "tp": 2, "gated": False, "skew": 0},
    CONV | {"dtype": "fp32"},
    CONV | {"width": 11, "stride": 2, "padding": 1, "groups": 2},
    {"op": "softmax"} | ROWS,
    *({"op": "norm", "kind": kind} | ROWS for kind in ("layer", "rms")),
    *({"op": "elementwise", "elements": 9999, "kind": kind} for kind in ("add", "pow", "copy", "gelu")),
]
REFUSED = [
    GEMM | {"dtype": "nvfp4"},
    GEMM | dict.fromkeys("mnk", 4096),
    GEMM | {"dtype": "fp8", "batch": 2},
    GEMM | {"dtype": "fp8_block"},
    ATTENTION | {"kv_dtype": "fp8"},
    GEMM | {"dtype": "int8_wo"},
    ATTENTION | {"window": 4, "causal": False},
    MLA | {"projections": True},
    MOE | {"dtype": "fp8"},
    {"op": "elementwise", "elements": 8, "kind": "silu", "inputs": 2},
]
COLLECTIVES = [
    {"op": "collective", "kind": kind, "bytes": 4000, "gpus": 2}
    for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")
]
GRAPH = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> { return %x : tensor<4xf32> }
func.func private @layer(%x: tensor<64x128xf32> {tf.aliasing_output = 0 : i32}, %w: tensor<128x128xf32>,
                         %i: tensor<i64>) -> tensor<64x128xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<64x128xf32>, tensor<128x128xf32>) -> tensor<64x128xf32>
  %z = stablehlo.tanh %y : tensor<64x128xf32>
  return %z : tensor<64x128xf32>
}
"""


def cases_of(queries, power=False):
    return [Case.of(query, power=power) for query in queries]


def failures(results):
    return {str(outcome.case): outcome.failure for outcome in results.outcomes if outcome.failure}


def test_every_runner_gives_a_checked_row_or_declines(driver, hasty, tmp_path):
    cases = cases_of(RUNNABLE + REFUSED) + cases_of([GEMM], power=True)
    results = measure(cases, local_devices(simulate=True), tmp_path / "store", hasty)
    kinds = {case: failure.kind for case, failure in failures(results).items()}
    assert kinds == dict.fromkeys(map(str, cases_of(REFUSED)), "unsupported")
    for outcome in results.outcomes:
        if row := outcome.row:
            counted = outcome.case.kernel.work(DTYPES[row["dtype"]]).memory_bytes
            assert 0.4 < row["memory_bytes"] / counted < 8, outcome.case
            assert row["output_error"] < 0.01, outcome.case
    rows = parquet_store.read(tmp_path / "store", "gemm")
    assert sorted(rows["runtime_ms"]) == sorted(
        row["runtime_ms"] for row in results.rows if row["op"] == "gemm"
    )
    assert len(parquet_store.parts(tmp_path / "store")) == 8
    assert rows["power_w"].count() == rows["energy_j"].count() == 1
    everywhere = ["gpu", "gpu_uuid", "driver_version", "power_limit_w", "simulated", "backend", "source"]
    assert rows[everywhere].drop_duplicates().to_numpy().tolist() == [
        ["h100-sxm", "GPU-feed-0", "580.0-stand-in", 700, True, "torch", "collector"]
    ]
    assert rows[["library_version", "spread", "samples", "measured_at"]].notna().all(axis=None)
    assert not measurements.disturbed(rows).any()


@pytest.mark.slow
def test_each_mask_gives_a_checked_row(hasty):
    masks = [
        {"window": 4, "q_len": 8},
        {"pattern": "strided", "stride": 4},
        {"pattern": "neighbourhood", "window": 3, "grid_width": 4, "causal": False},
        {"pattern": "block_sparse", "density": 0.5, "block": 4},
    ]
    results = measure(cases_of(ATTENTION | mask for mask in masks), local_devices(simulate=True), None, hasty)
    assert failures(results) == {}
    assert [row["kernel_name"] for row in results.rows] == ["flex_attention"] * len(masks)


def test_block_scales_are_padded_and_few_int8_rows_too_as_cuda_needs(monkeypatch):
    import torch

    from gpucast_collector.runners import prepare

    seen = {}
    monkeypatch.setattr(torch, "_scaled_mm", lambda _, __, left, right, **___: seen.update(scales=right))
    monkeypatch.setattr(torch, "_int_mm", lambda left, _: seen.setdefault("rows", left))
    for query in (GEMM | {"dtype": "fp8_block", "n": 256, "k": 640}, GEMM | {"dtype": "int8", "m": 16}):
        kernel = prepare(Case.of(query), torch.device("cpu"))
        kernel.call(*kernel.inputs)
    assert (seen["scales"].shape, seen["scales"].stride()) == ((5, 2), (1, 8))
    assert len(seen["rows"]) > 16


def test_stablehlo_runs_through_pjrt_and_is_stored_with_its_text(hasty, tmp_path):
    refused = {
        "no function @other": {"text": GRAPH, "entry": "other"},
        "fixed shape": {"text": GRAPH.replace("4xf32", "?xf32")},
        "cannot read": {"text": GRAPH[:200]},
    }
    queries = [{"op": "mlir"} | query for query in ({"text": GRAPH, "entry": "layer"}, *refused.values())]
    results = measure(cases_of(queries), local_devices(simulate=True, gpu="l40s"), tmp_path, hasty)
    messages = " ".join(outcome.failure.message for outcome in results.outcomes if outcome.failure)
    assert [words for words in refused if words not in messages] == []
    [row] = parquet_store.read(tmp_path, "mlir").to_dict("records")
    assert (row["text"], row["entry"], row["gpu"], row["simulated"]) == (GRAPH, "layer", "l40s", True)
    assert row["memory_bytes"] >= 4 * (2 * 64 * 128 + 128 * 128)
    assert row["runtime_ms"] > 0


@pytest.mark.slow
def test_collectives_and_a_chunk_of_queries(hasty):
    queries = [*COLLECTIVES, ATTENTION | {"q_len": 4}]
    results = measure(cases_of(queries), local_devices([0, 1], simulate=True), settings=hasty)
    assert failures(results) == {}
    rows = measurements.from_rows("collective", [row for row in results.rows if row["op"] == "collective"])
    assert (len(rows), rows["output_error"].max()) == (5, 0)


@pytest.fixture(scope="module")
def gpus():
    try:
        return local_devices()
    except NoGpu as error:
        pytest.skip(str(error))


@pytest.mark.gpu
def test_on_a_gpu_every_runner_is_right_inside_a_graph(gpus):
    queries = [*RUNNABLE, ATTENTION | {"q_len": 4}, GEMM | {"backend": "triton", "dtype": "fp16"}]
    results = measure(cases_of(queries), gpus[:1])
    assert {failure.kind for failure in failures(results).values()} <= {"unsupported"}, failures(results)
    assert len(results.rows) > 0.7 * len(queries), failures(results)
    assert {row["timing"] for row in results.rows if row["op"] != "moe"} == {"graph"}
    assert not any(row["simulated"] for row in results.rows)


@pytest.mark.gpu
def test_on_a_gpu_figures_are_near_its_roofs(gpus):
    spec = gpus[0].spec
    n = int(spec.l2_mib * 2**20) // 2 // 4096 // 2
    heavy, cached = (
        GEMM | {"dtype": "fp16"} | dict(zip("mnk", sizes, strict=True))
        for sizes in ([8192] * 3, [1, n, 4096])
    )
    rows = measure(
        cases_of([heavy], power=True) + cases_of([cached]), gpus[:1], settings=TimingSettings()
    ).rows
    heavy, cached = sorted(rows, key=lambda row: -row["m"])
    assert 0.3 < 2 * 8192**3 / heavy["runtime_ms"] / 1e9 / spec.peak_tflops["fp16"] < 1.3
    assert heavy["memory_bytes"] == pytest.approx(3 * 2 * 8192**2, rel=0.1)
    assert gpus[0].mig or 1.5 * heavy["idle_power_w"] < heavy["power_w"] < 1.1 * heavy["power_limit_w"]
    # These weights fit in L2, so only a cold cache keeps them below the rate of DRAM.
    assert 2 * n * 4096 / cached["runtime_ms"] / 1e6 < spec.bandwidth_gb_s


@pytest.mark.gpu
def test_on_a_gpu_stablehlo_agrees_with_the_cpu(gpus):
    results = measure(cases_of([{"op": "mlir", "text": GRAPH, "entry": "layer"}]), gpus[:1])
    assert failures(results) == {}
    assert results.rows[0]["output_error"] < 0.01


@pytest.mark.gpu
def test_on_two_gpus_collectives_run(gpus):
    if len(gpus) < 2:
        pytest.skip("There is one GPU.")
    assert failures(measure(cases_of(COLLECTIVES), gpus[:2])) == {}
