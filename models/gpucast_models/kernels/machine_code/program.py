"""One kind of kernel, compiled: sizes in, an answer's numbers out."""

import ctypes
import dataclasses
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from functools import cache
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucast_data.dtypes import DTYPES
from gpucast_data.fields import fields_of
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Hardware, Value
from gpucast_models.kernels.corrections.correction import REGIMES, TRENDS, KernelCorrection, place_of
from gpucast_models.kernels.machine_code.jit import compile_ir, source
from gpucast_models.kernels.machine_code.tracing import DECLARATIONS, trace
from gpucast_models.kernels.machine_code.trees import ForestTable, PackedCorrection, link_trees
from gpucast_models.physics.estimates import Adjustment, Context, Outputs, estimate
from gpucast_models.physics.features import Conditions, Setting, describe
from gpucast_models.physics.power import Draw
from gpucast_models.physics.runtime import Rates, floor_ms, roofs_ms
from gpucast_models.stats.intervals import Interval

# A half-size kernel is checked unless its correction would have to be this many times larger to matter.
# Under 2 it skips the halves of large kernels, which keeps GEMMs in bulk fast.
_LOOK_BACK_MARGINS = {"gemm": 1.6}
_USUAL_MARGIN = 2.5
# Another GPU's trees are not asked where they would have to multiply its physical estimate by more.
_MOST_CORRECTION = 4.0
# Of two measured GPUs, the better may be this much slower.
_SLACK = 1.049

# The runtime, and the factor by which bounds moved the runtime.
_LEARNED = 2

_ROWS_A_TASK = 2048
_MOST_THREADS = min(4, os.cpu_count() or 1)

_Answer = ctypes.c_double * len(Outputs._fields)
_PREDICT = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 5)


class Relation(IntEnum):
    """How another route bounds a runtime. The numbers are those in ``predict.ll``."""

    BETTER_GPU = 1
    WORSE_GPU = 2
    WORSE_AND_BOTH_MEASURED = 3
    LESS_WORK = 4
    MORE_WORK = 5


Bounds = Sequence[tuple[Relation, "BoundProgram"]]


class KernelProgram:
    """The compiled prediction for one kind of kernel. Get it from ``program_for``."""

    def __init__(self, kind: type[Kernel], calibrated: bool) -> None:
        self._kind, self._calibrated = kind, calibrated
        self._names = list(fields_of(kind))
        self._Row = ctypes.c_double * len(self._names)
        self.features, self.extents = names_of(kind)
        self._blank = _blank_context(len(self.extents))
        link_trees()
        self._predict = _PREDICT(*compile_ir(self._ir(), "predict"))

    def bind(self, context: Context, forests: ForestTable, bounds: Bounds = ()) -> "BoundProgram":
        return BoundProgram(self, context, forests, bounds)

    def _ir(self) -> str:
        fields = len(self._names)
        inputs = {"kernel": fields, "context": len(list(_numbers_in(self._blank)))}
        learned = _LEARNED + self._calibrated * len(Adjustment._fields)
        text = source("predict.ll") + source("search.ll") + self._calibrated * source("corrected.ll")
        control = Template(text).substitute(
            calibrated="" if self._calibrated else ";",
            runtime="corrected_runtime" if self._calibrated else "runtime",
            uncalibrated=";" if self._calibrated else "",
            learned=learned,
            regimes=len(REGIMES),
            trends=TRENDS,
            fields=fields,
            half_length=fields + 1,
            features=len(self.features),
            floor_at=len(self.features) + 1,
            description_length=len(self.features) + 3,
            outputs=len(Outputs._fields),
            doublings=len(self._kind.doublings),
            margin=_LOOK_BACK_MARGINS.get(self._kind.op, _USUAL_MARGIN),
            most_correction=_MOST_CORRECTION,
            slack=_SLACK,
            endless="0x7FF0000000000000",
        )
        formulas = [
            trace("describe", self._describe, inputs | {"runtime": 1}),
            trace("halve", self._halve, {"kernel": fields, "which": 1}),
            trace("finish", self._finish, inputs | {"learned": learned}),
            trace("least", self._least, inputs),
            trace("neighbour", self._neighbour, {"kernel": fields, "less": 1}),
        ]
        if self._calibrated:
            formulas.append(trace("locate", self._locate, {"description": len(self.features) + 1}))
        return "\n".join([DECLARATIONS, *formulas, control])

    def _describe(self, sizes: list[Value], context: list[Value], runtime_ms: list[Value]) -> list[Value]:
        setting = _filled(self._blank, iter(context)).setting
        expected_ms, features = describe(kernel_of(self._kind, sizes), setting, *runtime_ms)
        return [expected_ms, *features.values()]

    def _halve(self, sizes: list[Value], which: list[Value]) -> list[Value]:
        """The sizes after undoing one of the kind's doublings, then whether that is a kernel at all."""
        kernel = kernel_of(self._kind, sizes)
        half = dict(zip(self._names, sizes, strict=True))
        valid: Value = True
        for number, doubling in enumerate(self._kind.doublings):
            chosen = which[0] == number
            valid = valid & np.where(chosen, doubling.when(kernel), True)
            half |= {name: np.where(chosen, half[name] / 2, half[name]) for name in doubling.fields}
        for name in sorted({name for doubling in self._kind.doublings for name in doubling.fields}):
            valid = valid & (half[name] == np.floor(half[name]))
        smaller = self._kind(**half)
        valid = valid & (smaller.variant() == kernel.variant())
        for rule in self._kind.rules:
            valid = valid & rule.holds(smaller)
        return [*half.values(), valid]

    def _finish(self, sizes: list[Value], context: list[Value], learned: list[Value]) -> Outputs:
        runtime_ms, moved, *rest = learned
        kernel, filled = kernel_of(self._kind, sizes), _filled(self._blank, iter(context))
        calibration = Adjustment(*rest) if rest else None
        return estimate(kernel, filled, runtime_ms, moved, calibration)

    def _neighbour(self, sizes: list[Value], less: list[Value]) -> list[Value]:
        neighbour, exists = kernel_of(self._kind, sizes).neighbour(*less)
        return [*(getattr(neighbour, name) for name in self._names), exists]

    def _locate(self, description: list[Value]) -> list[Value]:
        return place_of(dict(zip(self.features, description[1:], strict=True)))

    def _least(self, sizes: list[Value], context: list[Value]) -> list[Value]:
        kernel, setting = kernel_of(self._kind, sizes), _filled(self._blank, iter(context)).setting
        roofs = roofs_ms(kernel, kernel.work(setting.dtype), setting.hardware)
        return [floor_ms(roofs, setting.rates, setting.conditions.cold)]


class BoundProgram:
    """A Program for one GPU, dtype and backend. Calls release the GIL and share no state."""

    def __init__(
        self, program: KernelProgram, context: Context, forests: ForestTable, bounds: Bounds
    ) -> None:
        self._predict, self._Row, self._fields = program._predict, program._Row, len(program._names)
        self._context = np.array(list(_numbers_in(context)), dtype=np.float64)
        self.context = context
        self._kind, self._forests, self._bounds = program._kind, forests, bounds
        rows = [(*other._addresses, relation) for relation, other in bounds]
        self._bound_table = np.array([*rows, (0, 0, 0, 0)], dtype=np.uint64)
        self._addresses: tuple[int, ...] = (
            self._context.ctypes.data,
            forests.address,
            self._bound_table.ctypes.data,
        )

    def within(self, bounds: Bounds) -> "BoundProgram":
        """This uncalibrated program, with its runtimes held to those of other uncalibrated ones."""
        return program_for(self._kind).bind(self.context, self._forests, bounds)

    def corrected(self, runtime: KernelCorrection, power: KernelCorrection) -> "BoundProgram":
        """This uncalibrated program with a calibration. It is other machine code, so this one stays fast."""
        program = program_for(self._kind, calibrated=True)
        packed = [PackedCorrection(correction, program.features) for correction in (runtime, power)]
        return program.bind(self.context, ForestTable([*self._forests.forests, *packed]), self._bounds)

    def one(self, sizes: Sequence[float]) -> Outputs:
        answer = _Answer()
        self._predict(1, self._Row(*sizes), *self._addresses, answer)
        return Outputs._make(answer[:])

    def many(self, sizes: NDArray[np.float64]) -> Outputs:
        kernels = np.ascontiguousarray(sizes, dtype=np.float64).reshape(len(sizes), self._fields)
        answers = np.empty((len(kernels), len(Outputs._fields)))

        def fill(start: int) -> None:
            part = kernels[start : start + _ROWS_A_TASK]
            self._predict(len(part), part.ctypes.data, *self._addresses, answers[start:].ctypes.data)

        if len(kernels) <= _ROWS_A_TASK:
            fill(0)
        else:
            with ThreadPoolExecutor(_MOST_THREADS) as pool:
                list(pool.map(fill, range(0, len(kernels), _ROWS_A_TASK)))
        return Outputs._make(answers.T)


@cache
def program_for(kind: type[Kernel], *, calibrated: bool = False) -> KernelProgram:
    return KernelProgram(kind, calibrated)


def kernel_of(kind: type[Kernel], sizes: Any) -> Kernel:
    """A kernel whose fields are the items of ``sizes``: numbers, columns or traced values."""
    return kind(**dict(zip(fields_of(kind), sizes, strict=True)))


@cache
def names_of(kind: type[Kernel]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the kind's features and of its extents, in order."""
    kernel = kernel_of(kind, np.ones(len(fields_of(kind))))
    setting = _blank_context(0).setting
    with np.errstate(all="ignore"):
        _, features = describe(kernel, setting, 1.0)
        return tuple(features), tuple(kernel.schedule(setting.dtype, setting.hardware).extents)


def _blank_context(extents: int) -> Context:
    """A Context of the right shape, whose numbers mean nothing."""
    hardware = Hardware(**{field.name: 1.0 for field in dataclasses.fields(Hardware)})
    setting = Setting(
        dtype=DTYPES["bf16"],
        hardware=hardware,
        rates=Rates(),
        conditions=Conditions(),
        backend_code=0,
        measured_input_bytes=0,
    )
    return Context(
        setting=setting,
        draw=Draw(**{field.name: 0 for field in dataclasses.fields(Draw)}),
        short_runtime_interval=Interval(0, 0),
        runtime_interval=Interval(0, 0),
        power_interval=Interval(0, 0),
        memory_ratio=0,
        memory_offsets_bytes=(0, 0, 0),
        extent_ranges=((0, 0),) * extents,
    )


def _numbers_in(value: Any) -> Iterator[float]:
    """Every number in nested dataclasses and tuples, in order."""
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        for item in value:
            yield from _numbers_in(item)
    elif not isinstance(value, str):
        yield value


def _filled(shape: Any, numbers: Iterator[Value]) -> Any:
    """``shape`` with its numbers replaced, in the order of ``_numbers_in``."""
    if dataclasses.is_dataclass(shape) and not isinstance(shape, type):
        parts = {
            field.name: _filled(getattr(shape, field.name), numbers) for field in dataclasses.fields(shape)
        }
        return dataclasses.replace(shape, **parts)
    if isinstance(shape, tuple):
        items = [_filled(item, numbers) for item in shape]
        return Interval(*items) if isinstance(shape, Interval) else tuple(items)
    return shape if isinstance(shape, str) else next(numbers)
