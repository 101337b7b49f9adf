"""Export KernelBench's programs to MLIR, for `python -m research.mlir_scores`.

    python traces/export_mlir.py DATA_FOLDER OUT_FOLDER stablehlo|linalg

It runs the programs' Python. StableHLO comes from torchax, which needs a torch before 2.13, and linalg from
torch-mlir: install them and einops in an environment of their own.
A program that cannot be exported gets a .failed file.
"""

import sys
from pathlib import Path

import torch
from builders import kernelbench_program, kernelbench_sources

from gpucast_models.workloads.torch.tracing.as_on_gpu import Unfilled


def as_stablehlo(program):
    import jax
    import torchax.ops.jaten  # noqa: F401 (fills the table of operators)
    from torchax.export import exported_program_to_jax, extract_avals
    from torchax.ops.mappings import t2j_dtype

    _, weights, function = exported_program_to_jax(program, export_raw=True)
    shapes = [jax.ShapeDtypeStruct(it.shape, t2j_dtype(it.dtype)) for it in weights]
    traced = jax.jit(function).trace(shapes, (tuple(extract_avals(program)), {}))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    # The programs were timed with PyTorch's defaults: TF32 for convolutions alone.
    return text.replace("precision = [DEFAULT, DEFAULT]", "precision = [HIGHEST, HIGHEST]")


def as_linalg(program):
    from torch_mlir import fx
    from torch_mlir.extras.fx_decomp_util import get_decomposition_table

    # A graph with no state takes its weights as arguments, so none has to be made.
    graph = program.run_decompositions(get_decomposition_table()).graph_module
    return str(fx.stateless_fx_import(graph, output_type="linalg-on-tensors"))


if __name__ == "__main__":
    data, out, dialect = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    export = {"stablehlo": as_stablehlo, "linalg": as_linalg}[dialect]
    for name, source in kernelbench_sources([data]).items():
        path = (out / dialect / name).with_suffix(".mlir")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            continue
        try:
            with torch.device("meta"), Unfilled():
                module, inputs = kernelbench_program(source)
            if any(isinstance(layer, torch.nn.RNNBase) for layer in module.modules()):
                raise NotImplementedError("export unrolls a recurrent layer into tens of thousands of ops")
            with torch.no_grad(), torch.device("meta"):
                path.write_text(export(torch.export.export(module, inputs)))
        except Exception as error:
            path.with_suffix(".failed").write_text(f"{type(error).__name__}: {error}")
            print(name, type(error).__name__, str(error)[:200], file=sys.stderr)
