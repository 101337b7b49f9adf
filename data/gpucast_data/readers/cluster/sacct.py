"""``sacct -P``, which quotes nothing: a job's name, comment or constraint may hold the separator."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpucast_data.io.record_batches import Batch, trimmed_batch
from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.job_columns import LIMIT_UNITS_S, roles_of, squeezed
from gpucast_data.readers.cluster.job_rows import JobCells
from gpucast_data.readers.cluster.sacct_fields import PATTERNS, STEP, guessed_fields, is_job_row
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice

_SAMPLE_LINES = 2000
_HEADER_SEARCH_LINES = 100
_MOST_SURPLUS_CELLS = 200
_MOST_TITLE_CELLS = 3
_FREE_TEXT = {
    "jobname",
    "comment",
    "admincomment",
    "systemcomment",
    "constraints",
    "submitline",
    "workdir",
    "extra",
}
_SACCT_ONLY = re.compile(r"\b(?:JobID|JobIDRaw|AllocTRES|AllocGRES)\b", re.IGNORECASE)


def sacct_cells(first: str, blocks: Iterator[str], stated: str | None) -> JobCells | None:
    """None if the text is not sacct's. ``stated`` are the fields of a file with no header."""
    lines = first.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    separator, first_row = _separator(lines)
    sample = [line for line in lines if separator in line]
    header = next((line for line in sample[:_HEADER_SEARCH_LINES] if _SACCT_ONLY.search(line)), "")
    notices, rows = [], [line.split(separator) for line in sample]
    if header and '"' not in header:
        fields = header.split(separator)
    elif rows and stated:
        fields = re.split(r"[,|\s]+", stated.strip())
        if (width := _usual_width(rows)) == len(fields) + 1 and not any(row[-1] for row in rows):
            fields.append("")
        if width < len(fields):
            raise InputError(
                "sacct_format", f"sacct_format has {len(fields)} fields, and the rows have {width}."
            )
    elif first_row is not None:
        width = _usual_width(rows)
        fields = guessed_fields([row for row in rows if len(row) == width])
        taken = ", ".join(f"{at} {name}" for at, name in enumerate(fields, 1) if name)
        text = f"The history has no header, so its columns were taken by what they hold: {taken}."
        notices.append(
            Notice("columns_assumed", f"{text} If that is wrong, give sacct's --format as sacct_format.")
        )
    else:
        return None
    bad, roles = BadRows("job history"), roles_of(filter(None, fields))
    if first_row and not header:  # A title stands above the rows. Its lines stay, empty, to be counted.
        first = "\n" * first_row + first.split("\n", first_row)[-1]
    splitter = _Splitter(fields, roles, separator, header, bad)
    return JobCells(
        source="sacct",
        roles=roles,
        batches=without_steps(map(splitter.batch, chain([first], blocks)), notices),
        bad=bad,
        limit_unit_s=LIMIT_UNITS_S.get(squeezed(roles.get("limit", ""))),
        notices=notices,
    )


def _separator(lines: Sequence[str]) -> tuple[str, int | None]:
    """sacct's ``--delimiter``, and the place of the first job's line if no header is above it.

    With a header, a file of tabs or semicolons is read as any table is.
    """
    text = "".join(lines)
    bar = "|#" if text.count("|#") > text.count("|") / 2 else "|"
    for at, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        mark = max((bar, "\t", ";"), key=line.count)
        if is_job_row(cells := line.split(mark)):
            return mark, at
        if sum(map(bool, cells)) > _MOST_TITLE_CELLS or len(roles_of(re.split(r"[,|;\t]", line))) > 1:
            break
    return bar, None


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    return Counter(sorted(map(len, rows))).most_common(1)[0][0]


def without_steps(batches: Iterator[Batch], notices: list[Notice]) -> Iterator[Batch]:
    """A step runs within its job's GPUs. Only in a file with no jobs do steps stand for theirs."""
    steps: list[Batch] | None = []
    for batch in batches:
        ids = batch.cells.get("job", pa.nulls(len(batch.rows), pa.string()))
        is_job = pc.invert(pc.match_substring_regex(ids, STEP)).fill_null(True)
        if is_job.true_count:
            steps = None
            yield Batch(batch.rows[np.array(is_job)], {k: it.filter(is_job) for k, it in batch.cells.items()})
        elif steps is not None and len(batch.rows):
            steps.append(batch)
    seen = set()
    for rows, cells in steps or ():
        ids = pc.replace_substring_regex(cells["job"], r"\..*", "")
        firsts = []
        for at, job in enumerate(ids.to_pylist()):
            firsts += [at] * (job not in seen)
            seen.add(job)
        places = np.array(firsts, int)
        yield Batch(rows[places], {role: it.take(places) for role, it in (cells | {"job": ids}).items()})
    if steps:
        text = "The history has only steps, so each job's first step stands for it. Run sacct with -X."
        notices.append(Notice("steps_only", text))


class _Splitter:
    def __init__(
        self, fields: Sequence[str], roles: dict[str, str], separator: str, header: str, bad: BadRows
    ) -> None:
        self._names, self._separator, self._header, self._bad = (
            [*map(squeezed, fields)],
            separator,
            header,
            bad,
        )
        self._places = {role: fields.index(heading) for role, heading in roles.items()}
        self._line, self._is_above_header = 1, bool(header)

    def batch(self, text: str) -> Batch:
        if self._is_above_header:
            above, text = text.split(self._header, 1)
            self._line, self._is_above_header = above.count("\n") + 1, False
        # Files that were joined repeat their header.
        text = text.replace(self._header, "") if self._header else text
        lines = pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").flatten()
        cells = pc.split_pattern(lines, self._separator)
        is_whole = pc.list_value_length(cells).to_numpy() == len(self._names)
        rows, starts = np.flatnonzero(is_whole), cells.offsets.to_numpy()[:-1][is_whole]
        columns = {role: cells.values.take(starts + at) for role, at in self._places.items()}
        odd = np.flatnonzero(~is_whole)
        if mended := dict(self._mended(odd.tolist(), lines.take(odd).to_pylist())):
            rows = np.append(rows, list(mended))
            order = np.argsort(rows)
            rows = rows[order]
            for role, at in self._places.items():
                more = pa.array([row[at] for row in mended.values()], pa.string())
                columns[role] = pa.concat_arrays([columns[role], more]).take(order)
        numbers, self._line = rows + self._line, self._line + len(lines)
        return trimmed_batch(numbers.astype(np.int32), columns)

    def _mended(self, rows: list[int], lines: list[str]) -> Iterator[tuple[int, list[str]]]:
        """The rows whose free text has a separator or a line break in it."""
        texts, taken = dict(zip(rows, lines, strict=True)), -1
        for row, text in texts.items():
            if row <= taken or not text.strip() or text.startswith("#"):
                continue
            last = row
            while (
                text.count(self._separator) < len(self._names) - 1 and last + 1 in texts and last < row + 20
            ):
                last += 1
                text = f"{text} {texts[last]}"
            cells = text.split(self._separator)
            surplus = len(cells) - len(self._names)
            if 0 <= surplus <= _MOST_SURPLUS_CELLS and (fitted := self._fitted(cells, 0, surplus, set())):
                taken = last
                yield row, fitted
            else:
                self._bad.add([row + self._line], "too many or too few cells")

    def _fitted(
        self, cells: list[str], at: int, surplus: int, tried: set[tuple[int, int]]
    ) -> list[str] | None:
        """The columns from ``at`` on, with the surplus cells in free text so that the others read well."""
        if (at, surplus) in tried:
            return None
        tried.add((at, surplus))
        fitted: list[str] = []
        for column, name in enumerate(self._names[at:], at):
            place = len(fitted)
            if name in _FREE_TEXT and surplus:
                for extra in range(surplus, -1, -1):
                    rest = self._fitted(cells[place + extra + 1 :], column + 1, surplus - extra, tried)
                    if rest is not None:
                        return [*fitted, self._separator.join(cells[place : place + extra + 1]), *rest]
                return None
            if name in PATTERNS and not PATTERNS[name].fullmatch(cells[place]):
                return None
            fitted.append(cells[place])
        return None if surplus else fitted
