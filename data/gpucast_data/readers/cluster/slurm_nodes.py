"""Slurm's nodes, from ``scontrol show nodes`` and ``sinfo``, as text or as JSON."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.gres import gpus_by_type
from gpucast_data.readers.cluster.hostlists import MAX_HOSTS, expand_hosts
from gpucast_data.readers.cluster.inventory import Inventory, Node
from gpucast_data.readers.cluster.job_columns import duration_s, squeezed
from gpucast_data.readers.cluster.node_labels import objects, part
from gpucast_data.schema.errors import InputError

# A star is on the state of a node that does not respond. One that is powered down starts when it is needed.
_DOWN = re.compile(r"(?<![a-z_])(?:down|dr(?:ain|ng)|fail|maint|inval|unk|error|not_respond|no_respond)|[*$]")
_STATE = re.compile(
    r"(?:idle|mix|alloc|comp|down|dr(?:ain|ng)|fail|maint|inval|unk|resv|reserved|plnd|planned|"
    r"futr|future|pow|"
    r"reboot|boot|block)[a-z_+]*[*~#!%$@^-]*"
)
_SETTING = re.compile(r"(?:^|\s)(\w+)=(\S*)")
_REASON = re.compile(r"\bReason=(.*?)(?: \[[^\]\s]*@[^\]]*\]|$)", re.MULTILINE)
_HEADINGS = {
    **dict.fromkeys(("nodelist", "hostnames"), "hosts"),
    **dict.fromkeys(("availfeatures", "activefeatures"), "features"),
    **{"gres": "gres", "gresused": "used", "state": "state", "partition": "queues", "reason": "reason"},
    "timelimit": "limit",
}


class SlurmRow(NamedTuple):
    hosts: str
    gres: str = ""
    used: str | None = None
    state: str = ""
    queues: str = ""
    reason: str = ""
    features: str = ""
    limit: str = ""


def slurm_inventory(rows: Iterable[SlurmRow], bad: BadRows) -> Inventory:
    """sinfo lists a node once for each of its partitions."""
    nodes: dict[tuple[str, str], Node] = {}
    limits_s: dict[str, float] = {}
    listed = 0
    for row in rows:
        state, queues = row.state.lower(), tuple(filter(None, row.queues.replace("*", "").split(",")))
        limits_s |= {queue: limit_s for queue in queues if (limit_s := duration_s(row.limit)) > 0}
        counts = {} if state.startswith("fut") else gpus_by_type(row.gres)
        used = gpus_by_type(row.used or "")
        for gpu, count in filter(lambda item: item[1], counts.items()):
            hosts, is_down = expand_hosts(row.hosts), bool(_DOWN.search(state))
            if (listed := listed + len(hosts)) > 10 * MAX_HOSTS:
                raise InputError("nodes", f"The node list has over {10 * MAX_HOSTS:,} entries.", "too_large")
            reason = "" if row.reason.lower() in ("none", "(null)") else row.reason
            allocated = sum(used.values()) if len(counts) == 1 else used.get(gpu, 0)
            node = Node(
                name="",
                gpu=gpu,
                gpus=count,
                down_gpus=count * is_down,
                reason=": ".join(filter(None, (state, reason))) * is_down,
                allocated_gpus=None if row.used is None else allocated,
                features=row.features,
            )
            for host in hosts:
                earlier = nodes.get((host, gpu), node).queues
                nodes[host, gpu] = replace(node, name=host, queues=tuple(dict.fromkeys(earlier + queues)))
    return Inventory(tuple(nodes.values()), tuple(bad.notices()), limits_s)


def scontrol_rows(text: str) -> Iterator[SlurmRow]:
    for record in re.split(r"(?m)^[ \t]*(?=NodeName=)", text)[1:]:
        # The first of a name counts, as a reason or a comment can hold anything.
        settings = dict(reversed(_SETTING.findall(record)))
        is_tracked = "gres/gpu" in settings.get("CfgTRES", "")
        yield SlurmRow(
            hosts=settings.get("NodeName", ""),
            gres=settings.get("Gres") or settings.get("CfgTRES", ""),
            used=settings.get("GresUsed", settings.get("AllocTRES") if is_tracked else None),
            state=settings.get("State", ""),
            queues=settings.get("Partitions", ""),
            reason=found[1].strip() if (found := _REASON.search(record)) else "",
            features=settings.get("AvailableFeatures", ""),
        )


def json_rows(document: Mapping[str, Any]) -> Iterator[SlurmRow]:
    """From 23.02, sinfo groups its nodes under ``sinfo``."""

    def joined(*values: object) -> str:
        return ",".join(
            str(it) for value in values for it in (value if isinstance(value, list) else [value]) if it
        )

    for node in objects(document.get("nodes")):
        yield SlurmRow(
            hosts=joined(node.get("name")),
            gres=joined(node.get("gres")),
            used=joined(node.get("gres_used")),
            state=joined(node.get("state"), node.get("state_flags")).replace(",", "+"),
            queues=joined(node.get("partitions")),
            reason=joined(node.get("reason")),
            features=joined(node.get("features")),
        )
    for group in objects(document.get("sinfo")):
        yield SlurmRow(
            hosts=joined(part(group, "nodes").get("nodes")),
            gres=joined(part(group, "gres").get("total")),
            state=joined(part(group, "node").get("state")).replace(",", "+"),
            queues=joined(part(group, "partition").get("name")),
            reason=joined(part(group, "reason").get("description")),
            features=joined(part(group, "features").get("total")),
        )


def sinfo_rows(text: str, bad: BadRows) -> Iterator[SlurmRow]:
    """In any order of columns, separated by bars, semicolons or spaces."""
    separator = "|" if "|" in text else ";" if text.count(";") >= text.strip().count("\n") + 1 else None
    lines = [
        (number, [cell.strip() for cell in line.split(separator)])
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.startswith("#")
    ]
    header = next((cells for _, cells in lines if "hosts" in _fields(cells)), None)
    if header:
        fields, lines = _fields(header), lines[[cells for _, cells in lines].index(header) :]
    else:
        fields = _guessed_fields([cells for _, cells in lines if "gpu" in "".join(cells)])
    for number, cells in lines if "hosts" in fields else ():
        if "reason" in fields:  # It is the one cell that can hold a separator.
            start = fields.index("reason")
            end = start + 1 + max(len(cells) - len(fields), 0)
            cells[start:end] = [(separator or " ").join(cells[start:end])]
        if len(cells) < len(fields) or (header and len(cells) > len(fields)):
            bad.add([number], "too many or too few cells")
        elif _fields(cells) != fields:
            yield SlurmRow(**{field: cell for field, cell in zip(fields, cells, strict=False) if field})


def _fields(header: Sequence[str]) -> list[str]:
    return [_HEADINGS.get(squeezed(cell), "") for cell in header]


def _guessed_fields(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = list(zip(*rows, strict=False))
    fields = [""] * len(columns)

    def unnamed(pattern: str | re.Pattern[str]) -> list[int]:
        return [
            at
            for at, it in enumerate(columns)
            if not fields[at] and all(re.fullmatch(pattern, c) for c in it)
        ]

    gres = [at for at, cells in enumerate(columns) if any(re.search(r"\bgpu:", cell) for cell in cells)]
    for at, name in zip(gres, ("gres", "used"), strict=False):
        fields[at] = name
    for pattern, name in ((_STATE, "state"), (r"infinite|[\d-]+:[\d:]+", "limit")):
        for at in unnamed(pattern)[:1]:
            fields[at] = name
    if hosts := unnamed(r"(?=.*\d)[A-Za-z][\w.,\[\]-]*"):
        fields[max(hosts, key=lambda at: len({*expand_hosts(",".join(set(columns[at])))}))] = "hosts"
    for at in unnamed(r"(?!(?:up|none)$)[A-Za-z][\w.-]*\*?")[:1]:
        fields[at] = "queues"
    return fields
