"""An amount of money as people write it, such as ``$2.49/hr``, and the units in a cell or a heading."""

import re
import unicodedata
from functools import lru_cache
from typing import Any, NamedTuple

from gpucast_data.fields import Field, declare
from gpucast_data.io.cells import AmbiguousNumberError, typed_number
from gpucast_data.io.periods import HOUR_S, HOURS_A_MONTH, HOURS_A_YEAR
from gpucast_data.schema.errors import InputError, shown

MAX_USD_PER_GPU_HOUR = 100_000
_MOST_GPUS = 72

_PERIODS = {
    1 / HOUR_S: "second seconds sec secs s",
    1 / 60: "minute minutes min mins",
    1: "hour hours hr hrs h hourly",
    24: "day days daily",
    168: "week weeks wk weekly",
    HOURS_A_MONTH: "month months mo mth mon monthly",
    HOURS_A_YEAR: "year years yr annum yearly annual annually",
}
HOURS = {word: hours for hours, words in _PERIODS.items() for word in words.split()}
_ONE_GPU = {"gpu", "card", "accelerator", "chip", "device", "each", "ea", "unit"}
_WHOLE = {"instance", "node", "server", "vm", "machine", "host", "total"}
DOLLARS = {"$", "usd", "dollar", "dollars"}
_CENTS = {"\N{CENT SIGN}", "cent", "cents"}
_OTHER_MONEY = re.compile(
    "eur|gbp|jpy|cny|rmb|inr|krw|cad|aud|nzd|chf|sek|nok|dkk|pln|czk|huf|rub|brl|mxn|sgd|hkd|twd|ils|aed|sar"
    "|zar|thb|idr|myr|vnd|euros?|pounds|yen|yuan|rupees|rs|kr|zł|元|円"
)
UNIT_WORDS = {*HOURS, *_ONE_GPU, *_WHOLE, *DOLLARS, *_CENTS, "per", "k", "a", "an", "us", "in", "from"}
NOT_OFFERED = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "none", "null", "nan"}
_AMOUNT = re.compile(r"(\D*?)([-+]?[.,]?\d(?:[\d.,'_\s]*\d)?(?:e[-+]?\d+)?)(\D*)", re.IGNORECASE)


class PriceUnit(NamedTuple):
    """An amount's currency, and the time and GPUs that it pays for. None where the text does not say."""

    hours: float | None = None
    is_per_gpu: bool | None = None
    currency: str | None = None
    dollars: float | None = None  # that 1 stands for: 0.01 for cents, 1000 for k
    gpus: int | None = None

    def under(self, heading: "PriceUnit") -> "PriceUnit":
        """Filled in from a heading's unit. A cell's ``$`` yields to the heading, as it may be Canada's."""
        merged = PriceUnit._make(
            above if own is None else own for own, above in zip(self, heading, strict=True)
        )
        return (
            merged._replace(currency=heading.currency or self.currency)
            if self.currency in DOLLARS
            else merged
        )

    def usd_per_gpu_hour(self, amount: object, gpus: float, field: str) -> float:
        """0 if it is not offered."""
        if self.currency and self.currency not in DOLLARS:
            raise InputError(
                field,
                f"{field} is in {self.currency.upper()}, and every cost here is in US dollars. "
                "Convert it, and write it as dollars.",
            )
        checked = Field(type="number", help="", name=field, minimum=0, maximum=10**9).check(amount)
        usd = checked * (self.dollars or 1) / (self.hours or 1) / (1 if self.is_per_gpu else gpus)
        if usd > MAX_USD_PER_GPU_HOUR:
            raise InputError(
                field, f"{field} must be at most ${MAX_USD_PER_GPU_HOUR:,} a GPU-hour, got {usd:g}."
            )
        return float(f"{usd:.12g}")


def words_of(text: str) -> list[str]:
    """Words, numbers and currency signs. ``/`` is ``per``, ``#`` is ``count``, and ``CA$`` is one word."""
    spaced = (
        re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).lower().replace("/", " per ").replace("#", " count ")
    )
    found = re.findall(r"\b(?:a|au|c|ca|hk|mx|nt|nz|r|s|sg)\$|[^\W\d_]+|\d+|\S", spaced)
    return [word for word in found if word.isalnum() or unicodedata.category(word[-1]) == "Sc"]


def is_currency(word: str) -> bool:
    return word in DOLLARS or bool(_OTHER_MONEY.fullmatch(word)) or unicodedata.category(word[-1]) == "Sc"


def unit_of(words: list[str]) -> PriceUnit:
    periods, counts, is_each = [], [], False
    padded = ["", "", *words, ""]
    for earlier, before, word, after in zip(padded, padded[1:], padded[2:-1], padded[3:], strict=False):
        number = int(before) if before.isdecimal() and len(before) < 7 else 0
        # "Min price" is the least price, and "1 year" a contract's term.
        if word in HOURS and (earlier == "per" if number else word not in ("min", "s") or before == "per"):
            periods.append(HOURS[word] * (number or 1))
        elif number and word in ("x", "gpu", "gpus") and number <= _MOST_GPUS:
            counts.append(number)
        # "GPU price" may be an instance's, but not "per GPU" or "GPU-hour".
        elif word in ("each", "unit") or (word in _ONE_GPU and (before == "per" or after in HOURS)):
            is_each = True
    currencies = [word for word in words if is_currency(word) and word not in _CENTS]
    return PriceUnit(
        hours=min(periods, default=None),
        is_per_gpu=True if is_each else False if _WHOLE & set(words) else None,
        currency=min(currencies, key=DOLLARS.__contains__, default=None),
        gpus=next(iter(counts), None),
        dollars=0.01 if _CENTS & set(words) else 1000 if "k" in words else None,
    )


@lru_cache(maxsize=4096)
def split_amount(text: str) -> tuple[str, PriceUnit]:
    """The digits of an amount, and its unit. Text that is no amount comes back whole."""
    if found := len(text) <= 80 and _AMOUNT.fullmatch(text):
        words = words_of(f"{found[1]} {found[3]}")
        if (
            "%" not in text
            and "-" not in found[1]
            and all(it in UNIT_WORDS or is_currency(it) for it in words)
        ):
            return found[2], unit_of(words)
    return text, PriceUnit()


def usd_per_gpu_hour(value: object, field: str = "usd_per_gpu_hour", gpus: int = 1) -> float:
    """A number, or text such as ``$2.49``, for ``gpus`` GPUs. Every way to write "not offered" gives 0."""
    if value is None or (isinstance(value, str) and value.strip().lower() in NOT_OFFERED):
        return 0.0
    unit = PriceUnit()
    if isinstance(value, str):
        digits, unit = split_amount(value.strip())
        try:
            value = typed_number(digits, is_integer=(unit.hours or 1) > 24)
        except AmbiguousNumberError as error:
            raise InputError(field, f"{field}: {error}", "ambiguous_number") from error
        if isinstance(value, str):
            raise InputError(field, f"{field} must be a number or a price like $2.49/hr, got {shown(value)}.")
    return unit.usd_per_gpu_hour(value, gpus, field)


def price_field(help: str) -> Any:
    """A dataclass field named ``usd_per_gpu_hour``."""
    return declare(
        "number",
        f"{help} 0 means that it has none.",
        None,
        minimum=0,
        maximum=MAX_USD_PER_GPU_HOUR,
        parse=usd_per_gpu_hour,
    )
