"""A table or JSON log of any length, as batches of columns of text. Memory holds one batch at a time."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from gpucast_data.io.formatting import size_limit
from gpucast_data.io.json_text import MAX_NESTING, parse_json_sequence
from gpucast_data.io.tables import (
    MAX_COLUMNS,
    Line,
    TextTable,
    column_names,
    find_header,
    records_below,
    refuse_long_rows,
    snake_case,
)
from gpucast_data.io.text_files import MAX_FILE_BYTES, name_of, text_blocks
from gpucast_data.schema.errors import InputError, shown

OPENS_JSON = re.compile(r'\s*(?:(?:#|//|```).*\n\s*)*+(?:\{|\[\s*[\]{"\[])')
_REMARK = re.compile(r"^(?:#|//|```).*", re.MULTILINE)
_OPENS_JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


class Batch(NamedTuple):
    rows: NDArray[np.int32]
    """Each record's line, or in JSON its number."""
    cells: dict[str, pa.Array]
    """An empty cell is null."""


def open_records(source: str | Path | bytes) -> "DelimitedLog | JsonLog":
    blocks = text_blocks(source)
    if not (first := next(blocks, "")).strip():
        raise InputError("file", f"{name_of(source)} is empty.", "unreadable_file")
    if OPENS_JSON.match(first):
        return JsonLog(_REMARK.sub("", first), blocks)
    return DelimitedLog(first, blocks)


class DelimitedLog:
    """``head`` is the first batch, with every column.

    With ``skip``, rows that cannot be split do not refuse the file: it is given their lines and their fault.
    """

    place = "Line"

    def __init__(
        self, first: str, blocks: Iterator[str], skip: Callable[[list[int], str], None] | None = None
    ) -> None:
        self._skip = skip
        self.separator, self._header = find_header(first)
        self._columns, self._blocks = column_names(self._header), blocks
        *above, below = f"{first}\n".split("\n", self._header.number)
        self._header_text, self._line = above[-1], self._header.number + 1
        if self._header_text.count('"') % 2:  # A name with a line break in it.
            self._header_text, self._line, below = "\0", 1, f"{first}\n"
        self.head = self._batch(below[:-1], self._columns)

    def later(self, names: Collection[str]) -> Iterator[Batch]:
        return (self._batch(text, names) for text in self._blocks)

    def _batch(self, text: str, names: Collection[str]) -> Batch:
        # Where files were joined and the first had no last line break, the header ends a row.
        text = text.replace(f"{self._header_text}\n", "\n").removesuffix("\n") + "\n"
        rows = np.arange(self._line, self._line + text.count("\n"), dtype=np.int32)
        self._line += len(rows)
        is_plain = rows[0] > 1 and not any(mark in text for mark in ("# ", f'{self.separator} "'))
        with suppress(pa.ArrowInvalid):
            if is_plain and len(table := self._parsed_by_arrow(text, names)) == len(rows):
                return trimmed_batch(rows, {name: table[name].combine_chunks() for name in names})
        grid = TextTable(self.separator, self._columns, self._records(text, int(rows[0])))
        refuse_long_rows(grid)
        cells = {name: pa.array(texts, pa.string()) for name, texts in grid.texts(names).items()}
        return trimmed_batch(np.array([record.number for record in grid.records], np.int32), cells)

    def _records(self, text: str, first_line: int) -> list[Line]:
        if not self._skip:
            return [*records_below(self._header, text, self.separator, first_line)]
        try:
            records = [*records_below(self._header, text, self.separator, first_line)]
        except InputError:
            records = []
            for number, line in enumerate(text.split("\n"), first_line):
                try:
                    records += records_below(self._header, line, self.separator, number)
                except InputError:
                    self._skip([number], "a stray quotation mark")
        width = len(self._columns)
        self._skip([it.number for it in records if len(it.cells) > width], "more cells than the header")
        return [it for it in records if len(it.cells) <= width]

    def _parsed_by_arrow(self, text: str, names: Collection[str]) -> pa.Table:
        """Many times faster, but only for rows that each have one line and every cell."""
        return pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(column_names=self._columns, use_threads=False, block_size=2**30),
            pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=[*names]
            ),
        )


class JsonLog:
    """JSON Lines, or a list of objects. Nested keys are named by their path, as ``usage.prompt_tokens``."""

    place, separator = "Request", ","

    def __init__(self, first: str, blocks: Iterator[str]) -> None:
        self._blocks, self._count, self._line = blocks, 0, 1
        if not _OPENS_JSON_LINES.match(first):
            first = whole_text(
                chain([first], blocks), "trace", "JSON of that size must have one object a line."
            )
        records = self._records(first)
        self._paths: dict[str, list[tuple[str, ...]]] = {}
        for path in _paths(records):
            if len(self._paths) < MAX_COLUMNS:
                self._paths.setdefault(".".join(map(snake_case, ".".join(path).split("."))), []).append(path)
        self.head = self._batch(records, self._paths)

    def later(self, names: Collection[str]) -> Iterator[Batch]:
        return (self._batch(self._records(text), names) for text in self._blocks)

    def _records(self, text: str) -> list[Any]:
        try:
            records = msgspec.json.Decoder().decode_lines(text)
        except (msgspec.DecodeError, RecursionError):  # Ours takes NaN, and says where a fault is.
            records = list(parse_json_sequence(text, "trace", self._line))
        self._line += text.count("\n")
        if len(records) == 1 and not self._count:
            held = records[0].values() if isinstance(records[0], dict) else records
            lists = [item for item in held if isinstance(item, list) and item and isinstance(item[0], dict)]
            records = lists[0] if len(lists) == 1 else records
        for number, record in enumerate(records, self._count + 1):
            if not isinstance(record, dict):
                raise InputError("trace", f"Request {number} must be an object, got {shown(record)}.")
        return records

    def _batch(self, records: Sequence[Any], names: Collection[str]) -> Batch:
        self._count += len(records)
        cells = {name: pc.coalesce(*(_texts(records, path) for path in self._paths[name])) for name in names}
        return trimmed_batch(np.arange(self._count - len(records), self._count, dtype=np.int32) + 1, cells)


def trimmed_batch(rows: NDArray[np.int32], cells: dict[str, pa.Array]) -> Batch:
    trimmed = {name: pc.utf8_trim_whitespace(texts) for name, texts in cells.items()}
    return Batch(rows, {name: pc.if_else(pc.equal(it, ""), None, it) for name, it in trimmed.items()})


def whole_text(blocks: Iterable[str], field: str, advice: str) -> str:
    parts, size = [], 0
    for text in blocks:
        parts.append(text)
        if (size := size + len(text)) > MAX_FILE_BYTES:
            raise InputError(field, f"The text is over {size_limit(MAX_FILE_BYTES)}. {advice}", "too_large")
    return "".join(parts)


def _paths(objects: Sequence[dict[str, object]], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path of every value that is not an object."""
    for key in list(dict.fromkeys(chain.from_iterable(objects)))[:MAX_COLUMNS]:
        values = [item for one in objects if (item := one.get(key)) is not None]
        inner = [item for item in values if isinstance(item, dict)]
        if len(inner) < len(values):
            yield (*above, key)
        if inner and len(above) < MAX_NESTING:
            yield from _paths(inner, (*above, key))


def _texts(values: Sequence[Any], path: tuple[str, ...]) -> pa.Array:
    for key in path:
        values = [item.get(key) if isinstance(item, dict) else None for item in values]
    kinds = set(map(type, values)) - {type(None)}
    with suppress(ValueError, OverflowError):
        if kinds <= {int, float} or kinds == {str}:
            return pa.array(values, from_pandas=True).cast(pa.string())
    return pa.array([None if item is None else _text(item) for item in values], pa.string())


def _text(item: object) -> bytes:
    """Only a flat list, such as one of ids, is spelt out."""
    if type(item) is list:
        with suppress(ValueError):
            if set(map(type, item)) <= {int, str}:
                return msgspec.json.encode(item)
        return b"a list"
    return str(item).encode(errors="replace")
