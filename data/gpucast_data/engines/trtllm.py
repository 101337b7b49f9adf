"""TensorRT-LLM, read from ``commands/serve.py``, ``llmapi/llm_args.py`` and its table of formats by GPU."""

import json
from collections.abc import Iterator, Sequence
from typing import ClassVar

from gpucast_data.engines.profile import EngineProfile, Flags, LaunchSettings, Limits, Room, Setup
from gpucast_data.gpus import Gpu

# Of the memory that is free once the model has run.
_CACHE_SHARE = 0.9


class Trtllm(EngineProfile):
    name, release = "TensorRT-LLM", "at commit 000f4ba"
    vendors = ("nvidia",)
    least_capability = 80
    cache_names: ClassVar = {"fp8": "fp8"}
    format_capabilities: ClassVar = {
        **dict.fromkeys(("fp8", "int4_fp8"), 89),
        **dict.fromkeys(("fp8_block", "mxfp4", "mxfp4_fp8"), 90),
        **dict.fromkeys(("nvfp4", "mxfp8"), 100),
    }
    loads_as = ()
    metrics_flags = ("--set=return_perf_metrics=true", "--set=enable_iter_perf_stats=true")
    metrics_path = "/prometheus/metrics"
    in_flight_metrics = ("trtllm_num_requests_running", "trtllm_num_requests_waiting")
    # Its default policy, GUARANTEED_NO_EVICT, admits a request only with room for all its output.
    block_tokens, reserved_output = 32, (1, 1)

    def default_limits(self, gpu: Gpu) -> Limits:
        return Limits(8192, 2048)

    def default_usable_bytes(self, setup: Setup, room: Room) -> float:
        return room.fixed + _CACHE_SHARE * (room.free - room.fixed)

    def words(self, setup: Setup, launch: LaunchSettings) -> tuple[Sequence[str], Flags] | None:
        server = setup.server
        if server.offload_weights_gib:
            return None
        # Across nodes, srun or mpirun starts the launcher once for each GPU.
        return ("trtllm-llmapi-launch",) * (setup.nodes > 1) + ("trtllm-serve",), {
            "trust_remote_code": setup.model.remote_code,
            "kv_cache_dtype": self.cache_name(setup),
            "max_batch_size": launch.limits.requests,
            "max_num_tokens": launch.limits.tokens,
            # Without this, it refuses a prompt that is longer than a step.
            "enable_chunked_prefill": True,
            "max_seq_len": launch.longest_tokens,
            "kv_cache_free_gpu_memory_fraction": server.gpu_memory_utilization
            and min(round(launch.cache_bytes / (launch.room.free - launch.room.fixed), 3), 0.99),
            "server_role": {"prefill": "CONTEXT", "decode": "GENERATION"}.get(launch.phase),
            "set": [f"{path}={json.dumps(value)}" for path, value in _settings(setup, launch)],
        }


def _settings(setup: Setup, launch: LaunchSettings) -> Iterator[tuple[str, object]]:
    """What has no flag of its own, by its path in ``LlmArgs``."""
    if drafted := setup.server.speculative_tokens:
        kind = "Draft_Target" if setup.draft else "Eagle3" if setup.drafter else "MTP"
        model = {"speculative_model": setup.drafter} if setup.drafter else {}
        yield "speculative_config", {"decoding_type": kind, **model, "max_draft_len": drafted}
    if setup.balances_experts:
        slots = setup.model.experts + setup.spare_experts
        yield "moe_config.load_balancer", {"num_slots": slots, "layer_updates_per_iter": 1}
    if launch.phase != "both":
        yield "cache_transceiver_config", {"backend": "DEFAULT"}
