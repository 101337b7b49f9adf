"""A job history from a file: which format it has, and tables."""

import re
from collections.abc import Iterator
from itertools import chain

import msgspec

from gpucast_data.io.formatting import first_few
from gpucast_data.io.json_text import parse_json_sequence
from gpucast_data.io.record_batches import OPENS_JSON, Batch, DelimitedLog, JsonLog, whole_text
from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.exports import SACCT, how_to_export
from gpucast_data.readers.cluster.history import JobHistory
from gpucast_data.readers.cluster.job_columns import LIMIT_UNITS_S, roles_of, squeezed
from gpucast_data.readers.cluster.job_rows import JobCells, history_of
from gpucast_data.readers.cluster.pods import pod_cells
from gpucast_data.readers.cluster.sacct import sacct_cells, without_steps
from gpucast_data.readers.cluster.sacct_json import sacct_json_cells
from gpucast_data.schema.errors import InputError

_ALIGNED_SACCT = re.compile(r"^.*JobID.*\n-{4,} -", re.MULTILINE)
_NEEDED = {
    "submit or start": {"submit", "start"},
    "end, or a duration": {"end", "elapsed"},
    "gpus, or sacct's AllocTRES": {"gpus", "nodes", "alloc_tres", "alloc_gres", "req_tres", "req_gres"},
}


class _JobList(msgspec.Struct):
    """Jobs stay text until each is read, as most of their bytes are not needed."""

    jobs: list[msgspec.Raw] = []
    items: list[msgspec.Raw] = []
    kind: object = None


def read_history(
    blocks: Iterator[str],
    *,
    sacct_format: str | None = None,
    timezone: str | None = None,
    gpus_per_node: int | None = None,
) -> JobHistory:
    """Its GPUs are named as the file names them."""
    first = next(blocks, "")
    if not first.strip():
        raise InputError("jobs", f"The job history is empty. {how_to_export('jobs')}", "unreadable_file")
    if _ALIGNED_SACCT.search(first[:2000]):
        message = f"Without -P, sacct cuts its cells short. Export the jobs with:\n  {SACCT}"
        raise InputError("jobs", message, "unreadable_file")
    cells: JobCells | None
    if OPENS_JSON.match(first):
        cells = _json_cells(whole_text(chain([first], blocks), "jobs", f"Export it as text with:\n  {SACCT}"))
    elif not (cells := sacct_cells(first, blocks, sacct_format)):
        bad = BadRows("job history")
        cells = _table_cells(DelimitedLog(first, blocks, bad.add), bad)
    for wanted, roles in _NEEDED.items() if cells.roles is not None else ():
        if not roles & set(cells.roles or ()):
            found = first_few((cells.roles or {}).values()) or "none that is known"
            message = f"The job history needs a column {wanted}. It has {found}. {how_to_export('jobs')}"
            raise InputError("jobs", message, "missing_field")
    return history_of(cells, timezone, gpus_per_node)


def _json_cells(text: str) -> JobCells:
    try:
        lists = msgspec.json.Decoder(_JobList).decode_lines(text)
    except (msgspec.DecodeError, RecursionError):
        lists = []
        list(parse_json_sequence(text, "jobs"))  # Says where the fault is, if it is not JSON.
    if (jobs := [job for one in lists for job in one.jobs]) and b'"submission"' in bytes(jobs[0]) + bytes(
        jobs[-1]
    ):
        return sacct_json_cells(jobs)
    if pods := [pod for one in lists for pod in one.items]:
        return pod_cells(pods)
    if [one.kind for one in lists] == ["Pod"]:
        return pod_cells([msgspec.Raw(text)])
    return _table_cells(JsonLog(text, iter(())), BadRows("job history", "job"))


def _table_cells(log: DelimitedLog | JsonLog, bad: BadRows) -> JobCells:
    roles = roles_of(log.head.cells)
    batches = (
        Batch(rows, {role: cells[name] for role, name in roles.items()})
        for rows, cells in chain([log.head], log.later(list(roles.values())))
    )
    cells = JobCells(
        source="table",
        roles=roles,
        batches=batches,
        bad=bad,
        limit_unit_s=LIMIT_UNITS_S.get(squeezed(roles.get("limit", ""))),
        separator=log.separator,
    )
    if "alloc_tres" in roles:  # sacct's output, saved again from a spreadsheet.
        cells.source, cells.batches = "sacct", without_steps(batches, cells.notices)
    return cells
