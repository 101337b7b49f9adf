"""What rankings, comparisons and Slurm requests answer. See docs/schedulers.md."""

from typing import Annotated, Literal, TypedDict

from gpucast_data.schema.answers import Answer, Basis, ErrorAnswer, Estimate, Null, PriceUsed, Roofline
from gpucast_data.schema.notices import Warned

Objective = Literal["runtime", "energy", "cost"]
OBJECTIVE_FIELDS: dict[Objective, Literal["runtime_ms", "energy_j", "cost_usd"]]
OBJECTIVE_FIELDS = {"runtime": "runtime_ms", "energy": "energy_j", "cost": "cost_usd"}
Cause = Literal[
    "memory", "load", "dtype", "gpu_count", "engine", "unavailable", "unknown_gpu", "no_prediction"
]
Rank = Annotated[int | None, "Equal values share one. Null if it does not run, or lacks the measure."]


class PossibleRanks(TypedDict):
    """The places that the intervals allow."""

    best: int
    worst: int


class Setup(TypedDict):
    """What it takes to run an LLM's whole load on one kind of GPU. Dollars are null with no price."""

    gpus: int
    layout: Annotated[dict[str, object], "The chosen fields. Add them to the workload to predict it."]
    words: Annotated[str, "The layout for people, such as 'tp 4, 2 replicas'."]
    usd_per_hour: float | None
    usd_per_month: Annotated[float | None, "For 730 hours."]
    usd_per_million_input_tokens: Annotated[float | None, "For serving: the rent while GPUs read prompts."]
    usd_per_million_output_tokens: Annotated[float | None, "For serving: the rest of the rent."]
    days: Annotated[float | None, "Of a whole training run."]
    usd: Annotated[float | None, "Of a whole training run."]
    summary: Annotated[str, "The count, the GPU and the dollars, in a sentence."]


Sizing = Annotated[Setup | Null, "Only for an LLM, where it carries the load."]


class RankedCandidate(Warned):
    rank: Rank
    name: str
    gpu: str
    gpus: Annotated[int, "The GPUs that the workload takes in all."]
    setup: Sizing
    runtime_ms: Annotated[Estimate, "The workload's runtime, slowed if the GPU is shared."]
    energy_j: Annotated[Estimate, "Of all its GPUs."]
    cost_usd: Annotated[Estimate | Null, "Of all its GPUs. Null with no price."]
    price: PriceUsed | Null
    power_w: Annotated[Estimate, "Of one GPU."]
    memory_bytes: Annotated[Estimate, "On one GPU."]
    basis: Basis
    reason: str
    tied_with_first: Annotated[bool, "Whether its interval overlaps the first's."]
    could_rank: PossibleRanks | Null


class DroppedCandidate(TypedDict):
    name: str
    gpu: str | None
    cause: Cause
    reason: str


class Ranking(Warned):
    objective: Objective
    model_version: str | None
    ranking: Annotated[list[RankedCandidate], "The best first."]
    dropped: list[DroppedCandidate]


class Compared(TypedDict):
    rank: Rank
    indistinguishable_from: Annotated[list[str], "The others whose 90% intervals overlap its own."]
    setup: Sizing
    obstacle: Annotated[str | None, "Why the work does not run there, or is not carried."]
    answer: Answer | ErrorAnswer


class ComparedVariant(Compared):
    """One combination of ``gpucast compare``."""

    label: str


class ComparedGpu(Compared):
    """One GPU of ``POST /v1/compare``. This is all that it has if its answer is an error."""

    gpu: str
    capacity_bytes: Annotated[int, "The GPU's memory."]


class PredictedGpu(ComparedGpu):
    price: PriceUsed | Null
    usd_per_million_runs: Annotated[Estimate | Null, "Rent of its GPUs for a million times runtime_ms."]
    speed_of_light_share: Annotated[float, "speed_of_light_ms over runtime_ms."]
    roofline: Roofline | Null


class SlurmRequest(Warned):
    arguments: list[str]
    gres: str
    nodes: int
    time: str
    time_minutes: int
    gpu: str
    runtime_ms: Estimate
    percentile: float
    runtime_at_percentile_ms: float
    startup_minutes: float
    basis: str
    model_version: str
