"""The bundle part: corrections to the engine's numbers, each for the deployments within a scope."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpucast_data.llm.architecture import Architecture
from gpucast_models.bundle.storage import Part
from gpucast_models.stats.arrays import Floats
from gpucast_models.stats.fading import Shifts
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.llm_serving.memory import Overheads
from gpucast_models.workloads.llm_serving.step_time import Engine


class Identity(NamedTuple):
    """What a correction can be tied to."""

    backend: str
    vendor: str
    architecture: str
    link: str
    gpu: str
    model: str
    dtype: str
    split: str


Scope = tuple[tuple[str, str], ...]
"""Fields of an Identity with their values. The empty scope holds every deployment."""


def scope_of(identity: Identity, fields: Sequence[str]) -> Scope:
    return tuple((name, getattr(identity, name)) for name in Identity._fields if name in fields)


@lru_cache(maxsize=1024)
def model_key(model: Architecture) -> str:
    """The same for every fine-tune and quantisation of a model, and in every release."""
    shape = f"{model.hidden},{model.layers},{model.experts},{model.parameters / 1e9:.3g}"
    return hashlib.sha256(shape.encode()).hexdigest()[:12]


@dataclass(frozen=True, kw_only=True)
class LearnedServing:
    base: Floats
    """The logarithms of an Engine's numbers, to which corrections add."""
    corrections: Mapping[Scope, Floats]
    intervals: Mapping[str, Interval]
    measured: Mapping[str, Sequence[str]]
    """For each target of an answer's basis, the GPUs with whole runs."""
    overheads: Overheads

    def logs(self, identity: Identity) -> Floats:
        held = set(scope_of(identity, Identity._fields))
        return sum((logs for scope, logs in self.corrections.items() if held.issuperset(scope)), self.base)

    def to_json(self) -> dict[str, object]:
        return {
            "base": _named(self.base),
            "corrections": [
                {"scope": dict(it), "logs": _named(logs)} for it, logs in self.corrections.items()
            ],
            "intervals": {name: [round(float(end), 5) for end in it] for name, it in self.intervals.items()},
            "measured": {name: list(gpus) for name, gpus in self.measured.items()},
            "overheads": self.overheads._asdict(),
        }


def interval_key(reading: str, has_experts: bool) -> str:
    """Models with experts are further off, and have intervals of their own."""
    return f"{reading} with experts" if has_experts else reading


def engine_of(logs: Floats) -> Engine:
    """``logs`` has an Engine's numbers along its first axis."""
    return Engine._make(np.exp(logs))


def shifted(logs: Floats, shifts: Shifts) -> Floats:
    """An Engine's logarithms with a calibration's shifts, which may be arrays."""
    moved = (log + shifts.get(name, 0) for name, log in zip(Engine._fields, logs, strict=True))
    return np.array(np.broadcast_arrays(*moved))


def learned_from(part: Part) -> LearnedServing:
    data = part.data
    return LearnedServing(
        base=_vector(data["base"]),
        corrections={_scope(item): _vector(item["logs"]) for item in data["corrections"]},
        intervals={name: Interval(*ends) for name, ends in data["intervals"].items()},
        measured=data["measured"],
        overheads=Overheads(**data["overheads"]),
    )


def _scope(item: Mapping[str, Any]) -> Scope:
    return tuple((name, item["scope"][name]) for name in Identity._fields if name in item["scope"])


def _named(logs: Floats) -> dict[str, float]:
    return {name: round(float(log), 5) for name, log in zip(Engine._fields, logs, strict=True) if log}


def _vector(named: Mapping[str, float]) -> Floats:
    return np.array([named.get(name, 0.0) for name in Engine._fields])
