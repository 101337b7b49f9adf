"""Our commands, defaults and refusals, beside those of vLLM itself."""

import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from gpucast_data.engines.profile import capability
from gpucast_data.gpus import resolve_gpu
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.cluster import host_gpus
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_models.loading import load_predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_planner.plans.kinds import answer_plan

pytestmark = pytest.mark.slow


def config(model_type, architecture, **changes):
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 64000,
        "max_position_embeddings": 131072,
        "dtype": "bfloat16",
    } | changes


EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FOUR_BITS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}
GROUPS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": FOUR_BITS}},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
LLAMA, MOE = ("llama", "LlamaForCausalLM"), ("qwen3_moe", "Qwen3MoeForCausalLM")
CONFIGS = {
    "dense": config(*LLAMA),
    "small": config(*LLAMA, num_hidden_layers=2),
    "other-vocabulary": config(*LLAMA, num_hidden_layers=2, vocab_size=32000),
    "ten-kv-heads": config(*LLAMA, hidden_size=5120, num_attention_heads=40, num_key_value_heads=10),
    "short": config(*LLAMA, max_position_embeddings=4096, dtype="float32"),
    "classifier": config("llama", "LlamaForSequenceClassification", num_labels=1),
    "blocks": config(*LLAMA, intermediate_size=11008, quantization_config=BLOCKS),
    "awq": config(*LLAMA, intermediate_size=11008, quantization_config=AWQ, dtype="float16"),
    "gptq": config(*LLAMA, intermediate_size=11008, quantization_config=GPTQ, dtype="float16"),
    "experts": config(*MOE, **EXPERTS),
    "experts-blocks": config(*MOE, **EXPERTS, quantization_config=BLOCKS),
    "experts-groups": config(*MOE, **EXPERTS, quantization_config=GROUPS),
    "experts-awq": config(*MOE, **EXPERTS, quantization_config=AWQ, dtype="float16"),
    "latent": config(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        num_key_value_heads=32,
        head_dim=None,
        n_routed_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=256,
        num_nextn_predict_layers=1,
    ),
    "windows": config("gemma3_text", "Gemma3ForCausalLM", sliding_window=1024, num_hidden_layers=18),
    "recurrent": config(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        num_hidden_layers=32,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
        mamba_ssm_dtype="float32",
    ),
}
GPUS = ("t4", "a100-sxm-80gb", "l40s", "h100-sxm", "gb200")


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """A deployment of one of CONFIGS, whether or not we would refuse it."""
    root, predictor = tmp_path_factory.mktemp("configs"), load_predictor(None, local=True)
    for name, content in CONFIGS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(content))

    def deploy(model, gpu, *, ran=True, **fields):
        if "draft_model" in fields:
            fields["draft_model"] = str(root / fields["draft_model"])
        server = LlmServer(model=str(root / model), **fields)
        return Deployment(predictor, resolve_gpu(gpu)[0], server, ran=ran)

    deploy.root, deploy.predictor = root, predictor
    return deploy


def ask_vllm(launcher, folder, gpu, commands):
    """``commands`` has a deployment for each, and vLLM is given the least cache that it expects."""
    asked, answered = (folder / f"{gpu.name}-{name}.json" for name in ("cases", "answers"))
    caches = {
        command: (one.worst_memory.cache or one.memory.cache) * (one.server.dp == 1)
        for command, one in commands.items()
    }
    asked.write_text(json.dumps(caches))
    card = {"name": gpu.name, "capability": capability(gpu), "memory_bytes": gpu.memory_bytes}
    settings = {"CARD": json.dumps(card | {"count": host_gpus(gpu, None)}), "VLLM_CACHE_ROOT": str(folder)}
    settings["VLLM_HOST_IP"] = "127.0.0.1"
    script = Path(__file__).with_name("start.py")
    subprocess.run([launcher, sys.executable, script, asked, answered], env=os.environ | settings, check=True)
    return json.loads(answered.read_text())


@pytest.fixture(scope="module")
def vllm(program, tmp_path_factory, planned, refused, plain, wide):
    """vLLM's answer to a deployment's command. It is slow to import, so all are asked for at once."""
    by_gpu = defaultdict(dict)
    for deployment, command in (*planned, *refused, *plain, *wide):
        by_gpu[deployment.gpu][command] = deployment
    ask = partial(ask_vllm, program("with-vllm"), tmp_path_factory.mktemp("answers"))
    with ThreadPoolExecutor(2) as pool:
        answers = dict(zip(by_gpu, pool.map(ask, by_gpu, by_gpu.values()), strict=True))
    return lambda deployment, command: answers[deployment.gpu][command]


def seeded_plans():
    rng = random.Random(0)
    for model in [name for name in CONFIGS if name != "latent"] * 5:
        gpu = rng.choice(GPUS)
        settings = [
            {},
            {"tp": rng.choice((2, 4, 8))},
            {"tp": rng.choice((2, 4, 8)), "pp": 2},
            {"gpu_memory_utilization": 0.8},
            {"max_batched_tokens": 512},
            {"dtype": rng.choice(("fp8", "fp16"))},
            {"offload_weights_gib": 1},
            # Elsewhere it takes FlashInfer, which does not import without a GPU.
            {"kv_dtype": "fp8"} if gpu in ("l40s", "h100-sxm") else {},
            {"draft_model": "small", "speculative_tokens": 2, "acceptance_rate": 0.6},
        ]
        lengths = {"input_tokens": rng.choice((200, 3000, 20_000)), "output_tokens": rng.choice((20, 300))}
        kind = rng.choice(("search", "search", "fleet", "split", "replay"))
        yield kind, model, gpu, rng.choice(settings) | rng.choice(settings), lengths


@pytest.fixture(scope="module")
def planned(deployed):
    printed = {}
    for kind, model, gpu, serving, lengths in seeded_plans():
        document = {
            "model": model,
            "traffic": {"rate_rps": 0.2} | lengths,
            "slo": {"ttft_ms": 60_000, "tpot_ms": 200},
            "prices": {gpu: 1},
            "serving": serving
            | ({"draft_model": str(deployed.root / "small")} if "draft_model" in serving else {}),
        } | ({"pools": [{"gpu": gpu}]} if kind == "replay" else {})
        try:
            answer = answer_plan(kind, document, deployed.predictor, deployed.root)
        except InputError:
            continue
        for row in answer.get("pools") or [answer["choice"]]:
            # A command for another checkpoint names no folder to read.
            if "_CHECKPOINT" not in row["command"]:
                split = {name: row[name] for name in ("tp", "pp", "dp", "ep") if name in row}
                printed[row["command"], gpu] = deployed(
                    model, gpu, **serving | split | {"dtype": row["dtype"]}
                )
    return [(deployment, command) for (command, _), deployment in printed.items()]


def test_vllm_takes_every_command_that_plans_print(planned, vllm):
    assert len(planned) > 40
    for deployment, command in planned:
        answer, server = vllm(deployment, command), deployment.server
        assert "refusal" not in answer, f"{deployment.gpu.name}: {command}\n{answer['refusal']}"
        assert (answer["tp"], answer["dp"], answer["ep"]) == (server.tp, server.dp, server.ep)
        assert answer.get("pp", 1) == server.pp


MTP = {"speculative_tokens": 2, "acceptance_rate": 0.8}
# A model, its GPU, fields and phase, and what vLLM must make of the command.
WIDE = [
    ("latent", "h100-sxm", {"dp": 8, "ep": 8} | MTP, "both", {"gpus_on_a_node": 8, "drafts": ["mtp", 2]}),
    ("latent", "h100-sxm", {"dp": 16, "ep": 16}, "both", {"gpus_on_a_node": 8, "all_to_all": "deepep_v2"}),
    ("latent", "h100-sxm", {"dp": 16, "ep": 16}, "prefill", {"role": "kv_producer"}),
    ("latent", "h100-sxm", {"dp": 32, "ep": 32} | MTP, "decode", {"all_to_all": "deepep_low_latency"}),
    ("latent", "h100-sxm", {"tp": 16, "dp": 2, "ep": 32}, "both", {"gpus_on_a_node": 8}),
    ("latent", "gb200", {"dp": 72, "ep": 72, "balanced_experts": True}, "decode", {"spare_experts": 32}),
    ("experts", "h100-sxm", {"tp": 4, "dp": 3, "ep": 12}, "both", {"gpus_on_a_node": 4}),
    ("experts", "gb200", {"tp": 2, "dp": 4}, "decode", {"gpus_on_a_node": 4, "role": "kv_consumer"}),
    ("dense", "h100-sxm", {"tp": 2, "dp": 2}, "both", {"gpus_on_a_node": 4, "role": None}),
]


@pytest.fixture(scope="module")
def wide(deployed):
    servers = [(deployed(model, gpu, ran=False, **fields), phase) for model, gpu, fields, phase, _ in WIDE]
    return [(one, one.command(64, 2000, phase)) for one, phase in servers]


@pytest.mark.parametrize("at", range(len(WIDE)))
def test_vllm_reads_a_wide_or_split_command_as_we_mean_it(at, wide, vllm):
    (deployment, command), meant = wide[at], WIDE[at][-1]
    answer, server = vllm(deployment, command), deployment.server
    assert "refusal" not in answer, f"{command}\n{answer['refusal']}"
    assert answer | meant | {"tp": server.tp, "dp": server.dp, "ep": server.ep} == answer


REFUSED = [
    ("ten-kv-heads", "h100-sxm", {}, "--tensor-parallel-size=8", {"tp": 8}, "10 is not divisible by 8"),
    ("ten-kv-heads", "h100-sxm", {}, "--tensor-parallel-size=5", {"tp": 5}, "14336 is not divisible by 5"),
    ("dense", "h100-sxm", {}, "--tensor-parallel-size=3", {"tp": 3}, "attention heads"),
    ("dense", "h100-sxm", {}, "--enable-expert-parallel", {"tp": 2, "ep": 2}, "Number of experts"),
    ("blocks", "h100-sxm", {}, "--tensor-parallel-size=4", {"tp": 4}, "block_k = 128"),
    ("awq", "h100-sxm", {}, "--tensor-parallel-size=4", {"tp": 4}, "not aligned"),
    ("experts-groups", "h100-sxm", {}, "--tensor-parallel-size=4", {"tp": 4}, "divisible by group_size"),
    ("dense", "h100-sxm", {}, "--max-num-seqs=9000", {"max_batch": 9000}, "max_num_seqs"),
    ("recurrent", "l40s", {}, "--max-num-seqs=2000", {"max_batch": 2000}, "Mamba cache blocks"),
    ("windows", "h100-sxm", {}, "--dtype=float16", {"dtype": "fp16"}, "does not support float16"),
    ("dense", "t4", {}, "--kv-cache-dtype=fp8", {"kv_dtype": "fp8"}, "FP8 KV cache is not supported"),
    (
        "dense",
        "h100-sxm",
        {},
        """--speculative-config='{"model": "ROOT/other-vocabulary", "num_speculative_tokens": 2}'""",
        {"draft_model": "other-vocabulary", "speculative_tokens": 2, "acceptance_rate": 0.5},
        "same vocabulary size",
    ),
]


@pytest.fixture(scope="module")
def refused(deployed):
    """A good command with a bad flag after it."""
    good = [deployed(model, gpu, **fields) for model, gpu, fields, *_ in REFUSED]
    flags = (flag.replace("ROOT", str(deployed.root)) for _, _, _, flag, _, _ in REFUSED)
    return [(one, f"{one.command(8, 100)} {flag}") for one, flag in zip(good, flags, strict=True)]


@pytest.mark.parametrize("at", range(len(REFUSED)))
def test_vllm_refuses_what_we_refuse(at, deployed, refused, vllm):
    model, gpu, fields, _, change, words = REFUSED[at]

    with pytest.raises(InputError):
        deployed(model, gpu, **fields | change, ran=False)
    assert words in vllm(*refused[at]).get("refusal", "")


@pytest.fixture(scope="module")
def plain(deployed):
    return [(deployed("small", gpu), f"vllm serve {deployed.root / 'small'}") for gpu in GPUS]


def test_the_defaults_are_vllms(plain, vllm):
    for ours, command in plain:
        theirs = vllm(ours, command)
        assert (ours.max_batched_tokens, ours.max_batch) == (
            theirs["max_batched_tokens"],
            theirs["max_batch"],
        )
        assert theirs["share"] == 1
