"""Everything that a user gives about a cluster, read and joined. The CLI, Python and HTTP all come here."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from gpucast_data.io.dates import DateColumn
from gpucast_data.io.formatting import MIB, iso_time
from gpucast_data.io.periods import DAY_S
from gpucast_data.io.record_batches import whole_text
from gpucast_data.io.text_files import text_blocks
from gpucast_data.readers.cluster.dcgm import DCGM_EXPORTER, DCGM_HOLDERS, GpuSamples, gpu_samples
from gpucast_data.readers.cluster.exports import how_to_export
from gpucast_data.readers.cluster.gpu_types import GpuNamer
from gpucast_data.readers.cluster.history import JobHistory
from gpucast_data.readers.cluster.inventory import Inventory
from gpucast_data.readers.cluster.job_files import read_history
from gpucast_data.readers.cluster.job_rows import from_local
from gpucast_data.readers.cluster.metrics import Metrics, SampleStore
from gpucast_data.readers.cluster.node_files import read_inventory
from gpucast_data.readers.cluster.options import ClusterSources, ReadingOptions, Source
from gpucast_data.readers.cluster.prometheus import Exporter, Prometheus
from gpucast_data.readers.cluster.vllm import VLLM_EXPORTER
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice
from gpucast_data.schema.progress import Progress, silent

__all__ = ["Cluster", "ClusterSources", "ReadingOptions", "instant_s", "read_cluster"]


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Every GPU has the catalogue's name, where it can be told."""

    history: JobHistory | None = None
    inventory: Inventory | None = None
    metrics: Metrics | None = None
    gpu_samples: GpuSamples | None = None
    options: ReadingOptions = ReadingOptions()  # noqa: RUF009 (it is frozen)
    notices: tuple[Notice, ...] = ()
    """Of all its parts."""

    def jobs(self) -> JobHistory:
        if not self.history:
            raise InputError("jobs", f"This needs a job history. {how_to_export('jobs')}", "missing_field")
        return self.history


def read_cluster(
    sources: ClusterSources,
    options: ReadingOptions | None = None,
    progress: Progress = silent,
    *,
    serving: bool = False,
) -> Cluster:
    """With ``serving``, Prometheus is asked for vLLM's metrics, and of DCGM's only for who has which GPU."""
    exporters = (VLLM_EXPORTER, DCGM_HOLDERS) if serving else (DCGM_EXPORTER,)
    options = options or ReadingOptions()
    history = inventory = None
    if sources.jobs is not None:
        with _laid_to("jobs", sources.jobs):
            history = read_history(
                _blocks(sources.jobs, "Reading the jobs", progress),
                sacct_format=options.sacct_format,
                timezone=options.timezone,
                gpus_per_node=options.gpus_per_node,
            )
    if sources.nodes is not None:
        with _laid_to("nodes", sources.nodes):
            inventory = read_inventory(
                whole_text(text_blocks(sources.nodes), "nodes", "Leave out the CPU nodes.")
            )
    metrics = _read_metrics(sources, options, history, exporters, progress)
    samples = gpu_samples(metrics) if metrics else None
    words = [node.gpu for node in inventory.nodes if node.queues] if inventory else []
    words += list(history.jobs.gpu.cat.categories) if history and history.source == "sacct" else []
    with _laid_to("gpu", None):
        namer = GpuNamer(options.gpu, samples.devices if samples else (), words)
    if inventory:
        inventory = replace(inventory, nodes=namer.nodes(inventory.nodes))
    if history:
        count = len(history.jobs)
        jobs = named = namer.jobs(pd.concat([history.jobs, history.bare_requests], ignore_index=True))
        if options.hide_names:
            jobs = _without_names(replace(history, jobs=named))
            if samples and history.source == "pods":
                hidden = dict(zip(named.job, jobs.job, strict=True))
                samples = replace(samples, holders=[hidden.get(name, name) for name in samples.holders])
        history = replace(history, jobs=jobs.iloc[:count], bare_requests=jobs.iloc[count:])
    if samples:
        samples = replace(samples, devices=[it._replace(gpu=namer.name(it.gpu)) for it in samples.devices])
    notices = [notice for part in (history, inventory, metrics) if part for notice in part.notices]
    return Cluster(
        history=history,
        inventory=inventory,
        metrics=metrics,
        gpu_samples=samples,
        options=options,
        notices=tuple(dict.fromkeys([*notices, *namer.notices()])),
    )


def instant_s(text: str, field: str, options: ReadingOptions) -> float:
    """A date, a date and time, or Unix seconds, read as a history's times are."""
    if (text := text.strip()).replace(".", "", 1).isdecimal() and len(text) != len("20260513"):
        return float(text)
    dates = DateColumn(field)
    try:
        dates.add(pa.array([text]), np.ones(1, np.int32))
        seconds, form = dates.read()
    except (InputError, UnicodeError) as error:
        message = (
            f"{field} must be like 2026-05-13 or 2026-05-13T14:30:00, or Unix seconds, got {shown(text)}."
        )
        raise InputError(field, message) from error
    return float(
        (from_local(seconds, options.timezone) if options.timezone and form == "local" else seconds)[0]
    )


@contextmanager
def _laid_to(field: str, source: Source | None) -> Iterator[None]:
    """An error names the option, and the file if there is one."""
    try:
        yield
    except InputError as error:
        name = "" if source is None or isinstance(source, bytes) else str(source)
        named = error if name in error.message else error.about(name)
        field = error.field if error.field == "sacct_format" else field
        raise InputError(field, named.message, error.code) from error


def _blocks(source: Source, step: str, progress: Progress) -> Iterator[str]:
    """Progress is in MiB. A pipe or a gzipped file does not tell its size."""
    is_file = not isinstance(source, bytes) and os.path.isfile(source)  # noqa: PTH113 (it never raises)
    done, size = 0, Path(os.fsdecode(source)).stat().st_size if is_file else 0
    for block in text_blocks(source):
        yield block
        done += len(block)
        progress(step, done // MIB, max(done, size) // MIB)


def _read_metrics(
    sources: ClusterSources,
    options: ReadingOptions,
    history: JobHistory | None,
    exporters: Sequence[Exporter],
    progress: Progress,
) -> Metrics | None:
    store = SampleStore()
    for number, source in enumerate(sources.metrics, 1):
        with _laid_to("metrics", source):
            store.add_file(_blocks(source, "Reading the metrics", progress), f"file {number}")
    if sources.prometheus is not None:
        # A history's times may be local, so up to 14 hours from Prometheus's.
        latest_s = min(time.time(), history.now_s + DAY_S * history.is_local) if history else time.time()
        end_s = instant_s(options.until, "until", options) if options.until else latest_s
        start_s = max(end_s - options.days * DAY_S, 0)
        with closing(Prometheus(sources.prometheus, store)) as server:
            found = [server.fetch(exporter, start_s, end_s, progress) for exporter in exporters]
        if not found[0]:
            message = (
                f"{server.name} has no {exporters[0].signs[0]} from {iso_time(start_s)} to {iso_time(end_s)}."
            )
            raise InputError(
                "prometheus", f"{message} Check the address, or set days and until.", "no_metrics"
            )
    return store.metrics() if sources.metrics or sources.prometheus is not None else None


def _without_names(history: JobHistory) -> pd.DataFrame:
    """Names become numbers, in the order in which they first appear, so that nothing can be worked back."""
    jobs, columns = history.jobs, ["user", "account", "name"]
    if history.source == "pods":
        columns += ["job", "queue"]  # They are often named after people.
    elif any(notice.code == "columns_assumed" for notice in history.notices):
        columns += ["queue", "qos"]  # One of them may really be the users.
    hidden = {}
    for column in columns:
        places, names = pd.factorize(jobs[column])
        numbered = pd.Categorical([name and f"{column}-{number}" for number, name in enumerate(names, 1)])
        hidden[column] = pd.Series(numbered.take(places)).astype(str if column == "job" else "category")
    return jobs.assign(**hidden)
