import json
import random
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openapi_spec_validator import validate

import gpucast
from gpucast_data.gpus import catalogue
from gpucast_data.kernels import KERNELS
from gpucast_models.loading import load_predictor
from gpucast_models.workloads.registry import OPS
from gpucast_service.app import app_for, create_app
from gpucast_service.context import ServiceContext
from gpucast_service.monitoring import JsonFormatter
from gpucast_service.settings import MAX_BATCH_QUERIES, MAX_BODY_BYTES

pytestmark = pytest.mark.usefixtures("own_home")

GEMM = {"op": "gemm", "gpu": "h100-sxm", "m": 4096, "n": 14336, "k": 4096}


@pytest.fixture(scope="module")
def client():
    return create_app(load_predictor(None)).test_client()


def post(client, body):
    return client.post("/v1/predict", data=body if isinstance(body, bytes) else json.dumps(body))


def refusal(response):
    problem = response.json
    assert (response.content_type, problem["status"]) == ("application/problem+json", response.status_code)
    assert problem["detail"] == problem["error"]["message"]
    assert re.fullmatch("[a-z_]+", problem["error"]["code"])
    assert problem["request_id"] == response.headers["X-Request-Id"]
    return response.status_code, response.json["error"]["field"]


def with_m(text):
    return json.dumps(GEMM | {"m": "?"}).encode().replace(b'"?"', text)


def test_an_object_gets_the_python_answer(client):
    response = post(client, GEMM)
    assert (response.status_code, response.json) == (200, gpucast.predict(GEMM))


def test_a_list_gets_errors_in_place(client):
    response = post(client, [GEMM | {"k": 0}, GEMM, "gemm"])
    first, answer, last = response.json
    assert (response.status_code, answer) == (200, gpucast.predict(GEMM))
    assert (first["error"]["field"], last["error"]["field"]) == ("k", "query")


def test_an_empty_list_gets_an_empty_list(client):
    assert post(client, []).json == []


BAD_SIZES = b'0 -1 1.5 NaN Infinity 1e999 1e30 true null "4096" [1] {} "\\ud800"'.split()


@pytest.mark.parametrize("text", [*BAD_SIZES, b"9" * 200, b"9" * 5000], ids=lambda text: text[:12].decode())
def test_a_bad_size_names_its_field(client, text):
    assert refusal(post(client, with_m(text))) == (400, "m")


BAD_BODIES = {
    "empty": (b"", "body"),
    "cut short": (b'{"op": ', "body"),
    "two objects": (b"{}\n{}", "body"),
    "not utf-8": (b'{"op": "\xff"}', "body"),
    "deep": (b"[" * 100_000, "body"),
    "deep field": (with_m(b"[" * 40 + b"]" * 40), "body"),
    "null": (b"null", "query"),
    "unknown field": (GEMM | {"colour": 1}, "colour"),
    "lone surrogate key": (GEMM | {"\ud800": 1}, "\ud800"),
    "lone surrogate gpu": (GEMM | {"gpu": "\ud800"}, "gpu"),
}


@pytest.mark.parametrize(("body", "field"), BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_bad_body_is_refused_by_name(client, body, field):
    assert refusal(post(client, body)) == (400, field)


def test_a_request_cannot_name_a_file(client, tmp_path):
    sheet = tmp_path / "sheet.json"
    sheet.write_text('{"like": "l4"}')
    assert refusal(post(client, GEMM | {"gpu": str(sheet)})) == (400, "gpu")


def test_limits(client):
    largest = json.dumps(GEMM).encode().ljust(MAX_BODY_BYTES)
    assert post(client, largest).status_code == 200
    assert refusal(post(client, largest + b" ")) == (413, "body")
    assert refusal(post(client, [0] * (MAX_BATCH_QUERIES + 1))) == (413, "body")


def test_wrong_routes_and_methods_get_json(client):
    assert refusal(client.get("/v2/predict")) == (404, "path")
    response = client.get("/v1/predict")
    assert (refusal(response), "POST" in response.allow) == ((405, "method"), True)


def test_each_kind_of_error_has_its_code(client):
    responses = {
        "invalid_value": post(client, GEMM | {"m": 0}),
        "missing_field": post(client, GEMM | {"m": None}),
        "unknown_field": post(client, GEMM | {"colour": 1}),
        "unknown_gpu": post(client, GEMM | {"gpu": "z9"}),
        "invalid_json": post(client, b"{"),
        "too_large": post(client, [0] * (MAX_BATCH_QUERIES + 1)),
        "unknown_route": client.get("/v2/predict"),
        "wrong_method": client.get("/v1/predict"),
        "unknown_deployment": client.get("/llm-d/chat/status"),
        "unknown_host": client.get("/v1/gpus", headers={"Host": "example.com"}),
        "other_site": client.post("/v1/predict", json=GEMM, headers={"Sec-Fetch-Site": "cross-site"}),
    }
    assert [response.json["error"]["code"] for response in responses.values()] == list(responses)


def test_each_answer_of_a_long_list_has_its_notices(client):
    for answer in post(client, [GEMM | {"gpu": "a100", "m": m} for m in range(1, 50)]).json:
        assert [notice["text"] for notice in answer["notices"]] == answer["warnings"]
        assert "gpu_assumed" in [notice["code"] for notice in answer["notices"]]


def test_gpus_and_health(client):
    assert [gpu["name"] for gpu in client.get("/v1/gpus").json] == list(catalogue())
    version = gpucast.predict(GEMM)["model_version"]
    assert client.get("/healthz").json == {"status": "ok", "model_version": version}


def test_openapi_is_valid_and_lists_every_route(client):
    document = client.get("/openapi.json").json
    validate(document)
    routes = {
        rule.rule.replace("<", "{").replace(">", "}") for rule in client.application.url_map.iter_rules()
    }
    assert set(document["paths"]) - {"/"} == routes - {"/", "/static/{path:name}"}


def test_traffic_meets_the_openapi_document(client):
    document = client.get("/openapi.json").json

    def check(value, part):
        (schema,) = (media["schema"] for media in part["content"].values())
        jsonschema.validate(value, schema | {"components": document["components"]})

    operation = document["paths"]["/v1/predict"]["post"]
    check([GEMM, GEMM | {"gpu": {"like": "l4"}}], operation["requestBody"])
    with pytest.raises(jsonschema.ValidationError):
        check(GEMM | {"m": 0}, operation["requestBody"])
    for body in (GEMM, [GEMM, {}], {}):
        response = post(client, body)
        check(response.json, operation["responses"][str(response.status_code)])
    for path in ("/v1/gpus", "/healthz", "/readyz", "/v1/drift", "/v1/models", "/v1/accuracy"):
        check(client.get(path).json, document["paths"][path]["get"]["responses"]["200"])


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["like", "sms"]), inner),
    max_leaves=3,
)


def allowed(field):
    if field.type in ("integer", "number"):
        return st.sampled_from([field.minimum, field.maximum, max(field.minimum, min(8, field.maximum))])
    return st.booleans() if field.type == "boolean" else st.sampled_from(field.choices or [None])


@st.composite
def extreme_queries(draw):
    """Queries at the edges of what is allowed, half of them with one field spoiled."""
    op = draw(st.sampled_from(list(KERNELS)))
    fields = OPS.fields(op)
    required = {name: allowed(field) for name, field in fields.items() if field.required}
    optional = {name: allowed(field) for name, field in fields.items() if not field.required}
    query = {"op": op, "gpu": draw(st.sampled_from(list(catalogue())))}
    query |= draw(st.fixed_dictionaries(required, optional=optional))
    return query | draw(st.dictionaries(st.sampled_from(["op", "gpu", *fields]), ANY_JSON, max_size=1))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(extreme_queries())
def test_no_query_breaks_the_service_and_a_list_agrees(client, query):
    alone = post(client, query)
    assert alone.status_code in (200, 400)
    expected = alone.json if alone.status_code == 200 else {"error": alone.json["error"]}
    assert post(client, [query]).json == [expected]


@pytest.mark.parametrize("op", KERNELS)
def test_a_long_list_of_like_queries_gets_the_answers_of_each_alone(client, example_queries, op):
    rng, usual = random.Random(op), example_queries[op]
    whole = [name for name, field in OPS.fields(op).items() if field.type == "integer"]
    queries = []
    for extra in ({}, {"dtype": "FP32"}, {"power_limit_w": 300}, {"colour": 1}, {rng.choice(whole): 2}):
        shape = usual | extra | {"gpu": rng.choice(["h100", "t4", "b200-sxm"])}
        queries += [shape] * 2
        for _ in range(150):
            sizes = rng.sample([name for name in shape if name in whole], 1)
            sizes += [name for name in shape if name in whole and rng.random() < 0.2]
            edges = [0, -1, 1, 2**28, 2**40 + 1, *(2**power for power in range(16)), rng.randrange(9999)]
            queries.append(shape | {name: rng.choice(edges) for name in sizes})
    assert post(client, queries).json == gpucast.predict_many(queries)
    for odd in (True, 1.0, 2**70, None, "1", [1]):
        spoiled = [usual] * 30 + [usual | {next(name for name in usual if name in whole): odd}]
        assert post(client, spoiled).json == gpucast.predict_many(spoiled)


def test_each_sparse_query_of_a_long_list_has_the_figures_of_its_own_mask(client):
    shape = {"op": "attention", "gpu": "h100", "batch": 1, "heads": 8, "head_dim": 64, "q_len": 4096}
    queries = [
        shape | {"kv_len": 4096, "pattern": "strided", "window": 64, "stride": n} for n in range(2, 40)
    ]
    answers = post(client, queries).json
    assert answers == gpucast.predict_many(queries)
    assert answers[0]["warnings"] != answers[-1]["warnings"]


def test_a_fault_of_ours_is_logged_under_the_request_id_and_not_shown(caplog):
    app = create_app(load_predictor(None))
    app.add_url_rule("/broken", view_func=lambda: {}["secret"])
    caplog.handler.setFormatter(JsonFormatter())
    response = app.test_client().get("/broken", headers={"X-Request-Id": "trace-7"})
    line = json.loads(caplog.text.splitlines()[0])
    assert (refusal(response), "secret" in response.text) == ((500, "service"), False)
    assert (line["request_id"], response.json["request_id"]) == ("trace-7", "trace-7")
    assert "KeyError: 'secret'" in line["traceback"]


def test_an_odd_request_id_is_replaced_and_each_request_gets_its_own(client):
    ids = [
        client.get("/healthz", headers={"X-Request-Id": odd}).headers["X-Request-Id"]
        for odd in ('"', "a" * 129)
    ]
    assert len(set(ids)) == 2
    assert all(re.fullmatch(r"[0-9a-f]+-[0-9a-f]+", each) for each in ids)


def test_a_collector_that_fails_leaves_the_other_metrics():
    context = ServiceContext(load_predictor(None))
    context.metric_sources.append(lambda: 1 / 0)
    client = app_for(context).test_client()
    client.get("/no/such/route")
    assert 'gpucast_http_requests_total{route="unmatched",status="404"} 1.0' in client.get("/metrics").text
