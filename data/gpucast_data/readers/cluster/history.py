"""A job history, whichever file it came from."""

from dataclasses import dataclass

import pandas as pd

from gpucast_data.schema.notices import Notice

STATES = (
    "completed", "failed", "timeout", "cancelled", "out_of_memory", "node_fail", "preempted", "requeued",
    "running", "pending", "unknown",
)  # fmt: skip


@dataclass(frozen=True)
class JobHistory:
    """``jobs`` has a row for each run of a job, in the order of submission. A requeued job has several.

    ==========================================  ==========================================================
    job, line                                   Its id as text, and where it stands in the file
    user, account, queue, qos, name, node_list  Categories, empty if unknown
    gpu                                         The catalogue's name, else the site's own word, else empty
    submit_s, eligible_s, start_s, end_s        Unix seconds. NaN if it has not started, or not ended
    gpus, nodes                                 The job's totals: what it asked for, if it never started
    gpu_share                                   Below 1 where several pods take turns on each GPU
    limit_s, priority                           NaN if there is none
    state                                       A category of ``STATES``
    ==========================================  ==========================================================
    """

    jobs: pd.DataFrame
    now_s: float
    """The latest time in the file."""
    source: str
    """``sacct``, ``table`` or ``pods``."""
    is_local: bool
    """Its dates had no zone and none was given, so they were read as UTC."""
    bad_rows: int
    notices: tuple[Notice, ...]
    bare_requests: pd.DataFrame
    """The rows left out of ``jobs`` for their start or end alone, without those. They can be forecast."""

    @property
    def has_waits(self) -> bool:
        """If not, each job's start stands for its submission, or the other way round."""
        return all(notice.code != "no_waits" for notice in self.notices)

    def gpu_runs(self) -> pd.DataFrame:
        """The jobs that held GPUs."""
        return self.jobs[(self.jobs.gpus > 0) & self.jobs.start_s.notna()]


def hit_limit(jobs: pd.DataFrame) -> "pd.Series[bool]":
    """The runs that their time limit ended. Some schedulers record these as failed or killed."""
    ran_out = jobs.end_s - jobs.start_s >= jobs.limit_s
    return (jobs.state == "timeout") | (ran_out & (jobs.state != "completed"))
