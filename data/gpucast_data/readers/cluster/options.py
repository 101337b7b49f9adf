"""Where a cluster's files are, and what a user can say about reading them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zoneinfo import ZoneInfo

from gpucast_data.fields import declare, size
from gpucast_data.schema.errors import InputError, shown

Source = str | Path | bytes
"""A path, or a file's contents."""


@dataclass(frozen=True, kw_only=True)
class ClusterSources:
    jobs: Source | None = None
    nodes: Source | None = None
    metrics: Sequence[Source] = ()
    prometheus: str | None = None


def _zone(name: object) -> str:
    try:
        return ZoneInfo(str(name).strip()).key
    except (KeyError, ValueError, OSError) as error:
        raise InputError(
            "timezone", f"timezone must be like Europe/Oslo or UTC, got {shown(name)}."
        ) from error


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    gpu: str | None = declare(
        "string",
        "The GPU where the files name none. Or what your names mean: rtx30=rtx-3090,a100=a100-pcie-80gb.",
        None,
        maximum=2000,
    )
    gpus_per_node: int | None = size(
        "For a history that counts only nodes, or only GPUs. By default 8.", None, maximum=1024
    )
    timezone: str | None = declare(
        "string", "That of dates with no zone, such as Europe/Oslo. By default UTC.", None, parse=_zone
    )
    sacct_format: str | None = declare(
        "string", "The --format that sacct was given, if it printed no header.", None, maximum=4000
    )
    days: float = declare("number", "How many days to ask Prometheus for.", 30.0, minimum=0.001, maximum=1000)
    until: str | None = declare(
        "string", "When those days end. By default with the job history, or now.", None, maximum=100
    )
    hide_names: bool = declare("boolean", "Show numbers for the names of users, accounts and jobs.", False)
