"""Our count of a fine-tuning step, beside Hugging Face's real trainer and beside ``predict_module``."""

import weakref

import pytest

import gpucast

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

pytestmark = pytest.mark.slow

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
JOB = {"op": "llm_training", "gpu": "h100-sxm", "gpus": 1}


class Allocations(TorchDispatchMode):
    """The most bytes that tensors held at once."""

    def __init__(self, tensors):
        super().__init__()
        self.live, self.peak_bytes = {}, 0
        self.note(tensors)

    def note(self, tensors):
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(tensors) if torch.is_tensor(leaf)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.note(result)
        return result


def built(config, job):
    dtype = torch.float32 if job.get("mixed_precision") else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=dtype
    )
    if rank := job.get("lora_rank"):
        targets = job.get("lora_targets", "all-linear")
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))
    return model


def trainer_peak_bytes(model, job, folder):
    settings = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        bf16=True,
        max_steps=2,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["global_batch"] // job["micro_batch"],
        gradient_checkpointing=job.get("recompute") == "full",
        optim=job["optimizer"],
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    tokens = torch.arange(1, job["seq_len"] + 1)
    rows = [{"input_ids": tokens, "labels": tokens}] * 2 * job["global_batch"]
    trainer = transformers.Trainer(model=model, args=settings, train_dataset=rows)
    with Allocations(list(model.parameters())) as allocations:
        trainer.train()
    return allocations.peak_bytes


def tensor_bytes(query):
    from gpucast_data.queries.parsing import parse_as
    from gpucast_data.workloads.llm_training import LlmTraining
    from gpucast_models.workloads.llm_training.plan import plan_for
    from gpucast_models.workloads.llm_training.trainer_memory import trainer_memory

    asked = parse_as("llm_training", LlmTraining, query)
    return sum(trainer_memory(plan_for(asked.workload, asked.gpu, local=False)).tensors.values())


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ({}, {}),
        ({}, {"mixed_precision": True}),
        ({}, {"mixed_precision": True, "recompute": "full", "seq_len": 64}),
        ({}, {"lora_rank": 8, "lora_targets": ["q_proj", "v_proj"]}),
        ({}, {"lora_rank": 8, "recompute": "full"}),
        ({"vocab_size": 8192}, {"recompute": "full", "seq_len": 16, "global_batch": 4}),
        ({"vocab_size": 8192, "tie_word_embeddings": True}, {"seq_len": 8}),
        ({"model_type": "qwen3"}, {}),
        ({"model_type": "gemma3_text"}, {}),
        ({"model_type": "gemma2", "vocab_size": 8192}, {"recompute": "full"}),
        ({"model_type": "phi3"}, {"lora_rank": 8}),
        ({"model_type": "starcoder2"}, {}),
        (EXPERTS, {"recompute": "full"}),
    ],
)
def test_the_tensors_are_those_of_the_real_trainer(shape, changes, tmp_path):
    config = SMALL | {"model_type": "llama"} | shape
    job = {"seq_len": 256, "micro_batch": 2, "global_batch": 2, "optimizer": "adamw_torch_fused"} | changes
    model, query = built(config, job), JOB | job | {"model": config}
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert gpucast.predict(query)["trained_parameters"] == trained
    assert tensor_bytes(query) == pytest.approx(trainer_peak_bytes(model, job, tmp_path), rel=0.07)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 16}, {"mixed_precision": True}])
def test_a_traced_step_agrees_with_the_counted_one(changes):
    config = SMALL | {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 32000}
    with torch.device("meta"):
        model, tokens = built(config | {"use_cache": False}, changes), torch.zeros(8, 2048, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens}
    traced = gpucast.predict_module(model, inputs, gpu="a100-sxm-80gb", training=True, autocast="bf16")
    job = {"model": config, "gpu": "a100-sxm-80gb", "micro_batch": 8, "seq_len": 2048}
    counted = gpucast.predict(JOB | job | changes)
    for name in ("runtime_ms", "memory_bytes"):
        assert counted[name]["value"] == pytest.approx(traced[name]["value"], rel=0.15)
    for name in ("weights", "gradients", "optimizer"):
        assert counted["memory_breakdown"][name] == pytest.approx(traced["memory_breakdown"][name], rel=0.01)
