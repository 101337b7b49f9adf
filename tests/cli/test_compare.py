import pytest

import gpucast

LLM = "meta-llama/Llama-3.1-8B"


def matmul(n):
    left, right, result = f"tensor<4096x{n}xbf16>", f"tensor<{n}x4096xbf16>", "tensor<4096x4096xbf16>"
    return f"""func.func @main(%a: {left}, %b: {right}) -> {result} {{
      %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ({left}, {right}) -> {result}
      return %0 : {result}
    }}"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, n in {"small": 1024, "near": 1088, "large": 16384}.items():
        (tmp_path / f"{name}.mlir").write_text(matmul(n))


def test_variants_are_ranked_and_close_ones_are_not_told_apart(cli, programs):
    run = cli("compare", "large.mlir", "near.mlir", "small.mlir", "--gpu", "a100", "--json")
    assert [(it["rank"], it["label"], it["indistinguishable_from"]) for it in run.json_lines[0]] == [
        (1, "small.mlir", ["near.mlir"]),
        (2, "near.mlir", ["small.mlir"]),
        (3, "large.mlir", []),
    ]
    assert (
        "cannot tell small.mlir from near.mlir"
        in cli("compare", "near.mlir", "small.mlir", "--gpu", "l4").out
    )
    clear = cli("compare", "large.mlir", "small.mlir", "--gpu", "a100").out
    assert "small.mlir is ahead" in clear and "registers" in clear


def test_every_combination_gets_the_answer_that_python_gives(cli):
    run = cli(
        "compare", LLM, "--gpu", "l40s", "--gpu", "h100-sxm", "--dtype", "bf16", "--dtype", "fp8", "--json"
    )
    [entries] = run.json_lines
    query = {"op": "llm_inference", "model": LLM, "input_tokens": 1024, "output_tokens": 256}
    assert (len(entries), entries[0]["label"]) == (4, "h100-sxm dtype=fp8")
    assert entries[0]["answer"] == gpucast.predict(query | {"gpu": "h100-sxm", "dtype": "fp8"})


def test_what_does_not_fit_has_no_rank_and_its_warning_names_it(cli, tmp_path):
    plot = tmp_path / "gpus.png"
    run = cli("compare", "Qwen/Qwen3-32B", "--gpu", "l4", "--gpu", "h100-sxm", "--tp", "1", "--plot", plot)
    assert run.out.startswith("Best by throughput: 1 x h100-sxm: $") and "l4" not in run.out
    assert "l4: It does not fit" in run.err
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "gpu is required"),
        (("--by", "runtime"), "--by must be"),
        (("--plot", "a.gif"), "--plot must end"),
    ],
)
def test_a_bad_option_is_named(cli, flags, said):
    run = cli("compare", LLM, *flags)
    assert run.status == 1 and said in run.err


def test_mlir_under_another_suffix_is_not_taken_for_a_model(cli, programs, tmp_path):
    (tmp_path / "large.mlir").rename("large.stablehlo")
    run = cli("compare", "large.stablehlo", "--gpu", "l4", "--json")
    assert run.json_lines[0][0]["answer"]["matmul_flops"] == 2 * 4096**2 * 16384


def test_prices_that_no_compared_gpu_takes_are_named(cli):
    arguments = ("compare", "Qwen/Qwen3-8B", "--gpu", "h100-pcie", "--gpu", "l40s", "--by", "cost", "--json")
    ((priced, unpriced),) = cli(*arguments, "--prices", "h100=2.5, l40s=$1, t4=0.3").json_lines
    assert (priced["label"], priced["answer"]["price"]["usd_per_gpu_hour"]) == ("l40s", 1)
    assert unpriced["rank"] is None
    assert "'h100' was taken as h100-sxm" in " ".join(unpriced["answer"]["warnings"])
    assert "The price of h100-sxm, t4 was not used" in " ".join(priced["answer"]["warnings"])
