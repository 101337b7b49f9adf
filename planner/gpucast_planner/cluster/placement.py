"""Which nodes each run was on."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpucast_data.readers.cluster.gpu_types import short_host
from gpucast_data.readers.cluster.history import JobHistory
from gpucast_data.readers.cluster.hostlists import expand_hosts


def placements(history: JobHistory, hosts: Sequence[str]) -> pd.DataFrame:
    """A row for each run on each of ``hosts``: ``row`` of the jobs, ``host`` as a place, ``start_s``,
    ``until_s`` and ``gpus``. Slurm does not record how a job's GPUs were spread, so they are taken as
    even."""
    jobs, places = history.jobs, {host: at for at, host in enumerate(hosts)}
    lists = [expand_hosts(text) for text in jobs.node_list.cat.categories]
    found = [[at for name in names if (at := places.get(short_host(name))) is not None] for names in lists]
    counts = np.array([len(own) for own in found])
    rows = np.flatnonzero((jobs.gpus > 0) & jobs.start_s.notna())
    codes = jobs.node_list.cat.codes.to_numpy()[rows]
    repeats = counts[codes]
    rows, codes = np.repeat(rows, repeats), np.repeat(codes, repeats)
    within = np.arange(len(rows)) - np.repeat(repeats.cumsum() - repeats, repeats)
    flat = np.array([at for own in found for at in own], int)
    return pd.DataFrame(
        {
            "row": rows,
            "host": flat[(counts.cumsum() - counts)[codes] + within],
            "start_s": jobs.start_s.to_numpy()[rows],
            "until_s": jobs.end_s.fillna(history.now_s + 1).to_numpy()[rows],
            "gpus": (jobs.gpus * jobs.gpu_share).to_numpy()[rows]
            / np.array([len(it) for it in lists])[codes],
        }
    )
