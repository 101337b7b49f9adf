"""A trace's ``hash_ids``, as in Mooncake's: an id for each block of a prompt, equal for equal text."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpucast_data.readers.traces.prefixes import Prefixes

MOST_BLOCKS = 20_000_000
# Mooncake's comes first, for a trace whose lengths go with several.
_BLOCK_TOKENS = (512, *(2**power for power in range(21)))
_LEAST_AGREEING_SHARE = 0.9


def chained_hashes(cells: pa.Array) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """For each block a hash of its prompt up to there, and for each cell its count of blocks."""
    words = pc.replace_substring_regex(cells.fill_null(""), r"""[][()"',;|]""", " ")
    lists = pc.ascii_split_whitespace(words)
    ids, rows = lists.flatten(), pc.list_parent_indices(lists)
    is_id = pc.not_equal(ids, "")
    coded, counts = (
        ids.filter(is_id).dictionary_encode(),
        np.bincount(rows.filter(is_id), minlength=len(cells)),
    )
    own = pd.util.hash_array(coded.dictionary.to_numpy(zero_copy_only=False))[coded.indices.to_numpy()]
    starts, places = _places(counts)
    sums = np.cumsum(np.append(np.uint64(0), pd.util.hash_array(own + places.astype(np.uint64))))
    return sums[1:] - sums[starts], counts


def block_tokens_of(counts: NDArray[np.int64], input_tokens: NDArray[np.int64]) -> int | None:
    """None unless one size gives nearly all the prompts their count of ids. A last part may have none."""
    blocks, tokens = counts[counts > 0], input_tokens[counts > 0]
    agreeing = {size: int((np.abs(blocks - tokens / size) < 1).sum()) for size in _BLOCK_TOKENS}
    best = max(agreeing, key=agreeing.__getitem__)
    return best if agreeing[best] > _LEAST_AGREEING_SHARE * len(blocks) else None


def prefixes_of(
    hashes: NDArray[np.uint64], counts: NDArray[np.int64], input_tokens: NDArray[np.int64], block_tokens: int
) -> Prefixes:
    """The tree has a node only where requests that began alike part, or one of them ends."""
    block, _ = pd.factorize(hashes)
    users, (_, places) = np.bincount(block)[block], _places(counts)
    next_users = np.append(np.where(places[1:] > 0, users[1:], 0), 0)
    at = np.flatnonzero((users > 1) & (next_users < users))
    rows = np.searchsorted(np.cumsum(counts), at, side="right")
    # Blocks are numbered as they first occur, so a parent comes before its children.
    kept, nodes = np.unique(block[at], return_inverse=True)
    leaves, parents = np.full(len(counts), -1), np.full(len(kept), -1)
    end_tokens = np.full(len(kept), np.iinfo(np.int64).max)
    follows = np.flatnonzero(np.diff(rows) == 0)
    parents[nodes[follows + 1]] = nodes[follows]
    np.maximum.at(leaves, rows, nodes)
    np.minimum.at(end_tokens, nodes, np.minimum((places[at] + 1) * block_tokens, input_tokens[rows]))
    return Prefixes(leaves, parents, end_tokens)


def _places(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each block, where its prompt's blocks start, and its place among them."""
    starts = np.repeat(np.cumsum(counts) - counts, counts)
    return starts, np.arange(len(starts)) - starts
