"""Make fake CPU tensors take the paths that CUDA tensors take.

Fake CUDA tensors would do that by themselves, but cannot run a backward pass on a machine with no GPU.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, redispatch_function

from gpucast_models.workloads.torch.tracing.recorder import OpRecorder

# What autocast runs in fp32 on CUDA but not on the CPU.
_IN_FP32 = {
    *("acos", "asin", "cosh", "cumprod", "cumsum", "erfinv", "exp", "expm1", "group_norm", "layer_norm"),
    *("log", "log10", "log1p", "log2", "log_softmax", "logsumexp", "norm", "normalize", "pow", "reciprocal"),
    *("rsqrt", "sinh", "softmax", "softmin", "softplus", "sum", "tan", "cosine_similarity", "rdiv", "rpow"),
}
# These call functions that must be seen too. A backward pass does so to recompute a checkpoint.
_LOOKED_INTO = ("multi_head_attention_forward", "backward")
_FILLS = ("normal_", "uniform_", "erfinv_", "clamp_", "mul_", "add_", "div_")
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_SMALL_COPY_BYTES = 2**20
_COPIED = (
    "The model moves a tensor to the CPU. The copy is not costed, and later ops are costed as on the GPU."
)
_BRANCHED = "torch.cond branches on a value, which a trace does not have. Its true branch was counted."
_FLEX = "flex_attention was costed as compiled flash attention with no mask. A sparse mask makes it faster."


class _OneKernel(torch.autograd.Function):  # type: ignore[misc]
    """A fused kernel that only CUDA has. It keeps its inputs and ``kept`` outputs for its backward kernel."""

    @staticmethod
    def forward(
        context: Any, note: Callable[..., None], make: Callable[[], Any], kept: bool, *inputs: Any
    ) -> Any:
        result, *others = make()
        note("", inputs, [result])
        context.note, context.inputs = note, len(inputs)
        context.save_for_backward(*inputs, *others, *[result] * kept)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        inputs = context.saved_tensors[: context.inputs]
        wanted = zip(inputs, context.needs_input_grad[3:], strict=True)
        gradients = [torch.empty_like(tensor) if needed else None for tensor, needed in wanted]
        context.note("_backward", [*inputs, gradient], [tensor for tensor in gradients if tensor is not None])
        return None, None, None, *gradients


class _OnDevice(TorchFunctionMode):  # type: ignore[misc]
    """Tensors bound for any device but the CPU go to ``device``."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(kwargs.get("device") or "cpu") != "cpu":
            kwargs = kwargs | {"device": self._device}
        if function is torch.Tensor.cuda:
            return args[0].to(self._device)
        if function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = (args[0], self._device, *args[2:])
        return self.call(function, types, args, kwargs)

    def call(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


class Unfilled(_OnDevice):
    """For building a model on the meta device, where filling its weights would only take time."""

    def __init__(self) -> None:
        super().__init__("meta")

    def call(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (
            getattr(function, "__module__", "") == "torch.nn.init"
            or getattr(function, "__name__", "") in _FILLS
        ):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return function(*args, **kwargs)


class AsOnGpu(_OnDevice):
    def __init__(self, recorder: OpRecorder, copies: Mapping[int, Any]) -> None:
        """``copies`` has the fake tensor for the id of each of the module's own."""
        super().__init__("cpu")
        self._recorder, self._copies = recorder, copies

    def _copied(self, value: Any) -> Any:
        """A lambda that a module holds is not copied with it, and so still reaches the original weights."""
        return self._copies.get(id(value), value) if isinstance(value, torch.Tensor) else value

    def call(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tuple(map(self._copied, args)), {k: self._copied(it) for k, it in kwargs.items()}
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in _LOOKED_INTO:
            with self:
                return redispatch_function(function, types, args, kwargs)
        if function is opaque:
            name, inputs, make = args
            others = make()[1:]
            return [self._fused(name, inputs, lambda: make()[:1]), *others]
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if isinstance(function, torch._ops.HigherOrderOperator):
            return self._higher_order(name, args)
        if name == "cpu" and args[0].nbytes > _SMALL_COPY_BYTES:
            self._recorder.warnings[_COPIED] = None
        if name == "rms_norm":
            return self._rms_norm(*args, **kwargs)
        if name == "dropout":
            return _dropout(*args, **kwargs)
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and isinstance(args[3], bool):
            return self._recurrent(*args)
        in_place = name.endswith("_") and not name.endswith("__")
        if name.strip("_") in _IN_FP32 and not in_place and args and torch.is_autocast_enabled("cpu"):
            return self._in_fp32(function, name, args, kwargs)
        return function(*args, **kwargs)

    def _higher_order(self, name: str, args: Any) -> Any:
        if name == "cond":
            self._recorder.warnings[_BRANCHED] = None
            with self:
                return args[1](*args[3])
        if name == "flex_attention":
            self._recorder.warnings[_FLEX] = None
            query = args[0]
            sums = query.new_empty(query.shape[:3], dtype=torch.float32)
            return self._attention(*args[:3], enable_gqa=True), sums, sums
        raise NotImplementedError(f"{name} is not supported. Write it with plain operators")

    def _in_fp32(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        first = args[0]
        if getattr(first, "dtype", None) in _HALVES:
            if name == "softmax" and first.dtype == torch.float16 and not first.requires_grad:
                # This kernel reads halves and writes floats, with no cast before it.
                return self._fused(
                    "_softmax", [first], lambda: [torch.empty_like(first, dtype=torch.float32)]
                )
            if name == "sum":
                return function(*args, **{"dtype": torch.float32} | kwargs)
            args = [arg.float() if getattr(arg, "dtype", None) in _HALVES else arg for arg in args]
        return function(*args, **kwargs)

    def _fused(
        self, name: str, inputs: Sequence[Any], make: Callable[[], Any], kept: bool = True, **attributes: Any
    ) -> Any:
        def note(suffix: str, read: Sequence[Any], written: Sequence[Any]) -> None:
            self._recorder.note(name + suffix, read, written, attributes)

        return _OneKernel.apply(note, make, kept, *inputs)

    def _attention(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **more: Any,
    ) -> Any:
        query, key, value = map(_autocast, (query, key, value))
        if attn_mask is not None:
            is_bool = attn_mask.dtype == torch.bool
            attn_mask = (
                torch.where(attn_mask, query.new_zeros(()), -torch.inf) if is_bool else _autocast(attn_mask)
            )
        if not _has_fused_attention(query, key, value, attn_mask):
            with torch.autocast("cpu", enabled=False):
                arguments = (query, key, value, attn_mask, dropout_p, is_causal)
                return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **more)[0]
        batch, heads, tokens, width = query.shape
        if key.shape[-1] != width or key.shape[2] != value.shape[2] or heads % key.shape[1]:
            raise ValueError(f"attention cannot join {[tuple(it.shape) for it in (query, key, value)]}")

        def make() -> list[Any]:
            result = query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)
            return [result, query.new_empty(batch, heads, tokens, dtype=torch.float32)]

        inputs = [query, key, value, *([] if attn_mask is None else [attn_mask])]
        return self._fused("attention", inputs, make, causal=bool(is_causal))

    def _rms_norm(self, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        inputs = [input, *([] if weight is None else [weight])]
        return self._fused("rms_norm", inputs, lambda: [input.new_empty(input.shape)], kept=False)

    def _recurrent(
        self, sequence: Any, state: Any, weights: Any, biased: bool, layers: int, *more: Any
    ) -> Any:
        *_, both_ways, batch_first = more
        sequence = _autocast(sequence.transpose(0, 1) if batch_first else sequence)
        ways = 1 + both_ways
        each = len(weights) // (layers * ways)
        for layer in range(layers):
            starts = [(layer * ways + way) * each for way in range(ways)]
            results = [self._recurrent_layer(sequence, weights[at : at + each]) for at in starts]
            sequence = torch.cat(results, -1) if both_ways else results[0]
        states = state if isinstance(state, list | tuple) else [state]
        last = [sequence[-1, :, :1].expand(tensor.shape).contiguous() for tensor in states]
        return sequence.transpose(0, 1) if batch_first else sequence, *last

    def _recurrent_layer(self, sequence: Any, weights: Sequence[Any]) -> Any:
        gates, width = weights[1].shape
        if sequence.shape[-1] != weights[0].shape[1]:
            raise ValueError(
                f"a recurrent layer takes {weights[0].shape[1]} features, got {sequence.shape[-1]}"
            )
        shapes = [(*sequence.shape[:2], last) for last in (width, gates + width)]
        return self._fused("recurrent", [sequence, *weights], lambda: list(map(sequence.new_empty, shapes)))


def opaque(name: str, inputs: Sequence[Any], make: Callable[[], Any]) -> Any:
    """Stand in for an operator whose library is not loaded. ``make`` gives tensors like its results."""
    return handle_torch_function(opaque, inputs, name, inputs, make)


def _autocast(tensor: Any) -> Any:
    return tensor.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else tensor


def _has_fused_attention(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """Whether the flash or the memory-efficient kernel takes these."""
    if {query.dim(), key.dim(), value.dim()} != {4} or query.dtype == torch.float64:
        return False
    widths = {query.shape[-1], value.shape[-1]}
    flash = mask is None and query.dtype in _HALVES and len(widths) == 1 and max(widths) <= _WIDEST_FLASH_HEAD
    return flash or all(width * query.dtype.itemsize % 16 == 0 for width in widths)


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, **more: Any) -> Any:
    active = more.get("train", training) and p > 0
    return torch.native_dropout(input, p, True)[0] if active else input
