"""``POST /v1/rank``, and ``POST /v1/compare``, which the page calls."""

from collections.abc import Sequence

from flask import Flask, Response

from gpucast_data.fields import fields_of
from gpucast_data.readers.prices import PRICES_SCHEMA
from gpucast_data.schema.json_schema import Schema, schema_of
from gpucast_planner.answers.rankings import ComparedGpu, PredictedGpu, Ranking
from gpucast_planner.ranking.candidates import MAX_CANDIDATES, OBJECTIVE, Candidate, read_request
from gpucast_planner.ranking.comparison import ComparisonRequest, compare_gpus
from gpucast_planner.ranking.rank import rank
from gpucast_planner.ranking.setups import GOAL_SCHEMA, Sized, Wanted
from gpucast_planner.ranking.sizer import size_many
from gpucast_service.context import ServiceContext
from gpucast_service.json_io import json_body, json_response
from gpucast_service.progress import reported
from gpucast_service.schemas import array, named, operation, record


def register(app: Flask, context: ServiceContext) -> None:
    def sizer(wanted: Sequence[Wanted]) -> list[Sized]:
        with reported() as progress:
            return context.long_prediction(size_many, wanted, progress)

    @app.post("/v1/rank")
    def rank_candidates() -> Response:
        return json_response(
            rank(read_request(json_body(), context.predictor.prices), context.predict_many, sizer)
        )

    @app.post("/v1/compare")
    def compare() -> Response:
        return json_response(compare_gpus(json_body(), context.predictor.prices, context.predict_many, sizer))


def paths() -> dict[str, Schema]:
    fields = {name: field.json_schema() for name, field in fields_of(ComparisonRequest).items()}
    comparison = record(**fields) | {"required": ["workload"], "additionalProperties": False}
    entry = schema_of(PredictedGpu) | {"required": schema_of(ComparedGpu)["required"]}
    entry["properties"]["answer"] = {"oneOf": [named("Answer"), named("Error")]}
    return {
        "/v1/rank": operation("rank", "Rank GPUs or nodes for a workload", schema_of(Ranking), _request()),
        "/v1/compare": operation(
            "compare", "One workload on many GPUs, the best first", array(entry), comparison
        ),
    }


def _request() -> Schema:
    fields = {name: field.json_schema() for name, field in fields_of(Candidate).items()}
    labels = {"type": "object", "description": "A Kubernetes node's labels, in place of gpu and the rest."}
    node = {"type": "object", "properties": fields | {"labels": labels}, "additionalProperties": False}
    whole = {"type": "object", "description": "A Kubernetes Node.", "required": ["metadata"]}
    listed = array(
        {"anyOf": [{"type": "string"}, node, whole, named("Gpu")]}, minItems=1, maxItems=MAX_CANDIDATES
    )
    return {
        "type": "object",
        "properties": {
            "workload": {
                "type": "object",
                "description": "A query without its gpu, or a job profile.",
                "required": ["op"],
            },
            "candidates": {
                "description": "GPUs' names, spec sheets or nodes. By default every whole GPU.",
                "anyOf": [listed, {"type": "object", "properties": {"items": listed}, "required": ["items"]}],
            },
            "objective": OBJECTIVE.json_schema(),
            "prices": PRICES_SCHEMA,
            "slo": GOAL_SCHEMA,
        },
        "required": ["workload"],
        "additionalProperties": False,
        "examples": [
            {"workload": {"op": "gemm", "m": 4096, "n": 4096, "k": 4096}, "candidates": ["h100", "l4", "t4"]}
        ],
    }
