"""``cluster serving``, on metrics whose traffic and servers are known."""

import json
import re
from functools import cache

import pytest
import yaml
from pytest import approx

import gpucast
from benchmarks.made_up_vllm import MODEL, START_S, deployment_on, metrics_text, served_requests
from gpucast_models.loading import load_predictor
from gpucast_planner.spec.slo import Slo
from gpucast_service.app import create_app

SLO = {"ttft_ms": 1000, "tpot_ms": 25}
PRICES = {"h100-sxm": 2}
# No request meets it, which ends a study after its calibration.
HOPELESS = {"tpot_ms": 0.5, "prices": PRICES}


@cache
def server(slowdown=1.15, rates=(1, 4, 2), **settings):
    deployment = deployment_on(**settings)
    return served_requests(deployment, rates, slowdown), deployment.memory.cache_tokens(1)


@cache
def text(labels='instance="a"', name=MODEL, has_cache=True, **settings):
    requests, cache_tokens = server(**settings)
    return metrics_text(requests, labels, cache_tokens * has_cache, name)


def serving(*files, **options):
    return gpucast.cluster_serving(metrics=[it.encode() for it in files], **options)


def only(*files, **options):
    (deployment,) = serving(*files, **options)["deployments"]
    return deployment


def codes(answer):
    return {notice["code"] for notice in answer["notices"]}


def rewritten(metrics, change):
    """``change(series, value, seconds)`` gives a sample's value, or None to drop it."""
    samples = (line.rsplit(" ", 2) for line in metrics.splitlines())
    new = ((name, change(name, float(it), int(ms) // 1000 - START_S), ms) for name, it, ms in samples)
    return "".join(f"{name} {value} {ms}\n" for name, value, ms in new if value is not None)


def page_at(metrics, seconds):
    ending = f" {START_S + seconds}000"
    return "".join(f"{it.removesuffix(ending)}\n" for it in metrics.splitlines() if it.endswith(ending))


def true_attainment(rate_rps, slowdown):
    requests = served_requests(deployment_on(), [rate_rps] * 2, slowdown, seed=5)
    tpot_s = (requests.end_s - requests.first_s) / (requests.outputs - 1).clip(lower=1)
    return Slo(**SLO).met_by(1000 * (requests.first_s - requests.arrival_s), 1000 * tpot_s).mean()


def test_traffic_is_recovered():
    found, requests = only(text()), server()[0]
    traffic, peak = found["traffic"], found["peak"]
    assert traffic["rate_rps"] == approx(7 / 3, rel=0.01)
    assert traffic["input_tokens"] == approx(requests.inputs.mean(), rel=0.01)
    assert traffic["output_tokens"] == approx(requests.outputs.mean(), rel=0.01)
    assert traffic["prefix_cache_hit_rate"] == approx(0.3, abs=0.01)
    assert traffic["ttft_ms"] == approx(1000 * (requests.first_s - requests.arrival_s).mean(), rel=0.01)
    assert (traffic["input_length_cv"], traffic["output_length_cv"]) == approx((0.7, 0.7), abs=0.06)
    assert 3.3 < peak["rate_rps"] < 4.4


def test_the_command_finds_the_true_limit_and_writes_a_plan_that_gives_its_fleet(cli, tmp_path):
    (metrics := tmp_path / "vllm.prom").write_text(text())
    (prices := tmp_path / "prices.json").write_text(json.dumps(PRICES))
    plan, bundle = tmp_path / "plan.yaml", tmp_path / "mine"
    flags = ["--metrics", metrics, "--gpu", "h100-sxm", "--prices", prices, "--plan", plan, "--out", bundle]
    run = cli("cluster", "serving", *flags, "--ttft-ms", 1000, "--tpot-ms", 25, "--json")
    (found,) = run.json_lines[0]["deployments"]
    fit, limit = found["calibration"], found["max_rate_rps"]
    assert (found["gpus_per_replica"], found["usd_per_hour"], found["missing"]) == (1, 2, [])
    assert fit["slowdown"] == approx(1.15, rel=0.06) and fit["tpot_error_after"] < 0.04
    assert fit["replayed_tpot_ms"] == approx(found["peak"]["tpot_ms"], rel=0.06)
    assert true_attainment(0.88 * limit["value"], 1.15) > 0.95 > true_attainment(1.12 * limit["value"], 1.15)
    assert limit["low"] < limit["value"] < limit["high"]
    assert found["headroom"]["value"] == approx(limit["value"] / found["peak"]["rate_rps"] - 1)
    assert yaml.safe_load(plan.read_text()) == found["plan"]
    fleet = cli("plan", "fleet", plan, "--model", bundle, "--json").json_lines[0]
    assert fleet["pools"] == found["cheapest"]["pools"] and fleet["pools"][0]["basis"] == "calibrated"
    assert cli("plan", "replay", plan, "--model", bundle).status == 0


def test_a_slow_server_stays_slow_far_from_the_loads_that_it_had():
    answer = serving(text(slowdown=1.7, rates=(0.3, 0.5)), gpu="h100-sxm", **SLO)
    (found,) = answer["deployments"]
    # By chance, its 238 prompts are 8% shorter than those that it is then tried on, and vary less.
    assert true_attainment(0.8 * found["max_rate_rps"]["value"], 1.7) > 0.95
    assert "slower_than_predicted" in codes(answer)
    assert [(it["gpu"], it["replicas"]) for it in found["cheapest"]["pools"]] == [("h100-sxm", 1)]


@pytest.mark.parametrize(
    ("metrics", "options", "missing"),
    [
        ({}, {}, ["gpu"]),
        ({"name": "chat"}, {"gpu": "h100-sxm"}, ["llm"]),
        ({"has_cache": False}, {"gpu": "h100-sxm"}, ["tp"]),
        ({}, {"gpu": "l4"}, ["tp"]),
        ({"name": "chat"}, {"gpu": "h100-sxm", "llm": "meta-llama/Llama-3.1-405B", "tp": 1}, ["tp"]),
        # These are told, and the latencies show that they cannot be so.
        ({}, {"gpu": "l4", "tp": 1}, []),
        ({"slowdown": 4, "rates": (0.3, 0.5)}, {"gpu": "h100-sxm"}, []),
    ],
)
def test_servers_that_are_not_known_get_their_traffic_and_no_other_number(metrics, options, missing):
    answer = serving(text(**metrics), **options)
    (found,) = answer["deployments"]
    assert found["missing"] == missing and found["traffic"]["rate_rps"] > 0
    assert [found[it] for it in ("headroom", "max_rate_rps", "replicas_needed", "cheapest")] == [None] * 4
    assert ("deployment_unknown" if missing else "implausible") in codes(answer)


@pytest.mark.parametrize("settings", [{"tp": 2}, {"dtype": "fp8"}])
def test_the_cache_tells_the_layout_and_the_format(settings):
    plan = only(text(rates=(1,), **settings), gpu="h100-sxm", **HOPELESS)["plan"]
    assert (plan["pools"][0] | plan["serving"]).items() >= ({"tp": 1} | settings).items()


def test_dcgm_tells_a_pods_gpus():
    own = 'Hostname="n1",modelName="NVIDIA H100 80GB HBM3",namespace="chat",pod="vllm-0"'
    dcgm = "".join(f'DCGM_FI_DEV_FB_USED{{gpu="{gpu}",{own}}} 70000\n' for gpu in range(2))
    placed, elsewhere = (f'namespace="{it}",pod="vllm-0"' for it in ("chat", "other"))
    files = (text(labels, has_cache=False, rates=(1,), tp=2) for labels in (placed, elsewhere))
    answer = serving(*files, dcgm, **HOPELESS)
    found = {it["name"]: (it["gpu"], it["gpus_per_replica"]) for it in answer["deployments"]}
    assert found == {f"{MODEL}@chat": ("h100-sxm", 2), f"{MODEL}@other": (None, None)}


def test_a_served_name_is_never_opened_or_looked_up(tmp_path, monkeypatch):
    monkeypatch.setattr("gpucast_data.llm.resolving.from_hub", pytest.fail)
    (tmp_path / "config.json").write_text("{}")
    for name in ("someone/private-model", str(tmp_path)):
        assert only(text(name=name))["missing"] == ["llm", "gpu"]
    for name in (
        "/models/Llama-3.1-8B-Instruct/",
        "/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/a",
    ):
        assert only(text(name=name))["plan"]["model"] == MODEL


def test_a_restart_and_a_gap_change_no_mean_and_make_no_peak():
    whole = only(text())
    before = dict(line.rsplit(" ", 1) for line in page_at(text(), 120).splitlines())

    def change(series, value, seconds):
        is_counter = "info" not in series and "running" not in series
        return None if 400 < seconds < 560 else value - float(before[series]) * (seconds > 120 and is_counter)

    found = only(rewritten(text(), change))
    assert found["traffic"]["restarts"] == 1 and found["traffic"]["seen_share"] < 0.8
    for name in ("rate_rps", "input_tokens", "tpot_ms", "input_length_cv"):
        assert found["traffic"][name] == approx(whole["traffic"][name], rel=1e-6)
    assert found["peak"]["rate_rps"] == approx(whole["peak"]["rate_rps"], rel=0.05)


def test_replicas_are_those_that_ran_together_and_unlike_servers_stand_apart():
    early, late = (
        rewritten(text(f'instance="{name}"'), lambda _, value, seconds, at=at: value if at(seconds) else None)
        for name, at in (("b", lambda it: it <= 450), ("c", lambda it: it >= 450))
    )
    first, second = serving(text(), early, late, text('instance="d"', rates=(1,), tp=2))["deployments"]
    assert (first["replicas"], second["replicas"], second["name"]) == (2, 1, f"{MODEL}#2")
    assert first["traffic"]["rate_rps"] == approx(14 / 3, rel=0.01)


def test_a_page_of_one_moment_gives_lengths_and_no_rate():
    created = f'vllm:request_prompt_tokens_created{{instance="%s",model_name="{MODEL}"}} 1.7e9\n'
    pages = (page_at(text(f'instance="{it}"'), at) + created % it for it, at in (("a", 300), ("b", 900)))
    found = only(*pages, gpu="h100-sxm")
    assert (found["missing"], found["replicas"], found["headroom"]) == (["rate_rps"], 1, None)
    assert found["traffic"]["input_tokens"] == approx(1500, rel=0.05) and found["traffic"]["rate_rps"] is None


def test_a_limit_on_the_batch_shows_where_requests_wait():
    lines = (
        f'vllm:{name}{{instance="a",model_name="{MODEL}"}} {value} {START_S + seconds}000\n'
        for seconds in range(0, 901, 30)
        for name, value in (("num_requests_waiting", 2 * (300 < seconds < 600)), ("kv_cache_usage_perc", 0.1))
    )
    capped = rewritten(text(), lambda series, value, _: min(value, 8) if "running" in series else value)
    assert only(capped + "".join(lines), gpu="h100-sxm", **HOPELESS)["plan"]["pools"][0]["max_batch"] == 8


def test_headroom_that_the_servers_own_record_denies_is_not_given():
    def late(series, value, _):
        is_bounded = "first_token_seconds_bucket" in series and "Inf" not in series
        return 0.8 * value if is_bounded else value

    answer = serving(rewritten(text(), late), gpu="h100-sxm", **SLO)
    assert "contradicted" in codes(answer) and answer["deployments"][0]["headroom"] is None


def test_drafts_and_split_pools_are_seen():
    def with_counters(**multiples):
        lines = [line for line in text().splitlines(keepends=True) if "prompt_tokens_sum" in line]
        return text() + "".join(
            rewritten("".join(lines), lambda _, value, __, by=by: by * value).replace(
                "request_prompt_tokens_sum", f"{name}_total"
            )
            for name, by in multiples.items()
        )

    drafted = with_counters(
        spec_decode_num_drafts=1, spec_decode_num_draft_tokens=2, spec_decode_num_accepted_tokens=0.75
    )
    assert (
        only(drafted)["plan"]["serving"].items() >= {"speculative_tokens": 2, "acceptance_rate": 0.5}.items()
    )
    answer = serving(with_counters(external_prefix_cache_hits=0.7), gpu="h100-sxm")
    assert "split_deployment" in codes(answer) and answer["deployments"][0]["headroom"] is None


def test_options_of_one_deployment_need_its_name_and_several_share_a_plan(cli, tmp_path):
    both = text(), text('instance="b"', "Qwen/Qwen3-8B")
    with pytest.raises(gpucast.InputError, match=r"tp describes one deployment.*Qwen/Qwen3-8B"):
        serving(*both, tp=1)
    assert only(*both, deployment="Qwen/Qwen3-8B", tp=1)["model"] == "Qwen/Qwen3-8B"
    (metrics := tmp_path / "vllm.prom").write_text("".join(both))
    run = cli("cluster", "serving", "--metrics", metrics, "--plan", plan := tmp_path / "plan.yaml")
    assert re.search(r"Headroom +not known: give gpu", run.out)
    assert len(yaml.safe_load(plan.read_text())["workloads"]) == 2
    assert cli("cluster", "serving", "--metrics", metrics, "--plan", metrics).status == 1


def test_names_can_be_hidden():
    answer = serving(
        text('namespace="ada"', "adas-model"), text('namespace="b"', "adas-model"), hide_names=True
    )
    assert "ada" not in json.dumps(answer)


def test_the_service_answers_as_python_does_and_takes_no_address_or_path(tmp_path):
    client, options = create_app(load_predictor(None)).test_client(), {"gpu": "h100-sxm", **HOPELESS}

    def post(**body):
        return client.post("/v1/cluster/serving", json=body)

    answer = post(metrics=text(), **options).json
    assert answer == serving(text(), **options) and answer["deployments"][0]["calibration"]
    for field, value in (("prometheus", "http://127.0.0.1"), ("llm", str(tmp_path))):
        refusal = post(metrics=text(), **{field: value})
        assert (refusal.status_code, refusal.json["error"]["field"]) == (400, field)
    assert "Export the metrics" in post().json["error"]["message"]
