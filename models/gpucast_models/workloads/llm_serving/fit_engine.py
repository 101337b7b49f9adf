"""Fit an Engine's numbers to whole runs. Each may differ only between some deployments, and only so much."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.solver import cauchy, fit_scoped
from gpucast_models.workloads.llm_serving.calibration import READINGS, Sample
from gpucast_models.workloads.llm_serving.learned import LearnedServing, scope_of
from gpucast_models.workloads.llm_serving.step_time import KERNEL_FACTORS, POWER_FACTORS, Engine
from gpucast_models.workloads.llm_serving.tables import PARTS, Column


class _Level(NamedTuple):
    """Runs that agree on ``fields`` of their Identity share corrections, of about these logarithms."""

    fields: tuple[str, ...]
    sizes: Mapping[str, float]
    but_for_gpus: Collection[str] = ()


def _each(names: str, size: float) -> dict[str, float]:
    return dict.fromkeys(names.split(), size)


_KERNELS = " ".join(KERNEL_FACTORS)
_SMALL_KERNELS = "pointwise layer_ms routing_ms"
# These are held closer than the host's times, or one lab's old release would slow every short step.
_EVERY_STEP = f"{_SMALL_KERNELS} step_ms exchange_ms"
_HOST = (
    "sampling imbalance sequence_ms launch_ms request_ms contention_ms "
    "prompt_token_ms collisions lockstep_collisions admission_ms"
)
_STATIC = "static_sequence_ms static_split_ms"
_POWER = " ".join(POWER_FACTORS)
_OF_A_MODEL = _each("small_experts large_experts", 0.1) | _each("layer_ms routing_ms", 0.4)

_TIME_LEVELS = (
    _Level(
        (),
        _each(_KERNELS, 0.12)
        | _each(_HOST, 0.42)
        | _each(_STATIC, 0.7)
        | _each(_EVERY_STEP, 0.18)
        | _each("all_to_all waited_steps opening_queue", 0.2),
    ),
    _Level(
        ("backend",),
        _each(_KERNELS, 0.07)
        | _each(_HOST, 0.3)
        | _each(_STATIC, 0.5)
        | _each(_EVERY_STEP, 0.18)
        | {"waited_steps": 0.2},
    ),
    # A quantised GEMM was timed with a pass over its activations, which engines fuse to different degrees.
    _Level(
        ("backend", "dtype"),
        {"small_matrices": 0.15} | _each("large_matrices small_experts large_experts", 0.07),
    ),
    _Level(("vendor",), _each(_KERNELS, 0.07) | _each(f"{_SMALL_KERNELS} launch_ms", 0.3) | {"cold_ms": 1.0}),
    _Level(("link",), _each("small_collectives large_collectives", 0.2)),
    # The host's times are not among these: they would make one lab's slow server a fault of its GPU.
    _Level(("architecture",), _each(_KERNELS, 0.05) | _each(_SMALL_KERNELS, 0.2)),
    _Level(("backend", "architecture"), _each(_KERNELS, 0.05) | _each(_SMALL_KERNELS, 0.2)),
    # Engines fuse some models' small kernels by hand. Without these, every other model would share in that.
    _Level(("model",), _OF_A_MODEL),
    _Level(("backend", "model"), _OF_A_MODEL | {"sampling": 0.4}),
)
_OWN_RATES = _each("small_matrices", 0.07) | _each("large_matrices", 0.2)
_POWER_LEVELS = (_Level((), _each(_POWER, 0.7)), _Level(("architecture",), _each(_POWER, 0.05)))
# The usual error of one run's reading, as a logarithm.
_TIME_NOISE, _POWER_NOISE = {"tpot_ms": 0.08, "output_tokens_per_s": 0.08, "ttft_ms": 0.2}, {"power_w": 0.08}


def fit_engine(blank: LearnedServing, sample: Sample, weights: Floats) -> LearnedServing:
    """Times first. Power is then fitted with those fixed, as its runs' input lengths are not known."""
    totals = sample.steps.kernels.sum(axis=0)
    borrowed = totals[:, Column.TRANSFERRED_MS] + totals[:, Column.EXTRAPOLATED_MS]
    has_kernels = borrowed < totals[:, :PARTS].sum(axis=1) / 2
    # For a GPU with no kernel measurements, whole runs are all that is known of its own rates.
    unmeasured = _Level(("gpu",), _OWN_RATES, {who.gpu for who in compress(sample.identities, has_kernels)})
    timed = _corrected(blank, sample, weights, (*_TIME_LEVELS, unmeasured), _TIME_NOISE)
    return _corrected(timed, sample, weights, _POWER_LEVELS, _POWER_NOISE)


def _corrected(
    learned: LearnedServing,
    sample: Sample,
    weights: Floats,
    levels: Sequence[_Level],
    noise: Mapping[str, float],
) -> LearnedServing:
    """With the most likely corrections added, from the readings that ``noise`` names."""
    scale = np.array([[noise.get(name, np.nan)] for name in READINGS])
    useful = np.isfinite(sample.measured + scale).any(axis=0)
    if not useful.any():
        return learned
    sample = sample.rows(useful)
    start = sample.logs_from(learned.logs)
    spreads = {
        scope_of(identity, level.fields): np.array([level.sizes.get(name, 0.0) for name in Engine._fields])
        for level in levels
        for identity in dict.fromkeys(sample.identities)
        if identity.gpu not in level.but_for_gpus
    }
    scopes = [{scope_of(identity, level.fields) for level in levels} for identity in sample.identities]
    found = fit_scoped(
        lambda logs: sample.errors(start + logs),
        scopes,
        spreads,
        noise=scale,
        weights=weights[useful],
        loss=cauchy,
    )
    added = {scope: learned.corrections.get(scope, 0) + logs for scope, logs in found.items()}
    return replace(learned, corrections={**learned.corrections, **added})
