"""Answer a DataFrame of queries with a DataFrame, a column at a time."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from gpucast_data.queries.frames import QueryGroup, parse_frame
from gpucast_data.schema.answers import BOUNDS, ESTIMATES, TARGETS, Answer
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice, Warned, warned
from gpucast_models.kernels.caveats import Flags, caveats, flags_of
from gpucast_models.kernels.machine_code.program import kernel_of
from gpucast_models.kernels.predictor import KernelPredictor, check_cap

_NUMBERS = (
    *(name + end for name in ESTIMATES for end in ("", "_low", "_high")),
    "flops",
    "speed_of_light_ms",
)
# These take few distinct values, so a row holds only the number of its combination.
_LABELS = (
    *("op", "gpu", "dtype", "backend", "model_version", "bound", "fits"),
    *(f"basis_{target}" for target in TARGETS),
    *("warnings", "notices", "error_field", "error_message", "error_code"),
)


def predict_frame(predictor: KernelPredictor, queries: pd.DataFrame) -> pd.DataFrame:
    """One row for each query, with the same index. A bad query has empty numbers and an ``error_message``."""
    parsed = parse_frame(queries, predictor.ops)
    if parsed.extra_columns:
        warnings.warn(
            f"Ignored the columns that are not fields of their rows' op: {parsed.extra_columns}.",
            stacklevel=3,
        )
    table = _AnswerTable(len(queries))
    for position, error in parsed.errors.items():
        table.fail([position], error)
    for whole_group in parsed.groups:
        for variant, group in _by_variant(_with_possible_caps(whole_group, table)):
            try:
                _answer(predictor, group, variant, table)
            except InputError as error:
                table.fail(group.positions, error)
    for position, query in parsed.workloads.items():
        try:
            table.put(position, predictor.predict(query))
        except InputError as error:
            table.fail([position], error)
    return table.to_frame(queries.index)


class _AnswerTable:
    def __init__(self, rows: int) -> None:
        self.numbers = np.full((len(_NUMBERS), rows), np.nan)
        self.label_of_row = np.zeros(rows, dtype=np.intp)
        self.labels: list[dict[str, Any]] = []

    def put(self, position: int, answer: Answer) -> None:
        """A whole workload's answer. Its own fields become further columns."""
        flat = dict(_flattened(answer)) | _warning_cells(answer)
        self.numbers[:, position] = [flat.pop(name) for name in _NUMBERS]
        self.label_of_row[position] = len(self.labels)
        self.labels.append(flat)

    def add_notices(self, position: int, notices: Sequence[Notice]) -> None:
        """To one row, which then no longer shares its labels."""
        shared = self.labels[self.label_of_row[position]]
        added = {name: shared[name] + cells for name, cells in _warning_cells(warned(notices)).items()}
        self.label_of_row[position] = len(self.labels)
        self.labels.append(shared | added)

    def fail(self, positions: Any, error: InputError) -> None:
        self.label_of_row[positions] = len(self.labels)
        cells = {"error_field": error.field, "error_message": error.message, "error_code": error.code}
        self.labels.append({**cells, "warnings": (), "notices": ()})

    def to_frame(self, index: "pd.Index[Any]") -> pd.DataFrame:
        names = list(dict.fromkeys(chain(_LABELS, *self.labels)))
        labels = pd.DataFrame(self.labels, columns=names, dtype=object).astype({"fits": "boolean"})
        for name in names[len(_LABELS) :]:
            labels[name] = labels[name].infer_objects()
        labels = labels.take(self.label_of_row).set_axis(index)
        numbers = pd.DataFrame(self.numbers.T, columns=list(_NUMBERS), index=index, copy=False)
        return pd.concat([labels.iloc[:, :5], numbers, labels.iloc[:, 5:]], axis=1)


def _warning_cells(answer: Warned) -> dict[str, tuple[str, ...]]:
    """The sentences, and their codes in the same order."""
    return {"warnings": tuple(answer["warnings"]), "notices": tuple(it["code"] for it in answer["notices"])}


def _flattened(answer: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in answer.items():
        if name == "basis" or (isinstance(value, dict) and value.keys() == {"value", "low", "high"}):
            yield from ((name if key == "value" else f"{name}_{key}", part) for key, part in value.items())
        else:
            yield name, value


def _subset(group: QueryGroup, keep: Any) -> QueryGroup:
    columns = ("positions", "numbers", "power_limit_w", "sm_clock_mhz")
    return replace(group, **{name: getattr(group, name)[keep] for name in columns})


def _with_possible_caps(group: QueryGroup, table: _AnswerTable) -> QueryGroup:
    possible = np.ones(len(group.positions), dtype=bool)
    for row in np.flatnonzero(group.power_limit_w):
        try:
            check_cap(group.gpu, group.power_limit_w[row])
        except InputError as error:
            table.fail([group.positions[row]], error)
            possible[row] = False
    return group if possible.all() else _subset(group, possible)


def _by_variant(group: QueryGroup) -> Iterator[tuple[int, QueryGroup]]:
    variants = np.broadcast_to(kernel_of(group.kind, group.numbers.T).variant(), len(group.positions))
    distinct = pd.unique(variants)
    for variant in distinct:
        yield int(variant), group if len(distinct) == 1 else _subset(group, variants == variant)


def _answer(predictor: KernelPredictor, group: QueryGroup, variant: int, table: _AnswerTable) -> None:
    gpu, cap_w, clock_mhz = group.gpu, group.power_limit_w, group.sm_clock_mhz
    route = predictor.router.route(group.kind, gpu, group.dtype, group.backend, variant)
    out = route.program.many(group.numbers)
    slowed = np.zeros(len(cap_w), dtype=bool)
    if cap_w.any() or clock_mhz.any():
        out, slowed = predictor.throttle(out, gpu, cap_w, clock_mhz)
    for row, name in enumerate(_NUMBERS):
        table.numbers[row, group.positions] = getattr(out, name)

    flags = flags_of(out, gpu, slowed, cap_w, clock_mhz)
    shape = (len(BOUNDS), len(route.extents) + 1, *[2] * len(flags))
    keys = np.ravel_multi_index(
        [part.astype(np.intp) for part in (out.bound, out.outside + 1, *flags)], shape
    )
    codes, distinct = pd.factorize(keys)
    table.label_of_row[group.positions] = len(table.labels) + codes
    for key in distinct:
        bound, outside, *flagged = map(int, np.unravel_index(key, shape))
        flags = Flags._make(map(bool, flagged))
        basis, notices = caveats(route, gpu, outside - 1, flags)
        table.labels.append(
            {
                "op": group.kind.op,
                "gpu": gpu.name,
                "dtype": group.dtype,
                "backend": route.evidence.nearest.backend,
                "model_version": predictor.model_version,
                "bound": BOUNDS[bound],
                "fits": flags.fits,
                **_warning_cells(warned((*group.warnings, *notices))),
                **{f"basis_{target}": value for target, value in basis.items()},
            }
        )
    for row in np.flatnonzero(kernel_of(group.kind, group.numbers.T).is_sparse()).tolist():
        table.add_notices(group.positions[row], kernel_of(group.kind, group.numbers[row]).notices())
