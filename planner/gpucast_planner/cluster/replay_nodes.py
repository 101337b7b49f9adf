"""The nodes that a history is replayed on: as they are, and with GPUs added or retired."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpucast_data.gpus import gpus_named, split_count
from gpucast_data.io.formatting import first_few
from gpucast_data.readers.cluster.inventory import Node, gpus_meant
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.workloads.cluster import USUAL_NODE, host_gpus
from gpucast_planner.cluster.forecast_options import WhatifOptions, listed

MAX_NODES = 20_000
_LARGEST_NODE_GPUS = 16
_COUNT_FIRST = re.compile(r"(\d{1,9}) +(?!gb)([a-z].*)", re.IGNORECASE)


@dataclass(frozen=True)
class ReplayNodes:
    nodes: Sequence[Node]
    added: int = 0
    """How many of the last nodes are new. These take any job."""
    reduced: Collection[str] = ()
    """The types that have lost nodes. Their jobs may go to any other type."""

    def __post_init__(self) -> None:
        _check_size(len(self.nodes), "nodes")

    def gpus_by_type(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for node in self.nodes:
            counts[node.gpu] += node.gpus
        return counts


def nodes_at_peak(jobs: pd.DataFrame, gpus_per_node: int | None) -> list[Node]:
    """For each type, the fewest nodes that hold the most GPUs that were ever in use at once."""
    nodes = []
    for gpu, own in jobs.groupby("gpu", observed=True):
        largest = math.ceil((own.gpus / own.nodes).max())
        each = gpus_per_node or (largest if largest <= _LARGEST_NODE_GPUS else USUAL_NODE)
        changes = np.concatenate([own.gpus, -own.gpus])
        order = np.lexsort((changes, np.concatenate([own.start_s, own.start_s + own.runtime_s])))
        count = math.ceil(max(np.cumsum(changes[order]).max(), own.gpus.max()) / each)
        _check_size(count, "jobs")
        nodes += [Node(name="", gpu=str(gpu), gpus=each)] * count
    return nodes


def changed(today: ReplayNodes, options: WhatifOptions) -> ReplayNodes:
    nodes, reduced, added = list(today.nodes), set(), []
    types = today.gpus_by_type()
    for count, name in map(_count_and_name, listed(options.retire)):
        # "V100s" is a GPU's name too, but not in a cluster that has none.
        meant = types_meant(name, types) or types_meant(name.removesuffix("s"), types)
        if not meant:
            known = first_few(gpu or "GPUs of unknown type (give gpu)" for gpu in types)
            raise InputError("retire", f"The cluster has no {shown(name)}. It has {known}.", "unknown_gpu")
        nodes = _without(nodes, meant, count, name)
        reduced.update(meant)
    for count, name in map(_count_and_name, listed(options.add)):
        if not count:
            raise InputError("add", f"add needs a count and a type, like '32 h100', got {shown(name)}.")
        added += _new_nodes(count, name, today, options.added_per_node)
    if not nodes and not added:
        raise InputError("retire", "That retires every GPU. Keep some, or add others.")
    return ReplayNodes([*nodes, *added], len(added), reduced)


def types_meant(name: str, types: Collection[str]) -> list[str]:
    """``v100`` is every variant of it that the cluster has."""
    names = {name.lower(), *(gpu.name for gpu in gpus_meant(name))}
    return [gpu for gpu in types if gpu.lower() in names]


def _count_and_name(text: str) -> tuple[int | None, str]:
    """Of ``32 H100s``, ``32 x h100``, ``gpu:h100:32`` or ``v100``."""
    count, name = split_count(re.sub(r"(?i)\bmore +", "", text))
    if count is None and not gpus_meant(name) and (found := _COUNT_FIRST.fullmatch(name)):
        count, name = int(found[1]), found[2]
    return count, name if gpus_meant(name) or not gpus_meant(name[:-1]) else name.removesuffix("s")


def _without(nodes: list[Node], meant: Collection[str], count: int | None, name: str) -> list[Node]:
    """The last nodes go first, and the very last may keep some of its GPUs."""
    there = sum(node.gpus for node in nodes if node.gpu in meant)
    left = there if count is None else count
    if left > there:
        raise InputError("retire", f"The cluster has {there:,} {name}, so {left:,} cannot be retired.")
    kept = []
    for node in reversed(nodes):
        taken = min(left, node.gpus) if node.gpu in meant else 0
        left -= taken
        if taken < node.gpus:
            kept.append(replace(node, gpus=node.gpus - taken))
    return kept[::-1]


def _new_nodes(count: int, name: str, today: ReplayNodes, gpus_per_node: int | None) -> list[Node]:
    if owned := types_meant(name, today.gpus_by_type()):
        gpu, each = owned[0], max(node.gpus for node in today.nodes if node.gpu == owned[0])
    else:
        try:
            found = gpus_named(name)[0]
        except InputError as error:
            raise InputError("add", error.message, error.code) from error
        gpu, each = found.name, host_gpus(found, 0)
    each = gpus_per_node or each
    _check_size(count // each, "add")
    return [Node(name="", gpu=gpu, gpus=min(each, count - first)) for first in range(0, count, each)]


def _check_size(nodes: int, field: str) -> None:
    if nodes > MAX_NODES:
        raise InputError(field, f"A replay has at most {MAX_NODES:,} nodes, got {nodes:,}.", "too_large")
