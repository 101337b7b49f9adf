"""The web page, and the routes that feed it."""

from pathlib import Path
from typing import TypedDict

from flask import Flask, Response, request, send_from_directory

from gpucast_data.fields import Field
from gpucast_data.gpus import resolve_gpu
from gpucast_data.llm import known_models, resolve_model
from gpucast_data.schema.answers import Null
from gpucast_data.schema.json_schema import Schema, schema_of
from gpucast_models.mlops.report.applicable import KINDS_OF_WORK, Applicable, applicable
from gpucast_models.mlops.report.overview import AccuracyOverview, accuracy_overview
from gpucast_service.context import ServiceContext
from gpucast_service.json_io import json_response
from gpucast_service.progress import Place, place_of
from gpucast_service.schemas import operation

STATIC = Path(__file__).parents[1] / "static"
# Stated here because Python takes them from the system, and a browser runs no module of another type.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_GPU = Field(name="gpu", type="string", help="A GPU's name.", default="h100-sxm")
_WORK = Field(
    name="workload", type="string", help="A kind of work.", default="llm_inference", choices=KINDS_OF_WORK
)
_REQUEST = Field(
    name="request_id", type="string", help="The X-Request-Id that a plan or a comparison was sent with."
)


class BuiltInModel(TypedDict):
    id: str
    parameters: int
    dtype: str


def register(app: Flask, context: ServiceContext) -> None:
    @app.get("/", defaults={"name": "index.html"}, endpoint="page")
    @app.get("/static/<path:name>")
    def page_file(name: str) -> Response:
        response = send_from_directory(STATIC, name, mimetype=_MEDIA_TYPES.get(Path(name).suffix))
        response.headers.update(_HEADERS)
        return response

    @app.get("/v1/models")
    def models() -> Response:
        found = {name: resolve_model(name, local=False) for name in known_models()}
        return json_response(
            [BuiltInModel(id=name, parameters=it.parameters, dtype=it.dtype) for name, it in found.items()]
        )

    @app.get("/v1/accuracy")
    def accuracy() -> Response:
        return json_response(accuracy_overview(context.predictor.bundle))

    @app.get("/v1/accuracy/applicable")
    def applicable_accuracy() -> Response:
        gpu, workload = (it.check(request.args.get(it.name, it.default)) for it in (_GPU, _WORK))
        return json_response(applicable(context.predictor.bundle, resolve_gpu(gpu)[0], workload))

    @app.get("/v1/progress")
    def progress() -> Response:
        return json_response(place_of(request.args.get(_REQUEST.name)))


def _asked_by(path: Schema, *fields: Field) -> Schema:
    path["get"]["parameters"] = [
        {"name": it.name, "in": "query", "schema": it.json_schema()} for it in fields
    ]
    return path


def paths() -> dict[str, Schema]:
    figures = operation("applicable_accuracy", "The scores for one GPU and workload", schema_of(Applicable))
    place = operation("progress", "How far a request has come, or null", schema_of(Place | Null))
    return {
        "/v1/models": operation("list_models", "The built-in LLMs", schema_of(list[BuiltInModel])),
        "/v1/accuracy": operation("accuracy", "The model's stored scores", schema_of(AccuracyOverview)),
        "/v1/accuracy/applicable": _asked_by(figures, _GPU, _WORK),
        "/v1/progress": _asked_by(place, _REQUEST),
    }
