"""Split pools, power, buying, FLOP budgets and sweeps."""

import pytest

ROW = {
    "pools": [{"gpu": "l40s", "replicas": 10}],
    "traffic": {"rate_rps": 20, "input_tokens": 1000, "output_tokens": 100},
}
SERVERS = {"l40s": {"gpus": 4, "usd": 40_000, "owned": 1}}
BATCH = {"traffic": None, "prices": {"l40s": 1}}


def test_a_split_pays_for_moving_the_cache(plan):
    fast, slow = (
        plan("split", gpus=["l40s"], slo={"ttft_ms": 9000, "tpot_ms": 200}, split={"network_gbps": gbps})
        for gbps in (400, 1)
    )
    assert [pool["phase"] for pool in fast["pools"]] == ["both", "prefill", "decode"]
    assert all(side["slo_attainment"] >= 0.95 and side["max_rate_rps"] >= 10 for side in fast["comparison"])
    # 1,000 tokens of this model's cache are 131 MB: over a second at 1 Gb/s, before the first token.
    added_ms = slow["comparison"][1]["ttft_ms"]["p50"] - fast["comparison"][1]["ttft_ms"]["p50"]
    assert 1050 < added_ms < 1800


def test_capping_fits_more_servers_and_too_many_trip_the_brake(plan):
    def power(**policy):
        return plan("power", **ROW, power={"extra": [0.2, 0.8], **policy})

    capped, uncapped = (
        power(second_cap=0.4, cap_delay_s=0),
        power(first_cap=1, second_cap=1, high_priority_cap=1),
    )
    assert capped["typical_w"] < capped["peak_w"] < capped["provisioned_w"] == 10 * 350 * 1.4 * 1.2
    assert [row["gpus"] for row in capped["oversubscription"]] == [10, 12, 18]
    with_caps, without = capped["oversubscription"][1], uncapped["oversubscription"][1]
    assert with_caps["brakes"] < without["brakes"]
    assert uncapped["more_servers"] == 0
    assert capped["oversubscription"][2]["brakes"] > 0
    assert not capped["oversubscription"][2]["acceptable"]


def test_servers_are_bought_as_work_grows_with_a_spare(plan):
    hours = 2190 * 0.85 * 10
    buy = {
        "servers": SERVERS,
        "quarters": 3,
        "growth_per_quarter": "100%",
        "batch_gpu_hours": hours,
        "batch_gpu": "l40s",
    }
    answer = plan("buy", **BATCH | {"prices": {"l40s": 5}}, buy=buy)
    assert [(row["running"], row["owned"], row["rent"]) for row in answer["quarters"]] == [
        (3, 4, 0),
        (5, 6, 0),
        (10, 11, 0),
    ]
    assert answer["capital_usd"] == 10 * 40_000
    assert answer["energy_kwh"] == pytest.approx(18 * 4 * 350 * 1.4 * 1.2 / 1000 * 2190)
    budgeted = plan("buy", **BATCH | {"prices": {"l40s": 5}}, buy=buy, power_budget_w=10_000)
    assert [(row["running"], row["rent"]) for row in budgeted["quarters"]] == [(3, 0), (4, 1), (4, 6)]
    assert not any(
        row["buy"] for row in plan("buy", **BATCH | {"prices": {"l40s": 0.1}}, buy=buy)["quarters"]
    )


def test_cash_is_paid_when_a_server_is_bought_and_again_when_its_life_ends(plan):
    servers = {"l40s": {"gpus": 4, "usd": 40_000, "rentable": False}}
    buy = {"servers": servers, "quarters": 6, "spares": 0, "batch_gpu_hours": 1000, "batch_gpu": "l40s"}
    answer = plan("buy", **BATCH, buy=buy, site={"lifespan_years": 1})
    electricity_usd = 4 * 350 * 1.4 * 1.2 / 1000 * 2190 * 0.12
    assert [row["purchases_usd"] for row in answer["spending"]] == [40_000, 0, 0, 0, 40_000, 0]
    for row in answer["spending"]:
        assert row["depreciation_usd"] == pytest.approx(10_000)
        assert row["cash_usd"] == pytest.approx(row["purchases_usd"] + electricity_usd)
    assert answer["cash_usd"] == pytest.approx(80_000 + 6 * electricity_usd)
    assert answer["total_usd"] == pytest.approx(60_000 + 6 * electricity_usd)
    assert answer["book_value_usd"] == pytest.approx(20_000)


@pytest.mark.parametrize("owned", [0, 1])
def test_no_kind_of_server_is_bought_only_as_a_spare(plan, owned):
    servers = {
        "h100-sxm": {"usd": 250_000, "rentable": False},
        "l40s": {"usd": 200_000, "rentable": False, "owned": owned, "batch_speed": 0.5},
    }
    hours = 2190 * 0.85 * (3 * 8 + owned * 3)
    buy = {"servers": servers, "quarters": 1, "batch_gpu_hours": hours, "batch_gpu": "h100-sxm"}
    answer = plan("buy", **BATCH | {"prices": {"l40s": 5, "h100-sxm": 9}}, buy=buy)
    found = {row["gpu"]: (row["buy"], row["running"]) for row in answer["quarters"]}
    assert found == {"h100-sxm": (4, 3)} | ({"l40s": (0, 1)} if owned else {})


def test_buying_for_traffic_costs_more_if_the_gpus_are_slower(plan):
    answer = plan("buy", gpus=["l40s"], buy={"servers": {"l40s": {"gpus": 1, "usd": 10_000}}, "quarters": 1})
    usd = {row["gpus_are"]: row["total_usd"] for row in answer["sensitivity"]}
    assert usd["faster"] <= usd["central"] <= usd["planned"] <= usd["slower"]
    assert usd["faster"] < usd["slower"]
    assert answer["total_usd"] == usd["planned"]


def test_a_purchase_is_of_whole_replicas_inside_servers(plan, refusal, base):
    light = {"traffic": base["traffic"] | {"rate_rps": 0.1}, "gpus": ["l40s"], "serving": {"tp": 4}}
    buy = {"quarters": 2, "growth_per_quarter": 5, "batch_gpu_hours": 1, "batch_gpu": "l40s"}
    answer = plan("buy", **light, buy=buy | {"servers": {"l40s": {"gpus": 4}}})
    # The first quarter has a sixth of a replica's traffic, and the batch work still needs a second server.
    assert [row["rent"] for row in answer["quarters"]] == [2, 2]
    assert refusal("buy", **light, buy=buy | {"servers": {"l40s": {"gpus": 2}}}).field == "buy.servers"


def test_a_purchase_takes_no_more_than_is_available(plan, refusal):
    buy = {"servers": SERVERS, "batch_gpu_hours": 2190 * 0.85 * 10, "batch_gpu": "l40s", "spares": 0}
    assert plan("buy", **BATCH, buy=buy, available={"l40s": 8})["quarters"][0]["running"] >= 1
    assert refusal("buy", **BATCH, buy=buy, available={"l40s": 7}).field == "available"


def test_a_gpu_without_the_format_is_left_out_of_a_flop_budget(plan, refusal):
    given = {"compute": {"flops": 1e22}}
    answer = plan("compute", prices={"t4": 1, "l4": 1}, **given)
    assert {row["gpu"] for row in answer["scenarios"]} == {"l4"}
    assert "t4 cannot compute in bf16" in answer["warnings"][0]
    assert refusal("compute", prices={"t4": 1}, **given).field == "compute.dtype"


def test_a_sweep_replaces_a_key_however_it_is_spelled(plan):
    (case,) = plan("sweep", sweep={"Prices.H100": [0.5], "Traffic.Rate RPS": [1]})["cases"]
    assert (case["usd_per_hour"], case["fleet"]) == (0.5, "1 x 1 h100-sxm")


def test_shares_that_add_no_replica_are_not_tried_twice(plan):
    answer = plan("power", pools=[{"gpu": "h100-sxm", "replicas": 2}], power={"extra": [0.1, 0.2]})
    assert [row["gpus"] for row in answer["oversubscription"]] == [2]
    assert any("adds a whole replica" in warning for warning in answer["warnings"])


def test_a_flop_budget_is_counted_by_hand(plan):
    given = {
        "flops": 312e12 * 3600 * 8760 * 100,
        "mfu": [0.25, 0.5],
        "lifespan_years": [1, 2],
        "usd_per_gpu": 8760,
        "kg_per_gpu": 2,
    }
    site = {
        "pue": 1,
        "host_w_per_gpu": 100,
        "usd_per_kwh": 0,
        "grid_g_per_kwh": 500,
        "embodied_kg_per_gpu": 100,
    }
    answer = plan("compute", prices={"a100-sxm-40gb": 2}, compute=given, site=site)
    assert (answer["fewest_gpus"], answer["most_gpus"]) == (100, 400)
    expected = {
        "gpu_hours": 400 * 8760,
        "rented_usd": 800 * 8760,
        "owned_usd": 400 * 8760,
        "break_even_utilisation": 0.5,
        "energy_kwh": 200 * 8760,
        "carbon_kg": 100 * 8760 + 400 * 100,
        "mass_kg": 800,
    }
    assert {name: answer["scenarios"][0][name] for name in expected} == pytest.approx(expected)


def test_a_sweep_gives_each_cases_own_fleet_and_keeps_going_past_a_refusal(plan):
    cases = plan("sweep", sweep={"slo.tpot_ms": [1, 50]})["cases"]
    assert "The best tpot_ms" in cases[0]["error"]
    assert cases[1]["usd_per_hour"] == plan("fleet")["usd_per_hour"]


@pytest.mark.parametrize(
    ("kind", "change", "field"),
    [
        ("replay", {}, "pools"),
        ("replay", {"pools": [{"gpu": "b200"}]}, "pools.0.gpu"),
        ("replay", {"pools": [{"gpu": "l40s", "replicas": 0}]}, "pools.0.replicas"),
        ("split", {"split": {"power_caps": [500]}}, "split.power_caps"),
        ("power", {"power": {"first_threshold": 0.95}}, "power.first_threshold"),
        ("power", ROW | {"traffic": ROW["traffic"] | {"rate_rps": 1e-3}}, "traffic"),
        ("search", {"gpu_info": {}}, "gpu_info"),
        ("buy", {}, "buy.servers"),
        ("buy", {"buy": {"servers": SERVERS, "batch_gpu_hours": 5}}, "buy.batch_gpu"),
        ("buy", {"buy": {"servers": SERVERS, "growth_per_quarter": 10}}, "buy.growth_per_quarter"),
        ("compute", {}, "compute.flops"),
        ("sweep", {"sweep": {"model.size": [1]}}, "sweep.model.size"),
        ("flet", {}, "kind"),
    ],
)
def test_a_bad_plan_names_its_field(refusal, kind, change, field):
    assert refusal(kind, **change).field == field
