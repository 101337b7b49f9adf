"""The few sentences that open a plan, wherever it is shown."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpucast_data.io.formatting import cell_text, counted, dollars, figure
from gpucast_planner.export.words import layout_words, replicas_words, watts
from gpucast_planner.spec.plan import Document

_Answer = Mapping[str, Any]
_ADVISED = 5


def headline(answer: _Answer, given: Document) -> list[str]:
    missed = [answer["slo_miss"]] if "slo_miss" in answer else []
    return [*missed, *_SENTENCES[answer["plan"]](answer, given), *_advice(answer)]


def _fleet(answer: _Answer, given: Document) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for pool in answer["pools"]:
        counts[pool["gpu"]] += pool["replicas"] * pool["gpus_per_replica"] / pool.get("shared_by", 1)
    named = " and ".join(f"{round(count):,} x {gpu}" for gpu, count in counts.items())
    in_all = f", {answer['gpus']:,} GPUs in all" * (len(counts) > 1)
    rent = f"{dollars(answer['usd_per_hour'])} an hour, or {dollars(answer['usd_per_month'])} a month"
    if "schedule" in answer:
        reserved = sum(row["reserved_gpus"] for row in answer["reservations"])
        rent += ", as the day's mean" + f" with {counted(reserved, 'GPU')} reserved" * bool(reserved)
    yield f"{named}{in_all}{' at the peak' * (given.daily_curve is not None)}: {rent}."
    if budget := given.budget_usd_per_month:
        yield f"That is {answer['usd_per_month'] / budget:.0%} of the budget."
    if given.spares:
        yield f"Each pool includes {counted(given.spares, 'spare replica')}, and was replayed without."
    yield from _attainment(answer)
    if (saving := answer.get("saving") or 0) >= 0.005:
        single = answer["best_single_type"]
        yield (
            f"The mix saves {saving:.0%} in {given.objective} on the best single type, which is "
            f"{single['gpu']} at {dollars(single['usd_per_hour'])} an hour."
        )


def _attainment(answer: _Answer) -> Iterator[str]:
    if not answer["replay"] or "slo_miss" in answer:
        return
    share, target = f"{answer['slo_attainment']:.1%}", answer.get("target")
    if target is None:
        yield f"Every model meets its SLO in replay, and {share} of all requests do."
        return
    limits = [f"{name[:4].upper()} {target[name]:,g} ms" for name in ("ttft_ms", "tpot_ms") if target[name]]
    if latency_ms := target.get("latency_ms"):
        limits = [f"{latency_ms:,g} ms"]
    if not limits:
        yield "It keeps up with the traffic in replay. No limit on latency was given."
        return
    yield (
        f"It meets the SLO: in replay {share} of requests are within {' and '.join(limits)}, and "
        f"{100 * target['attainment']:g}% must be."
    )


def _advice(answer: _Answer) -> Iterator[str]:
    each = " a replica" * (answer["plan"] == "search")
    for one in answer.get("alternatives", [])[:_ADVISED]:
        whose = f" of {one['model']}'s cost" * ("models" in answer)
        setting = ", ".join(
            f"{name}: {json.dumps(value).strip(chr(34))}" for name, value in one["serving"].items()
        )
        yield (
            f"Not tried: {one['change']}, would save about {one['saving']:.0%}{whose}, on "
            f"{counted(one['gpus'], 'GPU')}{each}. Add `{setting}` under serving to plan with it."
        )


def _search(answer: _Answer, given: Document) -> Iterator[str]:
    choice = answer["choice"]
    cost = dollars(choice["usd_per_million_tokens"])
    if "step_ms" in choice:
        run = (
            f"The run takes {figure(choice['days'])} days and {dollars(choice['usd'])}. "
            if choice["days"]
            else ""
        )
        yield f"{choice['gpus']:,} x {choice['gpu']}, with {layout_words(choice)}."
        yield f"{run}A step takes {cell_text(choice['step_ms'])} ms, and a million tokens cost {cost}."
    else:
        reading = f", behind {replicas_words(choice['prefill'])} for prefill" if "prefill" in choice else ""
        yield f"{replicas_words(choice)}{reading}, with a batch of {choice['batch']:,}."
        later = f" and TPOT {figure(choice['tpot_ms'])} ms" if choice["tpot_ms"] else ""
        unit = "output tokens, with their prompts," if choice["tpot_ms"] else "requests"
        yield f"A million {unit} cost {cost}. On average TTFT is {figure(choice['ttft_ms'])} ms{later}."
    yield f"It is the best of {counted(answer['configurations'], 'configuration')}."


def _split(answer: _Answer, given: Document) -> Iterator[str]:
    sides = {side["layout"]: side for side in answer["comparison"]}
    chosen = sides[answer["choice"]]
    verdict = (
        "Split prefill from decode" if answer["choice"] == "split" else "Keep prefill and decode together"
    )
    yield f"{verdict}: {counted(chosen['gpus'], 'GPU')} for {dollars(chosen['usd_per_hour'])} an hour."
    if ratio := answer["throughput_per_dollar_ratio"]:
        yield (
            f"Split pools serve {ratio:.2f} times as much for a dollar, and "
            f"{answer['throughput_per_watt_ratio']:.2f} times as much for a watt."
        )


def _power(answer: _Answer, given: Document) -> Iterator[str]:
    yield (
        f"The fleet draws {watts(answer['typical_w'])} at the wall, and {watts(answer['peak_w'])} at its "
        f"peak, of a budget of {watts(answer['budget_w'])}."
    )
    if share := answer["more_servers_share"]:
        yield f"With capping, {share:.0%} more servers fit within it."
    else:
        yield "No more servers fit within it, even with capping."


def _buy(answer: _Answer, given: Document) -> Iterator[str]:
    planned = answer["sensitivity"][0]
    bought, rented = planned["bought"], planned["rented_server_quarters"]
    yield f"Servers to buy: {bought}. Server-quarters to rent: {rented}."
    yield (
        f"Over {counted(len(answer['spending']), 'quarter')} that costs {dollars(answer['total_usd'])} in "
        f"depreciation, electricity and rent, and takes {dollars(answer['cash_usd'])} in cash."
    )
    verdict = "Other kinds" if answer["choice_changes"] else "The same kinds"
    yield f"{verdict} would be bought if the GPUs were at an end of their 90% intervals."
    for row in answer["break_even"]:
        yield f"Buying {row['gpu']} beats renting it above a utilisation of {row['utilisation']:.0%}."


def _compute(answer: _Answer, given: Document) -> Iterator[str]:
    counts = dict.fromkeys(f"{answer[name]:,}" for name in ("fewest_gpus", "most_gpus"))
    yield f"These FLOPs take the whole life of {' to '.join(counts)} GPUs."


def _sweep(answer: _Answer, given: Document) -> Iterator[str]:
    costs = [case["usd_per_hour"] for case in answer["cases"] if not case["error"]]
    yield (
        f"{len(costs):,} of {counted(len(answer['cases']), 'case')} have a fleet, from {dollars(min(costs))} "
        f"to {dollars(max(costs))} an hour."
    )


_SENTENCES: dict[str, Callable[[_Answer, Document], Iterator[str]]] = {
    "search": _search,
    "fleet": _fleet,
    "replay": _fleet,
    "split": _split,
    "power": _power,
    "buy": _buy,
    "compute": _compute,
    "sweep": _sweep,
}
