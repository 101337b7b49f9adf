"""``POST /v1/cluster/backtest``, ``/whatif`` and ``/slurm``, which run apart from predictions as plans do."""

from flask import Flask, Response

from gpucast_data.io.json_text import encode_json
from gpucast_data.schema.json_schema import Schema, schema_of
from gpucast_models.predictor import Predictor
from gpucast_planner.cluster.forecast_answers import Backtest, NextJobRequest, Whatif
from gpucast_planner.cluster.forecast_options import BacktestOptions, NextJobOptions, WhatifOptions
from gpucast_service.cluster_requests import cluster_in, request_schema
from gpucast_service.context import ServiceContext
from gpucast_service.json_io import body_bytes, encoded_response
from gpucast_service.schemas import operation

_QUESTIONS: dict[str, tuple[str, type, type]] = {
    "backtest": ("Forecast each job of a history, and score that", BacktestOptions, Backtest),
    "whatif": ("Replay a history on a changed cluster", WhatifOptions, Whatif),
    "slurm": ("What to ask Slurm for, going by a history", NextJobOptions, NextJobRequest),
}
_EXAMPLE = {
    "jobs": "job,submit,start,end,gpus,limit_s,state,gpu\n"
    "1,2026-05-04 09:00,2026-05-04 09:30,2026-05-04 17:30,8,43200,completed,h100"
}


def register(app: Flask, context: ServiceContext) -> None:
    def ask(question: str) -> Response:
        return encoded_response(context.plan(_answer_body, question, body_bytes()))

    for name in _QUESTIONS:
        app.add_url_rule(
            f"/v1/cluster/{name}", f"cluster_{name}", ask, methods=["POST"], defaults={"question": name}
        )


def _answer_body(predictor: Predictor, question: str, body: bytearray) -> bytes:
    from gpucast_planner.cluster.backtest import backtest
    from gpucast_planner.cluster.next_job import next_job_request
    from gpucast_planner.cluster.whatif import whatif

    match question:
        case "backtest":
            return encode_json(backtest(*cluster_in(body, BacktestOptions, "a backtest")))
        case "whatif":
            return encode_json(whatif(*cluster_in(body, WhatifOptions, "a replay"), predictor))
        case _:
            return encode_json(next_job_request(*cluster_in(body, NextJobOptions, "a job's request")))


def paths() -> dict[str, Schema]:
    return {
        f"/v1/cluster/{name}": operation(
            f"cluster_{name}", summary, schema_of(answer), request_schema(options) | {"examples": [_EXAMPLE]}
        )
        for name, (summary, options, answer) in _QUESTIONS.items()
    }
