"""The blocks of one rank's cache that a later request could use, evicted least recently used first."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger


class Stretch(NamedTuple):
    """The blocks of a node in the tree of prefixes, counted from a request's first."""

    node: int
    start: int
    end: int


def stretches_of(ledger: Ledger, request: int, block_tokens: int) -> list[Stretch]:
    """From the root down. A block that straddles two nodes belongs to the later one."""
    parents, end_tokens = ledger.parents, ledger.end_tokens
    found, node = [], ledger.leaves[request]
    while node >= 0:
        parent = parents[node]
        start = (end_tokens[parent] if parent >= 0 else ledger.given_tokens[request]) // block_tokens
        if start < (end := end_tokens[node] // block_tokens):
            found.append(Stretch(node, start, end))
        node = parent
    return found[::-1]


class PrefixCache:
    """Blocks are counted, not listed: a stretch is evicted from its end, so what stays is its start.

    A key is a node, or any larger number for a preempted request's own blocks. A negative key stands for
    blocks that nobody will ask for again, which still keep their place in the order of eviction.
    """

    __slots__ = ("_idle_blocks", "_pinned", "_users", "idle", "pinned_blocks")

    def __init__(self, standing_blocks: int) -> None:
        self.pinned_blocks = standing_blocks
        """In use by running requests, each counted once."""
        self.idle: OrderedDict[int, int] = OrderedDict()
        self._idle_blocks = 0
        self._pinned: dict[int, int] = {}
        self._users: dict[int, int] = {}

    def found(self, stretches: Sequence[Stretch], most_blocks: int) -> tuple[int, int]:
        """A request's leading blocks that are here, and those of them that are in use."""
        blocks = in_use = stretches[0].start
        for node, start, end in stretches:
            if node in self._pinned:
                blocks = in_use = start + self._pinned[node]
            else:
                blocks = start + self.idle.get(node, 0)
            if blocks < end:
                break
        return min(blocks, most_blocks), min(in_use, most_blocks)

    def pin(self, stretches: Sequence[Stretch], before: int, blocks: int) -> None:
        """A request that had its first ``before`` blocks here now has ``blocks``."""
        for node, start, end in stretches:
            if start >= blocks:
                break
            if start >= before:
                if node not in self._users:
                    self._users[node], self._pinned[node] = 0, self.take(node)
                    self.pinned_blocks += self._pinned[node]
                self._users[node] += 1
            if (more := min(end, blocks) - start - self._pinned[node]) > 0:
                self._pinned[node] += more
                self.pinned_blocks += more

    def unpin(self, stretches: Sequence[Stretch], blocks: int) -> None:
        for node, start, _ in reversed(stretches):
            if start < blocks:
                self._users[node] -= 1
                if not self._users[node]:
                    del self._users[node]
                    self.pinned_blocks -= self._pinned[node]
                    self.put(node, self._pinned.pop(node))

    def put(self, key: int, blocks: int) -> None:
        if blocks > 0:
            self.idle[key] = blocks
            self._idle_blocks += blocks

    def take(self, key: int) -> int:
        blocks = self.idle.pop(key, 0)
        self._idle_blocks -= blocks
        return blocks

    def evict(self, free_blocks: int) -> None:
        """Leave as many idle blocks as running requests leave free."""
        while self.idle:
            key, excess = next(iter(self.idle)), self._idle_blocks - free_blocks
            if key < 0 or excess >= self.idle[key]:
                self.take(key)
                continue
            if excess > 0:
                self.idle[key] -= excess
                self._idle_blocks -= excess
            return
