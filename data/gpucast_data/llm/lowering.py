"""A language model's forward pass as kernel calls on one GPU. Identical layers are one call with a count.

Build a Layout, describe the work as Sequences, and ask for ``step_calls`` or ``layer_calls``.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpucast_data.dtypes import DTYPES
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.attention import Attention
from gpucast_data.kernels.base import Call
from gpucast_data.kernels.collective import Collective
from gpucast_data.kernels.elementwise import Elementwise
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.masks import causal_pairs
from gpucast_data.kernels.mla import Mla
from gpucast_data.kernels.moe import Moe
from gpucast_data.kernels.rowwise import Norm
from gpucast_data.kernels.sequences import is_decode
from gpucast_data.llm.architecture import Architecture, Layer
from gpucast_data.llm.mixers import (
    CompressedAttention,
    Indexer,
    LatentAttention,
    Recurrent,
    SelfAttention,
)
from gpucast_data.llm.parallelism import UNSPLIT, Parallelism
from gpucast_data.llm.parts import LayerBlock, Matrix, Mlp, share

# A scan keeps one state for each chunk of tokens, and takes about three products with it for each token.
_SCAN_CHUNK = 64
_SCAN_PRODUCTS = 3
_SCAN_WIDTH = 128
# The heads of the latent attention that was measured.
_MEASURED_HEAD_DIM = 128
# With fewer tokens for each expert, reading weights sets a GPU's time, wherever the popular experts lie.
_BALANCEABLE_ROWS = 4
# Up to here a token goes straight to each of its experts' GPUs. More go once to each node, and on from there.
_LOW_LATENCY_TOKENS = 256


class Sequences(NamedTuple):
    """``batch`` sequences, each with ``q_len`` new tokens and ``kv_len`` tokens in all."""

    batch: int
    q_len: int
    kv_len: int

    @property
    def tokens(self) -> int:
        return self.batch * self.q_len


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A model in one precision, split across GPUs."""

    model: Architecture
    dtype: str
    kv_dtype: str | None = None
    split: Parallelism = UNSPLIT
    gpus_per_node: int = 8
    network_gbps: float | None = None
    balanced_experts: bool = False

    @property
    def ranks(self) -> int:
        """The groups of GPUs that each attend to their own requests, and share one set of experts."""
        return self.split.expert_hosts // self.split.tp

    @property
    def activation_dtype(self) -> str:
        return self.model.activation_dtype(self.dtype)

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype or ("fp32" if self.activation_dtype == "tf32" else self.activation_dtype)

    def collective(self, kind: str, elements: int) -> list[Call]:
        """A collective over the tensor-parallel GPUs, or nothing if there is one."""
        if self.split.tp == 1:
            return []
        return [self.among(self.split.tp, kind, elements * DTYPES[self.activation_dtype].output_bytes)]

    def among(self, gpus: int, kind: str, buffer_bytes: float) -> Call:
        kernel = Collective(
            kind=kind,
            bytes=math.ceil(buffer_bytes),
            gpus=gpus,
            gpus_per_node=self.gpus_per_node,
            network_gbps=self.network_gbps,
        )
        return Call(kernel, self.activation_dtype)


def step_calls(layout: Layout, work: Sequence[Sequences]) -> list[Call]:
    """One pass of the whole model over ``work``. It makes logits once for each sequence."""
    calls = [
        call._replace(count=call.count * group.count)
        for group in layout.model.groups
        for call in layer_calls(layout, group.layer, work)
    ]
    rows = sum(part.batch for part in work)
    return merged([*calls, *head_calls(layout, rows)] if rows else calls)


def layer_calls(layout: Layout, layer: Layer, work: Sequence[Sequences]) -> list[Call]:
    """One layer over ``work``, such as some prompts and a batch that decodes. They share its matrices."""
    tokens = sum(part.tokens for part in work)
    attention = [call for part in work for call in attention_calls(layout, layer, part)]
    return [*projection_calls(layout, layer, tokens), *attention, *feed_forward_calls(layout, layer, tokens)]


def projection_calls(layout: Layout, layer: Layer, tokens: int) -> list[Call]:
    """All of the layer's mixer but the attention itself."""
    if not layer.mixer:
        return []
    # Rotating queries and keys, and storing them, is one pass over the first projection's result.
    rotated = _pointwise(layout, tokens * layer.mixer.matrices(layout.split.tp)[0].n, "mul")
    streams = (_gemm(layout, layer, matrix, tokens) for matrix in layer.streams)
    return [*_block_calls(layout, layer, layer.mixer, tokens), rotated, *streams]


def attention_calls(layout: Layout, layer: Layer, work: Sequences) -> list[Call]:
    """The part of the layer's mixer that looks at other tokens."""
    if not (mixer := layer.mixer):
        return []
    if isinstance(mixer, Recurrent):
        return _recurrent(layout, mixer, work)
    if isinstance(mixer, SelfAttention):
        attending = _attention(layout, mixer, work)
    elif isinstance(mixer, LatentAttention):
        attending = _latent(layout, mixer, work)
    elif isinstance(mixer, CompressedAttention):
        attending = _compressed(layout, mixer, work)
    else:
        raise TypeError(f"No lowering for {type(mixer).__name__}.")
    index = mixer.indexer
    return [attending, _scoring(layout, index, work)] if index and not index.borrowed else [attending]


def feed_forward_calls(layout: Layout, layer: Layer, tokens: int) -> list[Call]:
    """The layer's MLP, or its router and experts. Experts that several ranks share are left out."""
    block = layer.feed_forward
    if not block:
        return []
    calls = _block_calls(layout, layer, block, tokens)
    if mlp := block if isinstance(block, Mlp) else block.shared:
        width = share(mlp.intermediate, layout.split.tp)
        calls.append(_pointwise(layout, tokens * width, "silu", inputs=1 + mlp.gated))
    if layout.ranks == 1:
        return [*calls, *expert_calls(layout, layer, tokens)]
    return [*calls, *_all_to_all(layout, layer, tokens)]


def expert_calls(layout: Layout, layer: Layer, tokens: int) -> list[Call]:
    """The routed experts on their busiest GPU, for the ``tokens`` of all ranks together."""
    if not (moe := layer.moe):
        return []
    kernel = Moe(
        tokens=tokens,
        hidden=moe.expert.hidden,
        intermediate=moe.expert.intermediate,
        experts=moe.experts,
        top_k=moe.top_k,
        tp=min(layout.split.expert_tp, moe.expert.intermediate),
        ep=layout.split.ep,
        gated=moe.expert.gated,
    )
    if layout.balanced_experts and kernel.ep > 1 and tokens * moe.top_k >= _BALANCEABLE_ROWS * moe.experts:
        kernel = replace(kernel, skew=0)
    if layout.ranks > 1 and kernel.tp == 1:
        # An all-to-all brings a GPU only the rows of its own experts, and it never sees the others' tokens.
        local = share(moe.experts, kernel.ep)
        top_k = share(moe.top_k, kernel.ep)
        kernel = replace(
            kernel, tokens=math.ceil(kernel.busiest_rows() / top_k), experts=local, top_k=top_k, ep=1
        )
    calls = [Call(kernel, layout.model.matrix_dtype(layer, "expert_up", layout.dtype))]
    if layout.ranks > 1 and layout.split.expert_tp > 1:
        # Where every GPU has a slice of an expert, every GPU needs every token.
        every_bytes = tokens * moe.expert.hidden * DTYPES[layout.activation_dtype].output_bytes
        gpus = layout.split.expert_hosts
        calls += [layout.among(gpus, kind, every_bytes) for kind in ("all_gather", "reduce_scatter")]
    return calls


def _all_to_all(layout: Layout, layer: Layer, tokens: int) -> list[Call]:
    """One rank's tokens go to the GPUs of their experts in the experts' input format, and come back."""
    if not (moe := layer.moe) or layout.split.expert_tp > 1:
        return []

    def reached(places: int) -> float:
        return float(places * (1 - (1 - 1 / places) ** moe.top_k))

    gpus, own = layout.split.ep, share(tokens, layout.split.tp)
    nodes = share(gpus, layout.gpus_per_node)
    copies = own * reached(gpus)
    if nodes > 1:
        copies = max(min(own, _LOW_LATENCY_TOKENS) * reached(gpus), own * reached(nodes))
    dtype = DTYPES[layout.model.matrix_dtype(layer, "expert_up", layout.dtype)]
    widths = (dtype.input_bytes, dtype.output_bytes)
    return [layout.among(gpus, "all_to_all", copies * moe.expert.hidden * width) for width in widths]


def head_calls(layout: Layout, rows: int) -> list[Call]:
    """The last norm, and the logits of ``rows`` tokens, gathered on one GPU."""
    model = layout.model
    if not model.outputs:
        return [_norm(layout, rows)]
    logits = _gemm(layout, None, model.head(layout.split.tp), rows)
    return [_norm(layout, rows), logits, *layout.collective("all_gather", rows * model.outputs)]


def merged(calls: Iterable[Call]) -> list[Call]:
    """The same calls, with each kernel named once."""
    totals: dict[tuple[Kernel, str], float] = {}
    for kernel, dtype, count in calls:
        totals[kernel, dtype] = totals.get((kernel, dtype), 0) + count
    return [Call(kernel, dtype, count) for (kernel, dtype), count in totals.items()]


def _block_calls(layout: Layout, layer: Layer, block: LayerBlock, tokens: int) -> list[Call]:
    """What every block has: a norm, its matrices, the sum over GPUs and the residual."""
    elements = tokens * layout.model.hidden
    return [
        _norm(layout, tokens),
        *(_gemm(layout, layer, matrix, tokens) for matrix in block.matrices(layout.split.tp)),
        *layout.collective("all_reduce", elements),
        _pointwise(layout, elements, "add", inputs=2),
    ]


def _gemm(layout: Layout, layer: Layer | None, matrix: Matrix, tokens: int) -> Call:
    dtype = layout.model.matrix_dtype(layer, matrix.role, layout.dtype)
    # Engines pad odd sizes, such as a vocabulary, to keep rows aligned.
    n, k = (size + -size % 8 for size in (matrix.n, matrix.k))
    return Call(Gemm(m=tokens, n=n, k=k), dtype)


def _norm(layout: Layout, rows: int) -> Call:
    return Call(Norm(rows=rows, cols=layout.model.hidden, kind="rms"), layout.activation_dtype)


def _pointwise(layout: Layout, elements: int, kind: str, inputs: int = 1) -> Call:
    kernel = Elementwise(elements=elements, kind=kind, inputs=inputs)
    return Call(kernel, layout.activation_dtype)


def _attention(layout: Layout, mixer: SelfAttention, work: Sequences) -> Call:
    heads, kv_heads = mixer.local_heads(layout.split.tp), mixer.local_kv_heads(layout.split.tp)
    kernel = Attention(
        **work._asdict(),
        heads=share(heads, kv_heads) * kv_heads,
        kv_heads=kv_heads,
        head_dim=share(mixer.head_dim + mixer.value_dim, 2),
        causal=mixer.causal,
        # Sparse attention scores as many pairs as a window of top_k keys would.
        window=mixer.indexer.top_k if mixer.indexer else mixer.window,
        kv_dtype=layout.cache_dtype,
    )
    return Call(kernel, layout.activation_dtype)


def _among(work: Sequences, keys: int, pairs: float) -> tuple[Sequences, float]:
    """Dense attention to at most ``keys``, and how many times its work scores ``pairs``."""
    kv_len = max(min(work.kv_len, keys), 1)
    q_len = min(work.q_len, kv_len)
    return Sequences(work.batch, q_len, kv_len), float(pairs / causal_pairs(q_len, kv_len, kv_len))


def _pairs(work: Sequences, span: int) -> float:
    return float(causal_pairs(work.q_len, work.kv_len, min(span, work.kv_len)))


def _latent(layout: Layout, mixer: LatentAttention, work: Sequences) -> Call:
    index = mixer.indexer
    work, times = _among(work, index.top_k, _pairs(work, index.top_k)) if index else (work, 1)
    kernel = Mla(
        **work._asdict(),
        heads=mixer.local_heads(layout.split.tp),
        kv_dtype=layout.cache_dtype,
        kv_lora_rank=mixer.kv_lora_rank,
        rope_dim=max(mixer.rope_dim, 1),
        head_dim=share(mixer.nope_dim + mixer.value_dim, 2),
        hidden=mixer.hidden,
    )
    return Call(kernel, layout.activation_dtype, times)


def _compressed(layout: Layout, mixer: CompressedAttention, work: Sequences) -> Call:
    """As latent attention to the window and the compressed entries, with as much arithmetic."""
    span = min(mixer.indexer.top_k, work.kv_len) if mixer.indexer else work.kv_len
    entries, pairs = (span // mixer.ratio, _pairs(work, span) / mixer.ratio) if mixer.ratio else (0, 0)
    seen, times = _among(work, mixer.window + entries, _pairs(work, mixer.window) + pairs)
    if not is_decode(work.q_len, work.kv_len):
        # Latent attention expands a prompt to narrow heads, and this cannot.
        times *= 2 * mixer.value_dim / (2 * _MEASURED_HEAD_DIM + mixer.rope_dim)
    kernel = Mla(
        **seen._asdict(),
        heads=mixer.local_heads(layout.split.tp),
        kv_dtype=layout.cache_dtype,
        kv_lora_rank=mixer.value_dim,
        rope_dim=max(mixer.rope_dim, 1),
        head_dim=_MEASURED_HEAD_DIM,
        hidden=mixer.hidden,
    )
    return Call(kernel, layout.activation_dtype, times)


def _scoring(layout: Layout, index: Indexer, work: Sequences) -> Call:
    """An indexer has keys but no values, which is the work of attention at half the width."""
    seen, times = _among(work, share(work.kv_len, index.pooled), _pairs(work, work.kv_len) / index.pooled)
    kernel = Attention(
        **seen._asdict(),
        heads=index.heads,
        kv_heads=1,
        head_dim=share(index.head_dim, 2),
        kv_dtype="fp8" if index.key_bytes < 2 * index.head_dim else "bf16",
    )
    return Call(kernel, layout.activation_dtype, times)


def _recurrent(layout: Layout, mixer: Recurrent, work: Sequences) -> list[Call]:
    convolution = Elementwise(
        elements=work.tokens * mixer.conv_channels(layout.split.tp), kind="silu", inputs=1
    )
    calls = [Call(convolution, layout.activation_dtype)]
    if state := mixer.state_elements(layout.split.tp):
        states = work.batch * share(work.q_len, _SCAN_CHUNK)
        update = Elementwise(elements=states * state, kind="mul", inputs=1)
        calls.append(Call(update, "fp32" if mixer.state_element_bytes == 4 else layout.activation_dtype))
        if not is_decode(work.q_len, work.kv_len):
            scan = Gemm(m=work.tokens, n=share(state, _SCAN_WIDTH), k=_SCAN_WIDTH)
            calls.append(Call(scan, layout.activation_dtype, _SCAN_PRODUCTS))
    return calls
