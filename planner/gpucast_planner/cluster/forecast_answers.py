"""The answers of ``backtest``, ``whatif`` and ``slurm`` for a history."""

from typing import Annotated, Literal, TypedDict

from gpucast_data.schema.answers import Estimate
from gpucast_data.schema.notices import Warned


class RuleScore(TypedDict):
    rule: Annotated[str, "gpucast comes first, and then the simple rules."]
    accuracy: Annotated[float, "The mean of min(predicted, real) / max(predicted, real)."]
    within_2x: Annotated[float, "The share of jobs that it came within a factor of two of."]
    mean_error_s: float


class OutcomeScores(TypedDict):
    rules: list[RuleScore]
    interval_holds: Annotated[float, "The share of jobs within gpucast's 90% interval."]


class LimitScores(TypedDict):
    newly_cut: Annotated[float, "The share of jobs that ended within their own limit, and would not have."]
    newly_cut_node_hours: Annotated[float, "Those jobs' share of the node-hours used."]
    timed_out_sooner: Annotated[float, "The share of jobs that timed out, and would have done so sooner."]
    reserved: Annotated[float | None, "Node-hours reserved over those asked for. Null without limits."]
    used: Annotated[float | None, "Node-hours used over those asked for."]


class JobForecast(TypedDict):
    job: str
    runtime_s: float
    limit_s: Annotated[int, "The limit to ask for. Never above the job's own."]
    wait_s: Annotated[float | None, "At least 60. Null if the history has no waits."]
    chance_cut: Annotated[float, "That limit_s ends the job sooner than its own limit would."]
    real_runtime_s: float | None
    real_wait_s: float | None
    asked_limit_s: float | None


class Backtest(Warned):
    since: str
    jobs: Annotated[int, "Submitted since then."]
    scored_jobs: Annotated[int, "Those of them that ran and ended."]
    timed_out_jobs: Annotated[int, "These are scored by the time for which they ran."]
    runtime: OutcomeScores | None
    limits: LimitScores | None
    wait: Annotated[OutcomeScores | None, "Waits under a minute count as a minute."]
    forecasts: Annotated[list[JobForecast], "A row for each job, if each_job was asked for."]


class NextJob(TypedDict):
    """The job that was forecast. What was not given is as in the last job like it."""

    user: str
    account: str
    partition: str
    name: str
    gpu: str
    gpus: int
    nodes: int
    asked_limit_s: float | None


class NextJobRequest(Warned):
    arguments: Annotated[list[str], "For sbatch."]
    time: str
    time_minutes: int
    runtime_s: Estimate
    wait_s: Annotated[Estimate | None, "At least 60. Null if the history has no waits."]
    chance_cut: Annotated[float, "That this limit ends the job sooner than asked_limit_s would."]
    job: NextJob
    like_jobs: Annotated[int, "Ended jobs that match all that was given."]


class Waits(TypedDict):
    mean_s: float
    median_s: float
    p90_s: float


class SizeFidelity(TypedDict):
    gpus: Annotated[str, "The size of these jobs, or all."]
    jobs: int
    real: Waits
    replayed: Waits


class Fidelity(TypedDict):
    """How near a replay of the unchanged cluster comes to the real waits."""

    mean_wait_ratio: Annotated[float, "Replayed over real, with waits under a minute counted as a minute."]
    within_2x: Annotated[float, "The share of jobs whose replayed wait is within a factor of two."]
    within_2x_of_waiting: Annotated[float | None, "The same, of jobs that really waited over ten minutes."]
    sizes: list[SizeFidelity]


class TypeUse(TypedDict):
    gpu: str
    gpus: int
    jobs: int
    gpu_hours: float
    utilisation: Annotated[float, "The share of its GPU-hours that was allocated while jobs were arriving."]


class Replayed(TypedDict):
    """The intervals are from replays at both ends of the speeds' intervals."""

    gpus: int
    jobs: int
    unplaced_jobs: Annotated[int, "Jobs that no nodes of this cluster can hold. No figure counts them."]
    mean_wait_s: Estimate
    median_wait_s: Estimate
    p90_wait_s: Estimate
    mean_turnaround_s: Annotated[Estimate, "Wait plus runtime."]
    gpu_limit_kw: Annotated[float | None, "The sum of the GPUs' power limits, without hosts."]
    types: list[TypeUse]


class SizeChange(TypedDict):
    gpus: str
    mean_wait_before_s: float | None
    mean_wait_after_s: float | None


SpeedBasis = Literal["profile", "metrics", "given", "ratio"]


class SpeedUsed(TypedDict):
    from_gpu: str
    to_gpu: str
    basis: SpeedBasis
    jobs: int
    speed: Annotated[Estimate, "How many times as fast these jobs ran there."]


class BatchDemand(TypedDict):
    gpu: Annotated[str, "The type whose hours these are."]
    gpu_hours_per_quarter: Annotated[float, "At the rate of the last 13 weeks, times demand."]
    trend_per_quarter: Annotated[Estimate | None, "A line's rise, over that rate. Null under 12 weeks."]
    growth_per_quarter: Annotated[float, "As given, else what follows a clearly rising trend for two years."]


class Whatif(Warned):
    fidelity: Annotated[Fidelity | None, "Null if the history has no waits."]
    order: Annotated[Literal["submission", "priority"], "Whichever replays the real waits better."]
    before: Replayed
    after: Replayed
    sizes: list[SizeChange]
    speeds: list[SpeedUsed]
    demand: BatchDemand
    buy_plan: Annotated[dict[str, object] | None, "A plan for plan buy. Null if a GPU's type is unknown."]
    assumptions: list[str]
