"""The tables here are made up, in the public ones' layouts."""

import pandas as pd

from gpucast_data.importers.serving_rows import LeftOut
from gpucast_data.importers.serving_runs import load_power_runs, serving_rows

LOAD = {"input_tokens": 1000, "output_tokens": 200, "ttft_ms": 300, "tpot_ms": 20}
SILICON = {"isl": 1000, "osl": 1000, "silicon_ttft_ms": 300, "silicon_tpot_ms": 20, "concurrency": 64}
SILICON |= {"model_path": "deepseek-ai/DeepSeek-R1", "backend": "sglang", "system": "gb200"}
SILICON |= {"gemm_quant_mode": "fp8"}


def written(folder, name, rows):
    (folder / name).parent.mkdir(exist_ok=True)
    pd.DataFrame(rows).to_csv(folder / name, index=False)
    return [folder]


def fields(row, names):
    return [row.run.query.get(name) for name in names.split()]


def test_a_command_gives_the_server(tmp_path):
    command = "python3 -m sglang.launch_server --model-path Qwen/Qwen3-30B-A3B-FP8 --tp-size 8 --dp-size 4"
    row = LOAD | {"page": "qwen3-30b-a3b/h200.md", "gpu": "h200", "requests": 500, "speculative": False}
    paths = written(tmp_path, "serving-labs/gpustack.csv", [row | {"server_command": command}, row])

    read, without = serving_rows(paths)

    assert fields(read, "backend dtype tp dp concurrency length_cv") == ["sglang", "fp8_block", 2, 4, 500, 1]
    assert isinstance(without, LeftOut)


def test_only_the_tpot_of_a_short_run_is_learned(tmp_path):
    row = LOAD | {"model": "Qwen/Qwen3-8B", "gpu_raw": "NVIDIA H200", "framework": "vllm", "tp": 1}
    rows = [row | {"concurrency": 8, "requests": requests} for requests in (16, 80)]

    short, long = serving_rows(written(tmp_path, "serving-labs/cloudrift.csv", rows))

    assert (short.set_aside.but, long.set_aside) == (("tpot_ms",), None)


def test_sizes_that_were_multiplied_twice_are_repaired(tmp_path):
    names = ("tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size")
    row = SILICON | {"base": "deepseek-ai/DeepSeek-V3"}
    rows = [
        row | dict(zip(names, sizes, strict=True)) for sizes in ((1, 64, 8, 8), (4, 4, 1, 16), (1, 2, 1, 2))
    ]

    runs = list(serving_rows(written(tmp_path, "serving-wide/dp_attention.csv", rows)))

    assert [fields(run, "tp dp ep") for run in runs] == [[1, 8, 8], [1, 4, 4], [1, 2, 2]]
    assert fields(runs[0], "input_tokens kv_dtype") == [900, "fp8"]


def test_a_sweep_that_stalled_is_faulty(tmp_path):
    row = {"model": "Qwen/Qwen3-14B", "gpu": "B200", "num_gpus": 1, "expert_parallel": 1, "mean_batch": 8}
    row |= {"weight_dtype": "bfloat16", "mean_output_tokens": 300, "total_power_w": 500}
    rows = [row | {"task": task, "median_itl_ms": ms} for task, ms in (("gpqa", 30), ("lm-arena-chat", 7))]

    stalled, sound = load_power_runs(written(tmp_path, "mlenergy/v3.csv", rows))

    assert stalled.set_aside.is_faulty and not sound.set_aside
