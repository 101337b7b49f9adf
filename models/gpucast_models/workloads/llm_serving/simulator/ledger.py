"""What the simulator is given: an engine's rules, a step's cost, and the requests as columns."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


class StepCosts(Protocol):
    def step(
        self, prefill_tokens: int, prefill_context: float, batch: int, context: float
    ) -> tuple[float, float]:
        """The seconds that a step takes, and the watts that it adds to an idle replica's.

        Each context is the mean count of tokens that one of the prompts' or the batch's tokens attends to.
        """
        ...


@dataclass(frozen=True, kw_only=True, slots=True)
class SchedulingRules:
    """Limits are those of one data-parallel rank."""

    max_batch: int
    step_tokens: int
    cache_blocks: int
    block_tokens: int = 16
    ranks: int = 1
    standing_blocks: int = 0
    """Held from the start, by the prefix that ``Ledger.given_tokens`` stands for."""
    checked_tokens: int = 1
    """Of a step's tokens, those that a decoding request takes: its own, and its drafts."""
    tokens_per_step: float = 1
    prefill_first: bool = False
    reserved_output: tuple[float, float] = (0, 0)
    reread_saving: float = 0
    """The share of its cost that is saved when a step reads a block for a second request."""
    decodes_only: bool = False
    """Requests arrive with their first token and their cache."""


@dataclass(kw_only=True, slots=True)
class Ledger:
    """Requests by number, as one pool sees them, and what came of each there."""

    input_tokens: Sequence[int]
    output_tokens: Sequence[int]
    given_tokens: Sequence[int]
    """Of the prompt, those that are cached wherever it goes."""
    fixed_blocks: Sequence[int]
    """What its windows and recurrent states take. Negative for a request that the pool refuses."""
    leaves: Sequence[int]
    """With ``parents`` and ``end_tokens``, as in ``Prefixes``. A path starts after the given tokens."""
    parents: Sequence[int] = ()
    end_tokens: Sequence[int] = ()
    samples: int = 1
    """So many requests in a row are of one prompt."""
    first_token_s: "array[float]" = field(init=False)
    finish_s: "array[float]" = field(init=False)
    hit_tokens: "array[int]" = field(init=False)
    preemptions: "array[int]" = field(init=False)
    met_step_s: "array[float]" = field(init=False)
    """What a decode step took on its replica when it came. 0 if that was idle."""

    def __post_init__(self) -> None:
        count = len(self.input_tokens)
        self.first_token_s, self.finish_s = (array("d", [math.inf]) * count for _ in range(2))
        self.met_step_s = array("f", [0]) * count
        self.hit_tokens, self.preemptions = (array("i", [0]) * count for _ in range(2))
