"""``gpucast.cluster_report`` and ``gpucast.cluster_serving``."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from gpucast._display import displayed

if TYPE_CHECKING:
    from gpucast_data.readers.cluster.reading import Cluster
    from gpucast_planner.cluster.report_types import ClusterReport

_File = str | os.PathLike[str] | bytes


class ClusterArguments(TypedDict, total=False):
    """The options of ``gpucast cluster``. A file is its path, or its contents as bytes."""

    jobs: _File | None
    nodes: _File | None
    metrics: _File | Sequence[_File] | None
    prometheus: str | None
    gpu: str | None
    gpus_per_node: int | None
    timezone: str | None
    sacct_format: str | None
    days: float | None
    until: str | None
    hide_names: bool | None


def cluster_report(
    *,
    prices: Mapping[str, object] | str | os.PathLike[str] | None = None,
    **cluster: Unpack[ClusterArguments],
) -> ClusterReport:
    """A cluster's inventory, use and waste, as ``gpucast cluster report --json`` says.

    Parameters
    ----------
    prices
        Dollars for a GPU-hour by GPU, or a price table's path. By default typical prices of renting.
    **cluster
        Any of ``jobs``, ``nodes`` and ``metrics``, each a path or a file's bytes, or a ``prometheus`` server.
        The rest are the options that ``docs/cluster.md`` describes.

    Raises
    ------
    InputError
        For a file that cannot be read. A bad row is left out, and named in the warnings.
    """
    from gpucast_data.readers.prices import requested_prices, shipped_prices
    from gpucast_planner.cluster import report

    table = requested_prices(prices, shipped_prices(), local=True)
    return displayed(report.cluster_report(cluster_from(**cluster), table))


def cluster_from(*, serving: bool = False, **given: Unpack[ClusterArguments]) -> Cluster:
    from gpucast_data.fields import fields_of, read_fields
    from gpucast_data.readers.cluster.reading import ClusterSources, ReadingOptions, read_cluster
    from gpucast_data.schema.errors import InputError, shown

    def file(name: str, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | os.PathLike):
            return None if value is None else os.fspath(value)
        raise InputError(name, f"{name} must be a file's path, or its contents as bytes, got {shown(value)}.")

    options = read_fields(
        fields_of(ReadingOptions), given, "a cluster", ("jobs", "nodes", "metrics", "prometheus")
    )
    metrics, address = given.get("metrics"), given.get("prometheus")
    sources = ClusterSources(
        jobs=file("jobs", given.get("jobs")),
        nodes=file("nodes", given.get("nodes")),
        metrics=[
            file("metrics", it)
            for it in (metrics if isinstance(metrics, list | tuple) else [metrics])
            if it is not None
        ],
        prometheus=None if address is None else str(address),
    )
    return read_cluster(sources, ReadingOptions(**options), serving=serving)
