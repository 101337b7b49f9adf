"""AMD's tables, XLA's and three labs', on made-up rows in their upstream layouts."""

import pandas as pd
import pytest

from gpucast_data.importers import load_measurements
from gpucast_data.importers.datasets import checking_measurements


def write(root, name, rows):
    (root / name).parent.mkdir(exist_ok=True)
    pd.DataFrame(rows).to_csv(root / name, index=False)


def loaded(root, op, names):
    return list(load_measurements([root], op)[names.split()].itertuples(index=False, name=None))


def test_amd_keeps_the_fastest_kernel_of_a_shape_and_no_copied_line(tmp_path):
    row = {"gpu": "mi300x-or-mi325x", "gfx": "gfx942", "cu_num": 304, "kind": "a8w8_blockscale", "B": None}
    row |= {"M": 16, "N": 512, "K": 256, "q_dtype_w": None, "us": 9.0}
    others = [{"us": 7.0}, {"M": 32, "us": 7.0}, {"M": 64, "us": 0.0}, {"gpu": "mi308x"}]
    others += [{"kind": "a8w8", "q_dtype_w": "torch.int8"}]
    write(tmp_path, "aiter/gemm.csv.gz", [row, *(row | other for other in others)])
    assert loaded(tmp_path, "gemm", "gpu dtype m n k runtime_ms") == [
        ("mi300x", "fp8_block", 16, 512, 256, 0.007),
        ("mi300x", "int8", 16, 512, 256, 0.009),
    ]


def test_amds_experts_take_their_format_from_activations_weights_and_scales(tmp_path):
    row = {"gpu": "mi350x-or-mi355x", "gfx": "gfx950", "cu_num": 256, "token": 4, "model_dim": 1024}
    row |= {"inter_dim": 256, "expert": 16, "topk": 2, "use_g1u1": 1, "us": 50.0}
    row |= {"q_dtype_a": "torch.float8_e4m3fnuz", "q_dtype_w": "torch.float4_e2m1fn_x2"}
    write(tmp_path, "aiter/moe.csv", [row | {"q_type": "QuantType.per_1x32"}])
    assert loaded(tmp_path, "moe", "gpu dtype tokens intermediate experts runtime_ms") == [
        ("mi355x", "mxfp4_fp8", 4, 256, 16, 0.05)
    ]


def test_a_reduce_scatter_of_xla_counts_the_buffer_before_it_is_scattered(tmp_path):
    row = {"gpu": "sm_90", "op": "all-gather", "dtype": "F32", "output_elements": 1000}
    row |= {"devices_per_group": 8, "bytes_per_s": 4e7}
    write(tmp_path, "xla-tables/collectives.csv", [row, row | {"op": "reduce-scatter"}])
    assert loaded(tmp_path, "collective", "kind bytes runtime_ms") == [
        ("all_gather", 4000, pytest.approx(0.1)),
        ("reduce_scatter", 32000, pytest.approx(0.8)),
    ]


def test_xla_teaches_only_the_gpus_that_no_other_lab_measured_and_checks_the_rest(tmp_path):
    row = {"gpu": "sm_90", "b": 1, "m": 8, "n": 16, "k": 32, "dtype": "bf16xbf16->bf16", "us": 5, "tflops": 1}
    write(tmp_path, "xla-tables/matmul.csv", [row, row | {"gpu": "gfx950"}, row | {"dtype": "f32xf32->f32"}])
    assert loaded(tmp_path, "gemm", "gpu") == [("h100-sxm",), ("mi355x",)]
    assert list(checking_measurements([tmp_path], "gemm")["gpu"]) == ["h100-sxm"]


def test_frontiers_heads_are_split_by_tp_and_a_chunk_counts_among_its_keys(tmp_path):
    chunk = {"gpu": "h800", "model": "made-up", "n_embd": 2048, "n_q_head": 32, "n_kv_head": 2}
    chunk |= {"num_tensor_parallel_workers": 4, "batch_size": 1, "prefill_chunk_size": 64}
    chunk |= {"kv_cache_size": 1000, "is_prefill": True, "attn_prefill_ms": 0.3, "attn_decode_ms": 0.1}
    chunk |= {"is_mixed_batch": False, "is_true_mixed_batch": None, "profiling_precision": "BF16"}
    chunk |= {"measurement_type": "KERNEL_ONLY"}
    decode = chunk | {"is_prefill": False, "measurement_type": "CUDA_EVENT"}
    write(tmp_path, "kernel-labs/frontier_attention.csv", [chunk, decode, chunk | {"is_mixed_batch": True}])
    assert loaded(tmp_path, "attention", "q_len kv_len heads kv_heads head_dim runtime_ms timing") == [
        (64, 1064, 8, 1, 64, 0.3, "profiler"),
        (1, 1001, 8, 1, 64, 0.1, "eager"),
    ]
    assert len(checking_measurements([tmp_path], "attention")) == 2


def test_apexs_runs_across_nodes_are_left_out(tmp_path):
    row = {"gpu": "H100-SXM-80GB", "num_nodes": 1, "num_gpus_per_node": 4, "size(kb)": 2, "time(us)": 20}
    row |= {"op": "alltoall"}
    write(tmp_path, "kernel-labs/apex_collectives.csv", [row, row | {"num_nodes": 2}])
    assert loaded(tmp_path, "collective", "gpu kind bytes gpus runtime_ms") == [
        ("h100-sxm", "all_to_all", 2048, 4, 0.02)
    ]
