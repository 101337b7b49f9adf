"""A cluster's nodes from a file: which format it has, Kubernetes' nodes, and tables."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpucast_data.io.json_text import parse_json_sequence
from gpucast_data.io.record_batches import OPENS_JSON
from gpucast_data.io.tables import split_table
from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.exports import how_to_export
from gpucast_data.readers.cluster.inventory import Inventory, Node
from gpucast_data.readers.cluster.job_columns import squeezed
from gpucast_data.readers.cluster.node_labels import (
    WHOLE_GPU,
    described,
    gpu_amounts,
    objects,
    part,
    unfit_taints,
)
from gpucast_data.readers.cluster.slurm_nodes import (
    SlurmRow,
    json_rows,
    scontrol_rows,
    sinfo_rows,
    slurm_inventory,
)
from gpucast_data.schema.errors import InputError

_TABLE_HEADING = re.compile(r"(?i)\b(?:gpus|gpu[ _-]?count)\b")
_TOTAL = re.compile(r"(?i)(?:grand |sub-?)?(?:totals?|sum):?")
_TABLE_COLUMNS = {
    **dict.fromkeys(("node", "name", "host", "hostname", "nodelist"), "node"),
    **dict.fromkeys(("gpu", "gputype", "gpumodel"), "gpu"),
    **dict.fromkeys(("gpus", "gpucount"), "gpus"),
    **dict.fromkeys(("state", "status"), "state"),
    **dict.fromkeys(("queue", "partition"), "queue"),
}


def read_inventory(text: str) -> Inventory:
    """Its GPUs are named as the file names them."""
    bad = BadRows("node list")
    if OPENS_JSON.match(text):
        documents = [
            it for value in parse_json_sequence(text, "nodes") for it in objects(value) or objects([value])
        ]
        items = [item for it in documents for item in objects(it.get("items", [it])) if "metadata" in item]
        nodes = {(node.name, node.gpu): node for item in items for node in _kubernetes_nodes(item)}
        rows = (row for document in documents for row in json_rows(document))
        inventory = Inventory(tuple(nodes.values())) if nodes else slurm_inventory(rows, bad)
    elif "NodeName=" in text:
        inventory = slurm_inventory(scontrol_rows(text), bad)
    elif _TABLE_HEADING.search(text[:2000]) and "gpu:" not in text:
        inventory = slurm_inventory(_table_rows(text, bad), bad)
    else:
        inventory = slurm_inventory(sinfo_rows(text, bad), bad)
    if not inventory.nodes:
        causes = " ".join(["The node list shows no GPU.", *bad.notices()])
        raise InputError("nodes", f"{causes} {how_to_export('nodes')}", "unreadable_file")
    return inventory


def _kubernetes_nodes(node: Mapping[str, Any]) -> Iterator[Node]:
    labels, unfit = part(node, "metadata", "labels"), " ".join(unfit_taints(node).values())
    capacity, allocatable = (gpu_amounts(part(node, "status", key)) for key in ("capacity", "allocatable"))
    slices = [name for name, amount in (capacity | allocatable).items() if amount and name != WHOLE_GPU]
    for resource in (WHOLE_GPU, *slices):
        offered = allocatable.get(resource, 0) if part(node, "status", "allocatable") else None
        fields = described(labels, resource, offered)
        usable = fields["gpus"] or 0
        # A GPU that has failed is still labelled. So is one that was split into slices, and has not failed.
        labelled = 0 if slices and resource == WHOLE_GPU else described(labels, resource)["gpus"] or 0
        owned = max(usable, labelled, described(labels, resource, capacity.get(resource, 0))["gpus"] or 0)
        gpu = fields["gpu"] or ("" if resource == WHOLE_GPU else resource)
        if owned:
            yield Node(
                name=str(part(node, "metadata").get("name")),
                gpu=gpu if isinstance(gpu, str) else str(gpu["name"]),
                gpus=owned,
                down_gpus=owned if unfit else owned - usable,
                reason=unfit or "Its device plugin does not offer them." * (usable < owned),
                shared_by=fields["shared_by"],
                usd_per_gpu_hour=fields["usd_per_gpu_hour"],
            )


def _table_rows(text: str, bad: BadRows) -> Iterator[SlurmRow]:
    table = split_table(text)
    names = [_TABLE_COLUMNS.get(squeezed(column)) for column in table.columns]
    for record in table.records:
        row = dict(zip(names, record.cells, strict=False))
        count = re.fullmatch(r"(\d{1,5})(?:[.,]0+)?", row.get("gpus", ""), re.ASCII)
        if _TOTAL.fullmatch(row.get("node", "")):
            bad.add([record.number], "a total in the place of a node")
        elif len(record.cells) > len(names) or not count or not row.get("node"):
            bad.add([record.number], "no node or no whole number of gpus")
        else:
            gres = ":".join(filter(None, ("gpu", re.sub("[:,=()]", " ", row.get("gpu", "")), count[1])))
            yield SlurmRow(row["node"], gres, state=row.get("state", ""), queues=row.get("queue", ""))
