"""The answer of ``gpucast cluster report``. Null stands for what the data cannot show."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

from gpucast_data.fields import declare
from gpucast_data.readers.prices import PRICES_SCHEMA
from gpucast_data.schema.notices import Warned

WasteKind = Literal["idle", "oversized", "failures", "time_limits", "interruptions", "fragmentation", "down"]


@dataclass(frozen=True, kw_only=True)
class ReportRequest:
    """What a request has beside the cluster."""

    prices: object = declare(
        "object", str(PRICES_SCHEMA["description"]), None, parse=lambda it: it, schema=PRICES_SCHEMA
    )


class OwnedGpus(TypedDict):
    gpu: str
    nodes: int
    gpus: int
    down_gpus: int | None
    usd_per_gpu_hour: float | None
    allocated_share: Annotated[float | None, "Of these GPUs' hours in the period, those that jobs held."]


class DownNode(TypedDict):
    node: str
    gpu: str
    down_gpus: int
    reason: str


class GpuUse(TypedDict):
    name: Annotated[str, "Of the GPU, queue, account or user. For a week, its Monday."]
    jobs: Annotated[int, "Runs that started."]
    gpu_hours: float
    usd: Annotated[float | None, "Of the GPUs that have a price."]
    kwh: Annotated[float | None, "Of the GPUs that the catalogue has, without their hosts."]


class WaitsOfSize(TypedDict):
    gpus: str
    jobs: int
    median_s: float | None
    p90_s: float | None
    mean_s: float | None
    still_waiting: int


class MeasuredGpus(TypedDict):
    """From DCGM, whether or not a job held them."""

    gpu: str
    gpus: int
    utilisation: float | None
    power_w: Annotated[float | None, "The mean of one GPU."]
    kwh: Annotated[float | None, "In the time that was sampled."]


class Waste(TypedDict):
    """No GPU-hour is counted under two kinds."""

    kind: WasteKind
    gpu_hours_per_month: float | None
    usd_per_month: float | None
    finding: str
    what_to_do: str


class ClusterReport(Warned):
    period_start: str | None
    period_end: str | None
    jobs: Annotated[int | None, "Runs that held GPUs or asked for them."]
    bad_rows: int
    gpus: int | None
    down_gpus: int | None
    gpu_hours: float | None
    usd: float | None
    kwh: float | None
    usd_per_month: float | None
    waste_usd_per_month: float | None
    waste: list[Waste]
    inventory: list[OwnedGpus]
    down: list[DownNode]
    by_gpu: list[GpuUse]
    by_queue: list[GpuUse]
    by_account: list[GpuUse]
    by_user: list[GpuUse]
    by_week: list[GpuUse]
    waits: list[WaitsOfSize]
    measured: list[MeasuredGpus]
    cannot_show: list[str]
    assumptions: list[str]
