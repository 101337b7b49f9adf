"""Count what a step holds: its kernels from the tables, drafting, offloading and hand-offs between GPUs."""

from dataclasses import replace

import numpy as np

from gpucast_data.kernels.base import Value
from gpucast_data.llm.lowering import Layout
from gpucast_data.llm.mixers import CompressedAttention, LatentAttention
from gpucast_data.llm.parts import share
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_models.kernels.device import Device
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm import offload
from gpucast_models.workloads.llm_serving.step_time import Steps
from gpucast_models.workloads.llm_serving.tables import SHORTEST_CONTEXT, Column, Tables

_LOGIT_BYTES = 4
# No engine's kernel knows of shared blocks, but each request after the first finds them in the L2 cache.
_L2_OVER_DRAM = 3
_LATENT_REREAD_COST = 0.7


class StepCounter:
    def __init__(
        self,
        device: Device,
        server: LlmServer,
        layout: Layout,
        draft: Layout | None,
        offloaded_bytes: int,
        chunk_tokens: int,
    ) -> None:
        self._gpu, self._server, self._layout = device.gpu, server, layout
        self._offloaded_bytes, self._chunk_tokens = offloaded_bytes, chunk_tokens
        self._checked = 1 + server.speculative_tokens
        self._tables = _shared_tables(device, layout, server.ffn_gpus, self._checked)
        self._draft_tables = _shared_tables(device, draft or layout) if server.speculative_tokens else None
        groups = layout.model.groups
        self._routed_layers = sum(group.count for group in groups if group.layer.moe)
        # Many heads on one latent keep the tensor cores nearly as busy as the memory.
        is_latent = any(isinstance(g.layer.mixer, LatentAttention | CompressedAttention) for g in groups)
        self.reread_cost = _LATENT_REREAD_COST if is_latent else 1 / _L2_OVER_DRAM
        self._draft_layers = draft.model.layers if draft else 1
        # Without a model of its own, a drafter is one more of the served model's layers.
        self._draft_share = 1 if draft else 1 / layout.model.layers
        self.encoding = _encoding(device, layout)
        """A row of Columns: the vision encoder's kernels for one request."""

    def count(
        self,
        prefill_tokens: Value,
        decode_batch: Value,
        context: Value,
        prompt_tokens: Value,
        cached_tokens: Value,
        reread_tokens: Value,
    ) -> Steps:
        server, tables, gpu = self._server, self._tables, self._gpu
        hit = server.prefix_cache_hit_rate
        if prompt_tokens is None:
            uncached = cached_tokens is None
            prompt_tokens = (
                np.divide(prefill_tokens, 1 - hit or 1) if uncached else prefill_tokens + cached_tokens
            )
        if cached_tokens is None:
            cached_tokens = np.multiply(prompt_tokens, hit)
        if reread_tokens is None:
            readers = np.maximum(np.divide(decode_batch, server.dp * server.pp), 1)
            reread_tokens = np.minimum(np.multiply(prompt_tokens, hit), context) * (1 - 1 / readers)
        given = np.broadcast_arrays(
            prefill_tokens, decode_batch, context, prompt_tokens, cached_tokens, reread_tokens
        )
        prefill, sequences, context, prompt, cached, reread = np.array(given, dtype=np.float64).reshape(6, -1)
        new = np.maximum(prompt - cached, 1)
        read = np.maximum(self.read_context(context, reread), SHORTEST_CONTEXT)
        ones = np.ones_like(prefill)

        # All that follows is of one micro-batch, which has at least one whole request.
        requests = sequences + prefill / new
        ways = 2 if server.ffn_gpus else server.pp
        in_flight = np.minimum(np.maximum(requests, 1), ways)
        turns = in_flight if server.ffn_gpus else ones
        all_prefill = prefill / (turns if server.ffn_gpus else ways)
        all_batch = np.maximum(sequences / ways, np.minimum(sequences, 1))
        prefill, batch = self._busiest_rank(all_prefill, all_batch, new)
        rows, prompts = batch * self._checked, prefill / new
        tokens = np.maximum(prefill + rows, 1)

        kernels, small = tables.matrices(tokens, all_prefill + all_batch * self._checked)
        kernels += tables.head.at(rows + prompts)
        kernels += self._prompt_attention(tables, new, cached, prompts)
        if images := self._layout.model.images:
            kernels += self.encoding * (prefill / images.message_tokens)[:, None]
        attention = tables.decode.at(batch, read)
        offloads = self._offloaded_bytes or server.offload_cache
        offload_ms = self._offload_ms(prefill, rows, attention) if offloads else 0 * ones
        if not server.offload_cache:
            kernels += attention
        layers = self._layout.model.layers
        logits = rows + prompts
        if draft := self._draft_tables:
            drafted = server.speculative_tokens
            # The drafter reads the prompts too, in the first of its passes.
            first, later = (prefill + batch, all_prefill + all_batch), (batch, all_batch)
            for passes, work in ((1, first), (drafted - 1, later)):
                more, more_small = draft.matrices(*work)
                kernels += more * passes * self._draft_share
                small += more_small * passes * self._draft_share
            looking = draft.decode.at(batch, read) * drafted + self._prompt_attention(
                draft, new, cached, prompts
            )
            kernels += looking * self._draft_share + draft.head.at(batch) * drafted
            layers += drafted * self._draft_layers
            logits = logits + drafted * batch
        handoffs = self._handoffs(tokens)
        return Steps(
            kernels=kernels,
            small=small,
            layers=layers * ones,
            routed_layers=self._routed_layers * ones,
            exchanging_layers=self._routed_layers * (server.dp > 1) * ones,
            split_layers=layers * (server.tp > 1) * ones,
            logits_ms=logits * (self._layout.model.vocab * _LOGIT_BYTES / (gpu.bandwidth_gb_s * 1e6)),
            sequences=requests / server.dp,
            sizes=np.column_stack([np.maximum(context, prompt * (prefill > 0)), requests]),
            static=(server.batching == "static") * ones,
            eager=np.minimum(prefill, 1),
            offload_ms=offload_ms,
            handoff_ms=handoffs[:, Column.COLLECTIVES],
            turns=turns,
            in_flight=in_flight,
            least_ms=kernels[:, Column.LEAST_MS] + handoffs[:, Column.LEAST_MS] + offload_ms,
            slowdown=ones,
            idle_w=gpu.idle_w * ones,
            limit_w=gpu.limit_w * ones,
            gpu_share=in_flight / ways,
        )

    def read_context(self, context: Value, reread_tokens: Value) -> Value:
        return context - (1 - self.reread_cost) * reread_tokens

    def _busiest_rank(self, prefill: Floats, batch: Floats, new: Floats) -> tuple[Floats, Floats]:
        """A prompt stays on one data-parallel rank, and the others wait for that one in every layer."""
        if (ranks := self._server.dp) == 1:
            return prefill, batch
        mean, chunk = prefill / ranks, np.minimum(new, self._chunk_tokens)
        fullest = np.minimum(mean + chunk * (1 - 1 / ranks), np.maximum(mean, self._chunk_tokens))
        return np.minimum(prefill, fullest), np.maximum(batch / ranks, np.minimum(batch, 1))

    def _prompt_attention(self, tables: Tables, new: Floats, cached: Floats, prompts: Floats) -> Floats:
        each = tables.prompt.at(new)
        if (cached * prompts).any():
            each += tables.cached.at(new, cached)
        return each * prompts[:, None]

    def _offload_ms(self, prefill: Floats, rows: Floats, attention: Floats) -> Floats:
        server, layout = self._server, self._layout
        link_bytes, host_ms = np.zeros((2, len(prefill)))
        if self._offloaded_bytes:
            read, whole = offload.weights_read_bytes(layout, np.maximum(prefill + rows, 1))
            link_bytes += read * min(self._offloaded_bytes * server.pp / whole, 1)
        if server.offload_cache:
            link_bytes += offload.cache_traffic_bytes(layout, prefill, rows)
            host_ms = attention[:, Column.LEAST_MS] * max(
                self._gpu.bandwidth_gb_s / server.host_memory_gb_s, 1
            )
        return link_bytes / (offload.host_link_gb_s(self._gpu, server.host_gb_s) * 1e6) + host_ms

    def _handoffs(self, tokens: Floats) -> Floats:
        server = self._server
        nodes = share(server.gpus, self._layout.gpus_per_node)
        if server.ffn_gpus:
            # There and back in every layer. Each feed-forward GPU needs all of a token.
            sends = 2 * self._layout.model.layers
            remote, tokens = sends * (nodes > 1), tokens * max(server.tp, server.ffn_gpus)
        else:
            sends = server.pp - 1
            remote = min(nodes - 1, sends)
        total = np.zeros((len(tokens), len(Column)))
        for grid, count in zip(self._tables.sends, (sends - remote, remote), strict=True):
            if count:
                total += count * grid.at(tokens)
        return total


def _encoding(device: Device, layout: Layout) -> Floats:
    """As in vLLM, the encoder stays in 16 bits, and is split as the language model's layers are."""
    if not (images := layout.model.images):
        return np.zeros(len(Column))
    encoder, split = images.encoder, replace(layout.split, dp=1, ep=1)
    own = replace(layout, model=encoder.model, dtype=layout.model.plain_dtype, kv_dtype=None, split=split)
    tables, patches = _shared_tables(device, own), np.array([float(images.count * encoder.patches)])
    kernels = tables.matrices(patches, patches)[0]
    for span, layers_share in encoder.spans:
        kernels += tables.prompt.at(np.array([float(span)])) * layers_share * patches / span
    return kernels.reshape(-1)


def _shared_tables(device: Device, layout: Layout, ffn_gpus: int = 0, checked_tokens: int = 1) -> Tables:
    layers = replace(layout, split=layout.split.in_a_layer)
    return device.predictor.cached(Tables)(device, layers, ffn_gpus, checked_tokens)
