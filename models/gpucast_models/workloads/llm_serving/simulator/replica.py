"""One replica's clock. Its ranks step together, and a run of like steps is taken in one jump."""

import math
from array import array

from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger, SchedulingRules, StepCosts
from gpucast_models.workloads.llm_serving.simulator.scheduler import DecodeBatch, Decoder, RankScheduler

# With speculation, progress is a sum of fractions.
_SLACK = 1e-6


class Replica:
    __slots__ = (
        "_batch", "_busy_s", "_context", "_energy_j", "_gain", "_ledger", "_queued", "_rules", "_slowdown",
        "_start_s", "_step_s", "_steps", "_watts", "costs", "due_s", "history", "ranks",
    )  # fmt: skip

    def __init__(
        self, number: int, rules: SchedulingRules, ledger: Ledger, costs: StepCosts, slowdown: float
    ) -> None:
        self._rules, self._ledger, self.costs, self._slowdown = rules, ledger, costs, slowdown
        self._batch = DecodeBatch()
        first = number * rules.ranks
        self.ranks = [RankScheduler(first + at, rules, ledger, self._batch) for at in range(rules.ranks)]
        # The ranks that may have a prompt for the next step.
        self._queued: dict[RankScheduler, None] = {}
        self.due_s = math.inf
        """When the run under way ends. Infinite while there is none."""
        self._start_s = self._step_s = self._context = self._watts = self._gain = 0.0
        self._steps = 0
        self._busy_s = self._energy_j = 0.0
        self.history = array("d")
        """(clock_s, busy_s, energy_j above idle), flat. Both totals grow linearly between two entries."""
        self.history.extend((0, 0, 0))

    def submit(self, rank: RankScheduler, request: int, now_s: float) -> bool:
        """Whether that has changed ``due_s``."""
        rank.waiting.append(request)
        if self._steps:
            self._ledger.met_step_s[request] = self._step_s
        if rank.is_blocked:
            return False
        self._queued[rank] = None
        if self.due_s < math.inf:
            return self._steps > 1 and self.cut_short(now_s)
        # A run of no steps, so that requests that arrive together start together.
        self._start_s = self.due_s = now_s
        self._steps = 0
        return True

    def cut_short(self, now_s: float) -> bool:
        """End the run with the step that is under way. Whether that has changed ``due_s``."""
        elapsed_s, planned, steps = now_s - self._start_s, self._steps, 0
        if planned <= 1:
            return False
        # Steps slow as contexts grow, so the first guess may fall short.
        while not steps or (self.due_s < now_s and steps < planned):
            step_s = (self.due_s - self._start_s) / self._steps
            steps = min(max(math.ceil(elapsed_s / step_s), steps + 1), planned)
            self._decode(steps)
        return True

    def end_run(self) -> list[Decoder]:
        """Go to ``due_s``, and start the next run. Gives the requests that have ended."""
        batch, now_s = self._batch, self.due_s
        took_s = now_s - self._start_s
        self._busy_s += took_s
        self._energy_j += took_s * self._watts
        self.history.fromlist([now_s, self._busy_s, self._energy_j])
        batch.progress += self._steps * self._gain
        ended, decoders = [], batch.decoders
        while decoders and decoders[0][0] <= batch.progress + _SLACK:
            ended.append(decoder := decoders.pop(0))
            rank = decoder[2]
            rank.finish(decoder)
            self._ledger.finish_s[decoder[1]] = now_s
            if rank.waiting:
                self._queued[rank] = None
        self._start_s = now_s
        if batch.progress >= batch.full_at:
            self._make_room()
        if not (self._queued and self._prefill()):
            self._start_decoding()
        return ended

    def energy_j(self, now_s: float) -> float:
        """Above idle, up to a time within the run under way."""
        return self._energy_j + (now_s - self._start_s) * self._watts * (self.due_s < math.inf)

    def _make_room(self) -> None:
        batch = self._batch
        for rank in self.ranks:
            if batch.progress >= rank.full_at:
                rank.make_room()
        batch.full_at = min(rank.full_at for rank in self.ranks)

    def _prefill(self) -> bool:
        """Start a step with prompts in it, if any rank has one."""
        batch, rules = self._batch, self._rules
        self._gain = gain = 0 if rules.prefill_first else rules.tokens_per_step
        count = len(batch.decoders) if gain else 0
        context = self._mean_context() if count else 0
        tokens, contexts, queued, self._queued = 0, 0.0, self._queued, {}
        for rank in queued:
            if not rank.is_blocked:
                more, more_contexts = rank.schedule(gain)
                tokens += more
                contexts += more_contexts
                if more and rank.waiting:
                    self._queued[rank] = None
        first_token_s = self._start_s
        if tokens:
            step_s, self._watts = self.costs.step(tokens, contexts / tokens, count, context)
            first_token_s = self.due_s = self._start_s + step_s * self._slowdown
            self._steps = 1
        elif batch.progress >= batch.full_at:
            self._make_room()
        while batch.prefilled:
            self._ledger.first_token_s[batch.prefilled.pop()] = first_token_s
        return tokens > 0

    def _start_decoding(self) -> None:
        """Until a request ends, or a cache may be full."""
        batch = self._batch
        if not batch.decoders:
            self.due_s, self._steps = math.inf, 0
            return
        self._gain, self._context = self._rules.tokens_per_step, self._mean_context()
        end = batch.decoders[0][0]
        tokens = (end if end < batch.full_at else batch.full_at) - batch.progress
        self._decode(math.ceil((tokens - _SLACK) / self._gain) if tokens > _SLACK else int(tokens > 0))

    def _decode(self, steps: int) -> None:
        context = self._context + (steps - 1) * self._gain / 2
        step_s, self._watts = self.costs.step(0, 0, len(self._batch.decoders), context)
        self._step_s = step_s = step_s * self._slowdown
        self._steps, self.due_s = steps, self._start_s + steps * step_s

    def _mean_context(self) -> float:
        """Shortened by what it saves to read shared blocks once."""
        batch, rules = self._batch, self._rules
        saved = batch.reread_blocks and batch.reread_blocks * rules.block_tokens * rules.reread_saving
        return batch.progress + (batch.offsets - saved) / len(batch.decoders)
