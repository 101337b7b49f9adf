"""What an export says of each pool: its name, its command, and the load that one replica holds."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpucast_data.engines.profile import EngineProfile
from gpucast_planner.answers.plans import PlannedPool
from gpucast_planner.simulation.pools import Pool, replay

# LeaderWorkerSet adds indexes and a hash to a name, within Kubernetes' 63 characters.
_LONGEST_NAME = 40


@dataclass(frozen=True, kw_only=True)
class Servers:
    """The replicas of a pool, or of one phase of a split pool."""

    name: str
    group: str
    """The name that both phases of a split pool share."""
    pool: Pool
    row: PlannedPool
    least_replicas: int
    most_in_flight: float | None
    """The mean requests in one replica, running or waiting, where the SLO breaks. None if it never holds."""

    @property
    def engine(self) -> EngineProfile:
        return self.pool.option.deployment.profile

    @property
    def nodes(self) -> int:
        return self.pool.option.deployment.setup.nodes

    @property
    def words(self) -> list[str]:
        return shlex.split(self.row["command"] or "")


def servers_of(
    pools: Sequence[Pool], rows: Sequence[PlannedPool], growths: Sequence[float], least: Sequence[int]
) -> Iterator[Servers]:
    """``growths`` are those at which each pool breaks. ``rows`` and ``least`` have an entry for each part."""
    groups: list[str] = []
    parts = iter(zip(rows, least, strict=True))
    for pool, growth in zip(pools, growths, strict=True):
        group = label_text(f"{pool.workload.name.rpartition('/')[2][:22]}-{pool.option.gpu.name}")[:29]
        group = group.rstrip("-") if group[:1].isalpha() else f"m-{group}"[:29].rstrip("-")
        groups.append(group)
        group += f"-{groups.count(group)}" * (groups.count(group) > 1)
        for part, in_flight in zip(pool.parts, _in_flight(pool, growth), strict=True):
            row, replicas = next(parts)
            name = group if part.phase == "both" else f"{group}-{part.phase}"
            yield Servers(
                name=name, group=group, pool=part, row=row, least_replicas=replicas, most_in_flight=in_flight
            )


def label_text(text: str) -> str:
    """What Kubernetes takes as a name or a label, and a shell as one word."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:_LONGEST_NAME].strip("-")


def _in_flight(pool: Pool, growth: float) -> list[float | None]:
    """For each part, by Little's law. A split pool's request is in prefill until its first token."""
    if not growth:
        return [None] * len(pool.parts)
    replayed = replay(replace(pool, level=pool.level * growth), headroom=False)
    served = replayed.served
    done = np.isfinite(served.finish_s)
    arrived, first, ended = (
        it[done].sum() for it in (served.requests.arrival_s, served.first_token_s, served.finish_s)
    )
    spent_s = {"prefill": first - arrived, "decode": ended - first, "both": ended - arrived}
    return [float(spent_s[it.pool.phase] / it.duration_s / it.replicas) for it in replayed.parts]
