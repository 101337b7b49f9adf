"""Where a server's memory goes. The cache gets what is left of the engine's share."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpucast_data.engines import PROFILES
from gpucast_data.engines.profile import Room, Setup
from gpucast_data.io.formatting import GIB
from gpucast_data.llm.architecture import Architecture, Layer
from gpucast_data.llm.footprint import (
    cache_bytes_per_request,
    cache_bytes_per_token,
    layer_weight_bytes,
    weight_bytes,
)
from gpucast_data.llm.lowering import Layout
from gpucast_data.llm.mixers import SelfAttention
from gpucast_data.llm.parts import Mlp, share
from gpucast_data.workloads.llm_inference import MAX_REQUESTS, LlmServer

_request_bytes = lru_cache(4096)(cache_bytes_per_request)


class Overheads(NamedTuple):
    """What an engine holds beside weights and cache, as learned from vLLM's start-up logs."""

    driver_bytes: float
    runtime_bytes: float
    parallel_runtime_bytes: float
    # The peak of a step is in its widest MLP or in sampling, whichever takes more.
    bytes_per_mlp_element: float
    bytes_per_logit: float
    # CUDA's context and graphs. The defaults are for bundles from before these were learned.
    reserved_bytes: float = 1.4 * GIB
    parallel_reserved_bytes: float = 2.9 * GIB


class PeakSizes(NamedTuple):
    """The sizes that Overheads multiply."""

    mlp_elements: int
    logits: int


@dataclass(frozen=True, kw_only=True)
class ServerMemory:
    """The memory of a server's fullest GPU, in bytes. Each data-parallel rank has a cache of this size."""

    layout: Layout
    draft: Layout | None
    room: Room
    usable: int
    """What the engine may take for weights, activations, runtime and cache."""
    offloaded_weights: int
    ffn_weights: int
    """On each feed-forward GPU, where those are separate."""
    host_cache: int | None
    """The host's room for each GPU's cache, where the cache is offloaded."""
    host_shortfall: int

    @property
    def weights(self) -> int:
        return self.room.weights

    @property
    def fixed(self) -> int:
        return self.room.fixed

    @cached_property
    def cache(self) -> int:
        """The room for the KV cache."""
        if self.shortfall:
            return 0
        return self.usable - self.fixed if self.host_cache is None else self.host_cache

    @property
    def shortfall(self) -> int:
        """How much is missing before there is any cache."""
        fullest = self.fixed + max(self.ffn_weights - self.weights, 0)
        return max(fullest - self.usable, self.host_shortfall, 0)

    def request_bytes(self, tokens: int) -> int:
        return sum(
            _request_bytes(layout.model, tokens, layout.cache_dtype, layout.split)
            for layout in (self.layout, self.draft)
            if layout
        )

    def shared_bytes(self, tokens: int, shared_tokens: int) -> int:
        """Of a request's cache, what lies in a prefix that others hold too. States are its own."""
        return self.request_bytes(tokens) - self.request_bytes(max(tokens - shared_tokens, 1))

    def held_bytes(self, requests: int, tokens: int, shared_tokens: int = 0) -> int:
        shared = self.shared_bytes(tokens, shared_tokens)
        return shared + requests * (self.request_bytes(tokens) - shared)

    def max_concurrency(self, tokens: int, shared_tokens: int = 0) -> int:
        """How many requests of ``tokens``, prompt and output together, the cache holds."""
        shared = self.shared_bytes(tokens, shared_tokens) if shared_tokens else 0
        return min(max(self.cache - shared, 0) // max(self.request_bytes(tokens) - shared, 1), MAX_REQUESTS)

    @property
    def token_bytes(self) -> int:
        return sum(
            cache_bytes_per_token(layout.model, layout.cache_dtype, layout.split)
            for layout in (self.layout, self.draft)
            if layout
        )

    def cache_tokens(self, request_tokens: int) -> int:
        """The cache in tokens that every layer keeps. With only recurrent states, as whole requests."""
        each = self.token_bytes
        return self.cache // each if each else self.max_concurrency(request_tokens) * request_tokens


def footprint(setup: Setup) -> PeakSizes:
    """Only vLLM's was measured, so every engine is taken to sample for as many requests as it does."""
    model, server = setup.model, setup.server
    tokens, sequences = PROFILES[server.backend].limits(setup).tokens, PROFILES["vllm"].limits(setup).requests
    widest = max(_mlp_width(group.layer) for group in model.groups)
    return PeakSizes(tokens * (model.hidden + share(widest, server.tp)), sequences * model.head().n)


def memory_of(setup: Setup, layout: Layout, draft: Layout | None, learned: Overheads) -> ServerMemory:
    server = setup.server
    weights, ffn_weights = _weights(server, layout)
    if draft:
        weights += weight_bytes(draft.model, draft.dtype, draft.split)
    elif server.speculative_tokens:
        last = layout.model.groups[layout.model.order[-1]].layer
        weights += round(layer_weight_bytes(layout.model, last, layout.dtype, layout.split))
    offloaded = min(round(server.offload_weights_gib * GIB), weights)
    host_left = round(server.host_memory_gib * GIB) - offloaded
    sizes = footprint(setup)
    activations = max(
        sizes.mlp_elements * learned.bytes_per_mlp_element, sizes.logits * learned.bytes_per_logit
    )
    total = setup.gpu.memory_bytes - learned.driver_bytes
    is_parallel = server.tp * server.dp > 1
    room = Room(
        total=total,
        free=total - (learned.parallel_reserved_bytes if is_parallel else learned.reserved_bytes),
        weights=weights - offloaded,
        activations=round(activations),
        runtime=round(learned.parallel_runtime_bytes if is_parallel else learned.runtime_bytes),
    )
    return ServerMemory(
        layout=layout,
        draft=draft,
        room=room,
        usable=max(round(PROFILES[server.backend].usable_bytes(setup, room)), 0),
        offloaded_weights=offloaded,
        ffn_weights=ffn_weights,
        host_cache=max(host_left, 0) if server.offload_cache else None,
        host_shortfall=max(-host_left, 0),
    )


def _weights(server: LlmServer, layout: Layout) -> tuple[int, int]:
    """On each GPU that attends, and on each separate feed-forward GPU."""
    model, dtype = layout.model, layout.dtype
    whole = weight_bytes(model, dtype, layout.split) + _rotary_bytes(model)
    if not server.ffn_gpus:
        return whole, 0

    def feed_forward(tp: int) -> int:
        alone = ((group.count, replace(group.layer, mixer=None, vectors=0)) for group in model.groups)
        split = replace(layout.split, tp=tp)
        return round(sum(n * layer_weight_bytes(model, layer, dtype, split) for n, layer in alone))

    return whole - feed_forward(server.tp), feed_forward(server.ffn_gpus)


def _rotary_bytes(model: Architecture) -> int:
    """Every GPU keeps 16-bit sines and cosines for all positions, and vLLM counts them among its weights."""
    mixers = (group.layer.mixer for group in model.groups)
    width = max((mixer.head_dim for mixer in mixers if isinstance(mixer, SelfAttention)), default=0)
    return 2 * width * (model.max_positions or 0)


def _mlp_width(layer: Layer) -> int:
    """The activations that one token has inside the layer's feed-forward block."""
    block = layer.feed_forward
    if block is None:
        return 0
    if isinstance(block, Mlp):
        return block.intermediate
    return block.top_k * block.expert.intermediate + (block.shared.intermediate if block.shared else 0)
