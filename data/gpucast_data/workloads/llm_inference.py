"""The fields of an LLM serving query."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from gpucast_data.dtypes import DTYPE_ALIASES
from gpucast_data.fields import declare, fields_of, size
from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.kernels.options import option
from gpucast_data.kernels.sequences import KV_BYTES
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.cluster import MAX_GPUS, MAX_WAYS, LlmOnCluster, ways
from gpucast_data.workloads.prefill_pool import PrefillPool, can_hand_over, prefill_field

if TYPE_CHECKING:
    from gpucast_data.llm.parallelism import Parallelism

ENGINES = ("vllm", "trtllm", "sglang")
ROUTERS = ("least_loaded", "round_robin", "prefix_aware")
MAX_TOKENS = 2**24
MAX_REQUESTS = 2**20
# With the token that they follow, these are the most that a decode kernel checks at once.
_MAX_DRAFT_TOKENS = 7
_MOST_PIXELS_A_SIDE = 65_536
IMAGE_FIELDS = ("images", "image_width", "image_height", "image_tokens")
# What a prefill pool does not take from the decode pool: ever, and where its GPU is another.
DECODE_ONLY = ("max_batch", "ffn_gpus", "offload_cache")
OF_ONE_GPU = ("usd_per_gpu_hour", "power_limit_w", "sm_clock_mhz", "gpus_per_node", "host_gb_s")


def _draft_model_field() -> Any:
    model = fields_of(LlmOnCluster)["model"]

    def parse(value: object) -> object:
        try:
            return model.check(value)
        except InputError as error:
            raise InputError("draft_model", f"draft_{error.message}") from error

    help = "The model that drafts, given as model is. By default one extra layer, as in EAGLE and MTP."
    return field(default=None, metadata={"field": replace(model, help=help, required=False, parse=parse)})


@dataclass(frozen=True, kw_only=True)
class LlmServer(LlmOnCluster):
    """One replica of a served model, whatever its traffic."""

    dtype: str | None = option("dtype", default=None, help="Format of the weights. By default the config's.")
    kv_dtype: str | None = declare(
        "string",
        "Format of the KV cache. By default the config's, which is mostly 16 bits.",
        None,
        choices=tuple(KV_BYTES),
        aliases=DTYPE_ALIASES,
    )
    backend: str = option("backend", default="vllm", choices=ENGINES, help="The serving engine.")
    tp: int = ways("GPUs that split each layer.")
    pp: int = ways("Pipeline stages. A server takes tp times pp times dp GPUs.")
    dp: int = ways("Groups of tp GPUs that each run attention for their own requests, and share the experts.")
    ep: int = ways("Ways that the experts are dealt out, among the tp times dp GPUs.")
    balanced_experts: bool = declare(
        "boolean", "The engine moves experts so that GPUs get even loads, as EPLB does.", False
    )
    router: str = declare(
        "string", "How requests are dealt to replicas and dp groups.", "least_loaded", choices=ROUTERS
    )
    batching: str = declare(
        "string",
        "Whether requests join a running batch, or a batch starts and ends together.",
        "continuous",
        choices=("continuous", "static"),
    )
    gpu_memory_utilization: float | None = declare(
        "number",
        "The share of each GPU's memory that the engine takes, as vLLM means it. By default the engine's.",
        None,
        minimum=0.01,
        maximum=1,
    )
    max_batch: int | None = size(
        "The most requests that run at once, in each dp group. By default the engine's, on that GPU.",
        None,
        maximum=MAX_REQUESTS,
    )
    max_batched_tokens: int | None = size(
        "The most prompt tokens in a step, in each dp group. By default the engine's, on that GPU.",
        None,
        minimum=16,
        maximum=MAX_TOKENS,
    )
    prefix_cache_hit_rate: float = declare(
        "number", "The share of each prompt that is cached already.", 0.0, minimum=0, maximum=1
    )
    speculative_tokens: int = size(
        "Tokens drafted in each step, for speculative decoding.", 0, minimum=0, maximum=_MAX_DRAFT_TOKENS
    )
    acceptance_rate: float | None = declare(
        "number",
        "The chance that a drafted token is kept, if those before it were.",
        None,
        minimum=0,
        maximum=1,
    )
    draft_model: str | Mapping[str, Any] | None = _draft_model_field()
    offload_weights_gib: float = declare(
        "number", "GiB of each GPU's weights that stay on the host.", 0.0, minimum=0, maximum=2**20
    )
    offload_cache: bool = declare(
        "boolean", "Keep the KV cache on the host, and decode's attention too.", False
    )
    host_memory_gib: float = declare(
        "number", "The host's memory for each GPU, for what is offloaded.", 128.0, minimum=0, maximum=2**20
    )
    host_memory_gb_s: float = declare(
        "number", "The host's memory bandwidth for each GPU, for offload_cache.", 50.0, maximum=100_000
    )
    ffn_gpus: int = size(
        "Further GPUs that hold the MLPs and experts, which leaves attention to the tp GPUs.",
        0,
        minimum=0,
        maximum=MAX_WAYS,
    )

    def __post_init__(self) -> None:
        if self.speculative_tokens and self.acceptance_rate is None:
            raise InputError(
                "acceptance_rate", "acceptance_rate is required with speculative_tokens.", "missing_field"
            )
        if not self.speculative_tokens and (self.acceptance_rate is not None or self.draft_model is not None):
            message = "speculative_tokens must be at least 1 with acceptance_rate or draft_model."
            raise InputError("speculative_tokens", message)

    @property
    def split(self) -> "Parallelism":
        # Every command imports this module, and only those about an LLM need that package.
        from gpucast_data.llm.parallelism import ServedSplit

        return ServedSplit.of(self)

    @property
    def gpus(self) -> int:
        """Of one replica."""
        return self.split.gpus + self.ffn_gpus


@dataclass(frozen=True, kw_only=True)
class LlmPools(LlmServer):
    """A whole deployment: its replicas, and any pool that prefills for them."""

    replicas: int = size(
        "Servers behind one router. The load and the throughput are those of them all.", 1, maximum=MAX_GPUS
    )
    prefill: PrefillPool | None = prefill_field()  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefill and not can_hand_over(self.prefill.tp, self.tp):
            raise InputError(
                "prefill.tp",
                f"Engines move a cache only where one pool's tp divides the other's, got {self.prefill.tp} "
                f"for prefill and {self.tp} for decode.",
            )

    @property
    def all_gpus(self) -> int:
        return self.replicas * self.gpus + (self.prefill.gpus if self.prefill else 0)

    def prefill_server(self, decode_gpu: Gpu) -> tuple[Gpu, LlmServer]:
        """The GPU and the fields of one replica of the prefill pool."""
        pool = self.prefill or PrefillPool()
        gpu = decode_gpu if pool.gpu is None else resolve_gpu(pool.gpu)[0]
        own = {name: getattr(pool, name) for name in ("tp", "pp", "dp", "ep", "max_batched_tokens")}
        unshared = (*own, *DECODE_ONLY, *(OF_ONE_GPU if gpu != decode_gpu else ()))
        values = {name: getattr(self, name) for name in fields_of(LlmServer) if name not in unshared} | own
        if pool.usd_per_gpu_hour is not None:
            values["usd_per_gpu_hour"] = pool.usd_per_gpu_hour
        return gpu, LlmServer(**values)


@dataclass(frozen=True, kw_only=True)
class TrafficShape:
    """How requests differ, and what they share."""

    length_cv: float = declare("number", "The lengths' deviation over their mean.", 0.0, minimum=0, maximum=5)
    system_prompt_tokens: int = size(
        "Of input_tokens, those that requests share.", 0, minimum=0, maximum=MAX_TOKENS
    )
    system_prompts: int = size("How many different system prompts there are.", 1, maximum=MAX_REQUESTS)
    turns: int = size(
        "Requests in a conversation. Each later one adds the last answer and a message as long as the first.",
        1,
        maximum=1000,
    )
    turn_gap_s: float = declare(
        "number", "From one turn's arrival to the next's, at a given rate.", 30.0, minimum=0, maximum=86_400
    )
    samples: int = size("Outputs generated for each prompt.", 1, maximum=1024)

    def check_shape(self, input_tokens: int) -> None:
        if self.system_prompt_tokens >= input_tokens:
            raise InputError(
                "system_prompt_tokens",
                f"system_prompt_tokens is a part of input_tokens ({input_tokens:,}), so it must be fewer, "
                f"got {self.system_prompt_tokens:,}.",
            )
        if self.system_prompts > 1 and not self.system_prompt_tokens:
            message = "system_prompt_tokens is required with system_prompts."
            raise InputError("system_prompt_tokens", message, "missing_field")


@dataclass(frozen=True, kw_only=True)
class LlmInference(TrafficShape, LlmPools):
    """Serving an LLM: latency, throughput, memory, energy and cost."""

    input_tokens: int = size("Tokens in each prompt.", maximum=MAX_TOKENS)
    output_tokens: int = size("Tokens generated for each request.", maximum=MAX_TOKENS)
    images: int = size("Images in each prompt, whose tokens add to input_tokens.", 0, minimum=0, maximum=1000)
    image_width: int = size("Of each image as it is sent, in pixels.", 1024, maximum=_MOST_PIXELS_A_SIDE)
    image_height: int = size("Of each image as it is sent, in pixels.", 1024, maximum=_MOST_PIXELS_A_SIDE)
    image_tokens: int | None = size(
        "Each image's tokens. By default as the model's processor makes them.", None, maximum=2**18
    )
    concurrency: int = size(
        "Clients, each of which sends a request when its last one ends. Or the static batch.",
        1,
        maximum=MAX_REQUESTS,
    )
    rate_rps: float | None = declare(
        "number",
        "Requests a second, which arrive at random. Give this or concurrency.",
        None,
        minimum=1e-6,
        maximum=1_000_000,
    )
    requests_per_client: float | None = declare(
        "number",
        "Clients start together and send so many each, as in a benchmark. By default a steady state.",
        None,
    )
    equal_lengths: bool = declare(
        "boolean", "Every request has exactly these lengths, so clients stay in step with each other.", False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in () if self.images else IMAGE_FIELDS:
            if getattr(self, name) != getattr(LlmInference, name):
                raise InputError("images", f"images is required with {name}.", "missing_field")
        if self.rate_rps and self.concurrency > 1:
            raise InputError("rate_rps", "Give rate_rps or concurrency, not both.")
        if self.rate_rps and self.requests_per_client:
            raise InputError(
                "requests_per_client", "requests_per_client goes with concurrency, not rate_rps."
            )
        self.check_shape(self.input_tokens)
        if self.prefix_cache_hit_rate and (self.system_prompt_tokens or self.turns > 1):
            raise InputError(
                "prefix_cache_hit_rate",
                "system_prompt_tokens and turns say what is cached, so leave prefix_cache_hit_rate out.",
            )
        fields = fields_of(LlmInference)
        for name in ("rate_rps", "prefill", *fields_of(TrafficShape)) if self.batching == "static" else ():
            if getattr(self, name) != fields[name].default:
                raise InputError(name, f"{name} needs continuous batching. Leave out one or the other.")
