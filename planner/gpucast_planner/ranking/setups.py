"""Sizing an LLM for a ranking: on each GPU, the setup that carries the whole load for the least cost."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpucast_data.fields import declare, fields_of
from gpucast_data.io.formatting import dollars, quantity
from gpucast_data.io.periods import HOURS_A_MONTH
from gpucast_data.schema.answers import Answer, ErrorAnswer
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.rankings import Setup
from gpucast_planner.export.words import layout_words
from gpucast_planner.spec.sections import declared

SIZED_OPS = ("llm_inference", "llm_training")


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What a setup must meet. Latencies are means for concurrency, and 95th percentiles for rate_rps."""

    ttft_ms: float | None = declare("number", "The longest time to the first token.", None, minimum=0.001)
    tpot_ms: float | None = declare("number", "The longest time for each later token.", None, minimum=0.001)
    deadline_days: float | None = declare(
        "number", "The longest that a training run may take.", None, minimum=0.001, maximum=1e5
    )

    def check_applies(self, op: str) -> None:
        for name, value in vars(self).items():
            if value and op != (own := SIZED_OPS[name == "deadline_days"]):
                raise InputError(f"slo.{name}", f"{name} is for {own}, and this is {op}. Leave it out.")


def read_goal(value: object) -> Goal:
    return declared(Goal, value, "slo")


GOAL_SCHEMA = {
    "type": "object",
    "description": Goal.__doc__,
    "properties": {name: field.json_schema() for name, field in fields_of(Goal).items()},
    "additionalProperties": False,
}


class Wanted(NamedTuple):
    query: Mapping[str, Any]
    goal: Goal
    most_gpus: float = math.inf


class Fitted(NamedTuple):
    """Where nothing carries the load, this is what came nearest."""

    layout: Mapping[str, object] = {}
    """The fields that were added to the query."""
    shortfall: str | None = None
    """Why it does not carry the load, as a clause."""
    input_share: float = 0
    """Of the GPUs' time, that which goes to prompts."""


Sized = tuple[Fitted, Answer | ErrorAnswer]
SizeMany = Callable[[Sequence[Wanted]], Sequence[Sized]]


def setup_of(fitted: Fitted, answer: Mapping[str, Any], usd_per_gpu_hour: float | None) -> Setup:
    """The answer may have been made at another candidate's price."""
    gpus, cost, budget = answer["gpus"], answer["usd_per_million_tokens"], answer.get("budget")
    replicas = fitted.layout.get("replicas")
    ways = [*filter(None, (layout_words(fitted.layout), f"{replicas:,} replicas" if replicas else ""))]
    setup = Setup(
        gpus=gpus,
        layout=dict(fitted.layout),
        words=", ".join(ways),
        usd_per_hour=None,
        usd_per_month=None,
        usd_per_million_input_tokens=None,
        usd_per_million_output_tokens=None,
        days=budget and budget["days"]["value"],
        usd=None,
        summary="",
    )
    parts = [quantity(budget["days"]["value"], ((1 / 24, "hours"), (1, "days")))] if budget else []
    if usd_per_gpu_hour and cost:
        scale = usd_per_gpu_hour / answer["price"]["usd_per_gpu_hour"]
        tokens_per_s = (answer.get("tokens_per_s") or answer["output_tokens_per_s"])["value"]
        each_usd = scale * cost["value"]
        setup["usd_per_hour"] = hourly = round(each_usd * tokens_per_s * 3600 / 1e6, 6)
        setup["usd_per_month"] = monthly = hourly * HOURS_A_MONTH
        if budget:
            setup["usd"] = usd = scale * budget["usd"]["value"]
            parts = [f"{parts[0]} and {dollars(usd)} for the whole run"]
        parts.append(f"{dollars(hourly)} an hour")
        if inputs_per_s := answer.get("input_tokens_per_s"):
            input_usd = fitted.input_share * each_usd * tokens_per_s / inputs_per_s["value"]
            output_usd = (1 - fitted.input_share) * each_usd
            setup["usd_per_million_input_tokens"], setup["usd_per_million_output_tokens"] = (
                input_usd,
                output_usd,
            )
            parts[-1] += f", or {dollars(monthly)} a month"
            parts.append(f"a million tokens cost {dollars(input_usd)} in and {dollars(output_usd)} out")
    named = f"{gpus:,} x {answer['gpu']}" + f" ({setup['words']})" * bool(ways)
    setup["summary"] = f"{named}: {'; '.join(parts) or 'no price is known'}."
    return setup
