"""IBM's runs of Hugging Face's trainer, as queries with their readings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpucast_data.importers.training_runs import TrainingRun, read_runs
from gpucast_data.stores.runs import Run

_USUAL_SEQ_LEN = 4096
_ROUNDING = 10
_EXPERT_WAYS = re.compile(r"-ep(\d+)")
_GRANITE_MOE = {"hidden_size": 1536, "intermediate_size": 512, "tie_word_embeddings": True}
_GRANITE_7B = _GRANITE_MOE | {
    "num_hidden_layers": 40,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 62,
    "num_experts_per_tok": 6,
    "shared_intermediate_size": 1024,
}
# The table names these models, and gives no shapes.
_MODELS: dict[str, str | Mapping[str, object]] = {
    "Mistral-7B-v0.1": "mistralai/Mistral-7B-v0.1",
    "Mixtral-8x7B-Instruct-v0.1": "mistralai/Mixtral-8x7B-v0.1",
    "gpt_bigcode-santacoder": {
        "model_type": "gpt_bigcode",
        "n_layer": 24,
        "n_embd": 2048,
        "n_head": 16,
        "n_inner": 8192,
        "n_positions": 2048,
        "multi_query": True,
        "vocab_size": 49280,
    },
    "PowerLM-3b": {
        "model_type": "granite",
        "num_hidden_layers": 40,
        "hidden_size": 2304,
        "num_attention_heads": 36,
        "intermediate_size": 9216,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "granite-3.0-3b-a800m-instruct": _GRANITE_MOE
    | {
        "model_type": "granitemoe",
        "num_hidden_layers": 32,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "num_local_experts": 40,
        "num_experts_per_tok": 8,
        "vocab_size": 49155,
    },
    "moe-7b-1b-active-shared-experts": _GRANITE_7B | {"model_type": "granitemoeshared", "vocab_size": 50257},
    "granite-4.0-tiny-preview": _GRANITE_7B
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if at % 10 == 5 else "mamba" for at in range(40)],
        "mamba_n_heads": 48,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "vocab_size": 49160,
    },
}


def load_finetuning_runs(paths: Sequence[Path]) -> list[TrainingRun]:
    """A run without readings ran out of memory."""
    return read_runs([path / "finetuning" for path in paths], "runs.csv", _run)


def _run(row: Mapping[str, str], place: str) -> TrainingRun:
    name, setup = row["model_name_or_path"].partition("/")[2].removesuffix("-GPTQ"), row["framework_config"]
    gpus, micro_batch = int(row["num_gpus"]), int(row["per_device_train_batch_size"])
    global_batch = gpus * micro_batch * int(float(row["gradient_accumulation_steps"] or 1))
    seq_len = int(float(row["seq_len"] or _USUAL_SEQ_LEN))
    # The column is a rounded quotient, so 4,096 stands as 4,090 or 4,100.
    seq_len = next((usual for usual in (2048, 4096) if abs(seq_len - usual) < _ROUNDING), seq_len)
    is_lora, ways = bool(row["peft_method"]), _EXPERT_WAYS.search(setup)
    query: dict[str, object] = {
        "op": "llm_training",
        "framework": "transformers",
        "model": _MODELS.get(name, row["model_name_or_path"]),
        "gpu": "a100-sxm-80gb",
        "gpus": gpus,
        "ep": int(ways[1]) if ways else 1,
        "zero": 3 if gpus > 1 else 0,
        "seq_len": seq_len,
        "micro_batch": micro_batch,
        "global_batch": global_batch,
        "recompute": "full",
        "dtype": "nf4" if "bnb" in setup else "int4" if "gptq" in setup else "bf16",
        # With bf16 set, FSDP keeps trained shards in 32 bits. PEFT's own preparation does so for frozen ones.
        "mixed_precision": bool(row["bf16"]) and not is_lora if gpus > 1 else setup.startswith("baseline"),
        "fused_kernels": "norms" if "foak" in setup else "none",
        "fused_loss": "liger" in setup,
        "expert_loop": "scattermoe" not in setup,
    }
    if is_lora:
        query["lora_rank"] = int(float(row["r"]))
        # Only SantaCoder has a c_attn, and it has none of the others.
        query["lora_targets"] = "c_attn" if "santacoder" in name else row["target_modules"]
        query["lora_dropout"] = float(row["lora_dropout"])
    readings = {}
    if rate := row["train_tokens_per_second"]:
        readings["runtime_ms"] = 1e3 * global_batch * seq_len / (gpus * float(rate))
    if peak_bytes := row["mem_peak_torch_mem_alloc_in_bytes"]:
        readings["memory_bytes"] = float(peak_bytes)
    return TrainingRun("fms-acceleration", name, Run(query, readings, place))
