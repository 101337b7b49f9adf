"""The routes under ``/v1/cluster``. Its questions run apart from predictions, as plans do."""

from collections.abc import Mapping
from typing import NamedTuple

from flask import Flask, Response

from gpucast_data.io.json_text import encode_json
from gpucast_data.readers.cluster.exports import EXPORTS
from gpucast_data.readers.prices import requested_prices
from gpucast_data.schema.json_schema import Schema, schema_of
from gpucast_models.predictor import Predictor
from gpucast_planner.cluster.forecast_answers import Backtest, NextJobRequest, Whatif
from gpucast_planner.cluster.forecast_options import BacktestOptions, NextJobOptions, WhatifOptions
from gpucast_planner.cluster.report_types import ClusterReport, ReportRequest
from gpucast_planner.cluster.serving_types import ClusterServing, ServingRequest
from gpucast_service.cluster_requests import cluster_in, request_schema
from gpucast_service.context import ServiceContext
from gpucast_service.json_io import body_bytes, encoded_response, json_response
from gpucast_service.schemas import operation

_EXAMPLE = {
    "jobs": "job,submit,start,end,gpus,limit_s,state,gpu\n"
    "1,2026-05-04 09:00,2026-05-04 09:30,2026-05-04 17:30,8,43200,completed,h100"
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


class _Question(NamedTuple):
    summary: str
    options: type
    answer: type
    example: Mapping[str, str] = _EXAMPLE


_QUESTIONS = {
    "report": _Question("A cluster's inventory, use and waste", ReportRequest, ClusterReport),
    "serving": _Question(
        "Each vLLM deployment's traffic, headroom and cheapest fleet",
        ServingRequest,
        ClusterServing,
        _SERVING_EXAMPLE,
    ),
    "backtest": _Question("Forecast each job of a history, and score that", BacktestOptions, Backtest),
    "whatif": _Question("Replay a history on a changed cluster", WhatifOptions, Whatif),
    "slurm": _Question("What to ask Slurm for, going by a history", NextJobOptions, NextJobRequest),
}


def register(app: Flask, context: ServiceContext) -> None:
    @app.get("/v1/cluster/exports")
    def cluster_exports() -> Response:
        return json_response(EXPORTS)

    def ask(question: str) -> Response:
        return encoded_response(context.plan(_answer_body, question, body_bytes()))

    for name in _QUESTIONS:
        app.add_url_rule(
            f"/v1/cluster/{name}", f"cluster_{name}", ask, methods=["POST"], defaults={"question": name}
        )


def _answer_body(predictor: Predictor, question: str, body: bytearray) -> bytes:
    match question:
        case "report":
            from gpucast_planner.cluster.report import cluster_report

            cluster, asked = cluster_in(body, ReportRequest, "a cluster report")
            return encode_json(cluster_report(cluster, requested_prices(asked.prices, predictor.prices)))
        case "serving":
            from gpucast_planner.cluster.serving import cluster_serving

            cluster, study = cluster_in(body, ServingRequest, "a serving study")
            prices = requested_prices(study.prices, predictor.prices)
            return encode_json(cluster_serving(cluster, study, predictor, prices)[0])
        case "backtest":
            from gpucast_planner.cluster.backtest import backtest

            return encode_json(backtest(*cluster_in(body, BacktestOptions, "a backtest")))
        case "whatif":
            from gpucast_planner.cluster.whatif import whatif

            return encode_json(whatif(*cluster_in(body, WhatifOptions, "a replay"), predictor))
        case _:
            from gpucast_planner.cluster.next_job import next_job_request

            return encode_json(next_job_request(*cluster_in(body, NextJobOptions, "a job's request")))


def paths() -> dict[str, Schema]:
    exports = schema_of(dict[str, dict[str, str]])
    return {
        "/v1/cluster/exports": operation("cluster_exports", "The command that exports each file", exports),
        **{
            f"/v1/cluster/{name}": operation(
                f"cluster_{name}",
                summary,
                schema_of(answer),
                request_schema(options) | {"examples": [example]},
            )
            for name, (summary, options, answer, example) in _QUESTIONS.items()
        },
    }
