"""From a query to its load and the steps that it makes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucast_data.kernels.base import Value
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.schedule import Load, Shapes, shapes_of
from gpucast_models.workloads.llm_serving.step_time import Steps


class Scheduled(NamedTuple):
    load: Load
    shapes: Shapes
    steps: Steps


def output_tokens(deployment: Deployment, asked: LlmInference) -> int:
    """A model that generates nothing ends a request with its prompt, and gives one result."""
    return asked.output_tokens if deployment.model.generates else 1


def load_of(deployment: Deployment, asked: LlmInference, concurrency: Value, running: Value) -> Load:
    return Load(
        input_tokens=asked.input_tokens,
        new_tokens=max(asked.input_tokens * (1 - asked.prefix_cache_hit_rate), 1.0),
        output_tokens=output_tokens(deployment, asked),
        concurrency=concurrency,
        running=running,
        requests_per_client=asked.requests_per_client or 1e9,
        static=asked.batching == "static",
        equal_lengths=asked.equal_lengths,
        prefill_first=deployment.profile.prefill_first,
        chunk_tokens=deployment.max_batched_tokens,
        stages=asked.pp,
        tokens_per_step=deployment.tokens_per_step,
    )


def scheduled(deployment: Deployment, asked: LlmInference, concurrency: Value = None) -> Scheduled:
    """``concurrency`` may be an array, in the place of the query's. The steps are then flat, kind by kind.

    Where not even one request fits, this assumes that ``max_batch`` do.
    """
    concurrency = asked.concurrency if concurrency is None else concurrency
    held = deployment.max_concurrency(asked.input_tokens + output_tokens(deployment, asked))
    running = np.minimum(concurrency, held or deployment.max_batch)
    load = load_of(deployment, asked, concurrency, running)
    shapes = shapes_of(load)
    steps = deployment.steps(*shapes, asked.input_tokens)
    # All the steps of one load take the same correction, as they do when a run is fitted.
    running_at = np.resize(running, len(steps.sizes))
    steps.sizes[:, 0], steps.sizes[:, 1] = load.mean_context, running_at
    if asked.pp > 1:
        in_flight = np.minimum(steps.in_flight, running_at)
        steps = replace(steps, in_flight=in_flight, gpu_share=in_flight / asked.pp)
    return Scheduled(load, shapes, steps)


def mean_power_w(counts: Floats, time_ms: Floats, power_w: Floats) -> Value:
    """Over ``counts`` of each kind of step."""
    return (counts * time_ms * power_w).sum(axis=0) / (counts * time_ms).sum(axis=0)
