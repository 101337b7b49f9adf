import numpy as np
import pytest


def trace(gaps_s, inputs, outputs):
    rows = zip(np.cumsum(gaps_s), *np.broadcast_arrays(inputs, outputs, gaps_s)[:2], strict=True)
    return "arrival_s,input_tokens,output_tokens\n" + "".join(f"{at:.6f},{i},{o}\n" for at, i, o in rows)


def gpus(answer, name=None):
    return sum(
        pool["replicas"] * pool["gpus_per_replica"] for pool in answer["pools"] if name in (None, pool["gpu"])
    )


def test_a_fleet_holds_its_slo_and_one_replica_fewer_does_not(plan):
    # A rate must hold on other draws too, so that one replica fewer may pass on the first. A trace has none.
    traffic = {"trace_text": trace(np.random.default_rng(0).exponential(0.1, 3000), 1000, 200)}
    answer = plan("fleet", traffic=traffic)
    (pool,) = answer["pools"]
    assert (pool["gpu"], pool["gpus_per_replica"]) == ("l40s", 1)
    assert answer["usd_per_hour"] == pytest.approx(0.99 * pool["replicas"])
    assert answer["best_single_type"] == {"gpu": "l40s", "usd_per_hour": answer["usd_per_hour"]}
    assert answer["replay"]["slo_attainment"] >= answer["replay"]["slo_attainment_with_headroom"] >= 0.95
    assert (
        answer["replay"]["power_w"]["mean"] <= answer["replay"]["power_w"]["peak"] <= answer["provisioned_w"]
    )
    fewer = plan("replay", traffic=traffic, pools=[{"gpu": "L40S", "replicas": pool["replicas"] - 1}])
    assert fewer["replay"]["slo_attainment_with_headroom"] < 0.95


def test_bursts_take_more_than_their_mean_rate(plan):
    steady, bursts = np.full(1200, 0.25), np.tile([*[0.02] * 119, 27.62], 10)
    even, bursty = (
        plan("fleet", traffic={"trace_text": trace(gaps, 1000, 50)}, gpus=["l40s"])
        for gaps in (steady, bursts)
    )
    assert gpus(bursty) >= 3 * gpus(even)
    assert bursty["replay"]["slo_attainment"] >= 0.95


def test_long_prompts_go_to_the_fast_gpu_and_the_rest_to_the_cheap_one(plan):
    random = np.random.default_rng(0)
    long = random.random(4000) < 0.02
    text = trace(random.exponential(1 / 60, 4000), np.where(long, 7000, 200), np.where(long, 50, 600))
    answer = plan(
        "fleet",
        traffic={"trace_text": text},
        slo={"ttft_ms": 580, "tpot_ms": 60, "attainment": 0.995},
        prices={"h100-sxm": 9, "l40s": 0.3},
    )
    # The 0.5% that may miss are a quarter of the long prompts.
    on_fast = [
        row for row in answer["routing"] if (row["max_input_tokens"], row["gpu"]) == (8192, "h100-sxm")
    ]
    assert sum(row["share_of_bucket"] for row in on_fast) >= 0.75
    assert gpus(answer, "l40s") > 0
    assert answer["saving"] == pytest.approx(
        1 - answer["usd_per_hour"] / answer["best_single_type"]["usd_per_hour"]
    )
    assert answer["saving"] > 0.1
    assert answer["replay"]["slo_attainment"] >= 0.995


def test_limits_move_the_mix_and_are_named_when_nothing_is_within_them(plan, refusal):
    assert gpus(plan("fleet", available={"l40s": 1}), "h100-sxm") == 1
    assert gpus(plan("fleet", power_budget_w=1200), "h100-sxm") == 1
    assert refusal("fleet", available={"l40s": 1, "h100": 0}).field == "available"
    assert refusal("fleet", power_budget_w=700).field == "power_budget_w"


@pytest.mark.parametrize("objective", ["watts", "carbon"])
def test_another_objective_pays_more_to_draw_less(plan, objective):
    cheap, frugal = plan("fleet"), plan("fleet", objective=objective)
    assert frugal["usd_per_hour"] > cheap["usd_per_hour"]
    assert frugal["replay"]["power_w"]["mean"] < cheap["replay"]["power_w"]["mean"]
    assert frugal["carbon_kg_per_hour"] < cheap["carbon_kg_per_hour"]


def test_the_base_of_the_day_is_reserved_and_its_peak_rented(plan):
    answer = plan("fleet", prices={"l40s": {"on_demand": 1, "reserved": 0.6}}, daily_curve=[0.3, 0.3, 1, 0.3])
    low, _, high, _ = (row["replicas"] for row in answer["schedule"])
    assert answer["reservations"] == [{"gpu": "l40s", "reserved_gpus": low, "peak_gpus": high}]
    assert low < high
    assert answer["usd_per_hour"] == pytest.approx(0.6 * low + (high - low) / 4)


def test_two_models_each_hold_their_own_slo(plan, base):
    one = {name: base[name] for name in ("model", "traffic")}
    other = one | {"model": "Qwen/Qwen2.5-7B-Instruct", "slo": {"tpot_ms": 15}}
    answer = plan("fleet", model=None, traffic=None, workloads=[one, other])
    assert {pool["gpu"] for pool in answer["pools"] if pool["model"] == other["model"]} == {"h100-sxm"}
    assert [row["slo_attainment"] >= 0.95 for row in answer["models"]] == [True, True]


def test_traffic_that_is_held_out_can_show_that_a_plan_fails(plan):
    text = trace([*[1.0] * 100, *[0.05] * 2000], 1000, 100)
    answer = plan("fleet", traffic={"trace_text": text, "hold_out": 0.5}, gpus=["l40s"])
    assert answer["replay"]["slo_attainment"] == 1
    assert answer["held_out_replay"]["slo_attainment"] < 0.2


@pytest.mark.slow
def test_a_large_fleet_is_replayed_in_part_and_grows_with_its_traffic(plan, base):
    small, large = (
        plan("fleet", traffic=base["traffic"] | {"rate_rps": rate}, gpus=["l40s"]) for rate in (10, 100_000)
    )
    assert 0.6 < gpus(large) / gpus(small) / 10_000 < 1.05
    assert large["replay"]["requests"] < 30_000
    assert 0.6 < large["replay"]["power_w"]["mean"] / large["provisioned_w"] <= 1


@pytest.mark.parametrize("kind", ["fleet", "search"])
@pytest.mark.parametrize("name", ["ttft_ms", "tpot_ms"])
def test_an_slo_that_nothing_meets_names_what_binds_and_the_best(refusal, base, kind, name):
    error = refusal(kind, slo=base["slo"] | {name: 1})
    assert error.field == f"slo.{name}"
    assert f"The best {name} is" in error.message


def test_a_plan_as_people_type_it_gives_the_same_answer(plan):
    typed = plan(
        "fleet",
        traffic={"Rate RPS": "10", "Input-Tokens": "1 000", "output_tokens": 200.0},
        slo={"TTFT_ms": 1e3, "tpot_ms": 50, "attainment": "95%"},
        prices={"NVIDIA H100 80GB HBM3": "$9", "L40S": "0,99"},
    )
    assert typed == plan("fleet")


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"modle": 1}, "modle"),
        ({"model": None}, "model"),
        ({"model": "meta-llama/Llama-3.1-405B", "serving": {"tp": 1, "pp": 1}}, "serving"),
        ({"traffic": {"input_tokens": 5, "output_tokens": 5}}, "traffic.rate_rps"),
        ({"traffic": {"rate_rps": -1}}, "traffic.rate_rps"),
        ({"traffic": {"rate_rps": 1, "input_tokens": 5}}, "traffic.output_tokens"),
        ({"traffic": {"rate_rps": 1, "input_tokens": 10**7, "output_tokens": 1}}, "traffic"),
        ({"traffic": {"trace": "absent.csv"}}, "traffic.trace"),
        ({"traffic": {"trace_text": ""}}, "traffic.trace"),
        ({"traffic": {"trace_text": "time_s,isl,osl\n0,500,50\n1e-9,500,50\n"}}, "traffic.time_unit"),
        ({"prices": "absent.csv"}, "prices"),
        ({"traffic": [1]}, "traffic"),
        ({"slo": {"attainment": 95}}, "slo.attainment"),
        ({"slo": {"p99": 5}}, "slo.p99"),
        ({"prices": {"h1000": 1}}, "prices"),
        ({"prices": {"l40s": "cheap"}}, "prices.l40s"),
        ({"prices": {"h100": 1, "h100-sxm": 2}}, "prices"),
        ({"prices": []}, "prices"),
        ({"gpus": ["b200"]}, "prices"),
        ({"available": {"l40s": 1.5}}, "available.l40s"),
        ({"serving": {"tp": [1, 0]}}, "serving.tp"),
        ({"daily_curve": [0]}, "daily_curve"),
        ({"site": {"pue": 0.5}}, "site.pue"),
        ({"version": 2}, "version"),
    ],
)
def test_a_bad_plan_names_its_field(refusal, change, field):
    assert refusal("fleet", **change).field == field


@pytest.mark.slow
def test_a_sliver_of_a_trace_that_is_too_large_to_make_whole_gets_its_pool(plan):
    text = trace(np.full(4000, 0.01), np.where(np.arange(4000) % 4000 == 2000, 15_000, 2000), 20)
    answer = plan(
        "fleet",
        traffic={"trace_text": text, "rate_rps": 2_000_000},
        slo={"ttft_ms": 1500, "attainment": 1},
        prices={"h100-sxm": 30, "l40s": 1},
    )
    shares = {pool["gpu"]: pool["traffic_share"] for pool in answer["pools"]}
    assert shares["h100-sxm"] == pytest.approx(1 / 4000, rel=0.5)
    # The long prompts come in one burst, so their pool is far larger than their share.
    assert gpus(answer, "h100-sxm") < gpus(answer, "l40s") / 20
    assert answer["replay"]["slo_attainment"] == 1
