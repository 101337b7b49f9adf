"""``POST /v1/cluster/report`` and ``/serving``, which run apart from predictions as plans do."""

from flask import Flask, Response

from gpucast_data.io.json_text import encode_json
from gpucast_data.readers.cluster.exports import EXPORTS
from gpucast_data.readers.prices import requested_prices
from gpucast_data.schema.json_schema import Schema, schema_of
from gpucast_models.predictor import Predictor
from gpucast_planner.cluster.report_types import ClusterReport, ReportRequest
from gpucast_planner.cluster.serving_types import ClusterServing, ServingRequest
from gpucast_service.cluster_requests import cluster_in, request_schema
from gpucast_service.context import ServiceContext
from gpucast_service.json_io import body_bytes, encoded_response, json_response
from gpucast_service.schemas import operation

_EXAMPLE = {
    "jobs": (
        "job,submit,start,end,gpus,state,gpu\n"
        "1,2026-05-04 09:00,2026-05-04 09:30,2026-05-04 17:30,8,failed,h100"
    )
}
_SERVING_EXAMPLE = {
    "metrics": "".join(
        f'vllm:request_{name}{{model_name="chat"}} {total}\n'
        for name, total in (
            ("prompt_tokens_count", 9),
            ("prompt_tokens_sum", 9000),
            ("generation_tokens_sum", 1800),
        )
    )
}


def register(app: Flask, context: ServiceContext) -> None:
    @app.get("/v1/cluster/exports")
    def cluster_exports() -> Response:
        return json_response(EXPORTS)

    @app.post("/v1/cluster/report")
    def cluster_report() -> Response:
        return encoded_response(context.plan(_report, body_bytes()))

    @app.post("/v1/cluster/serving")
    def cluster_serving() -> Response:
        return encoded_response(context.plan(_serving, body_bytes()))


def _report(predictor: Predictor, body: bytearray) -> bytes:
    from gpucast_planner.cluster.report import cluster_report

    cluster, request = cluster_in(body, ReportRequest, "a cluster report")
    return encode_json(cluster_report(cluster, requested_prices(request.prices, predictor.prices)))


def _serving(predictor: Predictor, body: bytearray) -> bytes:
    from gpucast_planner.cluster.serving import cluster_serving

    cluster, request = cluster_in(body, ServingRequest, "a serving study")
    prices = requested_prices(request.prices, predictor.prices)
    return encode_json(cluster_serving(cluster, request, predictor, prices)[0])


def paths() -> dict[str, Schema]:
    report = request_schema(ReportRequest) | {"examples": [_EXAMPLE]}
    return {
        "/v1/cluster/exports": operation(
            "cluster_exports", "The command that exports each file", schema_of(dict[str, dict[str, str]])
        ),
        "/v1/cluster/report": operation(
            "cluster_report", "A cluster's inventory, use and waste", schema_of(ClusterReport), report
        ),
        "/v1/cluster/serving": operation(
            "cluster_serving",
            "Each vLLM deployment's traffic, headroom and cheapest fleet",
            schema_of(ClusterServing),
            request_schema(ServingRequest) | {"examples": [_SERVING_EXAMPLE]},
        ),
    }
