"""The policy: what one rank's next step holds. It knows no GPU and no clock.

It follows vLLM's scheduler. Running requests come first, and take blocks as they grow. When there are none,
the latest request is preempted, and computes again what the cache has lost by its next turn. Waiting
requests then fill the step's tokens, in order, if all of the prompt has room.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence

from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger, SchedulingRules
from gpucast_models.workloads.llm_serving.simulator.prefix_cache import PrefixCache, Stretch, stretches_of

# The tokens over which an engine's reserve for outputs settles: SGLang's new_token_ratio_decay_steps.
_SETTLING_TOKENS = 600

Decoder = tuple[float, int, "RankScheduler", int, int, Sequence[Stretch]]
"""The progress at which it ends, its number and rank, its length less the progress, and its shared blocks."""


class DecodeBatch:
    """The decoding requests of all a replica's ranks.

    They all grow alike, so one number, ``progress``, says how long each is, and a step visits none of them.
    """

    __slots__ = ("decoders", "full_at", "offsets", "prefilled", "progress", "reread_blocks")

    def __init__(self) -> None:
        self.progress = 0.0
        self.decoders: list[Decoder] = []
        """Sorted, so the next to end comes first."""
        self.offsets = self.reread_blocks = 0
        self.full_at = math.inf
        """No rank runs out of blocks before this progress."""
        self.prefilled: list[int] = []
        """Those whose first token comes from the step that is being scheduled."""


class RankScheduler:
    __slots__ = (
        "_batch", "_begun", "_blocks", "_ends", "_ledger", "_phases", "_preempted_at", "_reread_blocks",
        "_resumed", "_rules", "_running", "_shared_blocks", "cache", "full_at", "is_blocked", "number",
        "waiting",
    )  # fmt: skip

    def __init__(self, number: int, rules: SchedulingRules, ledger: Ledger, batch: DecodeBatch) -> None:
        self.number, self._rules, self._ledger, self._batch = number, rules, ledger, batch
        self.cache = PrefixCache(rules.standing_blocks)
        self.waiting: deque[int] = deque()
        """The first of them may be part way through its prompt."""
        self.is_blocked = False
        """No waiting request can start until a running one ends."""
        self.full_at = math.inf
        self._running: dict[int, Decoder] = {}
        # Of the first that waits: its tokens that are computed, and its shared blocks.
        self._begun: tuple[int, int, Sequence[Stretch]] | None = None
        # The length that each preempted request had reached.
        self._resumed: dict[int, int] = {}
        # The decoders' own blocks at a progress of 0, and how many are how far from needing another.
        self._blocks, self._phases = 0, [0] * rules.block_tokens
        self._shared_blocks = self._reread_blocks = 0
        self._ends = self._preempted_at = 0.0

    def schedule(self, gain: float) -> tuple[int, float]:
        """The step's prompt tokens, and the sum of their contexts. Its decoders will ``gain`` so many."""
        rules, ledger, waiting, running = self._rules, self._ledger, self.waiting, self._running
        budget = rules.step_tokens - (len(running) * rules.checked_tokens if gain else 0)
        tokens, contexts = 0, 0.0
        while waiting and (tokens < budget or rules.decodes_only):
            request = waiting[0]
            length = self._resumed.get(request) or ledger.input_tokens[request]
            begun = self._begun or self._admit(request, length)
            if begun is None:
                self.is_blocked = True
                break
            computed, shared, stretches = begun
            chunk = min(length - computed, max(budget - tokens, 0))
            if self._begun and running and self._free_blocks() < self._own_blocks(computed + chunk, shared):
                self._preempt()
                break
            tokens += chunk
            contexts += chunk * (computed + chunk / 2)
            if computed + chunk < length:
                self._begun = computed + chunk, shared, stretches
                break
            self._begun = None
            self._start_decoding(waiting.popleft(), length, shared, stretches, gain if chunk else 0)
        return tokens, contexts

    def make_room(self) -> None:
        """Preempt until the decoders' next tokens fit, and find when they next will not."""
        running, size = self._running, self._rules.block_tokens
        while (free := self._free_blocks() - self._begun_blocks()) < 0 and len(running) + bool(
            self._begun
        ) > 1:
            self._preempt()
        if free < 0 or not running:
            self.full_at = math.inf
            return
        rounds, free = divmod(free, len(running))
        progress = int(self._batch.progress) + rounds * size
        while free >= 0:
            progress += 1
            free -= self._phases[-progress % size]
        self.full_at = progress

    def finish(self, decoder: Decoder) -> None:
        """For a request that was just taken from the batch."""
        _, request, _, _, shared, stretches = decoder
        if self.cache.idle:
            # It is in the step just ended that the cache was fullest.
            self.cache.evict(self._free_blocks(-1) - self._begun_blocks())
        self._stop_decoding(decoder)
        if stretches or self.cache.idle:
            computed = self._ledger.input_tokens[request] + self._ledger.output_tokens[request] - 1
            # Its windows and states stay too, as a later prompt cannot go on from its blocks without them.
            self._release(~request, computed, shared, stretches, self._ledger.fixed_blocks[request])
        self.is_blocked = False

    def _admit(self, request: int, length: int) -> tuple[int, int, Sequence[Stretch]] | None:
        """What ``_begun`` holds for a request that has room. One that is alone always has."""
        rules, ledger, cache, running = self._rules, self._ledger, self.cache, self._running
        if len(running) >= rules.max_batch:
            return None
        size, free = rules.block_tokens, self._free_blocks()
        if cache.idle:
            cache.evict(free)
        stretches: Sequence[Stretch] = ()
        computed = ledger.given_tokens[request]
        shared = in_use = computed // size
        if ledger.leaves[request] >= 0 and (stretches := stretches_of(ledger, request, size)):
            shared, in_use = cache.found(stretches, length // size)
            if shared * size == length:
                # The last token is always computed, for its logits, and into a block of the request's own.
                shared, in_use = shared - 1, min(in_use, shared - 1)
                stretches = [
                    one._replace(end=min(one.end, shared)) for one in stretches if one.start < shared
                ]
            computed = max(shared * size, computed)
        needed: float = ledger.fixed_blocks[request] - (-length // size) - in_use
        if rules.reserved_output[0]:
            needed += self._reserved_blocks(request, length)
        if running and needed > free:
            return None
        if stretches:
            cache.pin(stretches, 0, shared)
        if request in self._resumed:
            own = cache.take(len(ledger.parents) + request)
            return (min(shared + own, (length - 1) // size) * size if own else computed), shared, stretches
        ledger.hit_tokens[request] = computed
        return (length if rules.decodes_only else computed), shared, stretches

    def _reserved_blocks(self, request: int, length: int) -> float:
        """What SGLang and TensorRT-LLM keep free for the outputs still to come."""
        rules, ledger, progress, count = self._rules, self._ledger, self._batch.progress, len(self._running)
        first, settled = rules.reserved_output
        share = max(first - (first - settled) * (progress - self._preempted_at) / _SETTLING_TOKENS, settled)
        own = ledger.input_tokens[request] + ledger.output_tokens[request] - length
        return share * ((self._ends - count * progress + own) / rules.block_tokens + count)

    def _start_decoding(
        self, request: int, length: int, shared: int, stretches: Sequence[Stretch], gain: float
    ) -> None:
        """From the end of this step, which gives it a token."""
        ledger, batch, size = self._ledger, self._batch, self._rules.block_tokens
        if stretches:
            shared = self._share(stretches, shared, length)
        if self._resumed.pop(request, 0) <= ledger.input_tokens[request]:
            batch.prefilled.append(request)
        progress = batch.progress + gain
        end = progress + ledger.input_tokens[request] + ledger.output_tokens[request] - length - 1
        offset = length + 1 - int(progress)
        self._running[request] = decoder = end, request, self, offset, shared, stretches
        insort(batch.decoders, decoder)
        blocks, phase = divmod(offset + size - 1, size)
        self._blocks += blocks + ledger.fixed_blocks[request] - shared
        self._phases[phase] += 1
        self._ends += end
        batch.offsets += offset
        if shared:
            self._count_rereads(shared)
        # As if every decoder were about to need a block. ``make_room`` looks closer when that time comes.
        room = self._rules.cache_blocks - self.cache.pinned_blocks - self._blocks
        self.full_at = room // len(self._running) * size
        if self.full_at < batch.full_at:
            batch.full_at = self.full_at

    def _stop_decoding(self, decoder: Decoder) -> None:
        end, request, _, offset, shared, _ = decoder
        size = self._rules.block_tokens
        del self._running[request]
        blocks, phase = divmod(offset + size - 1, size)
        self._blocks -= blocks + self._ledger.fixed_blocks[request] - shared
        self._phases[phase] -= 1
        self._ends -= end
        self._batch.offsets -= offset
        if shared:
            self._count_rereads(-shared)

    def _preempt(self) -> None:
        """Send the latest request back to the head of the queue."""
        batch = self._batch
        self.cache.evict(self._free_blocks() - self._begun_blocks())
        if self._begun:
            request, (computed, shared, stretches), self._begun = self.waiting[0], self._begun, None
            self._resumed.setdefault(request, self._ledger.input_tokens[request])
        else:
            _, request, _, offset, shared, stretches = decoder = next(reversed(self._running.values()))
            del batch.decoders[bisect_left(batch.decoders, decoder)]
            self._stop_decoding(decoder)
            self.waiting.appendleft(request)
            self._resumed[request] = offset + int(batch.progress)
            computed = self._resumed[request] - 1
        self._release(len(self._ledger.parents) + request, computed, shared, stretches)
        self._ledger.preemptions[request] += 1
        self._preempted_at, self.is_blocked = batch.progress, True

    def _release(
        self, key: int, computed: int, shared: int, stretches: Sequence[Stretch], more_blocks: int = 0
    ) -> None:
        """Leave a request's full blocks to the cache, its own under ``key``. The last are evicted first."""
        if stretches:
            shared = self._share(stretches, shared, computed)
        self.cache.put(key, computed // self._rules.block_tokens - shared + more_blocks)
        if stretches:
            self.cache.unpin(stretches, shared)
            self._count_rereads(0)

    def _share(self, stretches: Sequence[Stretch], shared: int, computed: int) -> int:
        """Let others use the blocks that a request has computed. Gives the count that it now shares."""
        blocks = max(min(computed // self._rules.block_tokens, stretches[-1].end), shared)
        if blocks > shared:
            self.cache.pin(stretches, shared, blocks)
        return blocks

    def _count_rereads(self, more_shared_blocks: int) -> None:
        self._shared_blocks += more_shared_blocks
        reread_blocks = max(self._shared_blocks - self.cache.pinned_blocks, 0)
        self._batch.reread_blocks += reread_blocks - self._reread_blocks
        self._reread_blocks = reread_blocks

    def _free_blocks(self, later_tokens: int = 0) -> int:
        """What the shared blocks and the decoders leave, in the step that is being scheduled."""
        size = self._rules.block_tokens
        rounds, phase = divmod(int(self._batch.progress) + later_tokens, size)
        own = self._blocks + rounds * len(self._running) + sum(self._phases[size - phase :])
        return self._rules.cache_blocks - self.cache.pinned_blocks - own

    def _begun_blocks(self) -> int:
        return self._own_blocks(*self._begun[:2]) if self._begun else 0

    def _own_blocks(self, computed: int, shared: int) -> int:
        """Of the first request that waits."""
        return self._ledger.fixed_blocks[self.waiting[0]] - (-computed // self._rules.block_tokens) - shared
