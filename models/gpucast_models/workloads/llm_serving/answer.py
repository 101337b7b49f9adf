"""The answer to an ``llm_inference`` query."""

from typing import Annotated, Literal, TypedDict

from gpucast_data.schema.answers import Answer, Change, Estimate, Null, PriceUsed

OverflowingPart = Literal["weights", "activations", "kv_cache", "host_memory", "context"]


class ServingOverflow(TypedDict):
    """Why it does not fit. Null if it fits."""

    part: OverflowingPart
    short_bytes: Annotated[int, "What each GPU, or its host, lacks."]
    changes: Annotated[list[Change], "Each makes it fit. The least disruptive comes first."]


class LatencyPercentiles(TypedDict):
    p50: float
    p95: float
    p99: float


class ServingPercentiles(TypedDict):
    """Over the requests. Null where the closed form answers, which gives only means."""

    ttft_ms: LatencyPercentiles
    tpot_ms: Annotated[LatencyPercentiles | Null, "Of each request's mean. Null with one token of output."]


class RequestImages(TypedDict):
    """Those of one request. Null if it has none."""

    tokens: Annotated[int, "What they add to input_tokens."]
    encoder_ms: Annotated[float, "The vision encoder's kernels, which TTFT and throughput include."]
    host_ms: Annotated[float, "Decoding and resizing them, which TTFT includes."]


class ServingSpeed(TypedDict):
    ttft_ms: Annotated[Estimate, "Mean time to the first token, queueing included."]
    tpot_ms: Annotated[
        Estimate | Null, "Mean time for each later token. Null for a model that generates nothing."
    ]
    input_tokens_per_s: Annotated[Estimate, "The prompts' tokens that the whole deployment takes in."]
    output_tokens_per_s: Annotated[Estimate, "Of the whole deployment, prefill included."]
    percentiles: ServingPercentiles | Null
    overloaded: Annotated[bool, "Requests arrive faster than they are served, so the queue keeps growing."]


class TokenCosts(TypedDict):
    joules_per_token: Annotated[Estimate, "All the GPUs' energy for each output token, prefill included."]
    usd_per_million_tokens: Annotated[
        Estimate | Null, "The GPUs' rent for a million output tokens, with their prompts."
    ]
    price: PriceUsed | Null


class LlmInferenceAnswer(Answer, ServingSpeed, TokenCosts):
    model: Annotated[str, "The model that was understood."]
    kv_dtype: Annotated[str, "The format of the KV cache."]
    gpus: Annotated[int, "The GPUs of all the replicas, those that prefill included."]
    speed_of_light_share: Annotated[float, "speed_of_light_ms over runtime_ms."]
    parameters: Annotated[int, "All the model's parameters."]
    active_parameters: Annotated[int, "Those that one token uses."]
    kv_bytes_per_token: Annotated[int, "The whole model's cache for one token."]
    weights_bytes: Annotated[int, "The weights on the fullest GPU."]
    kv_cache_tokens: Annotated[int, "The tokens that the deployment's cache holds."]
    max_concurrency: Annotated[int, "The requests of these lengths that the cache holds."]
    running_requests: Annotated[int, "The requests that run at once. The rest of concurrency queues."]
    cached_share: Annotated[float, "The share of the prompts' tokens that the prefix cache held."]
    preemptions_per_request: Annotated[float, "How often a full cache sends a request back to the queue."]
    time_breakdown_ms: Annotated[dict[str, float], "Where a request's runtime_ms goes."]
    memory_breakdown: Annotated[dict[str, float], "The bytes of memory_bytes, by part."]
    images: RequestImages | Null
    overflow: ServingOverflow | Null
    unsupported: Annotated[str | None, "Why the engine's current release does not run on the GPU."]
    assumptions: Annotated[list[str], "Plain sentences."]
