"""Note each operator that would launch a kernel, and each tensor's birth and death."""

import dataclasses
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpucast_data.dtypes import DTYPE_ALIASES
from gpucast_data.schema.errors import InputError
from gpucast_models.workloads.torch.allocator import Event
from gpucast_models.workloads.torch.compiling import EagerCall, Stored
from gpucast_models.workloads.torch.trace import CHANNELS_LAST, DENSE, SCATTERS, STRIDED, TensorSpec, TracedOp
from gpucast_models.workloads.torch.tracing import shape_cache
from gpucast_models.workloads.torch.tracing.known_values import GUESSED, Guesses, SmallValues

MAX_CALLS = 1_000_000
WORKSPACE = "workspace"
_ATTRIBUTES = {
    *("stride", "padding", "dilation", "transposed", "groups", "output_mask", "kernel_size"),
    *("training", "dim"),
}
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "lift_fresh_copy"),
    *("resize_", "set_", "scalar_tensor"),
}
_READS_A_VALUE = ("_local_scalar_dense", "equal", "allclose")
# Fake tensors let these mix dtypes, which real ones refuse.
_OF_ONE_DTYPE = {
    getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")
}
_HISTC_BINS = 100


class _Operator(NamedTuple):
    name: str
    launches: bool
    attributes: tuple[tuple[int, str], ...]
    tags: tuple[tuple[str, bool], ...]


@cache
def _operator(function: Any) -> _Operator:
    name = function._schema.name.removeprefix("aten::")
    is_view = function.is_view or torch.Tag.inplace_view in function.tags
    return _Operator(
        name.removesuffix("_") if not name.endswith("__") else name,
        not is_view and name not in _NO_KERNEL and function.namespace != "profiler",
        tuple((at, it.name) for at, it in enumerate(function._schema.arguments) if it.name in _ATTRIBUTES),
        tuple((tag.name, True) for tag in function.tags if tag.name in ("pointwise", "reduction")),
    )


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def described(tensor: Any) -> TensorSpec:
    shape = tuple(tensor.shape)
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_contiguous():
        layout = DENSE
    else:
        layout = CHANNELS_LAST if tensor.is_contiguous(memory_format=torch.channels_last) else STRIDED
    distinct = math.prod(size for size, step in zip(shape, tensor.stride(), strict=True) if step or not size)
    return TensorSpec(DTYPE_ALIASES.get(name, name), shape, layout, distinct * tensor.dtype.itemsize)


class OpRecorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, *, keeps_flow: bool) -> None:
        super().__init__()
        self.flow: list[EagerCall] | None = [] if keeps_flow else None
        """Every call in order, with the storages that it reads and writes."""
        self._names: dict[int, int] = {}
        self.phase = "forward"
        self.events: list[Event] = []
        self.warnings: dict[str, None] = {}
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self.values = SmallValues()
        self._guesses = Guesses()
        self._total = self._launches = 0
        self._live: dict[int, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while tracing, so the guard against it only costs time."""
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.prim.device.default:
            return torch.device("cpu")
        # In a backward pass, function modes would see the work below as the model's own.
        with torch._C.DisableTorchFunction():
            return self._record(function, args, kwargs or {})

    def _record(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        self._total += 1
        if self._total > MAX_CALLS:
            raise InputError("module", f"A step may call at most {MAX_CALLS:,} operators.", "too_large")
        operator = _operator(function)
        inputs = list(tensors_in(args))
        inputs += tensors_in(kwargs) if kwargs else ()
        if operator.name in _READS_A_VALUE and getattr(args[0], "constant", None) is None:
            is_known = all(map(self.values.is_known, inputs))
            if any(map(self.values.is_guessed, inputs)):
                self.warnings[GUESSED] = None
                self._guesses.note(self._total, self._launches, is_blind=not is_known)
            if is_known:
                return self.values.call(function, args, kwargs)
            is_number = len(args) == 1 and args[0].dtype != torch.bool
            return (0.0 if args[0].is_floating_point() else 0) if is_number else False
        if function in _OF_ONE_DTYPE and len(dtypes := {it.dtype for it in tensors_in(args)}) > 1:
            names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
            raise TypeError(
                f"{operator.name} got both {names}. Give inputs the weights' dtype, or set autocast"
            )
        if operator.name == "histc":
            # Only CUDA's kernel takes integers.
            result = args[0].new_empty(args[1] if len(args) > 1 else kwargs.get("bins", _HISTC_BINS))
        else:
            result = shape_cache.call(function, args, kwargs)
        outputs = list(tensors_in(result))
        if not function.is_view or operator.name == "lift_fresh":
            self.values.follow(function, args, kwargs, inputs, outputs)
        if operator.name in SCATTERS and not function._schema.is_mutable:
            self.note("clone", args[:1], outputs, {})
        for tensor in outputs:
            self.hold(tensor)
        if operator.launches and any(tensor.numel() for tensor in outputs):
            self._launches += 1
            attributes = {name: args[at] for at, name in operator.attributes if at < len(args)}
            self.note(operator.name, list(tensors_in(args)), outputs, attributes | dict(operator.tags))
        return result

    def hold(self, tensor: Any) -> None:
        """Count a tensor's storage from now until it is freed."""
        if tensor.layout != torch.strided:
            raise TypeError(
                "sparse tensors are not supported. Use dense ones, as with Embedding(sparse=False)"
            )
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live and storage.nbytes():
            name = self._names[key] = len(self.events)
            self.events.append((name, storage.nbytes()))

            def free(_: object) -> None:
                del self._live[key]
                self.events.append((name, 0))

            self._live[key] = weakref.ref(storage, free)

    def stored(self, tensor: Any) -> Stored:
        storage = tensor.untyped_storage()
        return Stored(
            self._names[id(storage)] if id(storage) in self._live else -id(storage), storage.nbytes()
        )

    def note(
        self, name: str, inputs: Sequence[Any], outputs: Sequence[Any], given: Mapping[str, Any]
    ) -> None:
        """Count one call of an op, with these attributes."""
        attributes = tuple(
            (key, tuple(value) if isinstance(value, list) else value) for key, value in given.items()
        )
        read, written = tuple(map(described, inputs)), tuple(map(described, outputs))
        key = name, self.phase, read, written, attributes
        self._calls[key] += 1
        if self.flow is not None:
            storages = (tuple(map(self.stored, side)) for side in (inputs, outputs))
            self.flow.append(EagerCall(_traced(key, 1), *storages))
        if name.startswith("convolution"):
            operands = read[:3] if name.endswith("backward") else (*written, *read[:2])
            # Depthwise convolutions have kernels of PyTorch's own, which take no workspace.
            if given["groups"] == 1 or operands[2].shape[1] > 1:
                self.events += [(WORKSPACE, sum(tensor.bytes for tensor in operands)), (WORKSPACE, 0)]

    def ops(self) -> list[TracedOp]:
        return [_traced(key, count) for key, count in self._calls.items()]


def _traced(key: tuple[Any, ...], count: int) -> TracedOp:
    name, phase, inputs, outputs, given = key
    attributes = {key: list(value) if isinstance(value, tuple) else value for key, value in given}
    return TracedOp(
        name=name, phase=phase, inputs=inputs, outputs=outputs, attributes=attributes, count=count
    )
