"""Fine-tuning with Hugging Face's trainer."""

import json
import random

import pytest

import gpucast
from gpucast_data.llm import known_models
from gpucast_data.schema.errors import InputError

JOB = {"op": "llm_training", "model": "Llama-3.1-8B", "gpu": "a100-sxm-80gb", "gpus": 1, "seq_len": 2048}
JOB |= {"recompute": "full"}
PARAMETERS = 8_030_261_248
LORA = {"lora_rank": 16}


def ask(**changes):
    return gpucast.predict(JOB | changes)


def value(name, **changes):
    return ask(**changes)[name]["value"]


@pytest.mark.parametrize(
    ("changes", "framework"),
    [
        ({}, "transformers"),
        (LORA | {"gpus": 8, "zero": 3}, "transformers"),
        ({"gpus": 8, "fused_loss": True}, "transformers"),
        ({"gpus": 8, "zero": 3}, "fsdp"),
        (LORA | {"gpus": 8, "pp": 2}, "megatron"),
        ({"framework": "megatron"}, "megatron"),
    ],
)
def test_it_is_the_default_for_lora_and_for_one_gpu(changes, framework):
    assert ask(**changes)["framework"] == framework


@pytest.mark.parametrize(
    ("changes", "each_bytes"),
    [({}, (2, 2, 4)), ({"mixed_precision": True}, (4, 4, 8)), ({"dtype": "fp16"}, (4, 4, 8))],
)
def test_the_state_is_in_the_format_of_the_weights(changes, each_bytes):
    parts = ask(**changes)["memory_breakdown"]
    assert tuple(parts[name] / PARAMETERS for name in ("weights", "gradients", "optimizer")) == each_bytes


def test_an_8b_model_is_tuned_whole_on_one_a100_with_an_8_bit_optimizer():
    answer = ask(optimizer="adamw_bnb_8bit")
    assert answer["fits"]
    assert 6 * PARAMETERS < answer["memory_bytes"]["value"] < 7.5 * PARAMETERS
    assert answer["basis"]["runtime"] == "measured_gpu"


def test_a_paged_optimizer_costs_time_only_once_it_spills():
    assert value("runtime_ms", optimizer="paged_adamw_8bit") == value("runtime_ms", optimizer="adamw_8bit")
    paged, plain = (ask(gpu="l40s", optimizer=name) for name in ("paged_adamw_8bit", "adamw_8bit"))
    assert (paged["fits"], plain["fits"]) == (True, False)
    assert paged["host_memory_bytes"] == pytest.approx(plain["overflow"]["excess_bytes"], rel=0.1)
    assert paged["runtime_ms"]["value"] > plain["runtime_ms"]["value"]


def test_nf4_saves_memory_and_its_unpacking_slows_short_batches_most():
    assert ask(**LORA, dtype="nf4")["memory_breakdown"]["weights"] == pytest.approx(5.9e9, rel=0.03)
    short, long = (
        value("runtime_ms", **LORA, seq_len=n, dtype="nf4") / value("runtime_ms", **LORA, seq_len=n)
        for n in (256, 8192)
    )
    assert short > 1.1
    assert long == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "q_proj,v_proj", "['V_proj', 'q_proj']"])
def test_only_the_target_modules_get_adapters(targets):
    answer = ask(**LORA, lora_targets=targets)
    assert answer["trained_parameters"] == 32 * 16 * (2 * 4096 + 4096 + 1024)
    assert answer["runtime_ms"]["value"] < value("runtime_ms", **LORA)


def test_a_fused_loss_never_holds_all_the_logits():
    saved = value("memory_bytes", **LORA) - value("memory_bytes", **LORA, fused_loss=True)
    assert saved == pytest.approx(2048 * 128256 * 12, rel=0.2)


def test_each_epoch_ends_with_a_short_batch():
    assert ask(dataset_size=1001, epochs=3, global_batch=8)["budget"]["steps"] == 3 * 126


@pytest.mark.parametrize(
    ("changes", "change"),
    [
        (LORA | {"gpu": "t4"}, {"dtype": "nf4"}),
        ({"model": "Qwen3-8B", "mixed_precision": True}, {"offload_optimizer": True}),
        ({"model": "Qwen3-32B"}, {"gpus": 4, "zero": 3, "framework": "transformers"}),
    ],
)
def test_the_advice_keeps_to_the_trainer(changes, change):
    assert (ask(**changes)["overflow"] or {}).get("change") == change


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"dtype": "nf4"}, "dtype"),
        (LORA | {"dtype": "nf4", "framework": "megatron"}, "dtype"),
        (LORA | {"lora_targets": "q_porj"}, "lora_targets"),
        (LORA | {"lora_targets": "kv_b_proj"}, "lora_targets"),
        ({"lora_targets": "q_proj"}, "lora_targets"),
        ({"epochs": 2}, "epochs"),
        ({"dataset_size": 10, "train_tokens": 1e6}, "dataset_size"),
        ({"framework": "transformers", "gpus": 2, "pp": 2}, "pp"),
    ],
)
def test_a_bad_job_is_laid_to_its_field(changes, field):
    with pytest.raises(InputError) as refused:
        ask(**changes)
    assert refused.value.field == field


def test_any_job_is_physical_and_its_advice_fits():
    rng = random.Random(3)
    for model in known_models() * 2:
        job = {
            "model": model,
            "framework": "transformers",
            "gpu": rng.choice(("h100-sxm", "rtx-4090", "t4", "mi300x")),
            "gpus": rng.choice((1, 1, 2, 16)),
            "zero": rng.choice((0, 0, 2, 3)),
            "seq_len": rng.choice((1, 300, 8192)),
            "recompute": rng.choice(("none", "selective", "full")),
            "optimizer": rng.choice(("adamw", "paged_adamw_8bit", "adafactor")),
            "mixed_precision": rng.choice((None, True)),
            "fused_loss": rng.choice((False, True)),
            **rng.choice(({}, LORA, LORA | {"dtype": "nf4"})),
        }
        answer = ask(**job)
        json.dumps(answer, allow_nan=False)
        assert answer["mfu"]["high"] <= 1
        assert min(*answer["time_breakdown"].values(), *answer["memory_breakdown"].values()) >= 0
        if change := (answer["overflow"] or {}).get("change"):
            assert ask(**job | change)["fits"], (job, change)
