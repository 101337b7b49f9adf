"""``gpucast.cluster_report`` and ``gpucast.cluster_serving``."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from gpucast._api import Model, _shipped
from gpucast._display import displayed

if TYPE_CHECKING:
    from gpucast_data.readers.cluster.reading import Cluster
    from gpucast_planner.cluster.report_types import ClusterReport
    from gpucast_planner.cluster.serving_types import ClusterServing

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


class ServingArguments(ClusterArguments, total=False):
    """The options of ``gpucast cluster serving``."""

    ttft_ms: float | None
    tpot_ms: float | None
    attainment: float | None
    deployment: str | None
    llm: str | os.PathLike[str] | Mapping[str, Any] | None
    dtype: str | None
    tp: int | None
    pp: int | None
    ep: int | None
    max_batch: int | None
    rate_rps: float | None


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


def cluster_serving(
    *,
    prices: Mapping[str, object] | str | os.PathLike[str] | None = None,
    model: Model | None = None,
    **given: Unpack[ServingArguments],
) -> ClusterServing:
    """vLLM deployments' traffic, headroom and cheapest fleets, as ``gpucast cluster serving --json`` says.

    Parameters
    ----------
    prices
        As for :func:`cluster_report`. Those GPUs are the candidates.
    model
        From :func:`load_model`. By default the shipped one.
    **given
        ``metrics`` or ``prometheus``, the SLO's ``ttft_ms`` and ``tpot_ms``, and what the metrics leave open,
        such as ``gpu``. A deployment's ``missing`` names what it still needs.
    """
    from gpucast_data.fields import built, fields_of, refuse_unknown
    from gpucast_data.readers.prices import requested_prices
    from gpucast_planner.cluster import serving
    from gpucast_planner.cluster.serving_types import ServingOptions

    fields, predictor = fields_of(ServingOptions), (model or _shipped())._predictor
    refuse_unknown(given, list(ServingArguments.__annotations__), "cluster_serving")
    options = built(ServingOptions, given, "cluster_serving")
    table = requested_prices(prices, predictor.prices, local=True)
    reading: Any = {name: it for name, it in given.items() if name not in fields}
    cluster = cluster_from(serving=True, **reading)
    return displayed(serving.cluster_serving(cluster, options, predictor, table)[0])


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
