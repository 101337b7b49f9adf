"""llm-d's routes, called as its Go client calls them. The training entries are made up."""

import json
import random
import re
import time

import numpy as np
import pytest
from jsonschema import validate

from gpucast_data.schema.errors import InputError
from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.loading import load_predictor
from gpucast_models.predictor import Predictor
from gpucast_models.stats.intervals import Interval
from gpucast_models.workloads.llm_serving.arrival_correction import fit_correction
from gpucast_service.app import app_for, create_app
from gpucast_service.context import ServiceContext
from gpucast_service.llmd import forecaster
from gpucast_service.routes.llmd import paths
from gpucast_service.settings import ServiceSettings

CHAT = {"model": "meta-llama/Llama-3.1-8B", "gpu": "h100-sxm", "input_tokens": 1000, "output_tokens": 200}
IDLE = {
    "kv_cache_percentage": 0,
    "input_token_length": 1000,
    "num_request_waiting": 0,
    "num_request_running": 0,
    "num_tokens_generated": 1,
    "prefix_cache_score": 0,
    "encoder_input_size": 0,
    "encoder_matched_size": 0,
    "prefill_tokens_in_flight": 0,
    "decode_tokens_in_flight": 0,
}
BUSY = IDLE | {"num_request_running": 31, "kv_cache_percentage": 0.077}
RFC_3339 = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)"


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(None)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(forecaster, "REFRESH_S", 0.2)

    def written(deployments, url=None):
        (tmp_path / "deployments.json").write_text(json.dumps(deployments))
        url = url or f"sqlite:///{tmp_path}/seen.db"
        return ServiceSettings(deployments=tmp_path / "deployments.json", observations_url=url)

    return written


@pytest.fixture
def replica(predictor, settings):
    return lambda deployments, url=None: create_app(predictor, settings(deployments, url)).test_client()


@pytest.fixture
def client(replica):
    return replica({"chat": CHAT})


def times(client, requests, base=""):
    answer = client.post(f"{base}/predict/bulk/strict", json={"requests": requests})
    assert answer.status_code == 200, answer.text
    return np.array([[one["ttft_ms"], one["tpot_ms"]] for one in answer.json["predictions"]])


def loads(count, seed):
    rng = random.Random(seed)
    return [
        IDLE
        | {
            "input_token_length": rng.randint(10, 8000),
            "prefix_cache_score": rng.random(),
            "num_request_waiting": (waiting := rng.choice([0, 0, 1, 5])),
            "num_request_running": waiting + (running := rng.randint(0, 200)),
            "kv_cache_percentage": running * rng.random() / 200,
        }
        for _ in range(count)
    ]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def learned(client):
    return sum(one["entries"] for one in client.get("/status").json["learned"])


@pytest.mark.parametrize("base", ["", "/llm-d/chat"])
def test_every_call_of_the_go_client_gets_what_it_decodes(client, base):
    entry = BUSY | {"actual_ttft_ms": 80, "actual_tpot_ms": 0, "timestamp": "2026-05-13T14:30:00.123456789Z"}
    calls = {
        "status": (None, "200"),
        "model/download/info": (None, "200"),
        "predict": (IDLE, "200"),
        "predict/bulk": ({"requests": [IDLE, {}]}, "200"),
        "predict/bulk/strict": ({"requests": [IDLE, BUSY | {"pod_type": "both", "new_field": 1}]}, "200"),
        "add_training_data_bulk": ({"entries": [entry]}, "202"),
    }
    answers = {}
    for route, (body, status) in calls.items():
        ((method, described),) = paths()[f"/llm-d/{{deployment}}/{route}"].items()
        answer = client.open(f"{base}/{route}", method=method, json=body)
        assert str(answer.status_code) == status
        validate(answer.json, described["responses"][status]["content"]["application/json"]["schema"])
        answers[route] = answer.json
    assert answers["status"]["model_type"] == answers["model/download/info"]["model_type"] == "lightgbm"
    assert all(
        re.fullmatch(RFC_3339, answers["predict"][name]) for name in ("predicted_at", "last_model_load")
    )
    lenient = answers["predict/bulk"]
    assert (lenient["predictions"][1], lenient["errors"][0]["index"]) == (None, 1)
    assert (lenient["successful_predictions"], lenient["failed_predictions"]) == (1, 1)


def test_untrained_answers_are_the_serving_models_with_its_margin(client, predictor):
    for request, concurrency in ((IDLE, 1), (BUSY, 32)):
        steady = {"op": "llm_inference", "concurrency": concurrency, "requests_per_client": 10**6}
        answer = predictor.predict(CHAT | steady)
        for name, got in zip(("ttft_ms", "tpot_ms"), times(client, [request])[0], strict=True):
            value, high = answer[name]["value"], answer[name]["high"]
            assert got == pytest.approx(value * (high / value) ** (1.2816 / 1.6449), rel=0.02)


@pytest.mark.parametrize(
    ("name", "more", "column"),
    [
        ("num_request_waiting", lambda value: value + 3, 0),
        ("input_token_length", lambda value: 2 * value, 0),
        ("prefix_cache_score", lambda value: value / 2, 0),
        ("num_request_running", lambda value: 2 * value + 1, 1),
        ("kv_cache_percentage", lambda value: (1 + value) / 2, 1),
    ],
)
def test_more_load_is_slower(client, name, more, column):
    requests = loads(300, seed=1)
    heavier = [one | {name: more(one[name])} for one in requests]
    for one in heavier if name == "num_request_waiting" else ():
        one["num_request_running"] += 3
    ratios = times(client, heavier)[:, column] / times(client, requests)[:, column]
    assert ratios.min() > 0.98
    assert np.median(ratios) > 1.05


def test_full_caches_batch_limits_roles_and_whole_request_timing(replica):
    client = replica({"chat": CHAT, "small": CHAT | {"max_batch": 16}, "whole": CHAT | {"streaming": False}})
    queued = BUSY | {"num_request_waiting": 4, "num_request_running": 20}
    reading = IDLE | {"pod_type": "prefill", "num_request_running": 2, "prefill_tokens_in_flight": 2000}
    requests = [queued, queued | {"kv_cache_percentage": 1}, queued | {"pod_type": "decode"}, reading]
    usual, full, decode, few, many = times(
        client, [*requests, reading | {"prefill_tokens_in_flight": 60_000}], "/llm-d/chat"
    )
    assert full[0] > 5 * usual[0]
    assert decode[1] < usual[1]
    assert many[0] > 5 * few[0]
    assert times(client, [queued], "/llm-d/small")[0, 0] > 2 * usual[0]
    assert times(client, [queued], "/llm-d/whole")[0, 0] > 199 * usual[1]
    assert client.post("/predict", json=IDLE).status_code == 404
    assert "chat, small, whole" in client.get("/llm-d/other/status").json["detail"]


def test_queued_requests_are_among_the_running_ones_and_do_not_decode(client):
    alone, queued = times(client, [BUSY, BUSY | {"num_request_running": 231, "num_request_waiting": 200}])
    assert queued[1] == alone[1]
    assert queued[0] > 10 * alone[0]


def test_tokens_in_flight_are_already_without_cached_prefixes(replica):
    client = replica({"cold": CHAT, "warm": CHAT | {"prefix_cache_hit_rate": 0.8}})
    reading = [IDLE | {"pod_type": "prefill", "prefill_tokens_in_flight": count} for count in (1, 100_000)]
    cold, warm = (np.diff(times(client, reading, f"/llm-d/{name}")[:, 0]) for name in ("cold", "warm"))
    assert warm == pytest.approx(cold, rel=0.1)


def test_an_entry_means_the_same_load_as_the_request_before_it(client):
    request = IDLE | {"pod_type": "prefill", "input_token_length": 8000, "prefill_tokens_in_flight": 8000}
    entries = [request | {"actual_ttft_ms": 700, "timestamp": at} for at in range(500)]
    client.post("/add_training_data_bulk", json={"entries": entries})
    eventually(lambda: learned(client) == 500)
    assert times(client, [request])[0, 0] == pytest.approx(700, rel=0.02)


def test_the_ends_of_every_range_give_finite_times(client):
    rng, most = random.Random(0), {"kv_cache_percentage": 1, "prefix_cache_score": 1}
    ends = [
        {name: rng.choice([0, 1, most.get(name, 2**20)]) for name in IDLE}
        | {"pod_type": rng.choice(["", "prefill", "decode", [], None])}
        for _ in range(300)
    ]
    assert (times(client, ends) > 0).all()
    entries = [one | {"actual_ttft_ms": 1e9, "actual_tpot_ms": 1e-300} for one in ends]
    client.post("/add_training_data_bulk", json={"entries": entries})
    eventually(lambda: learned(client) == 300)  # The TPOTs are too short to be readings.
    assert np.isfinite(times(client, ends)).all()


def test_bulk_answers_equal_single_ones_in_order(client):
    requests = loads(10_000, seed=2)
    bulk = times(client, requests)
    for at in (0, 4321, 9999):
        one = client.post("/predict", json=requests[at]).json
        assert [one["ttft_ms"], one["tpot_ms"]] == pytest.approx(bulk[at])
    assert client.post("/predict/bulk/strict", json={"requests": [IDLE] * 10_001}).status_code == 413


@pytest.mark.parametrize(
    "change",
    [{"kv_cache_percentage": 50}, {"input_token_length": None}, {"num_request_waiting": "1"}]
    + [{"num_request_running": value} for value in (True, 1.5, -1, 10**400)],
)
def test_a_bad_request_is_named(client, change):
    answer = client.post("/predict/bulk/strict", json={"requests": [IDLE, IDLE | change]})
    assert (answer.status_code, answer.json["error"]["field"]) == (400, *change)
    assert "requests[1]" in answer.json["detail"]
    stored = client.post("/add_training_data_bulk", json={"entries": [IDLE, IDLE | change]})
    assert (stored.status_code, [one["index"] for one in stored.json["errors"]]) == (202, [1])


def test_entries_teach_every_replica_the_same_quantile(replica):
    first, second = replica({"chat": CHAT}), replica({"chat": CHAT})
    requests, rng = loads(2000, seed=3), np.random.default_rng(0)
    before = times(first, requests)
    assert (times(second, requests) == before).all()
    measured = before * [2, 0.5] * rng.lognormal(0, 0.2, before.shape)
    measured[::50] *= 30
    entries = [
        request | {name: value}
        for request, pair in zip(requests[:1000], measured, strict=False)
        for name, value in zip(("actual_ttft_ms", "actual_tpot_ms"), pair, strict=True)
    ]
    for _ in range(2):
        assert first.post("/add_training_data_bulk", json={"entries": entries}).status_code == 202
    restarted = replica({"chat": CHAT})
    eventually(lambda: [learned(one) for one in (first, second, restarted)] == [2000] * 3)
    after = times(first, requests)
    assert (measured <= after)[1000:].mean(axis=0) == pytest.approx([0.9, 0.9], abs=0.03)
    assert (times(second, requests) == after).all()
    assert (times(restarted, requests) == after).all()
    assert learned(replica({"chat": CHAT | {"gpu": "l40s"}})) == 0


def test_a_correction_grows_with_its_evidence_and_finds_the_part_at_fault():
    parts, interval = np.random.default_rng(0).lognormal(0, 1, (2, 1000)), Interval(-0.3, 0.3)
    fits = [fit_correction(parts[:, :count], ([3, 1] @ parts)[:count], interval) for count in (0, 1, 5, 1000)]
    scales = [fit.scales[0] for fit in fits]
    assert scales == sorted(scales)
    assert scales[0] == 1 < scales[1] < 1.8
    assert fits[-1].scales == pytest.approx([3, 1], rel=0.02)
    wild = fit_correction(parts[:, :1], 1000 * parts[:, :1].sum(axis=0), interval)
    assert wild.quantile_ms(parts[:, :1]) < 1.3 * fits[0].quantile_ms(parts[:, :1])


def test_answers_go_on_without_the_store_and_follow_the_model(settings, predictor, tmp_path):
    (tmp_path / "file").touch()
    context = ServiceContext(predictor, settings({"chat": CHAT}, f"sqlite:///{tmp_path}/file/seen.db"))
    client = app_for(context).test_client()
    assert client.post("/add_training_data_bulk", json={"entries": [IDLE]}).status_code == 503
    assert client.post("/predict", json=IDLE).status_code == 200
    context.predictor = Predictor(load_bundle(SHIPPED).with_parts({}))
    eventually(lambda: client.get("/status").json["model_version"] == "unsaved")


@pytest.mark.parametrize(
    ("deployments", "words"),
    [
        ([CHAT], "by name"),
        (CHAT, "Under each name"),
        ({"a/b": CHAT}, "URL"),
        ({"chat": CHAT | {"tpp": 2}}, "Did you mean 'tp'"),
        ({"chat": CHAT | {"op": "gemm"}}, "llm_inference"),
        ({"chat": CHAT | {"batching": "static"}}, "continuous"),
        ({"chat": CHAT | {"model": "absent.json"}}, "absent.json"),
        ({"chat": CHAT | {"model": "Qwen/Qwen3-32B", "gpu": "l4"}}, "fit"),
    ],
)
def test_a_bad_file_stops_the_start(replica, deployments, words):
    with pytest.raises(InputError, match=words):
        replica(deployments)


def test_a_time_too_short_to_be_a_reading_is_not_learned(client, until):
    entry = BUSY | {"actual_ttft_ms": 50, "actual_tpot_ms": 5e-324}
    assert client.post("/add_training_data_bulk", json={"entries": [entry]}).status_code == 202
    learned = until(lambda: [one for one in client.get("/status").json["learned"] if one["entries"]])
    assert [one["reading"] for one in learned] == ["ttft_ms"]
    assert np.isfinite(times(client, [BUSY])).all()


def test_a_data_parallel_rank_answers_for_its_own_counts(replica, predictor):
    wide = CHAT | {"model": "Qwen/Qwen3-30B-A3B", "dp": 4, "ep": 4}
    client = replica({"one": CHAT, "dense": CHAT | {"dp": 4}, "wide": wide})
    assert times(client, [BUSY], "/llm-d/dense") == pytest.approx(times(client, [BUSY], "/llm-d/one"))
    whole = predictor.predict({"op": "llm_inference", **wide, "concurrency": 4 * 32})["tpot_ms"]
    assert whole["value"] < times(client, [BUSY], "/llm-d/wide")[0, 1] < whole["high"]


def test_a_prefill_pool_answers_for_its_pods_and_a_decode_pod_waits_for_it(replica):
    pools = CHAT | {"prefill": {"gpu": "a100-sxm-80gb"}}
    client = replica({"pools": pools, "h100": CHAT, "a100": CHAT | pools["prefill"]})
    asked = [IDLE | {"input_token_length": 8000, "pod_type": role} for role in ("prefill", "decode")]
    (prefill, decode), (slow, _), (fast, _) = (
        times(client, asked, f"/llm-d/{name}")[:, 0] for name in ("pools", "a100", "h100")
    )
    assert 2 * fast < 0.8 * slow < prefill < decode
