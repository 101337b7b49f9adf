"""Run one step of a module on fake tensors, and add its optimizer's passes, which are not traced."""

import contextlib
import copy
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode

from gpucast_data.schema.errors import GpucastError, InputError, shown
from gpucast_data.workloads.torch import TracedStep
from gpucast_models.workloads.torch.allocator import Event, replay
from gpucast_models.workloads.torch.compiling import compiled_ops
from gpucast_models.workloads.torch.trace import Trace, TracedMemory, TracedOp
from gpucast_models.workloads.torch.tracing.as_on_gpu import AsOnGpu
from gpucast_models.workloads.torch.tracing.known_values import TRACER_FOLDERS, DataLoopError
from gpucast_models.workloads.torch.tracing.recorder import WORKSPACE, OpRecorder, described, tensors_in

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16, None: torch.bfloat16}


class _Optimizer(NamedTuple):
    """What the multi-tensor form of an optimizer, the default on a GPU, does for each parameter."""

    states: int
    temporaries: int
    passes: tuple[int, ...]
    """How many tensors each pass reads. Each writes one."""


_ADAM_PASSES = (2, 1, 3, 1, 1, 1, 3)
_OPTIMIZERS = {
    "adamw": _Optimizer(2, 1, (1, *_ADAM_PASSES)),
    "adam": _Optimizer(2, 1, _ADAM_PASSES),
    "sgd_momentum": _Optimizer(1, 0, (1, 2, 2)),
    "sgd": _Optimizer(0, 0, (2,)),
    "none": _Optimizer(0, 0, ()),
}


class _Faking(TorchFunctionMode):  # type: ignore[misc]
    """Makes a deep copy hold a fake tensor wherever the original holds a real one."""

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode = mode

    def fake(self, tensor: Any) -> Any:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        fake = fake_tensor.FakeTensor(
            self._mode, meta.requires_grad_(tensor.requires_grad), torch.device("cpu")
        )
        # This is how torch marks a parameter of a tensor subclass.
        fake._is_param = isinstance(tensor, torch.nn.Parameter)
        return fake

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            self.fake(args[0]) if function is torch.Tensor.__deepcopy__ else function(*args, **kwargs or {})
        )


def trace_module(module: Any, inputs: Any, step: TracedStep) -> Trace:
    """``inputs`` is a tensor, a tuple or list of arguments, or a dict of named ones."""
    if not isinstance(module, torch.nn.Module):
        raise InputError("module", f"module must be a torch.nn.Module, got {shown(module)}.")
    if not isinstance(inputs, torch.Tensor | list | tuple | Mapping):
        raise InputError(
            "inputs", f"inputs must be a tensor, or a tuple or dict of the arguments, got {shown(inputs)}."
        )
    mode, recorder = (
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
        OpRecorder(keeps_flow=step.compile),
    )
    mode.cache_enabled = False  # The recorder has a faster one.
    with users_code("module", "The model could not be traced"), torch.inference_mode(False):
        faking = _Faking(mode)
        given = dict(inputs) if isinstance(inputs, Mapping) else inputs
        copies = {id(tensor): faking.fake(tensor) for tensor in (*module.parameters(), *tensors_in(given))}
        # Lengths, masks and counts may decide what runs.
        for tensor in tensors_in(given):
            if not tensor.is_floating_point() and not isinstance(tensor, fake_tensor.FakeTensor):
                recorder.values.learn(copies[id(tensor)], tensor)
        with faking:
            # A compiled module wraps the eager one.
            module, given = copy.deepcopy((getattr(module, "_orig_mod", module), given), copies)
        weights = [*module.parameters(), *module.buffers()]
        for tensor in (*weights, *tensors_in(given)):
            recorder.hold(tensor)
        lasting = len(recorder.events)
        with mode, recorder, AsOnGpu(recorder, copies), torch.compiler.set_stance("force_eager"):
            result = _run(module.train(step.training), given, step, recorder)
        trained = [tensor for tensor in module.parameters() if tensor.grad is not None]
        optimizer = _OPTIMIZERS[step.optimizer if step.training else "none"]
        recorder.events += _optimizer_events([tensor.nbytes for tensor in trained], optimizer)
        lasts = (*tensors_in(result), *(it.grad for it in trained), *weights, *tensors_in(given))
        results = dict.fromkeys(recorder.stored(tensor).name for tensor in lasts)
        del result, lasts
        module.zero_grad()
    own = recorder.ops() if recorder.flow is None else compiled_ops(recorder.flow, results)
    ops = (*own, *_optimizer_ops(trained, optimizer))
    if not ops:
        raise InputError(
            "module", "The model launches no kernel on these inputs, so there is nothing to cost."
        )
    return Trace(
        step=step,
        parameters=sum(tensor.numel() for tensor in module.parameters()),
        input_bytes=_bytes(list(tensors_in(given))),
        ops=ops,
        memory=_memory(list(recorder.events), lasting, _bytes(weights), _bytes(trained), optimizer),
        warnings=tuple(recorder.warnings),
    )


def _run(module: Any, given: Any, step: TracedStep, recorder: OpRecorder) -> Any:
    args = () if isinstance(given, dict) else given if isinstance(given, list | tuple) else (given,)
    autocast = torch.autocast("cpu", _AUTOCAST[step.autocast], enabled=step.autocast is not None)
    with torch.set_grad_enabled(step.training):
        with autocast:
            result = module(*args, **given if isinstance(given, dict) else {})
            if not step.training:
                return result
            loss = _loss(result)
        recorder.phase = "backward"
        torch.autograd.backward(loss)
    return result


def _loss(result: Any) -> Any:
    """The model's own scalar result, or else a cross-entropy over the last axis of each result."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if not outputs:
        raise InputError("training", "No result of the model requires a gradient, so it cannot be trained.")
    losses = [tensor for tensor in outputs if tensor.dim() == 0]
    if not losses:
        rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in outputs]
        losses = [
            torch.nn.functional.cross_entropy(it, it.new_empty(len(it), dtype=torch.int64)) for it in rows
        ]
    return sum(losses[1:], losses[0])


def _bytes(tensors: Sequence[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _memory(
    events: list[Event], lasting: int, weights: int, gradients: int, optimizer: _Optimizer
) -> TracedMemory:
    # The second step is the first to hold the optimizer's state beside the activations.
    twice = events + events[lasting:]
    allocated, reserved = replay(event for event in twice if event[0] != WORKSPACE)
    return TracedMemory(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer.states * gradients,
        allocated=allocated,
        reserved=reserved,
        reserved_with_workspaces=replay(twice)[1],
        largest_workspace=max((size for name, size in events if name == WORKSPACE), default=0),
        largest_tensor=max((size for name, size in events if name != WORKSPACE), default=0),
    )


@contextlib.contextmanager
def users_code(field: str, failure: str) -> Iterator[None]:
    """Turn whatever a user's code raises into an InputError that names the line."""
    log = logging.getLogger(fake_tensor.FakeTensorMode.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except GpucastError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        if isinstance(
            error, fake_tensor.DynamicOutputShapeException | fake_tensor.DataDependentOutputException
        ):
            cause = (
                f"the result of {error.func} depends on a tensor's values, which a trace does not have. "
                "Give that part fixed sizes"
            )
        if isinstance(error, DataLoopError):
            cause = str(error)
        ours = (*TRACER_FOLDERS, "<", copy.__file__, contextlib.__file__)
        frames = [it for it in traceback.extract_tb(error.__traceback__) if not it.filename.startswith(ours)]
        place = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        raise InputError(field, f"{failure}{place}: {cause.rstrip('.')}.", "trace_failed") from error
    finally:
        log.disabled = was_disabled


def _optimizer_events(sizes: Sequence[int], optimizer: _Optimizer) -> list[Event]:
    """What it allocates and frees for parameters of these sizes."""
    states = [(("state", at, n), size) for at, size in enumerate(sizes) for n in range(optimizer.states)]
    passing = [(("pass", at, n), size) for at, size in enumerate(sizes) for n in range(optimizer.temporaries)]
    return [*states, *passing, *((name, 0) for name, _ in passing)]


def _optimizer_ops(trained: Sequence[Any], optimizer: _Optimizer) -> Iterator[TracedOp]:
    """A pass goes through all parameters of one dtype at once."""
    for dtype, tensors in Counter(tensor.dtype for tensor in trained).items():
        elements = sum(tensor.numel() for tensor in trained if tensor.dtype == dtype)
        whole = described(torch.empty(elements, dtype=dtype, device="meta"))
        for reads, count in Counter(optimizer.passes).items():
            yield TracedOp(
                name="optimizer_step",
                phase="optimizer",
                inputs=(whole,) * reads,
                outputs=(whole,),
                attributes={"pointwise": True, "tensors": tensors},
                count=count,
            )
