"""A plan in the terminal: its headline, its main table with labels for people, and its commands."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from gpucast.cli.output import print_rows, print_table, print_warning
from gpucast_data.io.flattening import Row
from gpucast_data.io.formatting import percent
from gpucast_planner.answers.plans import SweepCase
from gpucast_planner.export.tables import MAIN_TABLES
from gpucast_planner.export.words import layout_words, replicas_words, watts

_Record = Mapping[str, Any]
_FRONT_ROWS = 12


def print_plan(answer: _Record) -> None:
    print_table([(sentence,) for sentence in answer["headline"]])
    name = next(name for name in MAIN_TABLES if name in answer)
    stride = math.ceil(len(answer[name]) / _FRONT_ROWS) if name == "front" else 1
    print()
    print_rows([_ROWS[name](row) for row in answer[name][::stride]])
    choice = answer["choice"] if answer["plan"] == "search" else {}
    halves = (
        [{**choice["prefill"], "phase": "prefill"}, {**choice, "phase": "decode"}]
        if "prefill" in choice
        else [choice]
    )
    for pool in (*halves, *answer.get("pools", ())):
        if pool.get("command"):
            phase = f", to {pool['phase']}" if pool.get("phase", "both") != "both" else ""
            print_table([("",), (f"# {replicas_words(pool)}{phase}",), (pool["command"],)])
    print("\n--json and --report FILE have every figure and assumption.")
    for warning in answer["warnings"]:
        if warning not in answer["headline"]:
            print_warning(warning)


def _labelled(row: _Record, **labels: str) -> Row:
    return {label: row.get(name) for name, label in labels.items()}


def _pool(row: _Record) -> Row:
    return {
        "model": row.get("model"),
        "phase": None if row.get("phase") == "both" else row.get("phase"),
        **_labelled(row, gpu="GPU", replicas="replicas", gpus_per_replica="GPUs each"),
        "layout": layout_words(row) or None,
        "of the traffic": percent(row["traffic_share"]) if "traffic_share" in row else None,
        **_labelled(row, usd_per_hour="$ an hour", basis="basis"),
    }


def _front(row: _Record) -> Row:
    cost = {"usd_per_million_tokens": "$ a million tokens"}
    if "step_ms" in row:
        return {
            **_labelled(row, gpu="GPU", gpus="GPUs"),
            "layout": layout_words(row),
            "MFU": percent(row["mfu"]),
            **_labelled(
                row, step_ms="step ms", **cost, days="days", usd="$ in all", meets_deadline="in time"
            ),
        }
    return {
        "setup": replicas_words(row),
        "prefill": replicas_words(row["prefill"]) if "prefill" in row else None,
        **_labelled(row, batch="batch", ttft_ms="TTFT ms", tpot_ms="TPOT ms"),
        **_labelled(row, output_tokens_per_s="tokens a second", **cost, meets_slo="meets the SLO"),
    }


def _side(row: _Record) -> Row:
    return {
        **_labelled(row, layout="pools", gpus="GPUs", usd_per_hour="$ an hour"),
        "provisioned": watts(row["provisioned_w"]),
        "most requests a second": row["max_rate_rps"],
        "meet the SLO": percent(row["slo_attainment"]),
        "p95 TTFT ms": row["ttft_ms"]["p95"],
        "p95 TPOT ms": row["tpot_ms"]["p95"],
    }


def _trial(row: _Record) -> Row:
    return {
        "GPUs": row["gpus"],
        **{f"{name} power": watts(row["power_w"][name]) for name in ("mean", "peak")},
        "time capped": percent(row["capped_share_of_time"]),
        "brakes an hour": row["brakes_per_hour"],
        "high priority meets the SLO": percent(row["high_priority"]["slo_attainment"]),
        "low priority p99 TPOT ms": row["low_priority"]["tpot_p99_ms"],
        "acceptable": row["acceptable"],
    }


def _quarter(row: _Record) -> Row:
    servers = {"buy": "servers to buy", "rent": "to rent", "owned": "owned", "running": "running"}
    return _labelled(row, quarter="quarter", gpu="GPU", **servers)


def _scenario(row: _Record) -> Row:
    return {
        "GPU": row["gpu"],
        "MFU": percent(row["mfu"]),
        **_labelled(row, lifespan_years="years of life", gpus="GPUs", rented_usd="$ rented"),
        **_labelled(row, owned_usd="$ owned", energy_kwh="kWh", carbon_kg="kg of carbon"),
    }


def _case(row: _Record) -> Row:
    return {
        **{name: value for name, value in row.items() if name not in SweepCase.__annotations__},
        "$ an hour": row["usd_per_hour"],
        "meet the SLO": percent(row["slo_attainment"]),
        "mean power": row["power_w"] and watts(row["power_w"]),
        "fleet": row["fleet"] or row["error"],
    }


_ROWS: dict[str, Callable[[_Record], Row]] = {
    "front": _front,
    "comparison": _side,
    "oversubscription": _trial,
    "quarters": _quarter,
    "scenarios": _scenario,
    "cases": _case,
    "pools": _pool,
}
