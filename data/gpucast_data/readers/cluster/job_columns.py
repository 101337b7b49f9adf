"""What the columns of a job history are called, by sacct and in tables, and the values in their cells."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpucast_data.io.cells import AmbiguousNumberError, ColumnStyle, proven_marks

Floats = NDArray[np.float64]
_Value = TypeVar("_Value")

# In lower case with no punctuation, the best name first.
_NAMES = {
    "job": "job jobid jobidraw id jobnumber",
    "user": "user username userid owner uid",
    "account": "account project team namespace virtualcluster group",
    "queue": "queue partition queuename",
    "qos": "qos",
    "name": "jobname name",
    "node_list": "nodelist hosts node host",
    "state": "state status jobstate newstatus",
    "submit": "submit submits submittime submitted submittedat submissiontime created createdat",
    "eligible": "eligible eligibles eligibletime",
    "start": "start starts starttime started startedat",
    "end": "end ends endtime ended endedat finish finished finishedat finishtime",
    "wait": "waits waittime wait",
    "elapsed": "elapsedraw runtimes durations elapseds elapsed runtime duration",
    "limit": "limits timelimitraw limitseconds timelimits limitmin limith timelimit limit walltime",
    "gpus": "gpus gpucount gpunum numgpus numgpu ngpus",
    "nodes": "nnodes nodes allocnodes nodecount nodenum numnodes reqnodes",
    "gpu": "gpu gputype gpumodel gpuname",
    "alloc_tres": "alloctres tres",
    "alloc_gres": "allocgres",
    "req_tres": "reqtres",
    "req_gres": "reqgres gres",
    "priority": "priority",
}
LIMIT_UNITS_S = {
    "limits": 1,
    "limitseconds": 1,
    "timelimits": 1,
    "timelimitraw": 60,
    "limitmin": 60,
    "limith": 3600,
}
NO_VALUE = (
    "unknown", "none", "n/a", "na", "nan", "nat", "null", "-", "unlimited", "infinite", "inf",
    "partition_limit", "invalid", "none assigned", "(null)",
)  # fmt: skip
_STATE_WORDS = {
    "completed": "completed cd complete pass passed success succeeded successful done finished ok",
    "failed": "failed f fail failure error",
    "timeout": "timeout to timed timedout deadline dl deadlineexceeded",
    "cancelled": "cancelled ca canceled killed revoked rv aborted",
    "out_of_memory": "out oom oomkilled",
    "node_fail": "node nf boot bf nodefail",
    "preempted": "preempted pr evicted",
    "requeued": "requeued rq requeue",
    "running": "running r suspended s completing cg configuring cf",
    "pending": "pending pd queued waiting held",
    "unknown": "resizing rs unknown",
}
_STATES = {word: state for state, words in _STATE_WORDS.items() for word in words.split()}
_DURATION = re.compile(r"(?:(\d{1,5})(?:-| days?,? ))?(\d{1,6}):(\d\d)(?::(\d\d))?(?:\.\d+)?", re.ASCII)


def squeezed(heading: str) -> str:
    """sacct's ``JobName%30`` has a width."""
    return re.sub(r"%-?\d+$|[\W_]", "", heading.lower())


def roles_of(headings: Iterable[str]) -> dict[str, str]:
    """The heading that holds each thing that a history can have."""
    written = {squeezed(heading): heading for heading in headings}
    found = {role: next(filter(written.__contains__, names.split()), None) for role, names in _NAMES.items()}
    return {role: written[name] for role, name in found.items() if name}


def state_of(text: str) -> str | None:
    """By its first word, as in ``CANCELLED by 1001`` and ``OUT_OF_MEMORY``."""
    word = re.match(r"[a-z]*", text.lower())
    return _STATES.get(word[0]) if word else None


def duration_s(text: str) -> float:
    """Slurm's ``[days-]hours:minutes:seconds`` or ``minutes:seconds``. NaN for anything else."""
    if not (found := _DURATION.fullmatch(text)):
        return np.nan
    days, first, second, third = (int(part or 0) for part in found.groups())
    if found[1] is None and found[4] is None:
        return 60 * first + second
    return 86_400 * days + 3600 * first + 60 * second + third


def without_blanks(cells: pa.Array) -> pa.Array:
    """Words such as ``Unknown`` become null."""
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(NO_VALUE)), None, cells)


def each_distinct(cells: pa.Array, read: Callable[[str], _Value]) -> tuple[list[_Value], NDArray[np.int32]]:
    """What ``read`` gives for each distinct cell, and each row's place among those."""
    coded = cells.fill_null("").dictionary_encode()
    return [read(text) for text in coded.dictionary.to_pylist()], coded.indices.to_numpy()


def categories(cells: pa.Array, read: Callable[[str], str] = str) -> "pd.Categorical[str]":
    names, places = each_distinct(cells, read)
    return pd.Categorical(names).take(places)


def numbers(cells: pa.Array, separator: str) -> Floats:
    """Seconds, for a cell that is written as a duration. NaN for one that is neither."""
    pattern = r"^\d{1,19}$" if separator == ";" else r"^\d{1,19}(\.\d+)?$"
    is_plain = pc.match_substring_regex(cells, pattern).fill_null(True)
    values: Floats = np.array(pc.if_else(is_plain, cells, None).cast(pa.float64()))
    others = cells.filter(pc.invert(is_plain))
    marks = proven_marks(others.unique().to_pylist())
    style = ColumnStyle(separator, marks, marks, holds_integers=True)

    def number(text: str) -> float:
        try:
            value = duration_s(text) if ":" in text else style.value(text)
        except AmbiguousNumberError:
            return np.nan
        return value if type(value) in (int, float) and isinstance(value, int | float) else np.nan

    found, places = each_distinct(others, number)
    values[~np.array(is_plain)] = np.array(found, float)[places]
    return np.where(np.isfinite(values), values, np.nan)
