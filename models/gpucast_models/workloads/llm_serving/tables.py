"""What a step's kernels cost on one GPU, tabulated over doublings of tokens, batch and context.

Tables are filled as they are read. Kernels never get faster when a size doubles, so what is interpolated
between doublings never falls either.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Call
from gpucast_data.kernels.collective import Collective
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.moe import Moe
from gpucast_data.llm import lowering
from gpucast_data.llm.architecture import Layer
from gpucast_data.llm.lowering import Layout, Sequences
from gpucast_data.llm.parts import share
from gpucast_data.schema.answers import BASES, BOUNDS, EXTRAPOLATED, TRANSFERRED
from gpucast_models.kernels.device import Costs, Device
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm.precision import runs_as
from gpucast_models.workloads.llm_serving.engine_kernels import engine_costs

Fill = Callable[[list[tuple[int, ...]]], Floats]
"""Gives a row for each node, from its size on every axis."""

_SIDES = np.array([[-1], [0]])


class GridAxis:
    """Between nodes, values are linear in the size to the ``power``. Outside them, in proportion to that."""

    def __init__(self, nodes: Sequence[int], power: int = 1) -> None:
        self.nodes, self._power = nodes, power
        self._places = np.array(nodes, dtype=np.float64) ** power

    def bracket(self, sizes: Floats) -> tuple[NDArray[np.intp], Floats]:
        """The positions of the nodes below and above each size, and their weights."""
        places, wanted = self._places, sizes**self._power
        inside = np.minimum(np.maximum(wanted, places[0]), places[-1])
        around = places[1:-1].searchsorted(inside) + 1 + _SIDES
        below, above = places[around]
        return around, np.array([above - inside, inside - below]) * (wanted / inside / (above - below))


class CostGrid:
    """A vector that depends on one size or two."""

    def __init__(self, fill: Fill, *axes: GridAxis) -> None:
        self._fill, self._axes = fill, axes
        self._rows: dict[int, Floats] = {}

    def at(self, sizes: Floats, second_sizes: Floats | None = None) -> Floats:
        """A row for each size."""
        keys, weights = self._axes[0].bracket(sizes)
        if second_sizes is not None:
            more_keys, more_weights = self._axes[1].bracket(second_sizes)
            keys = (keys[:, None] + len(self._axes[0].nodes) * more_keys).reshape(4, -1)
            weights = (weights[:, None] * more_weights).reshape(4, -1)
        used = weights > 0
        needed = sorted(set(keys[used].tolist())) or [0]
        if missing := [key for key in needed if key not in self._rows]:
            self._rows.update(zip(missing, self._fill([self._node(key) for key in missing]), strict=True))
        rows = np.array([self._rows[key] for key in needed])[np.array(needed).searchsorted(keys) * used]
        return (weights[:, :, None] * rows).sum(axis=0)  # type: ignore[no-any-return]

    def _node(self, key: int) -> tuple[int, ...]:
        positions = divmod(key, len(self._axes[0].nodes))[::-1]
        return tuple(axis.nodes[at] for axis, at in zip(self._axes, positions, strict=False))


SHORTEST_CONTEXT = 16
_DOUBLINGS = [2**power for power in range(26)]
# Past a few hundred tokens, time is nearly a straight line.
_TOKENS = GridAxis([*_DOUBLINGS[:10], 2048, 8192])
_ALL_RANKS_TOKENS = GridAxis(_DOUBLINGS[:17])
_SEQUENCES = GridAxis(_DOUBLINGS[:11])
_CONTEXTS = GridAxis([length for length in _DOUBLINGS if length >= SHORTEST_CONTEXT])
_CHUNKS = GridAxis([1, 16, 64, 256, 1024, 4096])
_PROMPTS = GridAxis(_DOUBLINGS, power=2)
# Short prompts are costed in a batch of this many tokens, as they share a launch.
_PREFILL_BATCH_TOKENS = 2048
_WIDEST_ROUTER = 512
_SMALL_STEP_TOKENS = 128
"""Up to here a step mostly streams weights. What more tokens add is arithmetic, and is scaled apart."""


class Column(IntEnum):
    """A table's columns. The first are parts of the time, in ms; the rest describe their sum."""

    PROJECTIONS = 0
    PREFILL_ATTENTION = 1
    DECODE_ATTENTION = 2
    HEAD = 3
    POINTWISE = 4
    COLLECTIVES = 5
    FEED_FORWARD = 6
    EXPERTS = 7
    FEED_FORWARD_COLLECTIVES = 8
    # At the speed of light. Engines have kernels of their own for it, and only NCCL's were measured.
    ALL_TO_ALL = 9
    LEAST_MS = 10
    FLOPS = 11
    # Energy above idle, in mJ, of the kernels that are bound by arithmetic and of the rest.
    COMPUTE_MJ = 12
    OTHER_MJ = 13
    MOVING_MS = 14
    COMPUTE_ROOF_MS = 15
    COMPUTE_BOUND_MS = 16
    TRANSFERRED_MS = 17
    EXTRAPOLATED_MS = 18


PARTS = Column.LEAST_MS.value
_POINTWISE, _ALL_TO_ALL = Column.POINTWISE.value, Column.ALL_TO_ALL.value
FIRST_FEED_FORWARD_PART = Column.FEED_FORWARD
COMMUNICATION = [Column.COLLECTIVES, Column.FEED_FORWARD_COLLECTIVES, Column.ALL_TO_ALL]

_Placed = tuple[Call, int]
_Use = tuple[list[float], int, float]


class Tables:
    """All the layers of one model, as one GPU of each stage runs them in turn."""

    def __init__(self, device: Device, layout: Layout, ffn_gpus: int = 0, checked_tokens: int = 1) -> None:
        self._device, self._layout, self._checked_tokens = device, layout, checked_tokens
        self._ffn_layout = replace(layout, split=replace(layout.split, tp=ffn_gpus)) if ffn_gpus else layout
        self._own = CostGrid(partial(self._rows, self._tokens), _TOKENS)
        self._shared_experts = CostGrid(partial(self._rows, self._experts), _ALL_RANKS_TOKENS)
        self.head = CostGrid(partial(self._rows, self._head), _SEQUENCES)
        self.decode = CostGrid(partial(self._rows, self._decode), _SEQUENCES, _CONTEXTS)
        self.prompt = CostGrid(partial(self._rows, self._prompt), _PROMPTS)
        """The attention of one whole prompt."""
        self.cached = CostGrid(self._cached_rows, _CHUNKS, _CONTEXTS)
        """What the attention of a chunk of new tokens adds, for the tokens that were cached before it."""
        self.sends = [CostGrid(partial(self._rows, partial(self._send, gpus)), _TOKENS) for gpus in (2, 1)]
        """A GPU's share of the tokens' activations, to a GPU in its node and to one in another."""

    def matrices(self, tokens: Floats, all_ranks_tokens: Floats) -> tuple[Floats, Floats]:
        """The kernels that depend on the count of tokens alone, and the part that a small step has too."""

        def whole_and_small(grid: CostGrid, counts: Floats) -> Floats:
            both = np.concatenate([counts, np.minimum(counts, _SMALL_STEP_TOKENS)])
            return grid.at(both).reshape(2, len(counts), -1)

        found = whole_and_small(self._own, tokens)
        if self._layout.ranks > 1:
            found += whole_and_small(self._shared_experts, np.maximum(all_ranks_tokens, 1))
        return found[0], found[1, :, :PARTS]

    def _send(self, gpus_per_node: int, tokens: int) -> list[_Placed]:
        layout = self._layout
        kernel = Collective(
            kind="send",
            bytes=tokens * share(layout.model.hidden, layout.split.tp) * 2,
            gpus=2,
            gpus_per_node=gpus_per_node,
            network_gbps=layout.network_gbps,
        )
        return [(Call(kernel, layout.activation_dtype), Column.COLLECTIVES)]

    def _tokens(self, tokens: int) -> list[_Placed]:
        mixing = self._layers(lambda layer: lowering.projection_calls(self._layout, layer, tokens))
        feeding = self._layers(lambda layer: lowering.feed_forward_calls(self._ffn_layout, layer, tokens))
        return [
            *_placed(mixing, Column.PROJECTIONS, Column.COLLECTIVES),
            *_placed(feeding, Column.FEED_FORWARD, Column.FEED_FORWARD_COLLECTIVES),
        ]

    def _experts(self, tokens: int) -> list[_Placed]:
        calls = self._layers(lambda layer: lowering.expert_calls(self._layout, layer, tokens))
        return _placed(calls, Column.FEED_FORWARD, Column.FEED_FORWARD_COLLECTIVES)

    def _head(self, rows: int) -> list[_Placed]:
        return _placed(lowering.head_calls(self._layout, rows), Column.HEAD, Column.HEAD)

    def _decode(self, batch: int, context: int) -> list[_Placed]:
        return self._attention(Sequences(batch, self._checked_tokens, context), Column.DECODE_ATTENTION)

    def _prompt(self, length: int) -> list[_Placed]:
        batch = share(_PREFILL_BATCH_TOKENS, length)
        placed = self._attention(Sequences(batch, length, length), Column.PREFILL_ATTENTION)
        return [(Call(kernel, dtype, count / batch), column) for (kernel, dtype, count), column in placed]

    def _chunk(self, new: int, cached: int) -> list[_Placed]:
        return self._attention(Sequences(1, new, new + cached), Column.PREFILL_ATTENTION)

    def _cached_rows(self, nodes: list[tuple[int, ...]]) -> Floats:
        alone = [(new, 0) for new, _ in nodes]
        after, without = np.split(self._rows(self._chunk, [*nodes, *alone]), 2)
        return np.maximum(after - without, 0)

    def _attention(self, work: Sequences, column: Column) -> list[_Placed]:
        calls = self._layers(lambda layer: lowering.attention_calls(self._layout, layer, work))
        return [(call, column) for call in calls]

    def _layers(self, lower: Callable[[Layer], list[Call]]) -> list[Call]:
        return [
            Call(kernel, dtype, count * group.count)
            for group in self._layout.model.groups
            for kernel, dtype, count in lower(group.layer)
        ]

    def _rows(self, lower: Callable[..., list[_Placed]], nodes: list[tuple[int, ...]]) -> Floats:
        gpu = self._device.gpu
        rows = [[0.0] * len(Column) for _ in nodes]
        wanted: dict[str, dict[Kernel, list[_Use]]] = {}
        for row, sizes in zip(rows, nodes, strict=True):
            for (kernel, dtype, count), column in lower(*sizes):
                if column == _POINTWISE:
                    work = kernel.work(DTYPES[dtype])
                    row[column] += count * work.bytes / (gpu.bandwidth_gb_s * 1e6)
                    if type(kernel) is Gemm:
                        row[Column.FLOPS] += count * work.flops
                else:
                    batch = wanted.setdefault(dtype, {})
                    batch.setdefault(kernel, []).append((row, column, count))
        for stored, uses in wanted.items():
            dtype = runs_as(stored, gpu)
            costs = engine_costs(self._device, list(uses), dtype)
            for (time_ms, *described), places in zip(_described(costs, gpu), uses.values(), strict=True):
                for row, column, count in places:
                    row[column] += count * (described[0] if column == _ALL_TO_ALL else time_ms)
                    for at, value in enumerate(described, start=PARTS):
                        row[at] += count * value
        return np.array(rows)


def _described(costs: Costs, gpu: Gpu) -> list[list[float]]:
    """For each call, its time and then the columns from LEAST_MS on."""
    each, time_ms = costs.each, costs.each.runtime_ms
    computing = each.bound == BOUNDS.index("compute")
    energy_mj = time_ms * (each.power_w - gpu.idle_w)
    columns = [
        time_ms,
        each.speed_of_light_ms,
        each.flops,
        energy_mj * computing,
        energy_mj * ~computing,
        time_ms * each.moving_share,
        each.compute_roof_ms,
        time_ms * computing,
        time_ms * (costs.bases == BASES.index(TRANSFERRED)),
        time_ms * (costs.bases == BASES.index(EXTRAPOLATED)),
    ]
    return np.array(columns).T.tolist()  # type: ignore[no-any-return]


def _placed(calls: Iterable[Call], matrices: int, collectives: int) -> list[_Placed]:
    """Engines fuse norms, activations and routers, and only unfused ones were measured.

    So those go to POINTWISE, as the time to stream their data once. A multiple of that is learned.
    """
    columns = {Collective: collectives, Moe: Column.EXPERTS, Gemm: matrices}

    def column(kernel: Kernel) -> int:
        if type(kernel) is Gemm and kernel.n <= _WIDEST_ROUTER:
            return _POINTWISE
        if type(kernel) is Collective and kernel.kind == "all_to_all":
            return _ALL_TO_ALL
        return columns.get(type(kernel), _POINTWISE)

    return [(call, column(call.kernel)) for call in calls]
