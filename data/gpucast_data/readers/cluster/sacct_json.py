"""``sacct --json``, from Slurm 21.08 on. In later releases a number may be an object, and a state a list."""

from collections.abc import Sequence

import msgspec

from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.job_rows import JobCells, records_batch

# Slurm's NO_VAL, and above it INFINITE.
_NO_VALUE = 0xFFFFFFFE


class _SetNumber(msgspec.Struct):
    set: bool = True
    infinite: bool = False
    number: float = 0


_Number = float | _SetNumber | None


class _Times(msgspec.Struct):
    submission: _Number
    eligible: _Number = None
    start: _Number = None
    end: _Number = None
    elapsed: _Number = None
    limit: _Number = None


class _Tres(msgspec.Struct):
    type: str = ""
    name: str | None = None
    count: _Number = None


class _TresLists(msgspec.Struct):
    allocated: list[_Tres] = []
    requested: list[_Tres] = []


class _Member(msgspec.Struct):
    """Of an array or a heterogeneous job."""

    job_id: _Number = None
    task_id: _Number = None
    job_offset: _Number = None


class _JobState(msgspec.Struct):
    current: str | list[str] = ""


class _SacctJob(msgspec.Struct):
    job_id: int
    time: _Times
    state: _JobState = msgspec.field(default_factory=_JobState)
    tres: _TresLists = msgspec.field(default_factory=_TresLists)
    array: _Member = msgspec.field(default_factory=_Member)
    het: _Member = msgspec.field(default_factory=_Member)
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    name: str | None = None
    nodes: str | None = None
    priority: _Number = None


def sacct_json_cells(jobs: Sequence[msgspec.Raw]) -> JobCells:
    bad, decoder, records = BadRows("job history", "job"), msgspec.json.Decoder(_SacctJob), []
    for number, text in enumerate(jobs, 1):
        try:
            records.append((number, _record(decoder.decode(text))))
        except msgspec.DecodeError:
            bad.add([number], "fields that are not sacct's")
    return JobCells(source="sacct", batches=[records_batch(records)], bad=bad, limit_unit_s=60)


def _record(job: _SacctJob) -> dict[str, object]:
    state = job.state.current
    return {
        "job": _job_id(job),
        "user": job.user,
        "account": job.account,
        "queue": job.partition,
        "qos": job.qos,
        "name": job.name,
        "node_list": job.nodes,
        "state": state if isinstance(state, str) else "REQUEUED" if "REQUEUED" in state else " ".join(state),
        "submit": _number(job.time.submission) or None,
        "eligible": _number(job.time.eligible) or None,
        "start": _number(job.time.start) or None,
        "end": _number(job.time.end) or None,
        "elapsed": _number(job.time.elapsed),
        "limit": _number(job.time.limit),
        "priority": _number(job.priority),
        "alloc_tres": _tres_text(job.tres.allocated),
        "req_tres": _tres_text(job.tres.requested),
    }


def _job_id(job: _SacctJob) -> str:
    """As ``sacct -P`` writes it."""
    for mark, leader, place in (
        ("_", job.array.job_id, job.array.task_id),
        ("+", job.het.job_id, job.het.job_offset),
    ):
        if _number(leader) and _number(place) is not None:
            return f"{_number(leader)}{mark}{_number(place)}"
    return str(job.job_id)


def _number(value: _Number) -> int | None:
    if isinstance(value, _SetNumber):
        value = value.number if value.set and not value.infinite else None
    return int(value) if value is not None and 0 <= value < _NO_VALUE else None


def _tres_text(entries: list[_Tres]) -> str:
    return ",".join(f"{it.type}{f'/{it.name}' if it.name else ''}={_number(it.count) or 0}" for it in entries)
