"""What becomes of a workload on one candidate: its figures there, and what would stop it running."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypedDict, cast

from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import counted, gib
from gpucast_data.io.periods import HOUR_MS
from gpucast_data.readers.prices import Price
from gpucast_data.schema.answers import Answer, Estimate, scaled
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import notices_in
from gpucast_data.workloads.cluster import host_gpus
from gpucast_planner.answers.rankings import Cause, Setup
from gpucast_planner.ranking.candidates import Candidate
from gpucast_planner.ranking.setups import Fitted, setup_of
from gpucast_planner.ranking.sharing import shared_runtime_ms

Query = Mapping[str, Any]

# The fields for which an engine or a GPU can refuse a workload that is right in itself.
REFUSED_FIELDS: dict[str, Cause]
REFUSED_FIELDS = {"gpu": "engine", "max_batch": "engine", "dtype": "dtype", "kv_dtype": "dtype"}


class Obstacle(NamedTuple):
    cause: Cause
    reason: str


class _OwnFields(TypedDict, total=False):
    """What the ranker reads of the answers that have it."""

    gpus: int
    unsupported: str | None
    overflow: Mapping[str, object] | None


ANSWER_FIELDS = (*Answer.__annotations__, *_OwnFields.__annotations__)
"""All that a ranking by runtime, energy or cost needs of an answer."""


@dataclass(frozen=True)
class Refused:
    """A candidate with no prediction. Its ``gpu`` is None if that is unknown."""

    candidate: Candidate
    gpu: Gpu | None
    error: InputError

    @property
    def obstacle(self) -> Obstacle:
        if self.candidate.unavailable:
            return Obstacle("unavailable", self.candidate.unavailable)
        if self.gpu is None:
            return Obstacle("unknown_gpu", self.error.message)
        if self.error.field == "gpu" and self.error.code != "unsupported":
            return Obstacle("no_prediction", self.error.message)
        if self.error.field == "gpu" and self.gpu.parent:  # MIG slices cannot be joined.
            return Obstacle("gpu_count", self.error.message)
        return Obstacle(REFUSED_FIELDS.get(self.error.field, "no_prediction"), self.error.message)


@dataclass(frozen=True)
class Answered:
    """A workload on a candidate. It runs there unless it has an ``obstacle``."""

    candidate: Candidate
    gpu: Gpu
    query: Query
    answer: Answer
    price: Price | None
    check_gpu_count: bool
    fitted: Fitted | None = None
    """Only where an LLM was sized. ``query`` then has its layout."""

    @property
    def gpus(self) -> int:
        return int(cast(_OwnFields, self.answer).get("gpus") or self.query.get("gpus") or 1)

    @property
    def gpus_on_each_node(self) -> int:
        if self.answer["op"] == "job":  # A watched run had all its GPUs in one node.
            return self.gpus
        return min(self.gpus, host_gpus(self.gpu, int(self.query.get("gpus_per_node") or 0)))

    @property
    def runtime_ms(self) -> Estimate:
        return shared_runtime_ms(self.answer["runtime_ms"], self.candidate.shared_by)

    @property
    def energy_j(self) -> Estimate:
        return scaled(self.answer["energy_j"], self.gpus * self._own_share)

    @cached_property
    def cost_usd(self) -> Estimate | None:
        if self.price is None:
            return None
        usd_per_ms = self.gpus * self.price.usd_per_gpu_hour / HOUR_MS
        return scaled(self.answer["runtime_ms"], usd_per_ms * self._own_share)

    @property
    def _own_share(self) -> float:
        """At a given rate, a slower setup runs more requests at once, so one request bears only its share."""
        rate_rps = self.query.get("rate_rps")
        return 1000 / float(rate_rps) / self.answer["runtime_ms"]["value"] if rate_rps else 1

    def estimate(self, field: str) -> Estimate | None:
        """Runtime, energy and cost are those on this candidate, and other measures are the answer's."""
        found = cast(Estimate | None, getattr(self, field, None) or self.answer.get(field))
        if found and field == "usd_per_million_tokens" and self.query.get("rate_rps"):
            # The rent is exact, but the count that a rate takes is as doubtful as the speed.
            return scaled(self.answer["runtime_ms"], found["value"] / self.answer["runtime_ms"]["value"])
        return found

    @cached_property
    def obstacle(self) -> Obstacle | None:
        own = cast(_OwnFields, self.answer)
        if self.candidate.unavailable:
            return Obstacle("unavailable", self.candidate.unavailable)
        if unsupported := own.get("unsupported"):
            return Obstacle("engine", unsupported)
        if (own.get("overflow") or {}).get("part") == "context":
            reasons = (notice for notice in notices_in(self.answer) if notice.code == "does_not_fit")
            return Obstacle("engine", " ".join(reasons))
        if reason := self._lack_of_memory():
            return Obstacle("memory", reason)
        if self.check_gpu_count and (reason := self._lack_of_gpus()):
            return Obstacle("gpu_count", reason)
        if self.fitted and self.fitted.shortfall:
            return Obstacle("load", f"On {counted(self.gpus, 'GPU')}, {self.fitted.shortfall}.")
        return None

    @property
    def setup(self) -> Setup | None:
        if not self.fitted or self.obstacle:
            return None
        return setup_of(self.fitted, self.answer, self.price.usd_per_gpu_hour if self.price else None)

    def _lack_of_memory(self) -> str | None:
        parts = self.candidate.shared_by if self.candidate.sharing == "mps" else 1
        room, memory = self.gpu.memory_bytes / parts, self.answer["memory_bytes"]
        if self.answer["fits"] and (parts == 1 or memory["value"] <= room):
            return None
        up_to = f", and up to {gib(memory['high'])}," if memory["value"] <= room < memory["high"] else ""
        place = self.gpu.name if parts == 1 else f"an MPS share of {self.gpu.name}"
        reason = f"It does not fit: it needs about {gib(memory['value'])}{up_to} of memory."
        reserve = " The engine may use only part of that." if memory["high"] <= room else ""
        return f"{reason} There is {gib(room)} in {place}.{reserve}"

    def _lack_of_gpus(self) -> str | None:
        if self.gpus > 1 and self.gpu.parent:
            return f"It needs {self.gpus} GPUs, and MIG slices cannot work together."
        if (there := self.candidate.gpus) is None or there >= self.gpus_on_each_node:
            return None
        can_spread = there and self.answer["op"] != "job"
        reason = f"It needs {self.gpus_on_each_node} of its GPUs on a node, and this has {there}."
        return f"{reason} To spread it over smaller nodes, give gpus_per_node." if can_spread else reason


Outcome = Answered | Refused
