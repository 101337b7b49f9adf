import json
import random

import pytest

from gpucast_data.llm import known_models
from gpucast_data.schema.errors import InputError
from gpucast_models.bundle.storage import SHIPPED, Bundle, load_bundle
from gpucast_models.predictor import Predictor

QUERY = {
    "op": "llm_training",
    "model": "meta-llama/Llama-3.1-8B",
    "gpu": "h100-sxm",
    "gpus": 16,
    "seq_len": 4096,
    "global_batch": 256,
    "zero": 1,
}
PARAMETERS = 8_030_261_248
MOE = {"model": "Qwen/Qwen3-30B-A3B"}


@pytest.fixture(scope="module")
def predictor():
    return Predictor(load_bundle(SHIPPED))


@pytest.fixture
def ask(predictor):
    return lambda **changes: predictor.predict(QUERY | changes)


def step_ms(answer):
    return answer["runtime_ms"]["value"]


def width(answer):
    return answer["runtime_ms"]["high"] / answer["runtime_ms"]["low"]


def test_flops_and_mfu_follow_the_textbook(ask):
    answer, tokens = ask(), 256 * 4096
    matrices = PARAMETERS - 128256 * 4096
    assert answer["flops"] == pytest.approx(tokens * (6 * matrices + 6 * 32 * 4096 * 4096), rel=1e-3)
    assert answer["tokens_per_s"]["value"] == pytest.approx(1e3 * tokens / step_ms(answer))
    assert answer["mfu"]["value"] == pytest.approx(answer["flops"] / (16 * 989.4e9 * step_ms(answer)))
    assert 0.3 < answer["mfu"]["value"] < 0.6
    assert ask(recompute="full", tp=2, pp=2, cp=2)["flops"] == answer["flops"]


@pytest.mark.parametrize(
    ("zero", "each_bytes"),
    [(0, (2, 4, 12)), (1, (2, 4, 12 / 16)), (2, (2, 4 / 16, 12 / 16)), (3, (2 / 16, 4 / 16, 10 / 16))],
)
def test_each_zero_stage_shares_out_one_more_part(ask, zero, each_bytes):
    parts = ask(zero=zero)["memory_breakdown"]
    found = [parts[name] / PARAMETERS for name in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx(each_bytes)


def test_recomputing_trades_time_for_activations(ask):
    none, selective, full = (ask(recompute=how) for how in ("none", "selective", "full"))
    kept = [answer["memory_breakdown"]["activations"] for answer in (none, selective, full)]
    assert kept[0] > kept[1] > 3 * kept[2]
    assert step_ms(none) < step_ms(selective) < step_ms(full) < 1.4 * step_ms(none)


def test_tensor_sequence_and_context_parallelism_split_what_they_should(ask):
    whole, tensor, context = (ask(**split)["memory_breakdown"] for split in ({}, {"tp": 4}, {"cp": 4}))
    assert tensor["weights"] == pytest.approx(whole["weights"] / 4, rel=1e-3)
    assert (context["weights"], context["optimizer"]) == (whole["weights"], whole["optimizer"])
    assert context["activations"] == pytest.approx(whole["activations"] / 4)
    assert ask(tp=4, sequence_parallel=False)["memory_breakdown"]["activations"] > tensor["activations"]


def test_the_bubble_shrinks_with_micro_batches_and_interleaving(ask):
    def bubble(**changes):
        parts = ask(model="meta-llama/Llama-3.1-405B", gpus=64, tp=8, pp=8, **changes)["time_breakdown"]
        return parts["pipeline_bubble"] / (parts["matmul"] + parts["attention"] + parts["other_kernels"])

    assert bubble(global_batch=8) == pytest.approx(7 / 8, rel=0.3)
    assert bubble(global_batch=64) == pytest.approx(bubble(global_batch=8) / 8)
    assert bubble(global_batch=8, virtual_stages=4) == pytest.approx(bubble(global_batch=8) / 4, rel=0.05)
    assert ask()["time_breakdown"]["pipeline_bubble"] == 0


def test_accumulation_takes_time_and_no_memory(ask):
    assert step_ms(ask(global_batch=512)) == pytest.approx(2 * step_ms(ask()), rel=0.03)
    assert ask(global_batch=512)["memory_bytes"] == ask()["memory_bytes"]


def test_expert_parallelism_deals_out_the_experts(ask):
    whole, dealt = ask(**MOE), ask(**MOE, ep=8)
    experts_bytes = 2 * 48 * 128 * 3 * 2048 * 768
    saved = whole["memory_breakdown"]["weights"] - dealt["memory_breakdown"]["weights"]
    assert saved == experts_bytes * 7 / 8
    assert dealt["flops"] < 9 * dealt["active_parameters"] * 256 * 4096


def test_lora_trains_only_its_adapters(ask):
    lora = ask(lora_rank=16, zero=0, framework="megatron")
    # As PEFT counts rank 16 on all seven projections.
    assert lora["trained_parameters"] == 41_943_040
    assert lora["memory_breakdown"]["optimizer"] == 12 * 41_943_040
    assert step_ms(lora) < step_ms(ask())
    assert ask(lora_rank=16, dtype="int4")["memory_breakdown"]["weights"] < 0.8 * PARAMETERS


def test_offloading_moves_the_optimizer_at_the_hosts_speed(ask):
    offloaded = ask(offload_optimizer=True, host_gb_s=20)
    assert offloaded["memory_breakdown"]["optimizer"] == 0
    assert offloaded["host_memory_bytes"] == PARAMETERS
    assert step_ms(ask()) < step_ms(offloaded) < step_ms(ask(offload_optimizer=True, host_gb_s=2))


@pytest.mark.parametrize("feature", [{"lora_rank": 8}, {"offload_optimizer": True}, {"network_gbps": 10}])
def test_an_unmeasured_feature_is_extrapolated_with_a_wide_interval(ask, feature):
    assert (ask()["basis"]["runtime"], ask(**feature)["basis"]["runtime"]) == ("measured_gpu", "extrapolated")
    assert width(ask(**feature)) > 1.5 * width(ask())


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_no_overlap_hides_a_slow_network(ask, zero):
    slow = ask(zero=zero, network_gbps=1, global_batch=16)
    # Each of two nodes must send half of the 16-bit gradients through its eight adapters.
    assert step_ms(slow) > 1e3 * PARAMETERS / 1e9
    assert slow["bound"] == "network"
    assert any("1 Gbit/s" in sentence for sentence in slow["assumptions"])
    one_node = {"zero": zero, "gpus_per_node": 16}
    assert step_ms(ask(**one_node, network_gbps=1)) == step_ms(ask(**one_node))


def test_a_power_cap_slows_the_step_and_bounds_the_power(ask):
    capped = ask(power_limit_w=350)
    assert capped["power_w"]["high"] <= 350
    assert step_ms(capped) > 1.1 * step_ms(ask())


@pytest.mark.parametrize(
    ("changes", "part", "change"),
    [
        ({"zero": 0, "seq_len": 1024}, "optimizer", {"zero": 1}),
        ({"zero": 3, "micro_batch": 4}, "logits", {"micro_batch": 2}),
        ({"zero": 3, "seq_len": 16384}, "logits", {"recompute": "selective"}),
    ],
)
def test_an_overflow_names_its_part_and_the_smallest_change(ask, changes, part, change):
    answer = ask(**changes)
    assert not answer["fits"]
    assert (answer["overflow"]["part"], answer["overflow"]["change"]) == (part, change)


def test_a_budget_adds_checkpoints_and_failures_to_the_steps(ask):
    big = {"gpus": 1024, "global_batch": 4096, "train_tokens": 15e12, "usd_per_gpu_hour": 2}
    answer = ask(**big)
    budget, days = answer["budget"], answer["budget"]["days"]["value"]
    training_days = 15e12 / answer["tokens_per_s"]["value"] / 86400
    assert days == pytest.approx(training_days + budget["checkpoint_days"] + budget["failure_days"], rel=1e-4)
    assert budget["usd"]["value"] == pytest.approx(2 * budget["gpu_hours"]["value"]) == 2 * 1024 * 24 * days
    assert budget["failures"] == pytest.approx(1024 * 24 * days / 50_000)
    watts = 1e3 * budget["energy_kwh"]["value"] / budget["gpu_hours"]["value"]
    assert watts == pytest.approx(answer["power_w"]["value"], rel=0.02)
    for factor in (0.25, 4):
        other = ask(**big, checkpoint_minutes=factor * budget["checkpoint_minutes"])
        assert other["budget"]["days"]["value"] > days
    assert answer["price"]["source"] == "the query"


def test_a_checkpoints_format_is_the_default_only_where_it_can_be_trained(ask):
    assert ask(model="Qwen/Qwen3-32B-FP8")["dtype"] == "fp8_block"
    assert ask(model="Qwen/Qwen3-32B-FP8", gpu="a100-sxm-80gb")["dtype"] == "bf16"
    assert ask(model="openai/gpt-oss-20b")["dtype"] == "bf16"
    assert ask(model="openai/gpt-oss-20b", lora_rank=8, framework="megatron")["dtype"] == "mxfp4"
    assert ask(model="openai/gpt-oss-20b", lora_rank=8)["dtype"] == "bf16"


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"tp": 3}, "gpus"),
        ({"tp": 3, "gpus": 3}, "tp"),
        ({"pp": 64, "gpus": 64}, "pp"),
        ({"ep": 2}, "ep"),
        (MOE | {"ep": 32}, "ep"),
        ({"global_batch": 100}, "global_batch"),
        ({"micro_batch": 32}, "global_batch"),
        ({"zero": 4}, "zero"),
        ({"virtual_stages": 2}, "virtual_stages"),
        ({"virtual_stages": 64, "pp": 2}, "virtual_stages"),
        ({"dtype": "int4"}, "dtype"),
        ({"dtype": "fp8", "gpu": "a100-sxm-80gb"}, "dtype"),
        ({"train_tokens": 1e12, "gpu_mtbf_hours": 1, "restart_minutes": 600}, "gpu_mtbf_hours"),
        ({"model": "/etc/hostname"}, "model"),
    ],
)
def test_a_bad_plan_is_laid_to_its_field(ask, changes, field):
    with pytest.raises(InputError) as refused:
        ask(**changes)
    assert refused.value.field == field


def test_a_bundle_without_the_part_says_so(predictor):
    with pytest.raises(InputError, match="no model of llm_training"):
        Predictor(Bundle(families=predictor.bundle.families)).predict(QUERY)


def test_any_plan_is_physical_and_its_advice_fits(predictor):
    rng, answered, advised = random.Random(5), 0, 0
    for model in known_models() * 5:
        split = {name: rng.choice((1, 1, 2, 4)) for name in ("tp", "pp", "cp", "micro_batch")}
        query = QUERY | split | {"model": model, "global_batch": None, "zero": rng.randrange(4)}
        query |= {
            "gpu": rng.choice(("h100-sxm", "gb200", "l40s", "v100-sxm-32gb", "mi300x")),
            "gpus": split["tp"] * split["pp"] * split["cp"] * rng.choice((1, 3, 8, 64)),
            "seq_len": rng.choice((16, 1000, 4096, 2**17, 2**24)),
            "recompute": rng.choice(("none", "selective", "full")),
            "lora_rank": rng.choice((None, None, 8)),
        }
        try:
            answer = predictor.predict(query)
        except InputError as error:
            assert error.field in ("tp", "seq_len")
            continue
        answered += 1
        json.dumps(answer, allow_nan=False)
        for name in ("runtime_ms", "power_w", "energy_j", "memory_bytes", "tokens_per_s", "mfu"):
            assert 0 < answer[name]["low"] <= answer[name]["value"] <= answer[name]["high"]
        assert answer["mfu"]["high"] <= 1
        assert min(answer["time_breakdown"].values()) >= 0
        assert sum(answer["time_breakdown"].values()) == pytest.approx(step_ms(answer))
        assert sum(answer["memory_breakdown"].values()) == pytest.approx(answer["memory_bytes"]["value"])
        if answer["overflow"] and answer["overflow"]["change"]:
            advised += 1
            assert predictor.predict(query | answer["overflow"]["change"])["fits"]
    assert answered > 300
    assert advised > 50
