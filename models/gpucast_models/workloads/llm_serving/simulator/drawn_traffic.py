"""Seeded requests of a stated shape: their lengths, system prompts and turns, and Poisson arrivals."""

import math
from dataclasses import replace

import numpy as np

from gpucast_data.readers.traces.prefixes import Prefixes
from gpucast_data.readers.traces.requests import Requests
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_inference import MAX_TOKENS, TrafficShape

_GAPS, _INPUTS, _OUTPUTS, _SYSTEM_PROMPTS, _PAUSES = _STREAMS = range(5)


def conversations(
    shape: TrafficShape,
    input_tokens: int,
    output_tokens: int,
    count: int,
    *,
    spread: float = 0,
    seed: int = 0,
) -> Requests:
    """``count`` conversations, each with its turns in a row, and all at time 0.

    Lengths are log-normal. With no ``length_cv``, they lie evenly within ``spread`` of their means.
    """
    size, sigma = (count, shape.turns), math.sqrt(math.log1p(shape.length_cv**2))

    def lengths(mean: int, stream: int) -> np.ndarray:
        draw = _stream(seed, stream)
        shares = (
            draw.lognormal(-(sigma**2) / 2, sigma, size) if sigma else 1 + spread * draw.uniform(-1, 1, size)
        )
        return np.clip(np.round(mean * shares), 1, MAX_TOKENS).astype(np.int64)

    messages = lengths(input_tokens - shape.system_prompt_tokens, _INPUTS)
    outputs = lengths(output_tokens, _OUTPUTS)
    ends = shape.system_prompt_tokens + np.cumsum(messages + outputs, axis=1)
    inputs = np.minimum(ends - outputs, MAX_TOKENS)
    prefixes = _prefixes(shape, ends, seed)
    return Requests(np.zeros(ends.size), inputs.ravel(), outputs.ravel(), prefixes, shape.samples)


def arriving(
    shape: TrafficShape, input_tokens: int, output_tokens: int, rate_rps: float, count: int, seed: int = 0
) -> Requests:
    """About ``count`` requests. The rate rises to ``rate_rps`` over ``ramp_s``, as conversations fill."""
    started, duration_s = math.ceil(count / shape.turns), count / rate_rps
    if duration_s < 1.5 * ramp_s(shape):
        raise InputError(
            "turn_gap_s",
            f"At {rate_rps:g} requests a second, conversations of {ramp_s(shape):,.0f} s are too many to "
            "replay. Give fewer turns, a shorter turn_gap_s, or a part of the rate and the replicas.",
            "too_large",
        )
    requests = conversations(shape, input_tokens, output_tokens, started, seed=seed)
    start_s = np.cumsum(_stream(seed, _GAPS).exponential(size=started))
    pauses_s = shape.turn_gap_s * _stream(seed, _PAUSES).uniform(0.5, 1.5, (started, shape.turns))
    pauses_s[:, 0] = start_s * (duration_s / start_s[-1])
    arrival_s = np.cumsum(pauses_s, axis=1).ravel()
    order = np.argsort(arrival_s, kind="stable")
    return replace(requests, arrival_s=arrival_s).take(order[arrival_s[order] <= pauses_s[-1, 0]])


def ramp_s(shape: TrafficShape) -> float:
    return (shape.turns - 1) * shape.turn_gap_s


def _prefixes(shape: TrafficShape, ends: np.ndarray, seed: int) -> Prefixes | None:
    """The first nodes are the system prompts. A turn's node ends with its answer."""
    count, roots = len(ends), shape.system_prompts if shape.system_prompt_tokens else 0
    first = _stream(seed, _SYSTEM_PROMPTS).integers(0, roots, count) if roots else np.full(count, -1)
    root_parents, root_ends = np.full(roots, -1), np.full(roots, shape.system_prompt_tokens)
    if shape.turns == 1:
        return Prefixes(first, root_parents, root_ends) if roots else None
    nodes = roots + np.arange(ends.size).reshape(ends.shape)
    parents = np.column_stack([first, nodes[:, :-1]])
    return Prefixes(nodes.ravel(), np.append(root_parents, parents), np.append(root_ends, ends))


def _stream(seed: int, stream: int) -> np.random.Generator:
    return np.random.default_rng(seed * len(_STREAMS) + stream)
