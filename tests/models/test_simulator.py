"""The simulator against queueing theory's closed forms, and on cases small enough to follow by hand."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger, SchedulingRules
from gpucast_models.workloads.llm_serving.simulator.routers import ROUTERS
from gpucast_models.workloads.llm_serving.simulator.simulation import Clients, ReplicaPool, Simulation


@dataclass
class Plain:
    """A step takes ``step_s``, ``each_s`` for each of its tokens, and ``read_s`` for each that they read."""

    step_s: float = 0.0
    each_s: float = 0.0
    read_s: float = 0.0

    def step(self, prefill_tokens, prefill_context, batch, context):
        return self.step_s + self.each_s * (batch + prefill_tokens) + self.read_s * batch * context, 100.0


def pool_of(costs, count, outputs, inputs=1, replicas=1, router="least_loaded", tree=None, **rest):
    """A ``tree`` is each request's leaf, then each node's parent and end."""
    columns = {
        "input_tokens": inputs,
        "output_tokens": outputs,
        "given_tokens": rest.pop("given", 0),
        "fixed_blocks": rest.pop("fixed_blocks", 0),
        "leaves": tree[0] if tree else -1,
    }
    ledger = Ledger(
        **{name: np.broadcast_to(values, count).tolist() for name, values in columns.items()},
        **({"parents": tree[1], "end_tokens": tree[2]} if tree else {}),
    )
    rules = SchedulingRules(**{"max_batch": 10**6, "step_tokens": 10**6, "cache_blocks": 10**9} | rest)
    return ReplicaPool(rules, ledger, costs, replicas, ROUTERS[router])


def run(costs, arrival_s, outputs, *, clients=None, prefill=None, **settings):
    arrival_s = np.asarray(arrival_s, dtype=float).tolist()
    pool = pool_of(costs, len(arrival_s), outputs, **settings)
    Simulation([prefill, pool] if prefill else [pool], arrival_s, [0.5] * len(arrival_s), clients).run()
    ledger, ends = pool.ledger, np.array([replica.history[-3:] for replica in pool.replicas])
    return SimpleNamespace(
        first_s=np.array(ledger.first_token_s) - arrival_s,
        total_s=np.array(ledger.finish_s) - arrival_s,
        hits=list(ledger.hit_tokens),
        preemptions=list(ledger.preemptions),
        busy_shares=ends[:, 1] / np.maximum(ends[:, 0], 1e-9),
        busy_w=ends[:, 2].sum() / ends[:, 1].sum(),
        jumps=sum(len(replica.history) // 3 for replica in pool.replicas),
    )


def poisson(rate, count=40_000):
    return np.cumsum(np.random.default_rng(0).exponential(1 / rate, count))


def geometric(mean, count=40_000):
    return np.random.default_rng(1).geometric(1 / mean, count)


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_md1_follows_pollaczek_khinchine(load):
    served = run(Plain(step_s=0.01), poisson(load), 100, max_batch=1)
    assert served.total_s.mean() == pytest.approx(1 + load / (2 * (1 - load)), rel=0.04)
    assert served.busy_shares == pytest.approx(load, rel=0.02)
    assert served.busy_w == pytest.approx(100)


def test_mm1_has_exponential_times_in_the_system():
    total_s = run(Plain(step_s=0.001), poisson(0.6), geometric(1000), max_batch=1).total_s
    assert total_s.mean() == pytest.approx(1 / 0.4, rel=0.05)
    assert np.percentile(total_s, 95) == pytest.approx(math.log(20) / 0.4, rel=0.06)


def test_a_cache_of_four_recurrent_states_waits_as_erlang_c_says():
    servers, load = 4, 2.8
    queued = load**servers / math.factorial(servers) / (1 - load / servers)
    waits = queued / (queued + sum(load**k / math.factorial(k) for k in range(servers)))
    first_s = run(Plain(step_s=0.001), poisson(load), geometric(1000), fixed_blocks=22 * 10**7).first_s
    assert np.mean(first_s > 0.0021) == pytest.approx(waits, rel=0.06)
    assert first_s.mean() == pytest.approx(waits / (servers - load), rel=0.12)


@pytest.mark.parametrize("outputs", [1000, geometric(1000)], ids=["fixed", "geometric"])
def test_steps_that_grow_with_the_batch_are_processor_sharing(outputs):
    assert run(Plain(each_s=0.001), poisson(0.6), outputs).total_s.mean() == pytest.approx(1 / 0.4, rel=0.05)


@pytest.mark.parametrize(("prefill_first", "first_ends_s"), [(False, 20), (True, 30)])
def test_a_long_prompt_is_chunked_and_only_some_engines_decode_meanwhile(prefill_first, first_ends_s):
    served = run(
        Plain(step_s=1), [0, 0.5], [20, 1], inputs=[1, 1000], step_tokens=101, prefill_first=prefill_first
    )
    assert (served.first_s.tolist(), served.total_s.tolist()) == ([1, 10.5], [first_ends_s, 10.5])


def test_a_refused_request_blocks_nobody():
    assert run(Plain(step_s=1), [0, 0], 3, fixed_blocks=[-1, 0]).total_s.tolist() == [math.inf, 3]


def test_a_full_cache_preempts_the_latest_unless_room_was_reserved():
    twins = {"inputs": 16, "cache_blocks": 4}
    paged = run(Plain(step_s=1), [0, 0], 40, **twins)
    # Each has two blocks until its 17th token. The second goes on when the first has ended.
    assert (paged.first_s.tolist(), paged.total_s.tolist(), paged.preemptions) == ([1, 1], [40, 63], [0, 1])
    reserved = run(Plain(step_s=1), [0, 0], 40, **twins, reserved_output=(1, 1))
    assert (reserved.first_s.tolist(), reserved.preemptions) == ([1, 41], [0, 0])


@pytest.mark.parametrize("sharing", [{"tree": (0, [-1], [160])}, {"given": 160, "standing_blocks": 10}])
def test_a_shared_prefix_is_computed_held_and_read_once(sharing):
    settings = {"inputs": 170, "cache_blocks": 14, "reread_saving": 1}
    served = run(Plain(read_s=1), [0] * 4, 2, **settings, **sharing)
    assert served.hits[1:] == [160] * 3
    assert served.total_s.tolist() == [160 + 4 * 11] * 4


def test_the_prefix_that_was_used_least_recently_is_evicted_from_its_end():
    tree = ([0, 1, 0, 2, 0, 1], [-1] * 3, [64] * 3)
    served = run(Plain(step_s=1), np.arange(6) * 10, 1, inputs=65, cache_blocks=11, tree=tree)
    assert served.hits == [0, 0, 64, 0, 64, 32]


def test_the_states_that_ended_requests_leave_behind_evict_prefixes_too():
    settings = {"inputs": 65, "cache_blocks": 20, "tree": ([0, 1, 2, 0], [-1] * 3, [64] * 3)}
    hits = [run(Plain(step_s=1), [0, 9, 18, 27], 1, fixed_blocks=own, **settings).hits[-1] for own in (0, 6)]
    assert hits == [64, 0]


def test_drafts_take_the_steps_tokens_and_shorten_the_output():
    assert run(Plain(step_s=1), [0], 101, tokens_per_step=2.5).total_s.tolist() == [41]
    served = run(Plain(step_s=1), [0, 1], [999, 1], inputs=[1, 120], step_tokens=16, checked_tokens=4)
    assert served.first_s[1] == 10


def test_ranks_have_their_own_queues_and_step_together():
    served = run(Plain(step_s=1, each_s=0.01), [0, 0.5, 0.5], 3, inputs=[1, 100, 1], ranks=2, max_batch=1)
    assert served.total_s == pytest.approx([4.04, 4.56, 6.58])


def test_a_prefill_pool_hands_over_after_the_transfer():
    prefill = pool_of(Plain(each_s=0.01), 2, 1, inputs=100)
    served = run(Plain(step_s=1), [0, 0], 5, inputs=100, prefill=prefill, decodes_only=True, max_batch=1)
    assert (served.first_s.tolist(), served.total_s.tolist()) == ([2.5, 6.5], [6.5, 10.5])


def test_clients_send_when_they_have_their_answer():
    served = run(Plain(step_s=1), [0] * 40, 10, clients=Clients(4, 2, [0.25] * 40), max_batch=1)
    assert served.total_s[8:-4:2] == pytest.approx(39.75)


def test_the_least_loaded_replica_waits_far_less_than_each_in_turn():
    least, in_turn = (
        run(Plain(step_s=0.001), poisson(8 * 0.8), geometric(1000), replicas=8, max_batch=1, router=router)
        for router in ("least_loaded", "round_robin")
    )
    # One shared queue gives 1.29.
    assert 1.29 < least.total_s.mean() < 1.7 < 2.5 < in_turn.total_s.mean()
    assert least.busy_shares == pytest.approx(0.8, abs=0.04)


def test_only_a_prefix_aware_router_pools_the_replicas_caches():
    groups = np.random.default_rng(2).integers(0, 40, 2000)
    settings = {"inputs": 1700, "replicas": 4, "cache_blocks": 1500, "tree": (groups, [-1] * 40, [1600] * 40)}
    hits = {
        router: np.mean(run(Plain(0.01, 1e-4), poisson(8, 2000), 50, router=router, **settings).hits) / 1600
        for router in ROUTERS
    }
    assert hits.pop("prefix_aware") > 0.9
    assert all(share < 0.45 for share in hits.values())


def test_the_work_does_not_grow_with_the_output():
    few, many = (run(Plain(step_s=1 / n), poisson(2, 500), n).jumps for n in (1000, 1_000_000))
    assert many < 1.05 * few


@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_whatever_the_rules(seed):
    draw, count = np.random.default_rng(seed), 150
    parents = [-1, -1, 0, 0, 2, 2, 1]
    settings = {
        "inputs": draw.integers(1, 400, count),
        "tree": (draw.integers(-1, 7, count), parents, [40, 7, 90, 41, 500, 128, 300]),
        "fixed_blocks": draw.integers(0, 3, count),
        "replicas": int(draw.integers(1, 3)),
        "router": draw.choice([*ROUTERS]),
        "ranks": int(draw.integers(1, 3)),
        "block_tokens": (size := int(draw.choice([1, 16]))),
        "cache_blocks": int(draw.integers(300, 3000)) // size,
        "step_tokens": int(draw.choice([16, 512])),
        "max_batch": int(draw.choice([2, 16])),
        "checked_tokens": (checked := int(draw.choice([1, 4]))),
        "tokens_per_step": checked**0.7,
        "prefill_first": draw.random() < 0.3,
        "reserved_output": [(0, 0), (0.7, 0.1), (1, 1)][seed % 3],
        "decodes_only": draw.random() < 0.3,
        "reread_saving": 0.6,
    }
    served = run(Plain(0.01, 1e-4, 1e-6), poisson(20, count), draw.integers(1, 300, count), **settings)
    assert (served.first_s >= 0).all()
    assert (served.first_s <= served.total_s).all()
    assert np.isfinite(served.total_s).all()
