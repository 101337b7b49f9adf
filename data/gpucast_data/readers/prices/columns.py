"""What each column of a price table holds, from its heading.

Of several prices, the one in dollars for a GPU-hour is preferred. A reserved price goes with its provider's.
A bare ``Memory`` counts only if it fits every row's GPU. A column, or a title above the table, may give the
unit as a heading does.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpucast_data.io.money import HOURS, UNIT_WORDS, PriceUnit, is_currency, unit_of, words_of

ON_DEMAND, RESERVED, SPOT = "on-demand", "reserved", "spot"

_GPU = "(?:gpu|accelerator|card|device)"
_MEMORY = "(?:memory|mem|ram|vram)"
_SIZE = "(?: (?:size|total|per|gpu|in|gb|gib|mb|mib))*"
# A heading's words, joined by spaces, take the first role that matches them all.
_ROLES = {
    "gpu": rf"{_GPU}(?: (?:type|name|model|class))?",
    "count": rf"(?:(?:num|number|no|nr|n|count|total)(?: of)? )?{_GPU}s(?: (?:per|in) .+)?"
    rf"|(?:num|n|count) {_GPU}|(?:{_GPU}s? )?(?:count|qty|quantity|num|number)|numgpus?|ngpus?|gpucount",
    "gpu_memory": rf"(?:total )?(?:{_GPU} {_MEMORY}|vram|hbm|video {_MEMORY}|{_MEMORY} per gpu){_SIZE}",
    "gpu_info": "gpu ?info",
    "memory": rf"(?:memory|mem|gb|size){_SIZE}",
    "form": rf"(?:{_GPU} )?(?:form ?factor|form|interface|socket|interconnect|variant|bus|edition|link)",
    "instance": r"(?:instance|machine|vm|node|server)(?: ?(?:type|name|size))?|sku|shape|flavou?r|plan",
    "label": r"model|name|product|hardware|description|item|offer",
    "provider": r"(?:cloud )?provider|cloud|vendor|supplier|seller|source",
    "region": r"region|location",
    "date": r"(?:\w+ )?(?:date|updated)(?: \w+)?|as of|timestamp",
    "unit": r"(?:price |billing )?(?:currency|ccy|units?|per|period)|unit of measure",
    "harmless": r"v? ?cpus?(?: \w+)?|(?:host|system) \w+(?: \w+)?|ram(?: \w+)?"
    r"|(?:availability ?)?zone|(?:storage|disk).*|(?:source )?url|id|count|column \d+",
}
_KINDS = {
    SPOT: r"(?<!non )(?<!no )(?<!not )\b(?:spot|preemptible|preemptable|interruptible)\b",
    RESERVED: r"\b(?:reserved?|reservation|commit\w*|contract|savings"
    r"|(?<!per )\d+ (?:years?|yrs?|y|months?|mo))\b",
    ON_DEMAND: r"\b(?:on ?demand|payg|pay as you go)\b",
}
_MONEY_WORDS = {"price", "prices", "pricing", "cost", "rate", "rent", "rental", "cents", "hourly", "monthly"}
_KIND_WORDS = {"on", "demand", "ondemand", "spot", "reserved", "list"}
_TERM = re.compile("commitment|contract|savings|reservation")
_NOT_RENT = re.compile(
    "v?cpu|ram|gb|tb|storage|disk|egress|tokens?|tflops?|kwh|electricity|purchase|msrp|setup|upfront"
    "|type|model|tier|term|option|change|discount|billing"
)


class Money(NamedTuple):
    at: int
    kind: str
    unit: PriceUnit
    is_plain: bool  # Its heading has no word that could change its meaning.
    is_named: bool  # as money. A bare "Spot" may hold yes and no.


@dataclass(frozen=True)
class PriceColumns:
    """Places in a row. ``money`` has the best column of each kind, the one that gives the price first."""

    money: list[Money] = field(default_factory=list)
    by_role: dict[str, list[int]] = field(default_factory=dict)

    def __getitem__(self, role: str) -> list[int]:
        return self.by_role.get(role, [])


def kind_of(words: Sequence[str]) -> str | None:
    return next((kind for kind, sign in _KINDS.items() if re.search(sign, " ".join(words))), None)


def read_headings(headings: Sequence[str]) -> PriceColumns:
    """A heading that is not understood has the role ``other``, and a spare price ``unused``."""
    columns, prices = PriceColumns(), []
    for at, heading in enumerate(headings):
        words = words_of(heading[:200]) or ["id"]
        role = next((role for role, sign in _ROLES.items() if re.fullmatch(sign, " ".join(words))), "other")
        role = "harmless" if heading.strip() == "#" else role
        if role == "other" and _is_rent(words):
            is_plain = set(words) <= UNIT_WORDS | _MONEY_WORDS | _KIND_WORDS
            money = Money(at, kind_of(words) or ON_DEMAND, unit_of(words), is_plain, _names_money(words))
            prices.append((_preference(money, words), money))
        else:
            columns.by_role.setdefault(role, []).append(at)
    for _, money in sorted(prices, key=lambda pair: pair[0]):
        if any(better.kind == money.kind for better in columns.money):
            columns.by_role.setdefault("unused", []).append(money.at)
        else:
            columns.money.append(money)
    return columns


def _names_money(words: list[str]) -> bool:
    return any(word in _MONEY_WORDS or is_currency(word) for word in words)


def _is_rent(words: list[str]) -> bool:
    is_money = _names_money(words) or (kind_of(words) and not any(map(_TERM.match, words)))
    is_rate = "per" in words and HOURS.keys() & set(words) and set(words) <= UNIT_WORDS
    return bool(is_money or is_rate) and not any(map(_NOT_RENT.fullmatch, words))


def _preference(money: Money, words: list[str]) -> tuple[object, ...]:
    """Dollars, by the hour, for one GPU, under a heading that says nothing else."""
    unit = money.unit
    return (
        (ON_DEMAND, RESERVED, SPOT).index(money.kind),
        unit.currency not in (None, "$", "usd"),
        unit.hours not in (None, 1),
        bool({"min", "max", "lowest", "highest", "old"} & set(words)),
        not money.is_plain,
        not unit.is_per_gpu,
    )
