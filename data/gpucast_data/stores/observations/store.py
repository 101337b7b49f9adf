"""Write observations once each, and read them back as runs."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from sqlalchemy import select

from gpucast_data.io.periods import DAY_S
from gpucast_data.kernels import KERNELS
from gpucast_data.stores.observations.database import Database
from gpucast_data.stores.observations.drift import tally
from gpucast_data.stores.observations.observation import Observation
from gpucast_data.stores.observations.tables import OBSERVATIONS
from gpucast_data.stores.runs import Run

MOST_REPEATS = 25
MOST_QUERIES = 200_000

Outcome = Literal["stored", "duplicate", "id_taken"]


def add(database: Database, observations: Sequence[Observation]) -> list[Outcome]:
    """Store those whose id is new, all or none. ``id_taken`` means that the id stands for something else."""
    now = time.time()
    first = {one.id: one for one in reversed(observations)}
    rows = [
        {name: getattr(one, name) for name in ("id", "digest", "held_out", "model_version", "backend")}
        | {
            name: json.dumps(getattr(one, name), sort_keys=True)
            for name in ("query", "measured", "predicted")
        }
        | {"received_unix_s": now}
        # Writers that lock ids in the same order cannot deadlock.
        for _, one in sorted(first.items())
    ]
    if not rows:
        return []
    columns = OBSERVATIONS.c
    insert = database.insert(OBSERVATIONS).on_conflict_do_nothing(index_elements=["id"]).returning(columns.id)
    with database.transaction(writes=True) as connection:
        new = set(connection.scalars(insert, rows))
        digests = {name: first[name].digest for name in new}
        if old := first.keys() - new:
            held = connection.execute(select(columns.id, columns.digest).where(columns.id.in_(old)))
            digests |= {row.id: row.digest for row in held}
        tally(database, connection, (first[name] for name in sorted(new)), now)
    outcomes: list[Outcome] = []
    for one in observations:
        same = one.digest == digests[one.id]
        outcomes.append("stored" if one.id in new else "duplicate" if same else "id_taken")
        new.discard(one.id)
    return outcomes


def read_runs(
    database: Database, *, held_out: bool, days: float | None = None, as_asked: bool = False
) -> list[Run]:
    """One side of the split, newest first: each query once, with the median of its latest readings.

    Unless ``as_asked``, a kernel that named no library gets the one that its answer described.
    """
    columns = OBSERVATIONS.c
    query = select(columns.id, columns.query, columns.backend, columns.measured)
    query = query.where(columns.held_out == held_out).order_by(columns.number.desc())
    if days is not None:
        query = query.where(columns.received_unix_s >= time.time() - days * DAY_S)
    repeats: dict[str, list[tuple[str, str | None, str]]] = defaultdict(list)
    with database.transaction() as connection:
        for name, text, backend, measured in connection.execute(query.execution_options(yield_per=100)):
            if text not in repeats and len(repeats) == MOST_QUERIES:
                break
            if len(repeats[text]) < MOST_REPEATS:
                repeats[text].append((name, backend, measured))
    return [_run(text, rows, as_asked) for text, rows in repeats.items()]


def _run(text: str, rows: Sequence[tuple[str, str | None, str]], as_asked: bool) -> Run:
    query, (name, backend, _) = json.loads(text), rows[0]
    if query["op"] in KERNELS and not as_asked:
        query.setdefault("backend", backend)
    values = defaultdict(list)
    for *_, measured in rows:
        for reading, value in json.loads(measured).items():
            values[reading].append(value)
    readings = {reading: statistics.median_low(repeated) for reading, repeated in values.items()}
    return Run(query, readings, f"Observation {name}")
