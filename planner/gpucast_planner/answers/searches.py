"""What ``plan search`` answers, for serving or for training."""

from typing import Annotated, Literal, NotRequired, TypedDict

from gpucast_planner.answers.plans import Alternative, PlanAnswer, Priced, ReplicaSettings


class PrefillSettings(ReplicaSettings):
    replicas: int
    command: NotRequired[Annotated[str | None, "Only in a choice."]]


class ServingPoint(ReplicaSettings):
    """With a prefill pool, its own settings are the decode pool's, and its figures are of both."""

    replicas: int
    prefill: NotRequired[PrefillSettings]
    batch: Annotated[int, "The requests that one replica runs at once."]
    ttft_ms: float
    tpot_ms: float | None
    output_tokens_per_s: float
    usd_per_million_tokens: float
    joules_per_token: float


class TrainingPoint(TypedDict):
    gpu: str
    gpus: int
    dp: int
    dtype: str
    tp: int
    pp: int
    cp: int
    ep: int
    zero: int
    recompute: str
    micro_batch: int
    step_ms: float
    mfu: float
    memory_bytes: float
    usd_per_million_tokens: float
    fits_with_headroom: bool
    days: float | None
    days_with_headroom: float | None
    usd: float | None


class ServingFrontPoint(ServingPoint):
    meets_slo: bool


class TrainingFrontPoint(TrainingPoint):
    meets_deadline: bool


class ServingChoice(ServingPoint, Priced):
    query: Annotated[dict[str, object], "The query that predicts it."]
    command: str | None


class TrainingChoice(TrainingPoint, Priced):
    query: Annotated[dict[str, object], "The query that predicts it."]


class SearchPlan(PlanAnswer):
    plan: Literal["search"]
    configurations: int
    alternatives: Annotated[list[Alternative], "Empty for training."]
    choice: ServingChoice | TrainingChoice
    front: list[ServingFrontPoint] | list[TrainingFrontPoint]
