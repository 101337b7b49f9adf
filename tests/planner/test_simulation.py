"""The simulator with real step costs, against the formulas and against measured closed-loop runs."""

import numpy as np
import pytest

from gpucast_data.readers.traces.requests import Requests
from gpucast_planner.simulation.pools import replay, whole_pool
from gpucast_planner.simulation.replay import serve
from gpucast_planner.simulation.replica_options import options_for
from gpucast_planner.simulation.served_model import read_workload
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.traffic import TraceTraffic
from research.replay_validation import closed_loop_errors
from research.routing_validation import breakdown_rps, stages


@pytest.fixture
def option(predictor, base):
    plan = Plan(base, predictor)
    return options_for(plan, plan.given, plan.prices)[0]


def test_the_tables_give_the_deployments_own_step_costs(option):
    random = np.random.default_rng(0)
    tokens, batch, context, cached = (
        np.round(2 ** random.uniform(*ends, 300)) for ends in ((4, 13), (0, 8), (6, 13), (7, 14))
    )
    tokens[:100], batch[-100:] = 0, 0
    exact = option.deployment.step(
        tokens, batch, context, cached + tokens, cached_tokens=cached, reread_tokens=0
    )
    step_s, watts = np.transpose(
        [
            option.steps.step(int(new), middle, int(decoding), length)
            for new, middle, decoding, length in zip(tokens, cached + tokens / 2, batch, context, strict=True)
        ]
    )
    for ours, theirs in ((1000 * step_s, exact.time_ms), (watts + option.gpu.idle_w, exact.power_w)):
        errors = np.abs(ours / theirs - 1)
        assert errors.mean() < 0.015
        assert errors.max() < 0.2


@pytest.mark.parametrize(("rate_rps", "is_lost"), [(5, False), (100, True)])
def test_a_replay_gives_up_only_when_it_is_lost(predictor, base, rate_rps, is_lost):
    plan = Plan(base | {"traffic": base["traffic"] | {"rate_rps": rate_rps}}, predictor)
    workload = read_workload(plan, plan.given)
    pool = whole_pool(workload, workload.options[0])
    whole, short = (replay(pool, headroom=True, may_give_up=may) for may in (False, True))
    assert (whole.misses > 0.05) == (short.misses > 0.05) == is_lost
    assert np.isinf(short.served.finish_s).any() == is_lost
    assert np.array_equal(whole.served.finish_s, short.served.finish_s) != is_lost


def test_a_lone_request_sees_what_predict_says(option, predictor):
    served = serve(option, 1, Requests(100.0 * np.arange(3), np.full(3, 1000), np.full(3, 200)))
    lengths = {"input_tokens": 1000, "output_tokens": 200}
    answer = predictor.predict(
        {"op": "llm_inference", "gpu": option.gpu.name, "model": option.deployment.server.model, **lengths}
    )
    assert served.ttft_ms == pytest.approx(answer["ttft_ms"]["value"], rel=0.03)
    assert served.tpot_ms == pytest.approx(answer["tpot_ms"]["value"], rel=0.01)


@pytest.mark.parametrize("scale", [0.5, 8])
def test_a_resized_trace_keeps_its_length_and_its_burst(scale):
    arrival_s = np.concatenate([np.linspace(0, 90, 1000), np.linspace(90, 100, 1000)])
    requests = TraceTraffic(Requests(arrival_s, np.repeat([100, 900], 1000), np.full(2000, 5))).requests(
        scale
    )
    late = requests.arrival_s > 90
    assert len(requests) == 2000 * scale
    assert (np.diff(requests.arrival_s) >= 0).all()
    assert late.mean() == pytest.approx(0.5, abs=0.04)
    assert requests.input_tokens[late].mean() == pytest.approx(900, rel=0.03)


@pytest.mark.slow
def test_replay_agrees_with_measured_closed_loop_runs(predictor, shared_datasets):
    errors = closed_loop_errors([shared_datasets], predictor, runs=60)
    assert errors["tpot_ms"].median() < 0.15
    assert errors["ttft_ms"].median() < 0.45


@pytest.mark.slow
def test_routers_break_down_in_the_order_that_llm_d_measured(predictor, shared_datasets):
    found = stages(shared_datasets, predictor)
    ttft_s = found.pivot_table("replayed", ["workload", "rate_per_s"], "router")
    assert (ttft_s["prefix_aware"] < ttft_s[["least_loaded", "round_robin"]].min(axis=1)).all()
    rates = breakdown_rps(found)
    assert rates["replayed"].tolist() == pytest.approx(rates["measured"].tolist(), rel=0.35)
