"""Each quantiser's lists and formats, by what they make a model weigh and which kernels it runs."""

import random
import re
from collections import Counter

import pytest

from gpucast_data.llm import resolve_model
from gpucast_data.llm.configs import module_names
from gpucast_data.llm.footprint import weight_bytes
from gpucast_data.llm.lowering import Layout, Sequences, step_calls
from gpucast_data.schema.errors import InputError

DENSE = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
}
MOE = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
}
Q, K, UP, EXPERT, HEAD = 1024 * 1024, 1024 * 256, 1024 * 3072, 3 * 1024 * 512, 1024 * 4096
ATTENTION, MLP = 2 * Q + 2 * K, 3 * UP
LAYER = ATTENTION + MLP
FP8 = {"weights": {"type": "float", "num_bits": 8}, "input_activations": {"type": "float", "num_bits": 8}}
INT4 = {"weights": {"type": "int", "num_bits": 4, "group_size": 64}}
QUARK_FP8 = {"weight": {"dtype": "fp8_e4m3"}, "input_tensors": {"dtype": "fp8_e4m3"}}
QUARK_FP4 = {"weight": {"dtype": "fp4", "group_size": 32}, "input_tensors": {"dtype": "fp4"}}
AO_INT8 = {"_type": "Int8WeightOnlyConfig", "_data": {"group_size": None}}
# Each with a byte for a weight, so that the bytes saved are the weights quantised.
ONE_BYTE = {
    "ignore": {"quant_method": "compressed-tensors", "config_groups": {"all": FP8 | {"targets": ["Linear"]}}},
    "awq": {"quant_method": "awq", "bits": 8, "group_size": -1},
    "gptq": {"quant_method": "gptq", "bits": 8, "group_size": -1},
    "round": {"quant_method": "auto-round", "bits": 8, "group_size": -1},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "fp8": {"quant_method": "fp8"},
    "bnb": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    "quark": {"quant_method": "quark", "global_quant_config": QUARK_FP8},
    "torchao": {"quant_method": "torchao", "quant_type": {"default": AO_INT8}},
}


def read(config=DENSE, **quantisation):
    return resolve_model(config | {"quantization_config": quantisation}, local=False)


def saved_bytes(model):
    return 2 * model.parameters - weight_bytes(model)


def spared(method, config=DENSE, **lists):
    return saved_bytes(read(config, **ONE_BYTE[method])) - saved_bytes(
        read(config, **ONE_BYTE[method] | lists)
    )


def kernels(model):
    """The weights that a token is multiplied by, for each dtype of kernel."""
    found = Counter()
    for kernel, dtype, count in step_calls(Layout(model=model, dtype=model.dtype), [Sequences(1, 1, 9)]):
        if kernel.op == "gemm":
            found[dtype] += count * kernel.n * kernel.k
        elif kernel.op == "moe":
            found[dtype] += count * kernel.top_k * EXPERT
    return found


@pytest.mark.parametrize(
    ("method", "lists", "weights"),
    [
        ("ignore", {"ignore": ["model.layers.0", "model.layers.1.mlp", "self_attn"]}, 0),
        ("ignore", {"ignore": ["model.layers.1.self_attn.k_proj"]}, K),
        ("ignore", {"ignore": [r"re:.*self_attn\.[qkvo]_proj$"]}, 12 * ATTENTION),
        ("ignore", {"ignore": ["re:self_attn"]}, 0),
        ("ignore", {"ignore": ["re:model.layers.1.*"]}, 3 * LAYER),
        ("ignore", {"ignore": [r"re:model\.layers\.1\..*"]}, LAYER),
        ("ignore", {"ignore": [r"re:^(?!.*mlp).*"]}, 12 * ATTENTION),
        ("ignore", {"ignore": [r"re:.*\.\d{2}\.mlp"]}, 2 * MLP),
        ("awq", {"modules_to_not_convert": ["model.layers.0.", "model.layers.7."]}, 2 * LAYER),
        ("awq", {"modules_to_not_convert": ["model.layers.1"]}, 3 * LAYER),
        ("awq", {"modules_to_not_convert": ["attn", "visual"]}, 12 * ATTENTION),
        ("gptq", {"dynamic": {"-:.*attn.*": {}}}, 12 * ATTENTION),
        ("gptq", {"dynamic": {"-:attn": {}}}, 0),
        ("gptq", {"dynamic": {r"+:.*\.0\.": {"desc_act": False}, "-:.*mlp": {}}}, 11 * MLP),
        (
            "gptq",
            {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]},
            12 * ATTENTION,
        ),
        ("gptq", {"lm_head": True}, -HEAD),
        ("round", {"extra_config": {"model.layers.2.mlp.up_proj": {"bits": 16}}}, UP),
        ("round", {"extra_config": {r"attn\.[qo]": {"bits": 16, "data_type": "float"}}}, 24 * Q),
        ("round", {"block_name_to_quantize": "model.layers"}, 0),
        ("modelopt", {"exclude_modules": ["model.layers.1*"]}, 3 * LAYER),
        ("modelopt", {"ignore": ["*.mlp.*", "lm_head", "model.layers.3.self_attn"]}, 12 * MLP + ATTENTION),
        ("fp8", {"ignored_layers": ["model.layers.1"]}, LAYER),
        ("fp8", {"modules_to_not_convert": ["model.layers.*.mlp.down_proj", "mlp.gate"]}, 12 * UP),
        ("fp8", {"ignored_layers": ["model.layers.2.self_attn.qkv_proj"]}, Q + 2 * K),
        ("bnb", {"llm_int8_skip_modules": ["lm_head", "model.layers.11.mlp"]}, MLP),
        ("quark", {"exclude": ["*self_attn*", "model.layers.0.mlp"]}, 12 * ATTENTION),
        ("torchao", {"modules_to_not_convert": ["model.layers.1", "o_proj"]}, LAYER + 11 * Q),
    ],
)
def test_each_quantiser_matches_by_its_own_rule(method, lists, weights):
    assert spared(method, **lists) == weights


def test_any_list_of_compressed_tensors_spares_what_python_matches():
    sizes = dict(zip("qkvo", (Q, K, K, Q), strict=True))
    leaves = {f"self_attn.{part}_proj": size for part, size in sizes.items()}
    leaves |= {
        f"mlp.experts.{n}.{part}_proj": EXPERT // 3 for n in range(4) for part in ("gate", "up", "down")
    }
    names = {f"model.layers.{n}.{leaf}": size for n in range(12) for leaf, size in leaves.items()}
    starts = [
        ".*",
        "model.layers.1",
        r"model\.layers\.1\.",
        r".*\.[2-5]\.",
        r"model.layers.(0|11)\b",
        "layers",
    ]
    ends = ["", "gate", "[kv]_proj$", r"experts\.[01]\.", r"experts\.\d+\.down", "experts.3.up_proj", "mlp$"]
    rng = random.Random(0)
    for _ in range(60):
        patterns = [f"{rng.choice(starts)}.*{rng.choice(ends[1:])}" for _ in range(2)]
        listed = rng.sample(sorted(names), 3)
        matched = [name for name in names if name in listed or any(re.match(p, name) for p in patterns)]
        ignore = listed + [f"re:{pattern}" for pattern in patterns]
        assert spared("ignore", MOE, ignore=ignore) == pytest.approx(sum(map(names.get, matched)), abs=1), (
            ignore
        )


GEMMA = MOE | {"model_type": "gemma4_text", "enable_moe_block": True, "top_k_experts": 2, "head_dim": 128}
SEEING = {"model_type": "qwen3_vl", "text_config": DENSE | {"model_type": "qwen3_vl_text"}}


@pytest.mark.parametrize(
    ("method", "config", "names", "weights"),
    [
        ("ignore", MOE, ["model.layers.0.mlp.experts.0", "model.layers.0.mlp.experts"], 0),
        ("modelopt", MOE, ["model.layers.0.mlp.experts"], 4 * EXPERT),
        ("modelopt", MOE, ["model.layers.0.mlp*"], 4 * EXPERT),
        ("modelopt", GEMMA, ["model.layers.0.mlp*"], MLP),
        ("awq", MOE, ["gate", "mlp.gate"], 0),
        (
            "ignore",
            MOE | {"model_type": "mixtral", "intermediate_size": 512},
            [r"re:.*moe\.experts.*w2"],
            16 * EXPERT,
        ),
        ("ignore", DENSE | {"model_type": "phi3"}, ["re:.*qkv_proj"], 12 * (Q + 2 * K)),
        ("ignore", SEEING, ["model.language_model.layers.0.mlp.up_proj", "re:.*visual.*"], UP),
        ("ignore", SEEING, ["language_model.model.layers.0.mlp.up_proj"], UP),
        ("ignore", SEEING, ["model.layers.0.mlp.up_proj", "visual.blocks.1.mlp.up_proj"], UP),
        ("ignore", SEEING, [r"re:^(?!model\.language_model)"], 0),
    ],
)
def test_lists_are_matched_against_the_familys_own_names(method, config, names, weights):
    assert spared(method, config, ignore=names) == weights


@pytest.mark.parametrize(
    ("quantisation", "mlp", "attention"),
    [
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": FP8 | {"targets": ["Linear"]}, "b": INT4 | {"targets": ["re:.*mlp"]}},
            },
            ("int4", 0.5 + 2 / 64),
            ("fp8", 1),
        ),
        (
            {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {".*attn": {"bits": 8}}},
            ("int4", 0.5 + 2.5 / 128),
            ("int8_wo", 1 + 3 / 128),
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    f"model.layers.{n}.{block}": {"quant_algo": algorithm}
                    for n in range(12)
                    for block, algorithm in (("mlp", "NVFP4"), ("self_attn", "W4A16_NVFP4"))
                },
            },
            ("nvfp4", 0.5625),
            ("int4", 0.5625),
        ),
        (
            {
                "quant_method": "quark",
                "global_quant_config": QUARK_FP4,
                "layer_quant_config": {"*attn*": QUARK_FP8},
            },
            ("mxfp4_fp4", 0.5 + 1 / 32),
            ("fp8", 1),
        ),
        (
            {
                "quant_method": "torchao",
                "quant_type": {
                    "default": {
                        "_type": "FqnToConfig",
                        "_data": {
                            "fqn_to_config": {
                                "_default": AO_INT8,
                                "re:.*mlp.*": {"_type": "Int4WeightOnlyConfig"},
                            }
                        },
                    }
                },
            },
            ("int4", 0.5 + 4 / 128),
            ("int8_wo", 1),
        ),
    ],
)
def test_mixed_precision_is_weighed_and_costed_matrix_by_matrix(quantisation, mlp, attention):
    model = read(**quantisation)
    assert saved_bytes(model) == 12 * (MLP * (2 - mlp[1]) + ATTENTION * (2 - attention[1]))
    assert kernels(model) == {mlp[0]: 12 * MLP, attention[0]: 12 * ATTENTION, "bf16": HEAD}
    assert 2 * model.parameters - weight_bytes(model, "int8") == 12 * LAYER


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ({"expert_dtype": "fp4"}, "mxfp4"),
        ({"moe_quant_algo": "NVFP4", "ignore": ["*attn*"]}, "nvfp4"),
        ({"quant_method": "w4afp8"}, "int4_fp8"),
    ],
)
def test_experts_may_be_narrower_than_the_rest_of_an_fp8_checkpoint(given, dtype):
    model = read(MOE, **{"quant_method": "fp8", "weight_block_size": [128, 128]} | given)
    assert model.dtype == dtype
    assert kernels(model)[dtype] == 12 * 2 * EXPERT
    assert kernels(model)["fp8_block"] == 12 * ATTENTION


def test_scales_have_the_checkpoints_own_blocks():
    for given, block in (
        (ONE_BYTE["awq"] | {"group_size": 32}, (1, 32)),
        (ONE_BYTE["fp8"] | {"weight_block_size": [64, 128]}, (64, 128)),
    ):
        model = read(**given)
        assert model.scale_block(model.groups[0].layer, "mlp_down", model.dtype) == block


def test_a_cache_alone_may_be_quantised():
    model = read(quant_method="compressed-tensors", kv_cache_scheme={"type": "float", "num_bits": 8})
    assert (model.dtype, model.kv_dtype, model.warnings) == ("bf16", "fp8", ())


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"ignore": ["decoder.layers.0.mlp.up_proj"]}, "decoder.layers.0"),
        ({"config_groups": {"a": FP8, "b": INT4 | {"targets": ["LlamaMLP"]}}}, "LlamaMLP"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"kv_cache_scheme": {"type": "float", "num_bits": 4}}, "FP4"),
        ({"ignore": ["re:.*"]}, "none of the layers"),
    ],
)
def test_what_does_not_count_is_named(given, named):
    (warning,) = read(**ONE_BYTE["ignore"] | given).warnings
    assert named in warning


@pytest.mark.parametrize("pattern", ["(", "(?R)", "((a{999}){999}){999}", r"(?:(.)|(.)|.)*\1\2\1\2\1\2"])
def test_a_pattern_that_is_broken_or_would_not_end_is_refused(pattern, monkeypatch):
    monkeypatch.setattr(module_names, "MAX_MATCHING_S", 0.2)
    with pytest.raises(InputError, match="pattern"):
        read(**ONE_BYTE["ignore"], ignore=[f"re:{pattern}"])
