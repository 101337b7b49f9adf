"""Answer a list of queries a column at a time, where many differ only in their sizes.

``Predictor.predict`` still words every error, and one answer of each sort. The rest of that sort are copies
with their own numbers. They share its lists, so they are for encoding and not for changing.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucast_data.fields import fields_of
from gpucast_data.queries.frames import completed_kernels
from gpucast_data.queries.parsing import parse_query
from gpucast_data.schema.answers import ESTIMATES, Answer, ErrorAnswer
from gpucast_data.schema.errors import InputError
from gpucast_models.kernels.caveats import flags_of
from gpucast_models.kernels.machine_code.program import kernel_of
from gpucast_models.kernels.predictor import EXACT_IN_A_DOUBLE
from gpucast_models.physics.estimates import Outputs
from gpucast_models.predictor import Predictor

# Below this, NumPy's overhead is more than it saves.
_FEWEST = 24

Sizes = Mapping[str, NDArray[np.float64]]


class _Estimate(msgspec.Struct, gc=False):
    """Encoded as the dict would be, and several times cheaper to make."""

    value: float
    low: float
    high: float


def answer_list(predictor: Predictor, queries: Sequence[Any]) -> list[Answer | ErrorAnswer]:
    """Once encoded, equal to ``predictor.predict_many(queries)``."""
    answers: dict[int, Answer | ErrorAnswer] = {}
    for places, sizes in _alike(queries):
        with suppress(InputError):
            answers.update(_answer_alike(predictor, queries, places, sizes))
    rest = [at for at in range(len(queries)) if at not in answers]
    answers.update(zip(rest, predictor.predict_many(queries[at] for at in rest), strict=True))
    return [answers[at] for at in range(len(queries))]


def _alike(queries: Sequence[Any]) -> Iterator[tuple[NDArray[np.intp], Sizes]]:
    """The places of queries that differ only in whole numbers, and those numbers by field."""
    for names, places in _grouped(tuple(query) if type(query) is dict else () for query in queries):
        if not names:
            continue
        columns = dict(zip(names, zip(*(queries[at].values() for at in places), strict=True), strict=True))
        types = {name: set(map(type, column)) for name, column in columns.items()}
        labels = [column for name, column in columns.items() if types[name] in ({str}, {bool})]
        whole = [name for name in names if types[name] == {int} and max(map(abs, columns[name])) < 2**53]
        if len(labels) + len(whole) == len(names):
            sizes = {name: np.array(columns[name], dtype=float) for name in whole}
            for _, rows in _grouped(zip(*labels, strict=True)):
                yield np.take(places, rows), {name: column[rows] for name, column in sizes.items()}


def _grouped(keys: Iterable[Hashable]) -> list[tuple[Any, list[int]]]:
    groups = defaultdict(list)
    for at, key in enumerate(keys):
        groups[key].append(at)
    return [(key, places) for key, places in groups.items() if len(places) >= _FEWEST]


def _answer_alike(
    predictor: Predictor, queries: Sequence[Any], places: NDArray[np.intp], sizes: Sizes
) -> Iterator[tuple[int, Answer]]:
    first = parse_query(queries[places[0]])
    kind, gpu = type(first.kernel), first.gpu
    if first.power_limit_w or first.sm_clock_mhz:
        return
    columns, in_range = {}, np.ones(len(places), dtype=bool)
    for name, field in fields_of(kind).items():
        if name in sizes:
            columns[name] = sizes[name]
            in_range &= (field.minimum <= sizes[name]) & (sizes[name] <= field.maximum)
        else:
            is_implied = field.default is None and name not in queries[places[0]]
            value = np.nan if is_implied else field.encode(getattr(first.kernel, name))
            columns[name] = np.full(len(places), value, dtype=float)
    numbers, holds = completed_kernels(kind, columns, first.dtype)
    # A sparse kernel's warning has figures of its own.
    valid = in_range & holds & np.logical_not(kernel_of(kind, numbers.T).is_sparse())
    places, numbers = places[valid], numbers[valid]
    variants = np.broadcast_to(kernel_of(kind, numbers.T).variant(), len(places))
    for variant in set(variants.tolist()):
        rows = variants == variant
        route = predictor.router.route(kind, gpu, first.dtype, first.backend, int(variant))
        out = route.program.many(numbers[rows])
        flags = flags_of(out, gpu, False, 0, 0)
        sorts = zip(out.bound.tolist(), out.outside.tolist(), flags.fits.tolist(), strict=True)
        worded: dict[object, Answer] = {}
        for at, sort, (runtime, power, energy, memory, flops, least) in zip(
            places[rows].tolist(), sorts, _numbers(out), strict=True
        ):
            if flops < EXACT_IN_A_DOUBLE:
                if sort not in worded:
                    worded[sort] = predictor.predict(queries[at])
                answer = worded[sort].copy()
                answer["runtime_ms"], answer["power_w"], answer["energy_j"] = runtime, power, energy
                answer["memory_bytes"], answer["speed_of_light_ms"] = memory, least
                answer["flops"] = int(flops)
                yield at, answer


def _numbers(out: Outputs) -> Iterator[tuple[Any, ...]]:
    def estimates(name: str) -> Iterator[_Estimate]:
        ends = [getattr(out, name + end).tolist() for end in ("", "_low", "_high")]
        if name == "memory_bytes":
            ends = [map(int, end) for end in ends]
        return map(_Estimate, *ends)

    return zip(*map(estimates, ESTIMATES), out.flops.tolist(), out.speed_of_light_ms.tolist(), strict=True)
