"""Which requests begin alike: a tree, in which a node is a stretch of tokens that follows its parent's."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Nodes = NDArray[np.int64]

# A node that so large a share of the requests pass, and so many, is no one conversation's.
_COMMON_SHARE, _COMMON_REQUESTS = 0.01, 100


@dataclass(frozen=True)
class Prefixes:
    """A request's prompt and output follow the path to its leaf, and are its own from there on."""

    leaves: Nodes
    """For each request, or -1 if it shares nothing."""
    parents: Nodes
    """For each node, an earlier one or -1."""
    end_tokens: NDArray[np.int64]
    """For each node, counted from the start of a prompt."""

    @cached_property
    def seen_tokens(self) -> NDArray[np.int64]:
        """For each request, the tokens that an earlier one had too. No cache can save more."""
        parents, ends, is_seen = self.parents.tolist(), [*self.end_tokens.tolist(), 0], {-1}
        seen = []
        for node in self.leaves.tolist():
            while node not in is_seen:
                is_seen.add(node)
                node = parents[node]
            seen.append(ends[node])
        return np.array(seen, dtype=np.int64)

    @cached_property
    def families(self) -> Nodes:
        """A number for each request, which it has in common with the others of its conversation."""
        is_common, tops = self._is_common.tolist(), [-1] * (len(self.parents) + 1)
        for node, parent in enumerate(self.parents.tolist()):
            if not is_common[node]:
                tops[node] = node if tops[parent] < 0 else tops[parent]
        found = np.array(tops)[self.leaves]
        return np.where(found < 0, len(self.parents) + np.arange(len(found)), found)

    def repeated(self, times: int) -> "Prefixes":
        """For the requests so many times over. Copies share only what is common, like a system prompt."""
        is_own = np.append(~self._is_common, False)
        shifts = len(self.parents) * np.arange(times)[:, None]
        leaves, parents = ((nodes + shifts * is_own[nodes]).ravel() for nodes in (self.leaves, self.parents))
        return Prefixes(leaves, parents, np.tile(self.end_tokens, times))

    def with_prompts(self, input_tokens: NDArray[np.int64]) -> "Prefixes":
        """With all of each prompt in the tree, so that its samples can share it."""
        is_short = np.append(self.end_tokens, 0)[self.leaves] < input_tokens
        leaves = np.where(is_short, len(self.parents) + np.cumsum(is_short) - 1, self.leaves)
        parents = np.append(self.parents, self.leaves[is_short])
        return Prefixes(leaves, parents, np.append(self.end_tokens, input_tokens[is_short]))

    def without_outputs(self, input_tokens: NDArray[np.int64]) -> "Prefixes":
        """For a cache from which a later turn can go on only where a prompt ended."""
        end_tokens = np.append(self.end_tokens, 0)
        np.minimum.at(end_tokens, self.leaves, input_tokens)
        return replace(self, end_tokens=end_tokens[:-1])

    def take(self, chosen: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Prefixes":
        return replace(self, leaves=self.leaves[chosen])

    @cached_property
    def _is_common(self) -> NDArray[np.bool_]:
        passing = np.roll(np.bincount(self.leaves + 1, minlength=len(self.parents) + 1), -1).tolist()
        for node, parent in reversed(list(enumerate(self.parents.tolist()))):
            passing[parent] += passing[node]
        return np.array(passing[:-1]) >= max(_COMMON_SHARE * len(self.leaves), _COMMON_REQUESTS)


def unshared(requests: int) -> Prefixes:
    return Prefixes(np.full(requests, -1), *np.empty((2, 0), dtype=np.int64))
