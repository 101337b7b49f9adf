"""What the importers of public sources share."""

import gzip
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from gpucast_data.gpus import resolve_gpu
from gpucast_data.io.text_files import plain_name

Columns = Mapping[str, Any]


@dataclass(frozen=True)
class Source:
    """A public data set in its upstream layout.

    ``tables`` maps each file under the source's folder to the op that it measures. ``read`` turns one of
    them into columns of the measurement schema.
    """

    name: str
    tables: Callable[[Path], dict[Path, str]]
    read: Callable[[Path], Columns]


def plain_bytes(path: Path) -> bytes:
    """A file's content without gzip."""
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def csv_files(root: Path, pattern: str) -> list[Path]:
    """The files that match ``pattern``, gzipped or not. A file that is there both ways counts once."""
    found = {plain_name(path): path for suffix in (".gz", "") for path in root.glob(pattern + suffix)}
    return [found[name] for name in sorted(found)]


def first_csv_files(paths: Sequence[Path], source: str, pattern: str) -> list[Path]:
    """From the first of ``paths`` that holds any, itself or in its ``source`` folder."""
    found = (csv_files(root, pattern) for path in paths for root in (path, path / source))
    return next(filter(None, found), [])


def gpu_name(spelling: str) -> str:
    """The catalogue's name for a GPU."""
    return resolve_gpu(spelling)[0].name


def gpu_names(spellings: pd.Series) -> pd.Series:
    """The catalogue's names for a column of GPUs."""
    return spellings.map({spelling: gpu_name(spelling) for spelling in spellings.unique()})


def runtimes(column: pd.Series) -> pd.Series:
    """Times as numbers, null where unreadable."""
    return pd.to_numeric(column, errors="coerce")


def tables_by_header(root: Path, expected: Mapping[str, tuple[str, str]]) -> dict[Path, str]:
    """``expected`` has the op and the start of the header for each file name, as others may use that name."""
    return {
        path: op
        for name, (op, header) in expected.items()
        for path in csv_files(root, name)
        if ",".join(pd.read_csv(path, nrows=0, encoding_errors="replace").columns).startswith(header)
    }
