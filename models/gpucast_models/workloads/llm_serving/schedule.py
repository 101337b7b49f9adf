"""What a closed loop of clients, or a static batch, makes an engine do.

A request lives through four kinds of step. Which they are, and how many of each, follows from counts alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpucast_data.kernels.base import Value
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.step_time import Engine

KINDS = ("decode", "mixed", "own", "queued")
"""A pure decode step; one with another client's prompt; with the request's own; and one full of prompts."""
_TINY = 1e-9


@dataclass(frozen=True, kw_only=True)
class Load:
    """One engine's load. Each field is a number, or an array with one for each of many loads."""

    input_tokens: Value
    new_tokens: Value
    """Of a prompt, those that are not cached."""
    output_tokens: Value
    concurrency: Value
    running: Value
    requests_per_client: Value
    static: Value
    equal_lengths: Value
    prefill_first: Value
    """The engine pauses decoding for prompts, so that clients who start together stay together."""
    chunk_tokens: Value
    stages: Value
    ranks: Value
    tokens_per_step: Value
    decodes_only: Value
    """Another pool reads the prompts, so only TPOT holds."""
    engines: Value
    """How many bear such a load."""

    @property
    def mean_context(self) -> Value:
        return self.input_tokens + self.output_tokens / 2

    @property
    def decode_steps(self) -> Value:
        return (self.output_tokens - 1) / self.tokens_per_step


class Shapes(NamedTuple):
    """With a row for each of KINDS."""

    prefill_tokens: Floats
    decode_batch: Floats
    context: Value


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Means over a run. Counts and times have a row for each of KINDS."""

    load: Load
    step_ms: Floats
    front_end_ms: Value
    before_first: Floats
    """The steps before a request's first token, once it has a place."""
    mixed_share: Value
    """Of the steps after it, those that also prefill."""
    waits: Value
    """The wait for a place, in units of ``service_ms``."""

    @cached_property
    def tpot_ms(self) -> Value:
        decode_ms, mixed_ms = self.step_ms[:2]
        return (decode_ms + self.mixed_share * (mixed_ms - decode_ms)) / self.load.tokens_per_step

    @cached_property
    def service_ms(self) -> Value:
        first_ms = self.front_end_ms + (self.before_first * self.step_ms).sum(axis=0)
        return first_ms + (self.load.output_tokens - 1) * self.tpot_ms

    @cached_property
    def runtime_ms(self) -> Value:
        return (1 + self.waits) * self.service_ms

    @property
    def ttft_ms(self) -> Value:
        return self.runtime_ms - (self.load.output_tokens - 1) * self.tpot_ms

    @property
    def output_tokens_per_s(self) -> Value:
        return 1000 * self.load.engines * self.load.running * self.load.output_tokens / self.service_ms

    @cached_property
    def steps(self) -> Floats:
        """All the steps of ``service_ms``."""
        steps = self.before_first.copy()
        steps[0] += (1 - self.mixed_share) * self.load.decode_steps
        steps[1] += self.mixed_share * self.load.decode_steps
        return steps

    def with_step_times(self, step_ms: Floats) -> "Timing":
        """The same schedule with other steps, and no front end."""
        return replace(self, step_ms=step_ms, front_end_ms=0)


def shapes_of(load: Load) -> Shapes:
    new, running = load.new_tokens, load.running
    piece = np.minimum(new, load.chunk_tokens * load.stages)
    budget = load.chunk_tokens * load.stages * load.ranks
    # Prompts that arrive during one step share the next, as do the chunks of those on different ranks.
    arrivals = (running - 1) / np.maximum(load.decode_steps, 1) * new / piece + _TINY
    mixed = np.minimum(piece * arrivals / -np.expm1(-arrivals), budget)
    # A step admits only so many prompts, and that limits how many requests can be decoding.
    admitted = np.minimum(running, np.maximum(load.decode_steps * budget / new, 1))
    decoding = np.where(load.static + load.decodes_only, running, admitted)
    others = np.where(load.static, 0, decoding - 1)
    own = np.minimum(new, load.chunk_tokens) * load.stages
    # Ranks step together, so a request's own step also carries the prompts that reached the others.
    own = np.minimum(own + piece * arrivals * (1 - 1 / load.ranks), np.maximum(budget, own))
    return Shapes(
        prefill_tokens=np.array([0 * mixed, mixed, own + 0 * mixed, np.minimum(running * new, budget)]),
        decode_batch=np.array([decoding, decoding, others, others]),
        context=load.mean_context,
    )


def timing(load: Load, shapes: Shapes, step_ms: Floats, engine: Engine) -> Timing:
    """Means over a run, from the time of each of KINDS."""
    new, others = load.new_tokens, load.running - 1
    _, mixed_tokens, _, queued_tokens = shapes.prefill_tokens
    company = others / load.running
    # Of the other clients' prompts, some are ahead of a request's own. The rest interrupt its decoding.
    in_waves = load.equal_lengths * load.prefill_first
    rounds = np.maximum(load.requests_per_client * load.concurrency / load.running, 1)
    opening = np.where(in_waves, 1, rounds ** -(1 / engine.opening_queue))
    start_ms = (engine.cold_ms * company + engine.admission_ms * others / 2) / rounds
    collisions = company * (engine.collisions + load.equal_lengths * engine.lockstep_collisions)
    # A first token comes when its step ends, so in a rush it also waits for the prompts behind it there.
    in_rush = (others + np.maximum(queued_tokens / new - 1, 0)) / 2
    ahead = np.minimum(in_rush * opening + collisions * (1 - opening), others)
    interruptions = np.where(load.static + load.decodes_only, 0, (others - ahead) * new / mixed_tokens)
    mixed_share = np.minimum(interruptions / np.maximum(load.decode_steps, _TINY), 1)

    # A prompt's chunks follow one another through a pipeline's stages.
    own = 1 + (np.maximum(new / load.chunk_tokens, 1) - 1) / load.stages
    whole_batch = load.running * new / queued_tokens
    is_batch = load.static * (whole_batch * step_ms[3] > own * step_ms[2])
    before_first = np.broadcast_arrays(
        np.where(load.static, 0, engine.waited_steps * company),
        interruptions - mixed_share * load.decode_steps,
        np.where(is_batch, 0, own),
        np.where(load.static, is_batch * whole_batch, ahead * new / queued_tokens),
    )
    return Timing(
        load=load,
        step_ms=step_ms,
        front_end_ms=np.where(load.static, 0, front_end_ms(engine, load.input_tokens, company) + start_ms),
        before_first=np.array(before_first),
        mixed_share=mixed_share,
        waits=waits_of(load, load.running),
    )


def waits_of(load: Load, running: Value) -> Value:
    """Those that the cache cannot hold wait for a place, but a client's first request waits half as long."""
    rounds = np.where(load.static, 1, load.requests_per_client)
    return (load.concurrency / running - 1) * (1 - 0.5 / rounds)


def front_end_ms(engine: Engine, input_tokens: Value, company: Value = 1) -> Value:
    """``company`` is the share of the running requests that are other clients'."""
    return engine.request_ms + engine.contention_ms * company + engine.prompt_token_ms * input_tokens
