import json
from pathlib import Path

import pytest

from gpucast_collector.cases import Case
from gpucast_collector.sweeps import load_sweep, model_cases
from gpucast_data.kernels import KERNELS
from gpucast_data.kernels.triton_tiles import Tile, candidate_tiles
from gpucast_data.schema.errors import InputError

GEMM = {"op": "gemm", "m": 1, "n": 2, "k": 3}


def load(tmp_path, text, name="sweep.yaml"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return load_sweep(str(tmp_path / name))


def test_lists_cross_and_joined_keys_vary_together(tmp_path):
    text = "power: false\ncases:\n  - op: GEMM\n    m: [1, 2]\n    n, k: [[3, 4], 5]\n    dtype: BFloat16\n"
    cases = load(tmp_path, text)
    assert [tuple(case.query[name] for name in "mnk") for case in cases] == [
        (1, 3, 4),
        (1, 5, 5),
        (2, 3, 4),
        (2, 5, 5),
    ]
    as_json = [{"op": "gemm", "m": [1, 2], "n,k": [[3, 4], [5, 5]], "power": False, "gpu": "t4"}]
    assert load(tmp_path, "\ufeff" + json.dumps(as_json), "sweep.JSON") == cases


def test_a_sample_is_the_same_every_time(tmp_path):
    text = json.dumps({"op": "gemm", "sample": 30} | {side: list(range(1, 1001)) for side in "mnk"})
    ids = [case.id for case in load(tmp_path, text)]
    assert len(set(ids)) == 30
    assert ids == [case.id for case in load(tmp_path, text)]


def test_a_case_keeps_its_id_so_that_stored_sweeps_resume():
    assert (
        Case.of(GEMM).id
        == Case.of(GEMM | {"batch": 1, "gpu": "t4", "backend": "pytorch"}).id
        == "c1a961d48d85ac55"
    )
    attention = {"op": "attention", "batch": 1, "q_len": 8, "kv_len": 8, "heads": 2, "head_dim": 64}
    assert Case.of(attention).id == "e8352b9af8c9492f"
    assert Case.of(GEMM, power=False).id != Case.of(GEMM).id


def test_a_graph_is_read_from_beside_the_sweep(tmp_path):
    (tmp_path / "net.mlir").write_text("module {}")
    [case] = load(tmp_path, "- {op: mlir, file: net.mlir, entry: '@forward'}")
    assert case.query == {"op": "mlir", "text": "module {}", "entry": "forward"}
    assert load_sweep(str(tmp_path / "net.mlir")) == [Case.of({"op": "mlir", "text": "module {}"})]


@pytest.mark.parametrize(
    ("sweep", "field", "words"),
    [
        ("text", "sweep", "list of cases"),
        ({"cases": []}, "cases", "at least one"),
        ({"case": [GEMM]}, "case", "Did you mean 'cases'"),
        ({"version": 2, "cases": [GEMM]}, "version", "Upgrade"),
        ([GEMM, 7], "cases", "Entry 2"),
        ([GEMM | {"m": [1, -1]}], "m", "got -1"),
        ([GEMM | {"m": []}], "m", "empty"),
        ([GEMM | {"m,batch": 2}], "m", "twice"),
        ([{"op": "gemm", "m,n,k": [[1, 2]]}], "m,n,k", "needs 3 values"),
        ([GEMM | {"power_limit_w": 300}], "power_limit_w", "never changes"),
        ([GEMM | {"backend": "vllm"}], "backend", "torch"),
        ([GEMM | {"tile": "64x64"}], "tile", "backend: triton"),
        ([GEMM | {"num_warps": 4}], "num_warps", "Triton"),
        ([GEMM | {"power": "maybe"}], "power", "true or false"),
        ([{"op": "llm_inference"}], "op", "--from-model"),
        ([{"op": "mlir", "file": "absent.mlir"}], "file", "absent.mlir"),
        ([{"op": "gemm"} | {side: list(range(1, 101)) for side in "mnk"}], "cases", "at most 100,000"),
    ],
)
def test_a_bad_sweep_names_its_field(tmp_path, sweep, field, words):
    with pytest.raises(InputError, match=words) as refused:
        load(tmp_path, json.dumps(sweep), "sweep.json")
    assert refused.value.field == field


def test_the_full_sweep_covers_every_kernel_and_tiles():
    cases = load_sweep("full")
    assert {case.op for case in cases} == set(KERNELS)
    swept = [Tile.parse(case.query["tile"], **case.options) for case in cases if "tile" in case.query]
    assert len(swept) > 100
    assert set(swept) <= set(candidate_tiles("fp16"))


def test_a_models_cases_have_its_shapes_on_one_gpu():
    cases = model_cases("meta-llama/Llama-3.1-8B", tp=2)
    gemms = {(case.query["n"], case.query["k"]) for case in cases if case.op == "gemm"}
    assert gemms == {(3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168), (64128, 4096)}
    assert {(case.query["heads"], case.query["kv_heads"]) for case in cases if case.op == "attention"} == {
        (16, 4)
    }
    assert {case.gpus for case in cases if case.op == "collective"} == {2}


def test_the_manuals_example_loads(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/collector.md").read_text(encoding="utf-8")
    assert len(load(tmp_path, manual.split("```yaml")[1].split("```")[0])) == 12 + 2 + 40 + 2
