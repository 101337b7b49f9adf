"""vLLM, read from ``engine/arg_utils.py``, ``config/``, ``v1/worker/`` and the layers that check sizes."""

import json
from collections import Counter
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
    StateBlocks,
    capability,
    hosts_name,
)
from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import GIB
from gpucast_data.llm.architecture import Architecture
from gpucast_data.llm.parallelism import Flaws, Parallelism
from gpucast_data.llm.parts import share
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.prefill_pool import Phase

_UNSTABLE_IN_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_WITHOUT_PIPELINE = ("idefics3", "mamba2", "smolvlm")
# The cache grows into all that is free but a margin: this share of the activations' peak, or a floor.
_MARGIN_SHARE = 0.75
# A state's page is rounded up to whole blocks of attention, which added up to this much for real models.
_STATE_PADDING = 1.12
_INTEL_SHARE = 0.92
_VOCAB_PADDING = 64


class Vllm(EngineProfile):
    name, release = "vLLM", "0.36.0"
    least_capability = 75
    block_tokens, reserved_output = 16, (0, 0)
    # Its prefix_cache_retention_interval is 0.
    states_at_prompts = True
    images: ClassVar = {"nvidia": f"vllm/vllm-openai:v{release}", "amd": f"vllm/vllm-openai-rocm:v{release}"}
    worker_flags = ("--headless",)
    address_variables = ("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST")
    in_flight_metrics = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    cache_names: ClassVar = {
        "fp8": "fp8",
        "int8": "int8_per_token_head",
        "bf16": "bfloat16",
        "fp16": "float16",
    }
    format_capabilities: ClassVar = {"mxfp4": 80, "mxfp4_fp8": 80, "mxfp8": 80, "int4_fp8": 90}
    last_releases: ClassVar = {
        "mllama": "0.10.2",
        **dict.fromkeys(("baichuan", "bamba", "dots1", "internlm", "minimax", "qwen"), "0.23.0"),
        "aya_vision": "0.24.0",
        "persimmon": "0.25.0",
        **dict.fromkeys(("mpt", "RefinedWeb", "RefinedWebModel"), "0.28.0"),
        **dict.fromkeys(("dbrx", "falcon_mamba", "jamba", "mamba"), "0.34.0"),
    }

    def default_limits(self, gpu: Gpu) -> Limits:
        if gpu.memory_bytes >= 160 * GIB:
            return Limits(16384, 1024)
        if gpu.memory_bytes >= 70 * GIB and not gpu.name.startswith(("a100", "gb10")):
            return Limits(8192, 1024)
        return Limits(2048, 256)

    def default_usable_bytes(self, setup: Setup, room: Room) -> float:
        return room.total * (_INTEL_SHARE if setup.gpu.vendor == "intel" else 1)

    def margin_bytes(self, gpu: Gpu, room: Room) -> float:
        return max((2 if gpu.vendor == "amd" else 1) * GIB, _MARGIN_SHARE * room.activations)

    def loaded(self, model: Architecture, gpu: Gpu) -> Architecture:
        if model.plain_dtype == "fp16" and model.model_type in _UNSTABLE_IN_FP16:
            return replace(model, plain_dtype="bf16" if "bf16" in gpu.peak_tflops else "fp32")
        return model

    def state_blocks(self, setup: Setup, cache_bytes: int) -> StateBlocks | None:
        """A block holds a state for as many layers as the rarest kind of mixer has."""
        tp, mixers = setup.server.tp, [(g.layer.mixer, g.count) for g in setup.model.groups if g.layer.mixer]
        if not (state_bytes := max((mixer.state_bytes(tp) for mixer, _ in mixers), default=0)):
            return None
        kinds: Counter[object] = Counter()
        for mixer, count in mixers:
            kinds[mixer] += count
        fewest, most = min(kinds.values()), max(kinds.values())
        layers = most if most < 1.5 * fewest else fewest
        block_bytes = round(state_bytes * share(layers, setup.server.pp) * _STATE_PADDING)
        # One is spare: with prefix caching, a request holds its old state while it starts a new block.
        return StateBlocks(
            cache_bytes // block_bytes, 1 + sum(share(count, layers) for count in kinds.values())
        )

    def setting_flaws(self, setup: Setup) -> Flaws:
        yield from super().setting_flaws(setup)
        server, model, tokens = setup.server, setup.model, self.limits(setup).tokens
        if setup.dtype == "fp16" and model.model_type in _UNSTABLE_IN_FP16:
            yield InputError("dtype", f"vLLM refuses fp16 for {model.model_type}. Give dtype bf16 or fp32.")
        # Before Ada, FlashInfer alone reads an FP8 cache, and it has neither latents nor sinks there.
        least = 89 if setup.is_latent or model.model_type == "gpt_oss" else 80
        if setup.cache_dtype == "fp8" and self.least_capability <= (capability(setup.gpu) or least) < least:
            plain = model.activation_dtype(setup.dtype)
            message = f"vLLM has no FP8 cache for this model on {setup.gpu.name}. Give kv_dtype {plain}."
            yield InputError("kv_dtype", message, "unsupported")
        if tokens < model.whole_item_tokens:
            yield InputError(
                "max_batched_tokens",
                f"max_batched_tokens must be at least {model.whole_item_tokens}, as vLLM takes this model's "
                f"largest image or video in one step, got {tokens}.",
            )
        if (server.max_batch or 0) > tokens:
            yield InputError(
                "max_batch",
                f"vLLM needs max_batch to be at most max_batched_tokens ({tokens}), got {server.max_batch}. "
                "Lower the one or raise the other.",
                "unsupported",
            )
        if setup.draft and setup.draft.vocab != model.vocab:
            yield InputError(
                "draft_model",
                f"vLLM needs draft_model to have the model's vocabulary ({model.vocab:,} tokens), and it "
                f"has {setup.draft.vocab:,}.",
            )

    def split_flaws(self, setup: Setup, split: Parallelism) -> Flaws:
        yield from super().split_flaws(setup, split)
        if (padded := share(setup.model.vocab, _VOCAB_PADDING) * _VOCAB_PADDING) % split.tp:
            yield InputError("tp", f"tp must divide the padded vocabulary ({padded:,}), got {split.tp}.")
        if split.ep not in (1, split.expert_hosts) and not setup.server.ffn_gpus:
            yield InputError(
                "ep",
                f"vLLM deals experts to all the GPUs or to none, so ep must be 1 or {hosts_name(split)} "
                f"({split.expert_hosts}), got {split.ep}.",
            )
        if split.pp > 1 and setup.model.model_type in _WITHOUT_PIPELINE:
            yield InputError("pp", f"vLLM has no pipeline for {setup.model.model_type}, so pp must be 1.")

    def words(self, setup: Setup, launch: LaunchSettings) -> tuple[Sequence[str], Flags]:
        server, model, draft, converts = setup.server, setup.model, setup.draft, self.converts(setup)
        drafter = {
            **({"model": setup.drafter} if setup.drafter else {"method": "mtp"}),
            "num_speculative_tokens": server.speculative_tokens,
        }
        role = {"prefill": "kv_producer", "decode": "kv_consumer"}.get(launch.phase)
        all_to_all = _all_to_all(setup, launch.phase)
        # Pooling by the mean cannot be done in chunks.
        tokens = max(launch.limits.tokens, launch.longest_tokens * (not model.generates))
        if all_to_all == "deepep_low_latency":  # It holds buffers for a whole step from every rank.
            tokens = min(tokens, launch.limits.requests * (1 + server.speculative_tokens))
        return ("vllm", "serve"), {
            **_across_nodes(setup),
            "all2all-backend": all_to_all,
            "enable-eplb": setup.balances_experts,
            "trust-remote-code": model.remote_code or bool(draft and draft.remote_code),
            "dtype": converts and TORCH_DTYPES.get(setup.dtype),
            "quantization": converts and setup.dtype == "fp8" and "fp8_per_tensor",
            "kv-cache-dtype": self.cache_name(setup),
            "max-num-seqs": launch.limits.requests,
            "max-num-batched-tokens": max(tokens, model.whole_item_tokens),
            "max-model-len": launch.longest_tokens,
            "gpu-memory-utilization": server.gpu_memory_utilization,
            "cpu-offload-gb": server.offload_weights_gib,
            "speculative-config": server.speculative_tokens and json.dumps(drafter),
            "kv-transfer-config": role and json.dumps({"kv_connector": "NixlConnector", "kv_role": role}),
        }


def _across_nodes(setup: Setup) -> Flags:
    if setup.nodes == 1:
        return {}
    return {"nnodes": setup.nodes, "node-rank": "NODE_RANK", "master-addr": "FIRST_NODE"}


def _all_to_all(setup: Setup, phase: Phase) -> str | None:
    """Left to itself across nodes, it sends every token to every GPU."""
    if not setup.dispatches_over_network:
        return None
    if setup.gpu.vendor == "amd":
        return "mori"
    if (capability(setup.gpu) or 0) < DEEPEP_CAPABILITY:
        return None
    return {"prefill": "deepep_high_throughput", "decode": "deepep_low_latency", "both": "deepep_v2"}[phase]
