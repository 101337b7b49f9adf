"""From observations to a new champion, with a real MLflow store. The readings are made up."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest

import gpucast
from gpucast_data.stores.observations.observation import is_held_out
from gpucast_models.bundle.storage import SHIPPED, Bundle, load_bundle, save_bundle
from gpucast_models.kernels.corrections.stored import Calibration
from gpucast_models.loading import load_predictor
from gpucast_models.mlops.registry import current_champion
from gpucast_models.mlops.tracking_store import Store, connected
from gpucast_models.workloads.registry import OPS
from gpucast_service.app import create_app

LLM = {"op": "llm_inference", "gpu": "l40s", "model": "meta-llama/Llama-3.1-8B", "output_tokens": 200}
LLMS = [
    LLM | {"input_tokens": tokens, "concurrency": n} for tokens in (200, 500, 1000) for n in (1, 4, 16, 32)
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "GPUCAST_OBSERVATIONS"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("GPUCAST_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(None)


@pytest.fixture
def unscored(monkeypatch, tmp_path):
    """The shipped models without their scores, whose plots take most of the time to register one."""
    save_bundle(replace(load_bundle(SHIPPED), scores={}), tmp_path / "unscored")
    for module in ("bundle.storage", "loading"):
        monkeypatch.setattr(f"gpucast_models.{module}.SHIPPED", tmp_path / "unscored")


@pytest.fixture
def observe(predictor):
    client = create_app(predictor).test_client()

    def send(queries, slowdown, reading="runtime_ms"):
        sent = [
            {"query": query, "measured": {reading: slowdown * predictor.predict(query)[reading]["value"]}}
            for query in queries
        ]
        assert all("id" in receipt for receipt in client.post("/v1/observations", json=sent).json)

    return send


def gemms(count, seed=0, gpu="l4"):
    rng = random.Random(seed)
    return [
        {"op": "gemm", "gpu": gpu} | {name: 64 * rng.randint(8, 128) for name in "mnk"} for _ in range(count)
    ]


def write_rows(path, queries, slowdown):
    rows = [
        f"gemm,{one['gpu']},{one['m']},{one['n']},{one['k']},{slowdown * answer['runtime_ms']['value']},graph"
        for one, answer in zip(queries, gpucast.predict_many(queries), strict=True)
    ]
    path.write_text("\n".join(["op,gpu,m,n,k,runtime_ms,timing", *rows]))
    return path


def slowdown_in(model, query, reading="runtime_ms"):
    return (
        gpucast.load_model(model).predict(query)[reading]["value"] / gpucast.predict(query)[reading]["value"]
    )


def champion():
    return current_champion(Store.named(), "gpucast").version


def test_calibrate_learns_kernels_and_workloads_but_never_the_held_out(cli, observe, tmp_path):
    observe(gemms(30) + gemms(5, gpu="l40s"), 1.5)
    observe(LLMS, 1.3, "tpot_ms")
    impossible = [
        query
        for tokens in range(50, 150, 20)
        if not is_held_out(query := LLM | {"input_tokens": tokens}, OPS)
    ]
    observe(impossible[:1], 0.01, "tpot_ms")
    run = cli("calibrate", "--observations", "--out", "next")
    assert run.status == 0, run.err
    assert "under the speed of light" in run.err
    assert slowdown_in("next", gemms(1, seed=9)[0]) == pytest.approx(1.5, rel=0.05)
    assert slowdown_in("next", LLMS[5], "tpot_ms") == pytest.approx(1.3, rel=0.05)
    kept = Calibration.of(load_bundle(tmp_path / "next"))
    assert len(kept.rows["gemm"]) == sum(not is_held_out(query, OPS) for query in gemms(30) + gemms(5)) < 35
    assert len(kept.runs) == sum(not is_held_out(query, OPS) for query in LLMS) < len(LLMS)
    (report,) = cli("calibrate", "--observations", "--op", "gemm", "--gpu", "L4", "--json").json_lines
    assert [one["subject"].split()[-1] for one in report["improvements"]] == ["l4"]


def test_what_cannot_be_learned_from_is_explained(cli, observe, home):
    assert "There are no observations" in cli("calibrate", "--observations").err
    assert not home.exists()
    observe(gemms(5), 1.5)
    assert "No observation is left" in cli("calibrate", "--days", 1e-12).err
    assert "--days must be" in cli("calibrate", "--days", 0).err
    assert "--from does not go" in cli("calibrate", "--observations", "--from", "x.csv").err
    assert "no MLflow runs" in cli("promote").err
    assert "--rollback takes no" in cli("promote", "2", "--rollback").err


@pytest.mark.slow
def test_train_and_evaluate_take_observations(cli, observe, tmp_path):
    queries = gemms(700)
    observe(queries, 1.5)
    observe(LLMS, 1.3, "tpot_ms")
    run = cli(
        "train", "--observations", "--op", "gemm", "--op", "llm_inference", "--no-mlflow", "--out", "next"
    )
    assert run.status == 0, run.err
    held = sum(is_held_out(query, OPS) for query in queries)
    assert load_bundle(tmp_path / "next").provenance["rows"] == {"gemm": 700 - held}
    assert slowdown_in("next", gemms(1, seed=9)[0]) == pytest.approx(1.5, rel=0.1)
    assert slowdown_in("next", LLMS[5], "tpot_ms") == pytest.approx(1.3, rel=0.05)
    (scores,) = cli("evaluate", "--observations", "--model", "next", "--json").json_lines
    assert (scores["held_out"], scores["groups"][0]["rows"]) == (True, held)
    assert scores["groups"][0]["mean"] < 0.1


@pytest.mark.slow
def test_only_a_better_model_becomes_champion_and_can_be_rolled_back(cli, unscored, observe, tmp_path):
    assert "There was none to compare" in cli("promote", "shipped").out
    assert "no earlier champion" in cli("promote", "--rollback").err
    assert "same model" in cli("promote").err

    observe(gemms(15), 1.5)
    assert cli("calibrate", "--observations", "--out", "better").status == 0
    assert "Too few held-out" in cli("promote", "better").err
    observe(gemms(100, seed=1), 1.5)
    for name, queries, slowdown in (("worse", gemms(10, 2), 0.85), ("elsewhere", gemms(10, 2, "l40s"), 1.5)):
        assert (
            cli(
                "calibrate", "--from", write_rows(tmp_path / "a.csv", queries, slowdown), "--out", name
            ).status
            == 0
        )
    save_bundle(Bundle(families={}), tmp_path / "empty")
    for name, words in (("worse", "It is worse"), ("elsewhere", "It is a tie"), ("empty", "cannot answer")):
        run = cli("promote", name)
        assert (run.status, words in run.err) == (1, True), run.err
    observe([query for query in gemms(30, seed=5) if is_held_out(query, OPS)][:1], 0.001)
    dry = cli("promote", "better", "--dry-run")
    assert "Left out 1 of the rows: both models" in dry.err
    assert (dry.status, "33.3%" in dry.out, champion()) == (0, True, "1")

    (outcome,) = cli("promote", "better", "--json").json_lines
    assert (outcome["moved"], outcome["before"], outcome["champion"]) == (True, "1", "2")
    whole = outcome["scores"][-1]
    assert whole["queries"] == sum(is_held_out(query, OPS) for query in gemms(15) + gemms(100, seed=1))
    assert (whole["champion_error"], whole["candidate_error"]) == pytest.approx((1 / 3, 0), abs=0.03)
    assert slowdown_in("models:/gpucast@champion", gemms(1, seed=9)[0]) == pytest.approx(1.5, rel=0.05)
    assert "It is worse" in cli("promote", "models:/gpucast/1").err

    # The GPU is as fast as it was again, and a file says so.
    assert cli("promote", "1", "--data", write_rows(tmp_path / "b.csv", gemms(20, 3), 1)).status == 0
    assert [(cli("promote", "--rollback").status, champion()) for _ in range(3)] == [
        (0, "2"),
        (0, "1"),
        (1, "1"),
    ]

    assert cli("promote", "2").status == 0
    with connected(Store.named(), "delete") as client:
        client.delete_model_version("gpucast", "1")
    assert ("can be loaded" in cli("promote", "--rollback").err, champion()) == (True, "2")


@pytest.mark.slow
def test_a_model_is_not_judged_by_what_it_learned(cli, unscored, tmp_path):
    assert cli("promote", "shipped").status == 0
    rows = write_rows(tmp_path / "rows.csv", gemms(20), 1.5)
    assert cli("calibrate", "--from", rows, "--out", "calibrated").status == 0
    run = cli("promote", "calibrated", "--data", rows)
    assert "Left out 20 of the rows: the same query" in run.err
    assert "Too few held-out queries: 0" in run.err

    other = write_rows(tmp_path / "other.csv", gemms(20, seed=1), 1.5)
    options = ("--op", "gemm", "--no-mlflow", "--out")
    assert cli("train", "--data", rows, *options, "first").status == 0
    assert cli("train", "--data", other, "--model", "first", *options, "second").status == 0
    run = cli("promote", "second", "--data", shutil.copy(rows, tmp_path / "renamed.csv"))
    assert ("not held out" in run.err, champion()) == (True, "1")


@pytest.mark.slow
def test_a_benchmark_judges_and_scores_with_the_options_that_calibrate_takes(cli, unscored, tmp_path):
    def results(name, loads):
        lines = []
        for load in loads:
            answer = gpucast.predict(load | {"tp": 2, "equal_lengths": True, "requests_per_client": 10})
            sent = 10 * load["concurrency"]
            result = {"model_id": "served-name", "completed": sent, "max_concurrency": load["concurrency"]}
            result |= {f"total_{side}": sent * load[side] for side in ("input_tokens", "output_tokens")}
            lines.append(
                result | {f"mean_{time}": 1.3 * answer[time]["value"] for time in ("ttft_ms", "tpot_ms")}
            )
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
        return name, "--gpu", "l40s", "--tp", 2, "--llm", LLM["model"]

    assert cli("calibrate", "--from", *results("first.jsonl", LLMS[:3]), "--out", "next").status == 0
    data = ("--data", *results("all.jsonl", LLMS))
    (scores,) = cli("evaluate", *data, "--json").json_lines
    tpot = next(group for group in scores["groups"] if group["target"] == "tpot")
    assert (tpot["rows"], tpot["mean"]) == (12, pytest.approx(0.3 / 1.3, abs=1e-3))
    assert "Given measurements: tpot" in (tmp_path / "gpucast-report/report.md").read_text()
    assert cli("promote", "shipped").status == 0
    run = cli("promote", "next", *data, "--min-queries", 5)
    assert (run.status, "Left out 3 of the rows: the same query" in run.err, champion()) == (0, True, "2")
    assert "--gpu does not go with" in cli("promote", "next", "--gpu", "l4").err
