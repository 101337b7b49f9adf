import re

import jsonschema
import pytest

from gpucast_data.gpus import catalogue
from gpucast_models.loading import load_predictor
from gpucast_service.app import create_app
from gpucast_service.monitoring import SHARED_FOLDER_VARIABLE
from gpucast_service.progress import reported
from gpucast_service.routes.page import STATIC

GEMM = {"op": "gemm", "m": 4096, "n": 4096, "k": 4096}
SERVING = {"op": "llm_inference", "model": "Qwen/Qwen3-32B", "input_tokens": 1000, "output_tokens": 200}
TRAINING = {"op": "llm_training", "model": "Qwen/Qwen3-8B", "gpus": 8, "seq_len": 4096, "zero": 3}


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(None)


@pytest.fixture(scope="module")
def client(predictor):
    return create_app(predictor).test_client()


def compared(client, workload, **more):
    response = client.post("/v1/compare", json={"workload": workload, **more})
    assert response.status_code == 200, response.json
    return response.json


def test_fine_tunings_fields_get_pythons_answer(client, predictor):
    job = TRAINING | {"gpu": "l40s", "lora_rank": 8, "lora_targets": ["q_proj"], "dtype": "nf4", "epochs": 2}
    job |= {"dataset_size": 999, "fused_loss": True, "mixed_precision": True, "optimizer": "paged_adamw_8bit"}
    assert client.post("/v1/predict", json=job).json == predictor.predict(job)


def test_the_page_may_load_only_its_own_files(client):
    with client.get("/") as page:
        policy = page.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert not re.search(r"unsafe|http|\*", policy)
        names = re.findall(r'(?:href|src)="(static/[^"]+)"', page.text)
    assert "static/main.js" in names
    for name in names:
        with client.get(f"/{name}") as response:
            assert response.status_code == 200
            assert name.endswith(".js") == (response.mimetype == "text/javascript")


def test_no_script_parses_text_as_markup():
    scripts = list(STATIC.rglob("*.js"))
    assert scripts
    assert not [
        path.name for path in scripts if re.search(r"HTML\b|eval\(", path.read_text(encoding="utf-8"))
    ]


@pytest.mark.parametrize("name", ["../app.py", "%2e%2e/app.py", "missing.js", "views", "a%00.js", "x" * 5000])
def test_nothing_else_is_served(client, name):
    assert client.get(f"/static/{name}").status_code == 404


def test_a_comparison_has_every_whole_gpu_with_the_answer_of_predict(client, predictor):
    entries = compared(client, GEMM)
    assert {entry["gpu"] for entry in entries} == {gpu.name for gpu in catalogue().values() if not gpu.parent}
    queries = [GEMM | {"gpu": entry["gpu"]} for entry in entries]
    assert [entry["answer"] for entry in entries] == predictor.predict_many(queries)
    times = [entry["answer"]["runtime_ms"]["value"] for entry in entries if entry["rank"]]
    assert times == sorted(times)
    assert entries[-1]["answer"]["error"]["field"] == "dtype"


def test_a_gemm_has_its_textbook_place_and_the_cost_that_rank_gives(client):
    asked = {"workload": GEMM, "candidates": ["h100-sxm"], "prices": {"h100-sxm": 3.6}}
    (entry,) = client.post("/v1/compare", json=asked).json
    runtime_ms, place = entry["answer"]["runtime_ms"]["value"], entry["roofline"]
    assert place["flops_per_byte"] == pytest.approx(4096 / 3)
    assert place["tflops"]["value"] == pytest.approx(2 * 4096**3 / runtime_ms / 1e9)
    assert place["peak_tflops"] == pytest.approx(catalogue()["h100-sxm"].peak_tflops["bf16"])
    assert entry["usd_per_million_runs"]["value"] == pytest.approx(runtime_ms)
    (ranked,) = client.post("/v1/rank", json=asked).json["ranking"]
    assert entry["usd_per_million_runs"]["value"] == pytest.approx(1e6 * ranked["cost_usd"]["value"])


def test_every_kind_of_workload_is_as_far_under_its_roof_as_from_its_speed_of_light(client, example_queries):
    kernels = [
        query | {"gpu": None} for op, query in example_queries.items() if op not in ("collective", "moe")
    ]
    winograd = example_queries["conv"] | {"gpu": None, "dtype": "fp32"}
    for workload in (*kernels, winograd, SERVING, SERVING | {"dtype": "fp8"}, TRAINING):
        for entry in compared(client, workload, candidates=["a100", "h100"]):
            place = entry["roofline"]
            roof = place["peak_tflops"] * min(1, place["flops_per_byte"] / place["ridge_flops_per_byte"])
            assert place["tflops"]["value"] / roof == pytest.approx(entry["speed_of_light_share"]), workload


def test_own_prices_decide_the_ranking_by_cost(client):
    prices = {"H200": 100, "b200": "$0.10", "l4": 0}
    entries = compared(client, SERVING, candidates=["l4", "gb200", "h200", "b200"], prices=prices, by="cost")
    ranks = [(entry["gpu"], entry["rank"]) for entry in entries]
    assert ranks == [("b200-sxm", 1), ("h200-sxm", 2), ("gb200", None), ("l4", None)]


@pytest.mark.parametrize("workload", [GEMM, SERVING | {"model": "Qwen/Qwen3-8B"}])
@pytest.mark.parametrize("prices", [{"h100": "$2.49", "l4": 0.5, "t4": 1}, "h100=2,49; l4=0.5; t4=1"])
def test_prices_mean_the_same_in_a_comparison_and_a_ranking(client, workload, prices):
    asked = {"workload": workload, "candidates": ["h100-pcie", "l4", "l40s"], "prices": prices}
    entries, answer = client.post("/v1/compare", json=asked).json, client.post("/v1/rank", json=asked).json
    for listed in (entries, answer["ranking"]):
        found = {it["gpu"]: it["price"] and it["price"]["usd_per_gpu_hour"] for it in listed}
        assert found == {"h100-pcie": None, "l4": 0.5, "l40s": None}
    for warnings in (answer["warnings"], *(entry["answer"]["warnings"] for entry in entries)):
        assert "'h100' was taken as h100-sxm" in " ".join(warnings)
        assert "The price of h100-sxm, t4 was not used" in " ".join(warnings)


@pytest.mark.parametrize("route", ["compare", "rank"])
def test_a_request_names_no_price_file(client, route, tmp_path):
    (tmp_path / "mine.csv").write_text("gpu,price\nl4,1\n")
    response = client.post(f"/v1/{route}", json={"workload": GEMM, "prices": str(tmp_path / "mine.csv")})
    assert (response.status_code, response.json["error"]["field"]) == (400, "prices")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ([], "body"),
        ({}, "workload"),
        ({"workload": GEMM, "order": 1}, "order"),
        ({"workload": GEMM | {"m": 0}}, "m"),
        ({"workload": GEMM | {"gpu": "l4"}}, "gpu"),
        ({"workload": {"op": []}}, "op"),
        ({"workload": GEMM, "candidates": ["h1000"]}, "candidates"),
        ({"workload": GEMM, "candidates": ["l4"] * 129}, "candidates"),
        ({"workload": GEMM, "candidates": ["t4"]}, "dtype"),
        ({"workload": GEMM, "prices": {"l4": -1}}, "prices.l4"),
        ({"workload": GEMM, "prices": {"l4": 1, "L4": 2}}, "prices"),
        ({"workload": GEMM, "by": "looks"}, "by"),
    ],
)
def test_a_bad_comparison_names_its_field(client, body, field):
    response = client.post("/v1/compare", json=body)
    assert (response.status_code, response.json["error"]["field"]) == (400, field)


def test_accuracy_is_what_the_bundle_stores(client, predictor):
    scores, bundle = client.get("/v1/accuracy").json, predictor.bundle
    assert scores["kernels"] == bundle.scores["groups"]
    parts = {part["name"]: part for part in scores["parts"]}
    assert parts.keys() >= {"llm_inference", "llm_training", "pytorch", "compiled"}
    assert all(part["sections"] for part in parts.values())
    first, by_source = parts["llm_inference"]["sections"][0]["rows"][:2]
    stored = bundle.parts["llm_inference"].scores["unseen_groups"]["ttft_ms"]["all"]
    assert (first["path"], first["mean"], first["rows"]) == (
        ["Time to the first token"],
        stored["mean"],
        stored["rows"],
    )
    assert by_source["is_detail"] and not first["is_detail"]


def applying(client, gpu, workload):
    return client.get("/v1/accuracy/applicable", query_string={"gpu": gpu, "workload": workload}).json


def test_the_error_that_applies_is_another_labs_and_that_gpus_own(client, predictor):
    labs = predictor.bundle.parts["labs"].scores["by_gpu"]["gemm"]
    gpu = next(name for name in labs if name != "all")
    first = applying(client, gpu, "gemm")["figures"][0]
    assert (first["gpu"], first["mean"]) == (gpu, labs[gpu]["mean"])
    assert "another lab" in first["against"]


@pytest.mark.parametrize(
    "workload", ["llm_inference", "llm_training", "pytorch", "mlir", "fleet", "attention"]
)
def test_an_unmeasured_gpu_gets_the_error_of_all_and_is_told_so(client, workload):
    measured, unmeasured = (applying(client, gpu, workload) for gpu in ("h100-sxm", "h100-sxm-mig-1g.10gb"))
    assert "h100-sxm" in {figure["gpu"] for figure in measured["figures"]}
    assert {figure["gpu"] for figure in unmeasured["figures"]} == {None}
    assert "may well be larger" in unmeasured["notes"][-1]
    assert (unmeasured["scored_as"] != workload) == (workload in ("mlir", "fleet"))


def test_work_with_no_score_has_no_figure_and_unknown_names_are_refused(client):
    assert applying(client, "l4", "job")["figures"] == []
    assert applying(client, "l44", "gemm")["error"]["field"] == "gpu"
    assert applying(client, "l4", "knitting")["error"]["field"] == "workload"


def test_progress_is_told_while_a_request_runs_and_then_forgotten(client, monkeypatch, tmp_path):
    monkeypatch.setenv(SHARED_FOLDER_VARIABLE, str(tmp_path))

    def place(request_id):
        return client.get("/v1/progress", query_string={"request_id": request_id}).json

    with client.application.test_request_context(headers={"X-Request-Id": "../mine"}), reported() as progress:
        progress("Sizing", 2, 6)
        assert (place("../mine"), place("theirs")) == ({"step": "Sizing", "done": 2, "total": 6}, None)
    assert (place("../mine"), list(tmp_path.iterdir())) == (None, [])


def test_a_comparison_reads_numbers_as_typed_and_all_as_every_gpu(client):
    typed = compared(client, GEMM | {"m": "4Ki", "n": "4,096"}, candidates=["All"])
    assert typed == compared(client, GEMM)


def test_models_are_listed_with_their_sizes(client):
    models = {model["id"]: model for model in client.get("/v1/models").json}
    assert models["meta-llama/Llama-3.1-8B"]["parameters"] == 8_030_261_248


def test_answers_match_the_openapi_document(client, example_queries):
    document = client.get("/openapi.json").json
    collective = example_queries["collective"] | {"gpu": None}
    answers = [
        ("/v1/compare", "post", compared(client, one, candidates=["p4", "l4", "b200"]))
        for one in (GEMM, SERVING, collective)
    ]
    for path, method, answer in [
        *answers,
        *(
            (path, "get", client.get(path).json)
            for path in ("/v1/models", "/v1/accuracy", "/v1/accuracy/applicable")
        ),
    ]:
        schema = document["paths"][path][method]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(answer)
