"""Checking the parts of a plan. Each error names its place, such as ``slo.ttft_ms``."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar, cast

from gpucast_data.fields import Field, checked, declare, fields_of, refuse_unknown
from gpucast_data.io.cells import field_value
from gpucast_data.io.tables import snake_case
from gpucast_data.schema.errors import InputError, shown

_Declared = TypeVar("_Declared")
_MOST_KEYS = 100


def nested(help: str, default: Any = None) -> Any:
    """A dataclass field whose value is checked by whatever uses it."""
    return declare("object", help, default, parse=lambda value: value, schema={})


def missing(field: str, example: str) -> InputError:
    return InputError(field, f"{field} is required: {example}.", "missing_field")


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put ``place`` before the field of an InputError, unless it is there already."""
    try:
        yield
    except InputError as error:
        if not place or error.field.startswith(place):
            raise
        raise error.about(place, f"{place}.{error.field}") from error


@contextmanager
def laid_to(field: str) -> Iterator[None]:
    """Blame ``field`` for an InputError, whichever field it named."""
    try:
        yield
    except InputError as error:
        if error.field == field:
            raise
        raise error.about(field, field) from error


def section(value: object, place: str, fields: Mapping[str, Field]) -> dict[str, Any]:
    """A checked value for each field. Keys may be in any case, and numbers may be typed as text."""
    placed = {name: replace(field, name=f"{place}.{name}".lstrip(".")) for name, field in fields.items()}
    given = mapping({} if value is None else value, place or "plan", _MOST_KEYS, least=0)
    refuse_unknown((key for key in given if snake_case(key) not in fields), fields, place or "a plan", place)
    values: dict[str, object] = {}
    for key, item in given.items():
        field = placed[snake_case(key)]
        if field.name in values:
            raise InputError(field.name, f"{field.name} is given twice.")
        values[field.name] = field_value(field, item)
    with within(place):  # A field's own parser may not know its place.
        found = checked({field.name: field for field in placed.values()}, values, "this plan")
    return dict(zip(fields, found.values(), strict=True))


def searched(
    value: object, place: str, fields: Mapping[str, Field], may_list: Collection[str], most: int
) -> list[dict[str, Any]]:
    """The given fields, checked, for each combination of those that list several values."""
    given = mapping({} if value is None else value, place, _MOST_KEYS, least=0)
    lists = [
        listed(item, f"{place}.{key}", most) if snake_case(key) in may_list else [item]
        for key, item in given.items()
    ]
    if math.prod(map(len, lists)) > most:
        raise InputError(
            place, f"{place} lists more than {most:,} combinations. Shorten its lists.", "too_large"
        )
    combinations = []
    for items in product(*lists):
        chosen = dict(zip(given, items, strict=True))
        values = section(chosen, place, fields)
        combinations.append(
            {snake_case(key): values[snake_case(key)] for key, item in chosen.items() if item is not None}
        )
    return combinations


def declared(kind: type[_Declared], value: object, place: str) -> _Declared:
    values = section(value, place, fields_of(cast(type, kind)))
    with within(place):
        return kind(**values)


def number(value: object, name: str, field: Field) -> Any:
    field = replace(field, name=name)
    return field.check(field_value(field, value))


def mapping(value: object, name: str, most: int, least: int = 1) -> dict[str, object]:
    if not isinstance(value, Mapping) or not least <= len(value) <= most:
        raise InputError(name, f"{name} must be an object with {least} to {most} keys, got {shown(value)}.")
    return {str(key): item for key, item in value.items()}


def listed(value: object, name: str, most: int) -> list[Any]:
    """A list, or one value that stands for a list of itself."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not 0 < len(items) <= most:
        raise InputError(name, f"{name} must list 1 to {most} values, got {len(items)}.")
    return items


def number_list(value: object, name: str, field: Field, most: int) -> list[Any]:
    return [number(item, name, field) for item in listed(value, name, most)]
