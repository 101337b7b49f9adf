"""What ``gpucast cluster serving`` is asked, and its answer. Null stands for what is not known."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypedDict

from gpucast_data.fields import declare, fields_of, size
from gpucast_data.schema.answers import Estimate
from gpucast_data.schema.notices import Warned
from gpucast_data.workloads.cluster import MAX_WAYS
from gpucast_data.workloads.llm_inference import MAX_REQUESTS, LlmServer
from gpucast_planner.answers.plans import PlannedPool
from gpucast_planner.cluster.report_types import ReportRequest


def _as_in_a_query(name: str, help: str) -> Any:
    declared = replace(fields_of(LlmServer)[name], help=help, required=False, default=None)
    return field(default=None, metadata={"field": declared})


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    ttft_ms: float | None = declare("number", "The SLO's time to the first token.", None, minimum=0.001)
    tpot_ms: float | None = declare("number", "The SLO's time for each later token.", None, minimum=0.001)
    attainment: float = declare(
        "number", "The share of requests that must meet both.", 0.95, minimum=0.01, maximum=1
    )
    deployment: str | None = declare(
        "string", "Only the deployment of this name, or those of this model.", None, maximum=4096
    )
    llm: Any = _as_in_a_query("model", "The model, if its served name is not a built-in id.")  # noqa: RUF009
    dtype: str | None = _as_in_a_query("dtype", "Format of the weights, if not the model's.")
    tp: int | None = size("GPUs that split each layer.", None, maximum=MAX_WAYS)
    pp: int | None = size("Pipeline stages.", None, maximum=MAX_WAYS)
    ep: int | None = size("Ways that the experts are dealt out.", None, maximum=MAX_WAYS)
    max_batch: int | None = size("The servers' --max-num-seqs.", None, maximum=MAX_REQUESTS)
    rate_rps: float | None = declare(
        "number", "The requests a second to plan for. By default the peak.", None, minimum=1e-4, maximum=1e6
    )


@dataclass(frozen=True, kw_only=True)
class ServingRequest(ServingOptions, ReportRequest):
    """What a request to the service has beside the cluster."""


class ObservedLoad(TypedDict):
    """Lengths and latencies are means, as the servers measured them."""

    requests: int
    rate_rps: float | None
    input_tokens: float
    output_tokens: float
    prefix_cache_hit_rate: float
    ttft_ms: float | None
    tpot_ms: float | None


class ObservedTraffic(ObservedLoad):
    input_length_cv: Annotated[float | None, "Of the log-normal that is nearest to the histogram."]
    output_length_cv: float | None
    period_start: str | None
    period_end: str | None
    restarts: int
    seen_share: Annotated[float | None, "Of the servers' time, that between samples with no gap or restart."]


class PeakLoad(ObservedLoad):
    start: str
    duration_s: float


class ServingCalibration(TypedDict):
    loads: Annotated[int, "How many different loads it learned from."]
    slowdown: Annotated[float, "The measured TPOT over the uncalibrated prediction, at the highest of them."]
    tpot_error_before: float
    tpot_error_after: Annotated[float | None, "Cross-validated, so one load gives null."]
    replayed_ttft_ms: Annotated[float, "The calibrated replay of the peak, to set beside what was measured."]
    replayed_tpot_ms: float | None


class CheapestFleet(TypedDict):
    usd_per_hour: float
    slo_attainment: float
    pools: list[PlannedPool]


class ServedDeployment(TypedDict):
    name: str
    model: str | None
    gpu: str | None
    replicas: Annotated[int, "At the peak."]
    gpus_per_replica: int | None
    usd_per_hour: float | None
    missing: Annotated[list[str], "The options without which it has no headroom or fleet."]
    traffic: ObservedTraffic
    peak: PeakLoad | None
    calibration: ServingCalibration | None
    max_rate_rps: Annotated[Estimate | None, "What these replicas hold within the SLO."]
    headroom: Annotated[Estimate | None, "The share of the peak that could be added. Below 0, it is over."]
    replicas_needed: Annotated[int | None, "Of today's kind, for the peak."]
    cheapest: CheapestFleet | None
    plan: Annotated[dict[str, Any] | None, "For gpucast plan fleet, and for replay if it has pools."]
    assumptions: list[str]


class ClusterServing(Warned):
    slo: str
    deployments: list[ServedDeployment]
