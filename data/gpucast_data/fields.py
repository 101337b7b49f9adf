"""One declaration per query field. Validators, JSON Schema and CLI options all derive from it."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar, cast

import numpy as np

from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.json_schema import Schema

_Declared = TypeVar("_Declared")

MAX_SIZE = 2**28
"""The longest axis of a tensor. Real ones stay under a few tens of millions."""

MAX_TOTAL = 2**40
"""The largest count of all elements or bytes: a terabyte."""


@dataclass(frozen=True, kw_only=True)
class Field:
    """What a query field may hold. A field that is not required and has no default may stay ``None``."""

    type: Literal["integer", "number", "boolean", "string", "object"]
    help: str
    name: str = ""
    required: bool = False
    default: Any = None
    minimum: float = 1
    maximum: float = MAX_SIZE
    choices: tuple[str, ...] = ()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Free text becomes a number through this, or raises InputError.
    to_number: Callable[[object], float] | None = None
    # An "object" is whatever ``parse`` takes and ``schema`` describes. Tables and flags give it as text.
    parse: Callable[[object], Any] | None = None
    schema: Mapping[str, Any] | None = None

    def check(self, value: object) -> Any:
        """The value in its plain Python form, or an InputError that names this field."""
        if self.parse:
            return self.parse(value)
        if self.type == "boolean":
            if isinstance(value, bool | np.bool_):
                return bool(value)
            raise self._refusal("true or false", value)
        if self.type == "string":
            return self._check_text(value)
        return self._check_number(value)

    def encode(self, value: Any) -> float:
        """A checked value as the number that formulas see. An absent value is 0."""
        if value is None:
            return 0
        if self.type != "string":
            return value  # type: ignore[no-any-return]
        return self.to_number(value) if self.to_number else self.choices.index(value)

    def json_schema(self) -> Schema:
        schema: Schema = {"type": self.type} if self.schema is None else dict(self.schema)
        schema["description"] = self.help
        if self.type in ("integer", "number"):
            schema |= {"minimum": self.minimum, "maximum": self.maximum}
        if self.choices:
            schema["enum"] = list(self.choices)
        if self.default is not None:
            schema["default"] = self.default
        return schema

    def _check_number(self, value: Any) -> float:
        whole = self.type == "integer"
        is_number = type(value) is int or (isinstance(value, numbers.Real) and not isinstance(value, bool))
        if is_number and self.minimum <= value <= self.maximum:
            if not whole:
                return float(value)
            if value == math.floor(value):
                return int(value)
        wanted = f"a {'whole ' if whole else ''}number from {self.minimum:,} to {self.maximum:,}"
        raise self._refusal(wanted, value)

    def _check_text(self, value: object) -> str:
        if self.to_number:
            self.to_number(value)
            return str(value)
        if not self.choices:
            if isinstance(value, str) and len(value) <= self.maximum:
                return value
            raise self._refusal(f"text of at most {self.maximum:,} characters", value)
        if isinstance(value, str):
            word = value.strip().lower().replace("-", "_")
            word = self.aliases.get(word, word)
            if word in self.choices:
                return word
        raise self._refusal(f"one of {', '.join(self.choices)}", value)

    def _refusal(self, wanted: str, value: object) -> InputError:
        value = value.item() if isinstance(value, np.generic) else value
        return InputError(self.name, f"{self.name} must be {wanted}, got {shown(value)}.")


def declare(type: Any, help: str, default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    """A dataclass field that carries its :class:`Field`."""
    required = default is dataclasses.MISSING
    spec = Field(type=type, help=help, required=required, default=None if required else default, **limits)
    return dataclasses.field(default=default, metadata={"field": spec})


def size(help: str, default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    """A dataclass field for a positive whole number."""
    return declare("integer", help, default, **limits)


@cache
def fields_of(declaration: type) -> dict[str, Field]:
    """The declared fields of a dataclass, in order."""
    return {
        item.name: dataclasses.replace(item.metadata["field"], name=item.name)
        for item in dataclasses.fields(declaration)
    }


def checked(fields: Mapping[str, Field], given: Mapping[Any, Any], owner: str) -> dict[str, Any]:
    """A checked value or the default for each field. A null stands for an absent field."""
    values = {}
    for name, field in fields.items():
        value = given.get(name)
        if value is None and field.required:
            raise InputError(name, f"{name} is required for {owner}. {field.help}", "missing_field")
        values[name] = field.default if value is None else field.check(value)
    return values


def built(declaration: type[_Declared], given: Mapping[Any, Any], owner: str) -> _Declared:
    """A dataclass of declared fields, from their :func:`checked` values. Other names are passed over."""
    return declaration(**checked(fields_of(cast(type, declaration)), given, owner))


def read_fields(
    fields: Mapping[str, Field], given: Mapping[Any, Any], owner: str, also: Sequence[str] = ()
) -> dict[str, Any]:
    """As :func:`checked`, but a name that is neither a field nor in ``also`` is refused."""
    refuse_unknown(given, [*also, *fields], owner)
    return checked(fields, given, owner)


def refuse_unknown(names: Iterable[object], known: Collection[str], owner: str, within: str = "") -> None:
    """Refuse the first name that is not known.

    ``owner`` is what has the fields: "a sweep", "gemm". ``within`` is their path, if they are nested.
    """
    for name in names:
        if name not in known:
            field = (f"{within}." if within else "") + str(name)[:80]
            message = f"Unknown field {shown(name)}.{suggestion(name, known)} The fields of {owner} are: "
            raise InputError(field, f"{message}{', '.join(known)}.", "unknown_field")


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(str(word)[:80].lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
