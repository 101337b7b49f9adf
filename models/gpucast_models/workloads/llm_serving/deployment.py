"""One replica of a served model. Prediction, search and replay all cost a step with ``Deployment.step``."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpucast_data.engines import PROFILES
from gpucast_data.engines.profile import LaunchSettings, Limits, Setup
from gpucast_data.gpus import Gpu
from gpucast_data.kernels.base import Value
from gpucast_data.kernels.collective import DEFAULT_NETWORK_GBPS
from gpucast_data.llm import Architecture, resolve_model
from gpucast_data.llm.lowering import Layout
from gpucast_data.llm.parallelism import Parallelism
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.cluster import linked_gpus, spans_a_rack
from gpucast_data.workloads.llm_inference import LlmInference, LlmPools, LlmServer
from gpucast_data.workloads.prefill_pool import Phase
from gpucast_models.bundle.family import gpu_key
from gpucast_models.kernels.device import Device
from gpucast_models.kernels.predictor import KernelPredictor, check_cap
from gpucast_models.physics.estimates import Outputs
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.fading import Place
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.corrections import LocalCorrections, corrections_of
from gpucast_models.workloads.llm.precision import as_loaded, cache_dtype, weights_dtype
from gpucast_models.workloads.llm_serving import step_time
from gpucast_models.workloads.llm_serving.learned import (
    Identity,
    LearnedServing,
    engine_of,
    learned_from,
    model_key,
    shifted,
)
from gpucast_models.workloads.llm_serving.memory import ServerMemory, memory_of
from gpucast_models.workloads.llm_serving.part import PART
from gpucast_models.workloads.llm_serving.schedule import front_end_ms
from gpucast_models.workloads.llm_serving.step_time import Steps
from gpucast_models.workloads.llm_serving.steps import StepCounter
from gpucast_models.workloads.llm_serving.tables import PARTS, Column
from gpucast_models.workloads.llm_serving.uncertainty import Trust, trust_in, unmeasured_features

# Of the cache, what a command lets one request take. Engines round it up to whole blocks of layers.
_LONGEST_CACHE_SHARE = 0.8
# Below these sizes, reading the weights sets a step's time, so such loads lie close together.
_SHORT_CONTEXT, _FEW_REQUESTS, _MOST_CACHED = 512, 16, 0.95
# A cache moves as many small pages, after a router and the two pools have agreed on them. Both are
# judgements: idle split pools were measured to add from nothing to 150 ms.
_HANDSHAKE_MS, _TRANSFER_EFFICIENCY = 50.0, 0.7
_LENGTHS = [2**power for power in range(25)]


class StepCost(NamedTuple):
    """``power_w`` is the mean of one GPU."""

    time_ms: Floats
    power_w: Floats


class Deployment:
    """Cheap to build: kernels are costed when a step first needs them.

    Raises an InputError for what the engine would not start with, unless it ``ran``: a measured run did
    start, on whatever release it had.
    """

    def __init__(
        self,
        predictor: KernelPredictor,
        gpu: Gpu,
        server: LlmServer,
        learned: LearnedServing | None = None,
        *,
        ran: bool = False,
    ) -> None:
        check_cap(gpu, server.power_limit_w or 0)
        if isinstance(server, LlmInference) and server.images:
            raise InputError("images", "Only predictions and comparisons take images.", "unsupported")
        self.predictor, self.gpu, self.server, self.ran = predictor, gpu, server, ran
        self.learned = learned or predictor.cached(learned_from)(PART.read(predictor.bundle))
        self.profile = PROFILES[server.backend]
        self.model = self._loaded(server.model)
        self.layout = self._layout(self.model, server.dtype, server.split)
        self.draft = self._draft_layout() if server.draft_model is not None else None
        draft = self.draft.model if self.draft else None
        self.setup = Setup(server, gpu, self.model, draft, self.layout.dtype, self.layout.cache_dtype)
        self.device = Device(predictor=predictor, gpu=gpu, backend=server.backend)
        self.gpus = server.gpus
        self._limits = self.profile.limits(self.setup)
        self.max_batched_tokens = self._limits.tokens
        """The most prompt tokens in a step, for each pipeline stage and data-parallel rank."""
        kept = server.acceptance_rate or 0
        self.tokens_per_step = sum(kept**drafted for drafted in range(server.speculative_tokens + 1))
        """What each decoding request gains in a step, on average: above 1 with speculative decoding."""
        self.identity = Identity(
            backend=server.backend,
            vendor=gpu.vendor,
            architecture=gpu.architecture,
            link=gpu.link,
            gpu=gpu.name + " (spec sheet)" * gpu.custom,
            model=model_key(self.model),
            dtype=self.layout.dtype,
            split=server.split.key,
        )
        self._scope = f"{self.identity.model} on {gpu_key(gpu)}"
        if ran:
            self.setup.split.check(lambda split: split.flaws(self.model), self.profile.name)
        else:
            self.profile.check(self.setup)
            if server.max_batch and (reason := self.lacking_states()):
                message = f"{reason} Give fewer than {server.max_batch}, or leave it out."
                raise InputError("max_batch", message, "unsupported")

    def prefill_pool(self) -> "Deployment | None":
        """One replica of the pool that prefills for this one, if there is such a pool."""
        if not (isinstance(self.server, LlmPools) and self.server.prefill):
            return None
        gpu, server = self.server.prefill_server(self.gpu)
        try:
            return Deployment(self.predictor, gpu, server, self.learned, ran=self.ran)
        except InputError as error:
            raise error.about("For prefill", "prefill") from error

    @cached_property
    def memory(self) -> ServerMemory:
        return memory_of(self.setup, self.layout, self.draft, self.learned.overheads)

    @cached_property
    def worst_memory(self) -> ServerMemory:
        """With the engine's own memory at the top of its interval."""
        memory, high = self.memory, self.learned.intervals["overhead_bytes"].high
        more = round((memory.fixed - memory.weights) * math.expm1(high))
        return replace(memory, room=memory.room._replace(runtime=memory.room.runtime + more))

    @property
    def warnings(self) -> list[Notice]:
        """What was assumed of the model and its draft, and whether the engine still runs them."""
        models = filter(None, (self.model, self.setup.draft))
        return [text for model in models for text in (*model.warnings, self.profile.dropped(model)) if text]

    @property
    def max_batch(self) -> int:
        """The most requests that one data-parallel rank runs at once, whatever their lengths."""
        return self._limits.requests

    @cached_property
    def planned_batch(self) -> int:
        """The ``max_batch`` that a command gives. So many recurrent states fit even in the worst memory."""
        blocks = self.profile.state_blocks(self.setup, self.worst_memory.cache)
        if blocks is None or self.server.max_batch:
            return self.max_batch
        return min(self.max_batch, max(blocks.in_cache // blocks.per_request, 1))

    def command(self, max_batch: int, tokens: int, phase: Phase = "both") -> str | None:
        """What starts this replica, for requests of up to ``tokens``, and longer ones where there is room."""
        # An engine does not start unless the cache holds one request of the longest length.
        worst, model = self.worst_memory, self.model
        held = int((_LONGEST_CACHE_SHARE * worst.cache - worst.request_bytes(1)) / max(worst.token_bytes, 1))
        wanted = held if model.generates else min(held, self.max_batched_tokens)
        longest = min(max(wanted, tokens), model.max_positions or tokens)
        limits = Limits(self.max_batched_tokens, max_batch)
        launch = LaunchSettings(limits, longest, self.memory.room, self.memory.cache, phase)
        return self.profile.command(self.setup, launch)

    @cached_property
    def engine(self) -> step_time.Engine:
        """As trained, with no calibration."""
        return engine_of(self.learned.logs(self.identity))

    def engine_at(self, context: Value, requests: Value) -> step_time.Engine:
        """As calibrated, while so many requests of that length run. Both may be arrays."""
        engine = self.engine
        if self._scope in corrections_of(self.predictor, PART.name):
            engine = engine_of(shifted(np.log(engine), self.corrections(context, requests).shifts))
        if images := self.model.images:
            decoding_ms = images.host_ms / images.message_tokens
            engine = engine._replace(prompt_token_ms=engine.prompt_token_ms + decoding_ms)
        return engine

    @property
    def encoder_ms(self) -> float:
        """The vision encoder's kernels for one request."""
        return float(self._counter.encoding[:PARTS].sum())

    def corrections(self, context: Value, requests: Value) -> LocalCorrections:
        return LocalCorrections(self.predictor, PART.name, self.place(context, requests))

    def place(self, context: Value, requests: Value) -> Place:
        """Where a load on this deployment lies, for a calibration."""
        server = self.server
        return Place(
            scope=self._scope,
            sizes={
                "context": context + _SHORT_CONTEXT,
                "requests": requests + _FEW_REQUESTS,
                "tp": server.tp,
                "pp": server.pp,
                "dp": server.dp,
                "uncached": 1 - _MOST_CACHED * server.prefix_cache_hit_rate,
            },
            layout={
                "backend": server.backend,
                "dtype": self.layout.dtype,
                "experts dealt out": server.ep > 1,
            },
            features={
                "batching": server.batching,
                **dict.fromkeys(unmeasured_features(self.setup, self.layout), True),
            },
        )

    def step(
        self,
        prefill_tokens: Value,
        decode_batch: Value,
        context: Value,
        prompt_tokens: Value = None,
        *,
        cached_tokens: Value = None,
        reread_tokens: Value = None,
    ) -> StepCost:
        """The cost of prefilling ``prefill_tokens`` while ``decode_batch`` requests each take one step.

        Both are the whole replica's, and are dealt to its stages and ranks: a step takes up to
        ``pp * dp * max_batched_tokens``. Arguments may be fractions, and arrays that broadcast.

        Parameters
        ----------
        context, reread_tokens
            The decoding requests' mean length, and how much of it another of them has read in this step.
        prompt_tokens, cached_tokens
            The length of each prompt being prefilled, and how much of it is in the cache already. By default
            the step holds one prompt, and ``prefix_cache_hit_rate`` says what is cached and read again.
        """
        sizes = (prefill_tokens, decode_batch, context, prompt_tokens, cached_tokens, reread_tokens)
        shape = np.broadcast_shapes(*map(np.shape, sizes))
        _, cost = self.costed(self._counter.count(*sizes))
        return StepCost(cost.time_ms.reshape(shape), cost.power_w.reshape(shape))

    @property
    def reread_cost(self) -> float:
        """What a cached token costs each further request that reads it in a step. The first pays 1."""
        return self._counter.reread_cost

    def read_context(self, context: Value, reread_tokens: Value) -> Value:
        """The context with no shared blocks that costs as much."""
        return self._counter.read_context(context, reread_tokens)

    def max_concurrency(self, tokens: int, shared_tokens: int = 0) -> int:
        """How many requests of ``tokens``, prompt and output together, run at once on all the ranks."""
        return self.server.dp * min(self.memory.max_concurrency(tokens, shared_tokens), self.max_batch)

    def transfer_ms(self, prompt_tokens: Value, decode: "Deployment") -> Value:
        """How long a request's cache takes from this replica, which prefilled it, to the one that decodes."""
        # Each decoding GPU fetches its own part, or all of a latent, from as many GPUs as hold the request.
        memory, senders = decode.memory, self.server.tp * self.server.pp
        lengths = np.asarray(prompt_tokens, dtype=np.float64)
        each_bytes = np.interp(lengths, _LENGTHS, [memory.request_bytes(length) for length in _LENGTHS])
        crowding = max(decode.server.tp * decode.server.pp / senders, 1)
        in_a_rack = self.gpu == decode.gpu and spans_a_rack(self.gpu) and not self.server.gpus_per_node
        gb_s = self.gpu.link_gb_s if in_a_rack else (self.server.network_gbps or DEFAULT_NETWORK_GBPS) / 8
        return _HANDSHAKE_MS + each_bytes * crowding / (gb_s * _TRANSFER_EFFICIENCY * 1e6)

    def accepts(self, tokens: Value) -> Value:
        """Whether a request of ``tokens`` is within the model's context."""
        return tokens <= (self.model.max_positions or math.inf)

    def front_end_ms(self, input_tokens: Value, company: Value = 1) -> Value:
        """What a request's TTFT has beside steps and queueing: HTTP, tokenising and hand-overs."""
        return front_end_ms(self.engine_at(input_tokens, _FEW_REQUESTS), input_tokens, company)

    @cached_property
    def interval(self) -> Interval:
        """The 5th and 95th percentiles of log(true / predicted) for the time of a usual step."""
        return self.trust(self.steps(128, 16, 1024, 1024), np.ones(1)).intervals["tpot_ms"]

    def trust(self, steps: Steps, counts: Floats) -> Trust:
        """The basis, intervals and warnings for ``counts`` of each of ``steps``."""
        own = self.corrections(*counts @ steps.sizes / counts.sum())
        return trust_in(self.setup, self.layout, self.learned, own, counts @ steps.kernels)

    def steps(
        self,
        prefill_tokens: Value,
        decode_batch: Value,
        context: Value,
        prompt_tokens: Value,
        *,
        cached_tokens: Value = None,
        reread_tokens: Value = None,
    ) -> Steps:
        """What ``step`` costs, flattened."""
        return self._counter.count(
            prefill_tokens, decode_batch, context, prompt_tokens, cached_tokens, reread_tokens
        )

    def costed(self, steps: Steps) -> tuple[Steps, StepCost]:
        """The steps as a cap or clock slows them, and their cost."""
        engine = self.engine_at(*steps.sizes.T)
        time_ms = step_time.step_ms(steps, engine)
        power_w = step_time.power_w(steps, engine, time_ms)
        cap_w, clock_mhz = self.server.power_limit_w or 0, self.server.sm_clock_mhz or 0
        if not (cap_w or clock_mhz):
            return steps, StepCost(time_ms, power_w)
        # A GPU holds its cap over many kernels at once, so whole steps are slowed.
        free = Outputs._make([time_ms] * len(Outputs._fields))._replace(
            power_w=power_w,
            speed_of_light_ms=steps.least_ms,
            compute_roof_ms=steps.kernels[:, Column.COMPUTE_ROOF_MS],
            moving_share=np.clip(1 - _arithmetic_ms(steps) / time_ms, 0, 1),
        )
        limited, _ = self.predictor.throttle(free, self.gpu, cap_w, clock_mhz)
        slowed = replace(steps, slowdown=limited.runtime_ms / time_ms, least_ms=limited.speed_of_light_ms)
        return slowed, StepCost(limited.runtime_ms, limited.power_w)

    @cached_property
    def _counter(self) -> StepCounter:
        offloaded, chunk = self.memory.offloaded_weights, self.max_batched_tokens
        return StepCounter(self.device, self.server, self.layout, self.draft, offloaded, chunk)

    def lacking_states(self) -> str | None:
        """Why the engine would not start with this ``max_batch``, though the model fits."""
        blocks = self.profile.state_blocks(self.setup, self.memory.cache)
        if blocks is None or not 0 < blocks.in_cache < self.max_batch:
            return None
        return (
            f"{self.profile.name} starts only if max_batch is at most the cache's blocks for recurrent "
            f"states, which are about {blocks.in_cache}."
        )

    def _loaded(self, named: object) -> Architecture:
        model = as_loaded(resolve_model(named, local=self.predictor.local), self.gpu)
        return self.profile.loaded(model, self.gpu)

    def _layout(self, model: Architecture, dtype: str | None, split: Parallelism) -> Layout:
        server, dtype = self.server, weights_dtype(model, dtype)
        return Layout(
            model=model,
            dtype=dtype,
            kv_dtype=cache_dtype(model, dtype, server.backend, server.kv_dtype),
            split=split,
            gpus_per_node=linked_gpus(self.gpu, server.gpus_per_node),
            network_gbps=server.network_gbps,
            balanced_experts=server.balanced_experts,
        )

    def _draft_layout(self) -> Layout:
        try:
            model = self._loaded(self.server.draft_model)
        except InputError as error:
            raise error.about("For draft_model", "draft_model") from error
        return self._layout(model, None, replace(self.server.split, dp=1, ep=1))


def _arithmetic_ms(steps: Steps) -> Floats:
    """The time in which kernels wait for the core's clock rather than for DRAM or a link."""
    return steps.kernels[:, : Column.LEAST_MS].sum(axis=1) - steps.kernels[:, Column.MOVING_MS]  # type: ignore[no-any-return]
