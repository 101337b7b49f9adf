"""What plans of fleets answer, and what all plans share, as ``--json`` and the service give it."""

from typing import Annotated, Literal, NotRequired, TypedDict

from gpucast_data.schema.answers import BASES, Null, PriceUsed
from gpucast_data.schema.notices import Warned
from gpucast_data.workloads.prefill_pool import Phase as Phase


class ExplainedPlan(Warned):
    headline: Annotated[list[str], "The answer in a few sentences."]
    assumptions: list[str]


class PlanAnswer(ExplainedPlan):
    """What every plan that is made from predictions has."""

    model_version: str


class ReplicaSettings(TypedDict):
    gpu: str
    gpus_per_replica: int
    tp: int
    pp: int
    dp: int
    ep: int
    backend: str
    power_limit_w: float | None
    dtype: str
    kv_dtype: str
    max_batched_tokens: int
    speculative_tokens: int
    balanced_experts: bool


class Priced(TypedDict):
    price: PriceUsed
    basis: Annotated[str, "What the runtime rests on.", BASES]


class BatchedServing(TypedDict):
    """How a traced model is served. Its pool's fields for an LLM engine are at their least."""

    max_batch: int
    max_wait_ms: float
    host_cores: int
    host_ms: Annotated[float, "What one core spends on a request."]
    single_ms: Annotated[float, "A batch of one."]
    full_batch_ms: float
    max_rate_rps: Annotated[float, "Of one replica, whatever the latency."]
    memory_bytes: Annotated[float, "With a full batch, at the top of its interval."]


class PlannedPool(ReplicaSettings, Priced):
    model: str
    phase: Annotated[Phase, "A prefill pool serves the decode pool in the next row."]
    replicas: Annotated[int, "At the day's peak, with the spares."]
    spares: int
    shared_by: Annotated[int, "The models on each of its GPUs. Pools with the same gpu and this go together."]
    router: str
    traffic_share: float
    usd_per_hour: Annotated[float, "Its part of the fleet's: the day's mean, with any reservations."]
    headroom: Annotated[float, "It was sized for steps this many times slower than predicted."]
    command: Annotated[str | None, "What starts one replica. Null if the engine cannot run the plan."]
    batching: NotRequired[BatchedServing]


class Percentiles(TypedDict):
    """Null stands for requests that were refused, or for no requests."""

    p50: float | None
    p95: float | None
    p99: float | None


class ReplayLatencies(TypedDict):
    slo_attainment: float
    requests: int
    refused: int
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    latency_ms: NotRequired[Annotated[Percentiles, "For traced models, whose ttft_ms is the same."]]


class ModelLatencies(ReplayLatencies):
    model: str


class WallPower(TypedDict):
    mean: float
    peak: float


class ReplayLoad(TypedDict):
    duration_s: float
    utilisation: Annotated[float, "The share of the time that replicas are in a step."]
    power_w: WallPower


class HeldOutReplay(ReplayLatencies, ReplayLoad):
    """Of the part of a trace that sizing did not see."""


class ReplaySummary(ReplayLatencies, ReplayLoad):
    slo_attainment_with_headroom: float


class TimelinePoint(TypedDict):
    time_s: float
    utilisation: float
    power_w: float
    ttft_p95_ms: float | None
    tpot_p95_ms: float | None


class SloTarget(TypedDict):
    latency_ms: NotRequired[Annotated[float | None, "For a traced model, whose ttft_ms is the same."]]
    ttft_ms: float | None
    tpot_ms: float | None
    attainment: float


class Attainment(TypedDict):
    slo_miss: NotRequired[Annotated[str, "Only if a replay misses its SLO."]]
    slo_attainment: Annotated[float, "The lowest of its replays, the held-out one included."]


class Replays(TypedDict):
    replay: ReplaySummary
    timeline: list[TimelinePoint]
    target: NotRequired[Annotated[SloTarget, "The SLO, if there is one model."]]
    models: NotRequired[Annotated[list[ModelLatencies], "If there are several."]]
    held_out_replay: NotRequired[HeldOutReplay]


class ReplayedFleet(PlanAnswer, Attainment, Replays):
    pools: list[PlannedPool]
    provisioned_w: Annotated[float, "At the wall, with every GPU at its power limit."]


class Rent(TypedDict):
    gpus: Annotated[int, "In all, at the day's peak."]
    usd_per_hour: float
    usd_per_month: Annotated[float, "For 730 hours."]


class ReplayPlan(ReplayedFleet, Rent):
    plan: Literal["replay"]


class SingleType(TypedDict):
    gpu: str
    usd_per_hour: float


class SolvedMix(Rent):
    plan: Literal["fleet"]
    best_single_type: SingleType | Null
    saving: Annotated[float | None, "By the objective, against best_single_type."]
    solver_gap: float


class BucketRoute(TypedDict):
    pool: int
    gpu: str
    max_input_tokens: int
    max_output_tokens: int
    share_of_bucket: float


class Reservation(TypedDict):
    gpu: str
    reserved_gpus: int
    peak_gpus: int


class ScheduledPool(TypedDict):
    from_hour: float
    level: float
    pool: int
    gpu: str
    replicas: int


class DayPlan(TypedDict, total=False):
    reservations: list[Reservation]
    schedule: list[ScheduledPool]


class Alternative(TypedDict):
    """A change that the plan did not allow, tried on the GPUs that it chose."""

    model: str
    change: str
    serving: Annotated[dict[str, object], "What to add to the plan's serving to have it."]
    gpus: int
    saving: Annotated[float, "By the objective, of that model's pools."]


class FleetPlan(ReplayedFleet, SolvedMix, DayPlan):
    alternatives: list[Alternative]
    carbon_kg_per_hour: float
    routing: list[BucketRoute]


class MeasuredPool(SingleType):
    replicas: int
    gpus_per_replica: int


class MeasuredFleetPlan(ExplainedPlan, SolvedMix):
    """From a file of measured throughputs, which cannot be replayed."""

    pools: list[MeasuredPool]
    replay: None


class SplitSide(ReplayLatencies):
    layout: Literal["together", "split"]
    gpus: int
    usd_per_hour: float
    provisioned_w: float
    max_rate_rps: Annotated[float, "The most traffic that holds the SLO with headroom."]


class SplitPlan(PlanAnswer):
    plan: Literal["split"]
    choice: Literal["together", "split"]
    throughput_per_dollar_ratio: float | None
    throughput_per_watt_ratio: float | None
    comparison: list[SplitSide]
    pools: list[PlannedPool]


class PriorityTails(TypedDict):
    slo_attainment: float
    ttft_p99_ms: float | None
    tpot_p99_ms: float | None


class CappedTrial(TypedDict):
    gpus: int
    servers: float
    power_w: WallPower
    capped_share_of_time: float
    brakes: int
    brakes_per_hour: float
    low_priority: PriorityTails
    high_priority: PriorityTails
    acceptable: bool


class PowerPlan(ReplayedFleet):
    plan: Literal["power"]
    budget_w: float
    typical_w: float
    peak_w: float
    more_servers_share: float | None
    more_servers: float | None
    oversubscription: list[CappedTrial]


class SweepCase(TypedDict):
    """It also has each swept value, under its place in the plan. With an error, the figures are null."""

    usd_per_hour: float | None
    fleet: str | None
    slo_attainment: float | None
    power_w: float | None
    slo_miss: str | None
    error: str | None


class SweepPlan(PlanAnswer):
    plan: Literal["sweep"]
    cases: list[SweepCase]
