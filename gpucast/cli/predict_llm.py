"""``gpucast predict llm`` and ``gpucast predict training``."""

from collections.abc import Iterable, Iterator, Mapping

import typer

from gpucast.cli.answer_tables import print_answer
from gpucast.cli.output import print_table
from gpucast.cli.query_commands import LLM_SUBJECT, USUAL_LENGTHS, add_query_command
from gpucast_data.io.formatting import (
    BYTES,
    TIME_MS,
    Units,
    counted,
    figure,
    interval_text,
    percent,
    price_origin,
    quantity,
)
from gpucast_data.schema.answers import PriceUsed
from gpucast_models.workloads.llm_serving.answer import LlmInferenceAnswer
from gpucast_models.workloads.llm_training.answer import LlmTrainingAnswer, TrainingBudget

_COUNTS: Units = ((1, ""), (1e6, "million"), (1e9, "billion"), (1e12, "trillion"))
_SERVING_ESTIMATES: dict[str, tuple[str, str | None, Units]] = {
    "ttft_ms": ("first token (TTFT)", "runtime", TIME_MS),
    "tpot_ms": ("later tokens (TPOT)", "runtime", TIME_MS),
    "runtime_ms": ("whole request", "runtime", TIME_MS),
    "output_tokens_per_s": ("throughput", "runtime", ((1, "tokens/s"),)),
    "input_tokens_per_s": ("prompts taken in", "runtime", ((1, "tokens/s"),)),
    "usd_per_million_tokens": ("million output tokens", None, ((1, "USD"),)),
    "joules_per_token": ("energy per output token", None, ((1e-3, "mJ"), (1, "J"))),
    "power_w": ("power per GPU", "power", ((1, "W"),)),
    "energy_j": ("energy per GPU meanwhile", None, ((1, "J"), (1e3, "kJ"))),
    "memory_bytes": ("memory per GPU", "memory", BYTES),
}
_WITHOUT_OUTPUT = {
    "ttft_ms": ("prefill", *_SERVING_ESTIMATES["ttft_ms"][1:]),
    "output_tokens_per_s": ("throughput", "runtime", ((1, "requests/s"),)),
    "usd_per_million_tokens": ("million requests", *_SERVING_ESTIMATES["usd_per_million_tokens"][1:]),
    "joules_per_token": ("energy per request", *_SERVING_ESTIMATES["joules_per_token"][1:]),
}
_TRAINING_ESTIMATES: dict[str, tuple[str, str | None, Units]] = {
    "runtime_ms": ("step time", "runtime", TIME_MS),
    "tokens_per_s": ("throughput", "runtime", ((1, "tokens/s"),)),
    "mfu": ("MFU", "runtime", ((0.01, "%"),)),
}


def add_serving(app: typer.Typer) -> None:
    example = "gpucast predict llm Qwen/Qwen3-32B --gpu h100 --tp 2 --input-tokens 1000 --concurrency 32"
    add_query_command(app, "llm", "llm_inference", example=example, subject=LLM_SUBJECT, show=_show_serving)
    app.registered_commands[-1].context_settings = {"default_map": USUAL_LENGTHS}


def _show_serving(answer: LlmInferenceAnswer) -> None:
    total, active = (quantity(answer[name], _COUNTS) for name in ("parameters", "active_parameters"))
    facts = [
        ("model", f"{answer['model']}, {total} parameters" + f" ({active} active)" * (active != total)),
        ("GPUs", str(answer["gpus"])),
        (
            "KV cache",
            f"{answer['kv_cache_tokens']:,} tokens in {answer['kv_dtype']}, "
            f"or {answer['max_concurrency']:,} such requests",
        ),
        ("share of speed of light", f"{answer['speed_of_light_share']:.0%}"),
    ]
    if answer["price"]:
        facts.append(("price", _price_text(answer["price"])))
    estimates = _SERVING_ESTIMATES if answer["tpot_ms"] else _SERVING_ESTIMATES | _WITHOUT_OUTPUT
    given = {key: row for key, row in estimates.items() if answer.get(key)}
    print_answer(answer, given, facts, lambda _: _serving_details(answer))


def _serving_details(answer: LlmInferenceAnswer) -> None:
    _print_breakdown("time of a request", answer["time_breakdown_ms"], TIME_MS)
    _print_breakdown("memory of a GPU", answer["memory_breakdown"], BYTES)
    _print_assumptions(answer["assumptions"])


def _price_text(price: PriceUsed) -> str:
    return f"{price['usd_per_gpu_hour']:.2f} USD a GPU-hour ({price_origin(price)})"


def _print_breakdown(title: str, parts: Mapping[str, float], units: Units) -> None:
    total = sum(parts.values())
    rows = [
        (name.replace("_", " "), quantity(part, units), percent(part / total))
        for name, part in parts.items()
        if part >= total / 1000
    ]
    print_table([(title, "", "share"), *rows], right_aligned=(1, 2))
    print()


def _print_assumptions(sentences: Iterable[str]) -> None:
    print_table([("Assumed:",), *((f"- {sentence}",) for sentence in sentences)])


def add_training(app: typer.Typer) -> None:
    example = (
        "gpucast predict training Qwen/Qwen3-8B --gpu h100-sxm --gpus 64 --seq-len 4096 \\\n"
        "    --global-batch 512 --zero 3 --train-tokens 1e11"
    )
    add_query_command(
        app, "training", "llm_training", example=example, subject=LLM_SUBJECT, show=_show_training
    )


def _show_training(answer: LlmTrainingAnswer) -> None:
    print_answer(answer, _TRAINING_ESTIMATES, _training_facts(answer), lambda _: _training_details(answer))


def _training_facts(answer: LlmTrainingAnswer) -> Iterator[tuple[str, str]]:
    total, trained = quantity(answer["parameters"], _COUNTS), quantity(answer["trained_parameters"], _COUNTS)
    yield "model", f"{answer['model']}, {total} parameters, {trained} trained"
    batch, gpus = counted(answer["global_batch"], "sequence"), counted(answer["gpus"], "GPU")
    yield "step", f"{batch} on {gpus}, with {answer['framework']}"
    if cost := answer["usd_per_million_tokens"]:
        yield "cost", f"{figure(cost['value'])} USD a million tokens, at {_price_text(answer['price'])}"
    if answer["host_memory_bytes"]:
        yield "host memory", f"{quantity(answer['host_memory_bytes'], BYTES)} for each GPU"


def _training_details(answer: LlmTrainingAnswer) -> None:
    _print_breakdown("time", answer["time_breakdown"], TIME_MS)
    _print_breakdown("memory", answer["memory_breakdown"], BYTES)
    if answer["budget"]:
        _print_budget(answer["budget"])
    _print_assumptions(answer["assumptions"])


def _print_budget(budget: TrainingBudget) -> None:
    totals = {
        "days": budget["days"],
        "GPU-hours": budget["gpu_hours"],
        "kWh": budget["energy_kwh"],
        "dollars": budget["usd"],
    }
    rows = [(f"run of {budget['steps']:,} steps", "estimate", "90% interval")]
    rows += [
        (label, figure(total["value"]), interval_text(total, figure))
        for label, total in totals.items()
        if total
    ]
    rows.append(("days in checkpoints", figure(budget["checkpoint_days"]), ""))
    rows.append(("days lost to failures", figure(budget["failure_days"]), ""))
    print_table(rows)
    print()
