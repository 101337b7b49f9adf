"""SGLang, read from ``srt/arg_groups/``, ``srt/model_executor/`` and the layers that check sizes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from gpucast_data.engines.profile import (
    DEEPEP_CAPABILITY,
    TORCH_DTYPES,
    EngineProfile,
    Flags,
    LaunchSettings,
    Limits,
    Room,
    Setup,
    capability,
)
from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import GIB, MIB
from gpucast_data.llm.architecture import Architecture, LayerGroup
from gpucast_data.llm.mixers import Recurrent
from gpucast_data.llm.parallelism import Flaws, Parallelism
from gpucast_data.llm.parts import share
from gpucast_data.schema.errors import InputError

# From a GPU's GiB: the tokens in a step, and the largest batch with a CUDA graph, under tp 4 and from it.
_TIERS = ((160, 16384, (512, 512)), (60, 8192, (256, 512)), (20, 4096, (128, 160)), (0, 2048, (8, 8)))
# It allows 2,048 to 4,096, by how many requests of the longest length the cache holds.
_REQUESTS = 2048
_SPECULATING_REQUESTS = 48
_WITH_IMAGES_SHARE = 0.95
_PADDED_GRAPH_BATCH = 300
# The tokens that one GPU may send to DeepEP in a decode step: by default, and at most.
_USUAL_DISPATCH, _MOST_DISPATCH = 128, 1024
# AMD's attention kernels keep their workspace outside the share, for a model with a longer context.
_AMD_SHARE, _AMD_CONTEXT = 0.85, 8192


class Sglang(EngineProfile):
    name, release = "SGLang", "1.0.1"
    least_capability = 75
    cache_names: ClassVar = {"fp8": "fp8_e4m3", "bf16": "bf16"}
    format_capabilities: ClassVar = {
        **dict.fromkeys(("fp8", "fp8_block", "nvfp4", "mxfp4", "mxfp4_fp8"), 80),
        "int4_fp8": 90,
    }
    images: ClassVar = {"nvidia": f"lmsysorg/sglang:v{release}"}
    worker_flags, metrics_flags = (), ("--enable-metrics",)
    in_flight_metrics = ("sglang:num_running_reqs", "sglang:num_queue_reqs")
    prefill_first = True
    # The share is its new_token_ratio.
    block_tokens, reserved_output = 1, (0.7, 0.098)

    def default_limits(self, gpu: Gpu) -> Limits:
        return Limits(_tier(gpu)[0], _REQUESTS)

    def loaded(self, model: Architecture, gpu: Gpu) -> Architecture:
        groups = tuple(map(_with_wide_states, model.groups))
        return model if groups == model.groups else replace(model, groups=groups)

    def limits(self, setup: Setup) -> Limits:
        """Its limits on a step, and on speculating requests, are shared among the dp groups."""
        (tokens, requests), server = super().limits(setup), setup.server
        if not server.max_batched_tokens:
            tokens = max(tokens // server.dp, setup.model.whole_item_tokens, 1)
        if server.speculative_tokens and not server.max_batch:
            requests = min(requests, max(_SPECULATING_REQUESTS // server.dp, 1))
        return Limits(tokens, requests if server.max_batch else min(requests, tokens))

    def default_usable_bytes(self, setup: Setup, room: Room) -> float:
        """Weights and cache get what is left of a reserve that it sets by rule of thumb."""
        server, gpu, model = setup.server, setup.gpu, setup.model
        tokens = self.limits(setup).tokens * server.dp
        graph_batch = server.max_batch or _tier(gpu)[1][server.tp * server.dp >= 4]
        # 8 MiB for each size of prefill that has a graph.
        prefill_graphs_mib = 1536 if setup.is_latent else 8 * (42 + tokens // 512)
        reserve_mib = 512 + 1.5 * max(tokens, 2048) + 128 * server.gpus + 2 * graph_batch + prefill_graphs_mib
        if server.dp > 1:
            reserve_mib += graph_batch * server.dp * (4.5 if graph_batch > _PADDED_GRAPH_BATCH else 3)
        reserve = max(reserve_mib * MIB, 10 * GIB if gpu.memory_bytes > 60 * GIB else 0)
        static = (1 - reserve / gpu.memory_bytes) * (_WITH_IMAGES_SHARE if model.tower_parameters else 1)
        return (
            static * _amd_share(gpu, model.max_positions or 0) * room.total + room.activations + room.runtime
        )

    def split_flaws(self, setup: Setup, split: Parallelism) -> Flaws:
        yield from super().split_flaws(setup, split)
        if (experts := setup.model.experts) % split.ep and not setup.server.balanced_experts:
            message = f"Without balanced_experts, ep must divide the model's experts ({experts})"
            yield InputError("ep", f"{message}, got {split.ep}.")
        if split.pp > 1 and setup.server.speculative_tokens:
            yield InputError("pp", f"SGLang does not draft in a pipeline, so pp must be 1, got {split.pp}.")

    def words(self, setup: Setup, launch: LaunchSettings) -> tuple[Sequence[str], Flags]:
        server, model, draft, converts = setup.server, setup.model, setup.draft, self.converts(setup)
        # Always given, as its own rule of thumb would move with the limits below.
        static = (launch.room.weights + launch.cache_bytes) / launch.room.total
        flags: Flags = {
            "trust-remote-code": model.remote_code or bool(draft and draft.remote_code),
            "is-embedding": not model.generates,
            "dtype": converts and TORCH_DTYPES.get(setup.dtype),
            "quantization": converts and setup.dtype == "fp8" and "fp8",
            "kv-cache-dtype": self.cache_name(setup),
            "max-running-requests": launch.limits.requests * server.dp,
            "chunked-prefill-size": launch.limits.tokens * server.dp,
            "context-length": launch.longest_tokens,
            "mem-fraction-static": min(round(static / _amd_share(setup.gpu, launch.longest_tokens), 3), 1),
            "cpu-offload-gb": math.ceil(server.offload_weights_gib),
            "enable-dp-lm-head": server.dp > 1,
            "moe-dense-tp-size": int(server.dp > 1 and server.tp == 1 and server.ep > 1),
            "enable-eplb": setup.balances_experts,
            "ep-num-redundant-experts": setup.spare_experts,
            "disaggregation-mode": launch.phase != "both" and launch.phase,
        }
        program = ["sglang", "serve", "--model-path"]
        dispatched = share(launch.limits.requests * (1 + server.speculative_tokens), server.tp)
        if setup.dispatches_over_network and setup.gpu.vendor == "amd":
            flags["moe-a2a-backend"] = "mori"
        elif setup.dispatches_over_network and (capability(setup.gpu) or 0) >= DEEPEP_CAPABILITY:
            is_normal = launch.phase == "prefill" or dispatched > _MOST_DISPATCH
            flags |= {"moe-a2a-backend": "deepep", "deepep-mode": is_normal and "normal"}
            if dispatched > _USUAL_DISPATCH and not is_normal:
                program[:0] = ["env", f"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={dispatched}"]
        if setup.nodes > 1:
            flags |= {"nnodes": setup.nodes, "node-rank": "NODE_RANK", "dist-init-addr": "FIRST_NODE:PORT"}
        if drafted := server.speculative_tokens:
            flags |= {
                "speculative-algorithm": "STANDALONE" if draft else "EAGLE",
                "speculative-draft-model-path": setup.drafter,
                "speculative-num-steps": drafted,
                "speculative-eagle-topk": 1,
                "speculative-num-draft-tokens": drafted + 1,
            }
        return program, flags


def _with_wide_states(group: LayerGroup) -> LayerGroup:
    """It keeps recurrent states in 32 bits, unless the config names a format."""
    mixer = group.layer.mixer
    if not isinstance(mixer, Recurrent) or mixer.stated_state_bytes:
        return group
    return replace(group, layer=replace(group.layer, mixer=replace(mixer, stated_state_bytes=4)))


def _tier(gpu: Gpu) -> tuple[int, tuple[int, int]]:
    return next((tokens, batches) for gib, tokens, batches in _TIERS if gpu.memory_bytes >= gib * GIB)


def _amd_share(gpu: Gpu, context_tokens: int) -> float:
    return _AMD_SHARE if gpu.vendor == "amd" and context_tokens > _AMD_CONTEXT else 1
