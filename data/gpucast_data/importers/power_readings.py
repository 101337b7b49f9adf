"""Only the measurements that have a reading of power. Most public tables have none, and are not read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from gpucast_data.importers import aiconfigurator
from gpucast_data.importers.datasets import PUBLIC_SOURCES, Dataset, find_datasets, read_table
from gpucast_data.importers.source import first_csv_files, gpu_names
from gpucast_data.kernels import KERNELS


def tables_with_power(paths: Sequence[Path]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each table's op and rows. A public table counts once, though a store holds it too."""
    seen = set()
    for dataset in find_datasets(paths):
        for op, frame in _frames(dataset):
            rows = frame[frame["power_w"].notna()]
            for key, table in rows.groupby(["source", "source_file"], observed=True, dropna=False):
                if key not in seen:
                    yield op, table
                if key[0] in PUBLIC_SOURCES:
                    seen.add(key)


def _frames(dataset: Dataset) -> Iterator[tuple[str, pd.DataFrame]]:
    source = aiconfigurator.SOURCE
    if dataset.name == source.name:
        for path, op in source.tables(dataset.root).items():
            if "power" in pq.read_schema(path).names:
                yield op, read_table(source, dataset.root, path, op)
    elif dataset.name not in PUBLIC_SOURCES:
        yield from ((op, frame) for op in KERNELS for frame in dataset.frames(op))


def load_steady_serving(paths: Sequence[Path]) -> pd.DataFrame | None:
    """ML.ENERGY's chat runs of dense models, where a step's work follows from the batch alone."""
    for path in first_csv_files(paths, "mlenergy", "v3.csv"):
        table = pd.read_csv(path)
        table = table[(table["architecture"] == "Dense Transformer") & (table["task"] == "lm-arena-chat")]
        return table.assign(gpu=gpu_names(table["gpu"]))
    return None
