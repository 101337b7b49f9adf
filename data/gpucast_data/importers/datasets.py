"""Find the measurements that a list of paths holds, and load them one op at a time."""

import functools
import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gpucast_data.importers import aiconfigurator, aiter, kernel_labs, neusight, pipeweave, xla_tables
from gpucast_data.importers.source import Source, plain_bytes
from gpucast_data.importers.whole_jobs import whole_job_files
from gpucast_data.io import home
from gpucast_data.io.text_files import plain_name
from gpucast_data.readers.measurements import USER_SOURCE, read_user_file
from gpucast_data.schema.errors import InputError
from gpucast_data.stores import measurements, parquet_store
from gpucast_data.stores.compiler_labels import LABEL_FILES

SOURCES = (
    aiconfigurator.SOURCE,
    aiter.SOURCE,
    neusight.SOURCE,
    pipeweave.SOURCE,
    xla_tables.SOURCE,
    *kernel_labs.SOURCES,
)
PUBLIC_SOURCES = {source.name for source in SOURCES}
# What is learned from XLA's tables: the cases that no other lab measured.
_LEARNED_FROM_XLA = {"gemm": ("mi355x",), "collective": ("gb200", "gb300")}


@dataclass(frozen=True)
class Dataset:
    """Files under ``root`` that belong together. ``frames`` reads those that measure one op."""

    name: str
    root: Path
    files: Sequence[Path]
    frames: Callable[[str], Sequence[pd.DataFrame]] = lambda op: []


def _relative(path: Path, root: Path) -> str:
    return plain_name(path).relative_to(root).as_posix()


def read_table(source: Source, root: Path, path: Path, op: str) -> pd.DataFrame:
    provenance = {"source": source.name, "source_file": _relative(path, root)}
    try:
        return measurements.conform(op, {**source.read(path), **provenance})
    except (OSError, EOFError, KeyError, ValueError, zlib.error) as error:
        raise InputError(
            "data",
            f"{path} cannot be read as a table of {source.name} ({type(error).__name__}: {error}). "
            "`gpucast data fetch` gets the version that gpucast knows.",
            "unreadable_file",
        ) from error


def _source_frames(source: Source, root: Path, tables: dict[Path, str], op: str) -> list[pd.DataFrame]:
    return [read_table(source, root, path, op) for path, held in tables.items() if held == op]


def _in_folder(folder: Path) -> Iterator[Dataset]:
    for source in SOURCES:
        for root in (folder, folder / source.name):
            if tables := source.tables(root):
                frames = functools.partial(_source_frames, source, root, tables)
                yield Dataset(source.name, root, list(tables), frames)
    for name, files in whole_job_files(folder).items():
        yield Dataset(name, files[0].parent, files)
    if labels := sorted(folder.glob(LABEL_FILES)):
        yield Dataset("compiler_labels", folder, labels)
    # What a workload's own `fit` reads, for one that has no importer here.
    for file in sorted(folder.glob("*.runs.csv")):
        yield Dataset(file.stem, folder, [file])
    if parts := parquet_store.parts(folder):
        yield Dataset("store", folder, list(parts), lambda op: [parquet_store.read(folder, op)])


def _in_file(path: Path) -> Dataset:
    def frames(op: str) -> list[pd.DataFrame]:
        by_op = _user_frames(path, hashlib.sha256(path.read_bytes()).digest())
        return [by_op[op]] if op in by_op else []

    return Dataset(USER_SOURCE, path.parent, [path], frames)


@functools.lru_cache(maxsize=4)
def _user_frames(path: Path, content_digest: bytes) -> dict[str, pd.DataFrame]:
    """Callers ask for one op after another. The digest keeps an edited file from being served stale."""
    return read_user_file(path).frames


def find_datasets(paths: Sequence[Path]) -> list[Dataset]:
    """What ``paths`` hold, in their order. What two paths both lead to counts once."""
    found: dict[tuple[str, Path], Dataset] = {}
    for path in paths:
        if not path.exists():
            raise InputError("data", f"{path} does not exist.", "unreadable_file")
        datasets = list(_in_folder(path)) if path.is_dir() else [_in_file(path)]
        if not datasets:
            raise InputError(
                "data",
                f"{path} holds no measurements. Give a folder that `gpucast data fetch` filled, "
                "a store that `gpucast data import` wrote, or a CSV or Parquet file.",
            )
        for dataset in datasets:
            found.setdefault((dataset.name, dataset.files[0].resolve()), dataset)
    return list(found.values())


def load_measurements(paths: Sequence[Path], op: str) -> pd.DataFrame:
    """Every measurement of ``op`` under ``paths``, in a fixed order. The frame may be empty.

    A path is a folder of sources, one source's folder, a store, or a user's CSV or Parquet file.
    """
    return _joined(find_datasets(paths), op)


def _joined(datasets: Sequence[Dataset], op: str) -> pd.DataFrame:
    frames = []
    seen: set[tuple[str, str]] = set()
    for dataset in datasets:
        for frame in dataset.frames(op):
            frames.append(_without_seen_tables(frame, seen))
    return measurements.concat(op, frames)


def is_for_checking(op: str, frame: pd.DataFrame) -> "pd.Series[bool]":
    """The public rows that no kernel model learns from, so that they show its error in another lab."""
    from_xla = frame["source"] == xla_tables.SOURCE.name
    from_labs = frame["source"].isin([source.name for source in kernel_labs.SOURCES])
    return from_labs | (from_xla & ~frame["gpu"].isin(_LEARNED_FROM_XLA.get(op, ())))


def checking_measurements(paths: Sequence[Path], op: str) -> pd.DataFrame:
    """Those rows alone, without reading the other sources."""
    names = {source.name for source in (xla_tables.SOURCE, *kernel_labs.SOURCES)}
    frame = _joined([found for found in find_datasets(paths) if found.name in names], op)
    return frame[is_for_checking(op, frame)]


def _without_seen_tables(frame: pd.DataFrame, seen: set[tuple[str, str]]) -> pd.DataFrame:
    """A public table counts once, though a second copy of its source, or a store, holds it too."""
    tables = frame[["source", "source_file"]].drop_duplicates().itertuples(index=False, name=None)
    public = {(name, file) for name, file in tables if name in PUBLIC_SOURCES}
    for name, file in public & seen:
        frame = frame[(frame["source"] != name) | (frame["source_file"] != file)]
    seen |= public
    return frame


def data_digests(paths: Sequence[Path]) -> dict[str, str]:
    """A SHA-256 for each source. It is the same wherever the files lie, and gzipped or not."""
    listings: dict[str, set[str]] = {}
    for dataset in find_datasets(paths):
        listings.setdefault(dataset.name, set()).update(
            f"{hashlib.sha256(plain_bytes(path)).hexdigest()} {_relative(path, dataset.root)}\n"
            for path in dataset.files
        )
    return {
        name: hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()
        for name, lines in sorted(listings.items())
    }


def default_data_paths() -> list[Path]:
    """The fetch folder and the user's store, each only if it holds something."""
    return [folder for folder in (home.datasets_folder(), home.store_folder()) if any(_in_folder(folder))]
