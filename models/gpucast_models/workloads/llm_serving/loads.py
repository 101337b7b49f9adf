"""From a query to its load and the steps that it makes."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from gpucast_data.kernels.base import Value
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.schedule import Load, Shapes, shapes_of, timing
from gpucast_models.workloads.llm_serving.step_time import Steps

# Requests from each client, after which its first no longer counts.
_STEADY = 1e30
_TRIED_LOADS = 32


class Scheduled(NamedTuple):
    load: Load
    shapes: Shapes
    steps: Steps


def output_tokens(deployment: Deployment, asked: LlmInference) -> int:
    """A model that generates nothing ends a request with its prompt, and gives one result."""
    return asked.output_tokens if deployment.model.generates else 1


def engine_of_replica(deployment: Deployment) -> Deployment:
    """What steps as one. With no experts to share, data-parallel ranks are engines of their own."""
    if deployment.server.dp == 1 or deployment.model.experts:
        return deployment
    server = replace(deployment.server, model=deployment.model, dp=1)  # type: ignore[arg-type]
    return Deployment(deployment.predictor, deployment.gpu, server, deployment.learned, ran=True)


class UsualRequest(NamedTuple):
    """The mean of a query's requests, with each sample as one, if all that could be cached is."""

    input_tokens: float
    new_tokens: float
    output_tokens: int
    shared_tokens: float
    """Of the prompt, those that other running requests hold."""
    longest_tokens: int
    """The last turn's prompt and output together."""

    @classmethod
    def of(cls, deployment: Deployment, asked: LlmInference) -> Self:
        outputs, system = output_tokens(deployment, asked), asked.system_prompt_tokens
        turn = asked.input_tokens - system + outputs
        inputs = asked.input_tokens + (asked.turns - 1) / 2 * turn
        given = asked.input_tokens * asked.prefix_cache_hit_rate
        common = given + system * (asked.system_prompts == 1)
        new = max((asked.input_tokens - system - given) / asked.samples, 1.0)
        return cls(
            inputs, new, outputs, inputs - (inputs - common) / asked.samples, system + asked.turns * turn
        )

    @property
    def longest_prompt(self) -> int:
        return self.longest_tokens - self.output_tokens

    def held(self, engine: Deployment, output_share: float) -> int:
        """How many run at once, if each has room for this share of its output. 0 if not even one fits."""
        if not engine.max_concurrency(self.longest_tokens):
            return 0
        tokens = math.ceil(self.input_tokens + output_share * self.output_tokens)
        return max(engine.max_concurrency(tokens, int(self.shared_tokens)), 1)


def load_of(engine: Deployment, asked: LlmInference, concurrency: Value, running: Value) -> Load:
    usual = UsualRequest.of(engine, asked)
    return Load(
        input_tokens=usual.input_tokens,
        new_tokens=usual.new_tokens,
        output_tokens=usual.output_tokens,
        concurrency=concurrency,
        running=running,
        requests_per_client=_STEADY if asked.rate_rps else asked.requests_per_client or _STEADY,
        static=asked.batching == "static",
        equal_lengths=asked.equal_lengths and not asked.rate_rps,
        prefill_first=engine.profile.prefill_first,
        chunk_tokens=engine.max_batched_tokens,
        stages=asked.pp,
        ranks=engine.server.dp,
        tokens_per_step=engine.tokens_per_step,
        decodes_only=asked.prefill is not None,
        engines=1,
    )


def engine_count(engine: Deployment, asked: LlmInference) -> int:
    return asked.replicas * asked.dp // engine.server.dp


def most_running(engine: Deployment, asked: LlmInference) -> int:
    """On one engine. Where not even one request fits, this assumes that ``max_batch`` do."""
    # Requests take pages as they grow, so on average they hold half of their output.
    share = 1 if asked.batching == "static" else (1 + engine.profile.reserved_output[-1]) / 2
    return UsualRequest.of(engine, asked).held(engine, share) or engine.max_batch * engine.server.dp


def scheduled(deployment: Deployment, asked: LlmInference, concurrency: Value = None) -> Scheduled:
    """``concurrency`` may be an array, in the place of the query's. The steps are then flat, kind by kind."""
    engine = engine_of_replica(deployment)
    engines: Value = engine_count(engine, asked)
    if concurrency is None and asked.rate_rps:
        each = _concurrency_at(engine, asked, asked.rate_rps * asked.samples / engines)
    else:
        sequences = (asked.concurrency if concurrency is None else concurrency) * asked.samples
        engines = np.minimum(engines, sequences / asked.samples)
        each = sequences / engines
    return _on_each(engine, asked, each, engines)


def _on_each(engine: Deployment, asked: LlmInference, concurrency: Value, engines: Value) -> Scheduled:
    usual, running = UsualRequest.of(engine, asked), np.minimum(concurrency, most_running(engine, asked))
    load = replace(load_of(engine, asked, concurrency, running), engines=engines)
    shapes = shapes_of(load)
    readers = np.maximum(shapes.decode_batch / (load.ranks * load.stages), 1)
    steps = engine.steps(
        *shapes,
        usual.input_tokens,
        cached_tokens=usual.input_tokens - usual.new_tokens,
        reread_tokens=usual.shared_tokens * (1 - 1 / readers),
    )
    # All the steps of one load take the same correction, as they do when a run is fitted.
    running_at = np.resize(running, len(steps.sizes))
    steps.sizes[:, 0], steps.sizes[:, 1] = load.mean_context, running_at
    if asked.pp > 1:
        in_flight = np.minimum(steps.in_flight, running_at)
        steps = replace(steps, in_flight=in_flight, gpu_share=in_flight / asked.pp)
    return Scheduled(load, shapes, steps)


def _concurrency_at(engine: Deployment, asked: LlmInference, rate_rps: float) -> float:
    """A request that arrives at random meets as many others as Little's law gives, or as the engine runs."""
    tried = np.geomspace(1, most_running(engine, asked), _TRIED_LOADS)
    load, shapes, steps = _on_each(engine, asked, tried, 1)
    step_ms = engine.costed(steps)[1].time_ms.reshape(-1, _TRIED_LOADS)
    service_ms = timing(load, shapes, step_ms, engine.engine_at(load.mean_context, tried)).service_ms
    return float(np.interp(rate_rps, np.maximum.accumulate(1000 * (tried - 1) / service_ms), tried))


def mean_power_w(counts: Floats, time_ms: Floats, power_w: Floats) -> Value:
    """Over ``counts`` of each kind of step."""
    return (counts * time_ms * power_w).sum(axis=0) / (counts * time_ms).sum(axis=0)
