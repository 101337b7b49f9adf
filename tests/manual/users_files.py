"""The files that the manual's examples take for granted. All readings in them are made up."""

import csv
import json
import random
import shutil
from io import BytesIO
from pathlib import Path

import gpucast
from gpucast_data.stores.compiler_labels import read_labels
from tests.manual.pages import ROOT, blocks

GRAPH = """func.func @main(%a: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0]
    : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  return %0 : tensor<256x256xf32>
}"""
NETWORKS = """import time


def build():
    import torch

    return torch.nn.Linear(1024, 1024), torch.empty(64, 1024)


def resnet():
    import torch

    return torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU())


if __name__ == "__main__":
    time.sleep(2)
"""


def gemms(count):
    """On an L4 that is slower than the shipped model says."""
    rng = random.Random(0)
    queries = [
        {"op": "gemm", "gpu": "l4"} | {n: 128 * rng.randint(4, 40) for n in "mnk"} for _ in range(count)
    ]
    return [(query, 1.5 * gpucast.predict(query)["runtime_ms"]["value"]) for query in queries]


def rows_csv():
    rows = [f"gemm,l4,{it['m']},{it['n']},{it['k']},{ms},graph" for it, ms in gemms(200)]
    return "\n".join(["op,gpu,m,n,k,runtime_ms,timing", *rows])


def pipeweave_csv():
    rows = [f"H100,{it['m']},{it['n']},{it['k']},{100 * ms}" for it, ms in gemms(200)]
    return "\n".join(["hardware,M,N,K,avg_duration", *rows])


def fill_in_runtimes(name):
    with Path(name).open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        query = {"op": "gemm", "gpu": row["gpu"]} | {size: int(row[size]) for size in "mnk"}
        row["runtime_ms"] = 1.2 * gpucast.predict(query)["runtime_ms"]["value"]
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def _vllm_result(concurrency):
    requests, tpot_ms = 10 * concurrency, 14 + concurrency / 8
    result = {
        "backend": "openai",
        "model_id": "Qwen/Qwen3-32B",
        "request_rate": "inf",
        "max_concurrency": concurrency,
        "num_prompts": requests,
        "completed": requests,
        "total_input_tokens": 1000 * requests,
        "total_output_tokens": 200 * requests,
        "mean_ttft_ms": 80 + 4 * concurrency,
        "mean_tpot_ms": tpot_ms,
    }
    return json.dumps(result)


def _nodes():
    labels = {"nvidia.com/gpu.product": "NVIDIA-L40S", "nvidia.com/gpu.count": "4"}
    return json.dumps({"kind": "List", "items": [{"metadata": {"name": "node-1", "labels": labels}}]})


def _ttir():
    return next(it.text for it in read_labels() if (it.compiler, it.family) == ("triton", "matmul"))


def _jax_bytecode():
    import jax
    from iree.compiler import ir

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, seq, 512"), "float32")
    exported = jax.export.export(jax.jit(lambda x: x * x))(rows)
    with ir.Context():
        ir.Module.parse(exported.mlir_module()).operation.write_bytecode(content := BytesIO())
    return content.getvalue()


def _exported_program():
    import torch

    torch.export.save(
        torch.export.export(torch.nn.Linear(64, 64), (torch.empty(8, 64),)), content := BytesIO()
    )
    return content.getvalue()


def _data_folder():
    """Measurements alone. One new label would start a refit on thousands, which takes minutes."""
    Path("FOLDER/pipeweave/dataset").mkdir(parents=True)
    return pipeweave_csv()


def _deployments():
    Path("coder").mkdir()
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 32_000}
    config = {"model_type": "llama", "num_attention_heads": 32, "max_position_embeddings": 8192} | sizes
    Path("coder/config.json").write_text(json.dumps(config))
    return blocks("docs/llm-d.md", "yaml")[0]


# By the word that an example names it with: the file, and what makes its content.
_FILES = {
    "model.mlir": ("model.mlir", lambda: GRAPH),
    "graph.mlir": ("graph.mlir", lambda: GRAPH),
    "matmul.ttir": ("matmul.ttir", _ttir),
    "exported.mlirbc": ("exported.mlirbc", _jax_bytecode),
    "model.pt2": ("model.pt2", _exported_program),
    "train.py": (
        "train.py",
        lambda: NETWORKS,
    ),
    "my_models:": ("my_models.py", lambda: NETWORKS),
    "job.json": ("job.json", lambda: next(ROOT.glob("tests/**/job-profile-1-traced.json")).read_text()),
    "nodes.json": ("nodes.json", _nodes),
    "sweep.json": ("sweep.json", lambda: json.dumps({"op": "softmax", "rows": 4, "cols": 8, "power": False})),
    "my-runs.csv": ("my-runs.csv", lambda: blocks("docs/data.md", "csv")[0]),
    "mine.csv": ("mine.csv", rows_csv),
    "--data FOLDER": ("FOLDER/pipeweave/dataset/gemm_fp8_train.csv", _data_folder),
    "low.json": ("low.json", lambda: _vllm_result(1)),
    "middle.json": ("middle.json", lambda: _vllm_result(16)),
    "high.json": ("high.json", lambda: _vllm_result(64)),
    "deployments.yaml": ("deployments.yaml", _deployments),
}


def write_files_named_in(example):
    """Into the current folder, unless an earlier example has made them."""
    if "examples/" in example:
        shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
    for package in ("data", "collector"):
        if "PYTHONPATH=data:collector" in example and not Path(package).exists():
            Path(package).symlink_to(ROOT / package)
    for word, (name, content_of) in _FILES.items():
        if word in example and not (path := Path(name)).exists():
            content = content_of()
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
