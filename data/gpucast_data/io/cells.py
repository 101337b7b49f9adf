"""The value that a table's cell stands for, whichever way its numbers are spelled."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from gpucast_data.fields import Field
from gpucast_data.schema.errors import InputError

Cell = str | int | float | bool | None
DATE_ORDERS = ("ymd", "dmy", "mdy")

_WORDS: dict[str, Cell] = {
    **dict.fromkeys(("", "na", "n/a", "[n/a]", "null")),
    **dict.fromkeys(("true", "yes"), True),
    **dict.fromkeys(("false", "no"), False),
    **{word: float(word) for word in ("nan", "inf", "-inf")},
}
# A small m could be minutes or a thousandth.
_MULTIPLES = {"M": 10**6, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30} | {
    letter: 10**power for letters, power in (("kK", 3), ("bB", 9), ("tT", 12)) for letter in letters
}
_MULTIPLE = re.compile(rf"([\d.,]{{1,12}}) ?({'|'.join(_MULTIPLES)})")
# Nobody types a decimal with two idle zeros, and cents have two digits.
_THOUSANDS = re.compile(r"\d+,\d00|\$\d+,\d{3}")
_LONGEST_NUMBER = 64
_GROUP_SPACES = " '_\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_OTHER_MARK = {".": ",", ",": "."}


def _number_pattern(decimal_mark: str) -> re.Pattern[str]:
    group = f"[{_OTHER_MARK[decimal_mark]}{_GROUP_SPACES}]"
    fraction = rf"(?:[{decimal_mark}]\d*)?"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+{fraction}"
    ungrouped = rf"(?:\d+{fraction}|[{decimal_mark}]\d+)(?:[eE][+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{grouped}|{ungrouped})", re.ASCII)


_NUMBER = {mark: _number_pattern(mark) for mark in _OTHER_MARK}
_TO_PYTHON = {mark: str.maketrans(mark, ".", other + _GROUP_SPACES) for mark, other in _OTHER_MARK.items()}


def number_readings(text: str) -> dict[str, int | float]:
    """The number that ``text`` spells under each decimal mark that fits: ``1,234`` has two."""
    if len(text) > _LONGEST_NUMBER:
        return {}
    if text.isdecimal():
        return dict.fromkeys(_NUMBER, int(text))
    text = text.replace("\N{MINUS SIGN}", "-")
    plain = {mark: text.translate(_TO_PYTHON[mark]) for mark in _NUMBER if _NUMBER[mark].fullmatch(text)}
    return {
        mark: int(digits) if digits.lstrip("+-").isdigit() else float(digits)
        for mark, digits in plain.items()
    }


def proven_marks(texts: Iterable[str]) -> frozenset[str]:
    """The decimal marks shown by cells that read only one way, such as ``0,5`` or ``1,234.5``."""
    readings = (number_readings(text) for text in texts if "." in text or "," in text)
    return frozenset(mark for reading in readings if len(reading) == 1 for mark in reading)


def is_null(text: str) -> bool:
    return _WORDS.get(text.lower(), text) is None


class AmbiguousNumberError(Exception):
    """A cell that spells two numbers, with nothing in its file to say which."""

    def __init__(self, text: str, readings: Iterable[float]) -> None:
        low, high = sorted(readings)
        super().__init__(
            f"{text!r} could mean {low} or {high}. "
            f"Write numbers without thousands separators: {high}, or {low:.4f}."
        )


@dataclass(frozen=True)
class ColumnStyle:
    """What is known of how one column writes its numbers."""

    separator: str
    column_marks: frozenset[str]
    file_marks: frozenset[str]
    holds_integers: bool

    def value(self, text: str) -> Cell:
        """A null, a boolean or a number where the cell spells one; otherwise its text."""
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        readings = number_readings(text)
        if len(set(readings.values())) < 2:
            return next(iter(readings.values()), text)
        mark = self._decimal_mark(written="." if "." in text else ",")
        if mark is None:
            raise AmbiguousNumberError(text, readings.values())
        return readings[mark]

    def _decimal_mark(self, written: str) -> str | None:
        """The decimal mark for a cell like ``1,234``, whose one mark is ``written``."""
        if self.column_marks:
            return min(self.column_marks) if len(self.column_marks) == 1 else None
        # Spreadsheets separate with semicolons exactly where the comma is the decimal mark.
        usual = "," if self.separator == ";" else "."
        if self.file_marks == {usual}:
            return usual
        if self.holds_integers and written != usual:
            return None if written in self.file_marks else usual
        if self.holds_integers and self.separator != ",":
            return None
        # One stray "2.4" in another column is too little to turn 1,234 into a thousand.
        if self.file_marks == {written} or (written == usual == "." and not self.file_marks):
            return written
        return None


def typed_number(text: str, *, is_integer: bool) -> Cell:
    """The number that someone typed on its own, such as ``2,000`` or ``8k``; or else the text."""
    style = ColumnStyle(
        separator="", column_marks=frozenset(), file_marks=frozenset(), holds_integers=is_integer
    )
    text = text.strip()
    if match := _MULTIPLE.fullmatch(text):
        amount = style.value(match[1]) if number_readings(match[1]) else None
        if isinstance(amount, int | float):
            product = Decimal(str(amount)) * _MULTIPLES[match[2]]
            return int(product) if product % 1 == 0 else float(product)
    return style.value(text) if number_readings(text) else text


def field_value(field: Field, value: object) -> object:
    """What was typed for a field, with ``2,000``, ``8k``, ``$2.49`` and ``95%`` as numbers."""
    if not isinstance(value, str) or field.type not in ("integer", "number"):
        return value
    text = value.strip()
    if field.name.endswith("bytes") and text.endswith(("b", "B")):  # That is no billion.
        return value
    is_percent = text.endswith("%") and field.maximum <= 100
    is_whole = field.type == "integer" or field.name.endswith("tokens") or bool(_THOUSANDS.fullmatch(text))
    try:
        number = typed_number(text.removeprefix("$").removesuffix("%" * is_percent), is_integer=is_whole)
    except AmbiguousNumberError as error:
        raise InputError(field.name, f"{field.name}: {error}") from error
    return value if not isinstance(number, int | float) else number / 100 if is_percent else number
