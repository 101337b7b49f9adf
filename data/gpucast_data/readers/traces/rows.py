"""A trace's cells as columns of numbers, turned batch by batch."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpucast_data.io.cells import AmbiguousNumberError, ColumnStyle, number_readings, proven_marks
from gpucast_data.io.dates import DateColumn
from gpucast_data.io.record_batches import Batch, open_records
from gpucast_data.readers.traces.block_hashes import MOST_BLOCKS, chained_hashes
from gpucast_data.readers.traces.columns import choose_columns
from gpucast_data.readers.traces.times import Floats
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.workloads.llm_inference import MAX_TOKENS

_SAMPLED_ROWS = 2000
_TOTAL_ROW = re.compile("(grand )?total|sum", re.IGNORECASE)
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d[.,]\d{1,6}E\+(09|1\d)$")
_DIGITS_OF_A_DATE = re.compile(r"20[0-4]\d{11}\b")


class TraceRows:
    """Reads the rows that have lengths, and stops soon after ``most_rows``."""

    def __init__(
        self,
        source: str | Path | bytes,
        named: Mapping[str, str | None],
        most_rows: int,
        has_lengths: bool = True,
    ) -> None:
        records = open_records(source)
        head = records.head.cells
        self.place, self._separator = records.place, records.separator
        self.names = [name for name, cells in head.items() if cells.null_count < len(cells)]
        self.columns = columns = choose_columns(head, named, has_lengths)
        self.stand_ins: set[str] = set()
        samples = {name: head[name].drop_null()[:_SAMPLED_ROWS].to_pylist() for name in columns}
        self._marks = {name: proven_marks(texts) for name, texts in samples.items()}
        self.dates = {columns.date: DateColumn(columns.date, self.place)} if columns.date else {}
        if not _are_numbers(columns.time, samples[columns.time]):
            self.dates[columns.time] = DateColumn(columns.time, self.place)
        self._parts: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self.count = self.blocks = 0
        for batch in chain([records.head], records.later(list(columns))):
            self._add(batch)
            if self.count > most_rows:
                break

    def pop(self, name: str) -> NDArray[Any]:
        """A column, which is then held no longer.

        Or the places of the rows that are ``#kept`` or ``#left out``, or their ``#hashes`` and ``#blocks``.
        """
        return np.concatenate(self._parts.pop(name))

    def _add(self, batch: Batch) -> None:
        columns = self.columns
        is_filled = np.any([np.array(batch.cells[name].is_valid()) for name in columns], axis=0)
        if len(is_filled) and _TOTAL_ROW.match(batch.cells[columns.time][-1].as_py() or ""):
            is_filled = is_filled[:-1]
            batch = Batch(batch.rows[:-1], {name: batch.cells[name][:-1] for name in columns})
        found = {names[0]: self._length(batch, *names) for names in columns.lengths.values()}
        inputs, outputs = found.values() or np.ones((2, len(is_filled)))
        has_lengths = ~np.isnan(inputs) | (~np.isnan(outputs) & (not columns.has_status))
        if columns.has_status:  # A request that failed has no output.
            np.nan_to_num(outputs, copy=False)
        if columns.count:
            found[columns.count] = self._numbers(batch, columns.count)
            is_filled &= found[columns.count] != 0
        self._parts["#left out"].append(batch.rows[is_filled & ~has_lengths])
        if not (kept := is_filled & has_lengths).any():
            return
        batch = Batch(batch.rows[kept], {name: batch.cells[name].filter(kept) for name in columns})
        found = {name: values[kept] for name, values in found.items()}
        found |= {name: np.nan_to_num(self._numbers(batch, name)) for name in chain(*columns.parts.values())}
        if columns.time not in self.dates:
            found[columns.time] = self._numbers(batch, columns.time)
        for name, values in found.items():
            self._require(batch, name, ~np.isnan(values))
            is_small = name != columns.time and not columns.count
            self._parts[name].append(values.astype(np.int32) if is_small else values)
        for name, dates in self.dates.items():
            cells = batch.cells[name]
            if name == columns.date:  # Days may be numbered.
                cells = pc.replace_substring_regex(cells, r"^(\d{1,3})$", r"\1 days")
            dates.add(cells, batch.rows)
        if columns.hashes and self.blocks <= MOST_BLOCKS:
            hashes, counts = chained_hashes(batch.cells[columns.hashes])
            self._parts["#hashes"].append(hashes)
            self._parts["#blocks"].append(counts)
            self.blocks += len(hashes)
        self._parts["#kept"].append(batch.rows)
        self.count += len(batch.rows)

    def _length(self, batch: Batch, first: str, *others: str) -> Floats:
        """A log of several providers has each row's length under one of their names."""
        tokens = self._numbers(batch, first)
        for name in others:
            if (fills := np.isnan(tokens) & np.array(batch.cells[name].is_valid())).any():
                tokens = np.where(fills, self._numbers(batch, name), tokens)
                self.stand_ins.add(name)
        return tokens

    def _numbers(self, batch: Batch, name: str) -> Floats:
        """NaN where a cell is empty."""
        cells, values = batch.cells[name], None
        has_points = self._separator == "," or self._marks[name] == {"."}
        for kind in ("int64", "float64") if has_points else ("int64",):
            with suppress(pa.ArrowInvalid):
                cells[:100].cast(kind)  # A cast that fails is slow.
                values = np.array(cells.cast(kind).to_numpy(zero_copy_only=False), float)
                break
        values = self._spelled_numbers(batch, name) if values is None else values
        # In a row of several requests, a length is a mean or a total.
        if name == self.columns.time or self.columns.count not in (None, name):
            is_good = values <= 1e20
        else:
            is_good = (values <= MAX_TOKENS) & (values == np.floor(values))
        self._require(batch, name, (is_good & (values >= 0)) | np.isnan(values))
        return values

    def _spelled_numbers(self, batch: Batch, name: str) -> Floats:
        """-1 where a cell is no number."""
        coded = batch.cells[name].fill_null("").dictionary_encode()
        texts, indices = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        marks = self._marks[name] | proven_marks(texts)
        file_marks = marks.union(*self._marks.values())
        style = ColumnStyle(self._separator, marks, file_marks, name != self.columns.time)
        values = np.empty(len(texts))
        for at, text in enumerate(texts):
            try:
                value = None if text == "-" else style.value(text)
            except AmbiguousNumberError as error:
                row = batch.rows[np.argmax(indices == at)]
                raise InputError(
                    "trace", f"{self.place} {row}, column {name}: {error}", "ambiguous_number"
                ) from error
            values[at] = np.nan if value is None else -1 if isinstance(value, bool | str) else value
        return np.asarray(values[indices])

    def _require(self, batch: Batch, name: str, is_good: NDArray[np.bool_]) -> None:
        if not is_good.all():
            cell = batch.cells[name][at := int(np.argmin(is_good))].as_py()
            whole = f"a whole number from 0 to {MAX_TOKENS:,}"
            wanted = "a time, like the others" if name == self.columns.time else whole
            got = "but it is empty" if cell is None else f"got {shown(cell)}"
            raise InputError("trace", f"{self.place} {batch.rows[at]}: {name} must be {wanted}, {got}.")


def _are_numbers(name: str, times: list[str]) -> bool:
    """Whether most of the times are plain numbers. Refuses those that a spreadsheet has rounded."""
    if rounded := next(filter(_ROUNDED_BY_A_SPREADSHEET.match, times), None):
        raise InputError(
            "trace",
            f"A spreadsheet has rounded the trace's {name}, as in {shown(rounded)}. Give the file from "
            "before it was saved there, or format the column as whole numbers.",
        )
    numbers = [text for text in times if number_readings(text) and not _DIGITS_OF_A_DATE.match(text)]
    return 2 * len(numbers) >= len(times)
