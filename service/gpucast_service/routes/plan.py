"""Plans, which run apart from predictions."""

from flask import Flask, Response

from gpucast_data.io.folders import zipped
from gpucast_data.io.json_text import decode_json, encode_json
from gpucast_data.schema.json_schema import Schema, schema_of
from gpucast_models.predictor import Predictor
from gpucast_planner.plans.kinds import EXPORTING, KINDS, answer_plan
from gpucast_service.context import ServiceContext
from gpucast_service.json_io import body_bytes, encoded_response
from gpucast_service.progress import ProgressFile, reported
from gpucast_service.schemas import named, operation

_ZIP = "application/zip"
_EXAMPLE = {
    "model": "meta-llama/Llama-3.1-8B",
    "traffic": {"rate_rps": 2, "input_tokens": 1000, "output_tokens": 200},
    "slo": {"ttft_ms": 1000, "tpot_ms": 50},
    "prices": {"h100-sxm": 2.99},
}


def register(app: Flask, context: ServiceContext) -> None:
    def plan(kind: str) -> Response:
        with reported() as progress:
            return encoded_response(context.plan(_answer_body, kind, body_bytes(), progress))

    def export(kind: str) -> Response:
        return Response(context.plan(_export_body, kind, body_bytes()), mimetype=_ZIP)

    @app.post("/v1/plan/fleet/report")
    def report() -> Response:
        page = context.plan(_report_body, body_bytes())
        return Response(page, mimetype="text/html", headers={"Content-Disposition": "attachment"})

    for kind in EXPORTING:
        rule = f"/v1/plan/{kind}/export"
        app.add_url_rule(rule, f"export_{kind}", export, methods=["POST"], defaults={"kind": kind})
    for kind in KINDS:
        app.add_url_rule(f"/v1/plan/{kind}", f"plan_{kind}", plan, methods=["POST"], defaults={"kind": kind})


def _answer_body(predictor: Predictor, kind: str, body: bytearray, progress: ProgressFile) -> bytes:
    return encode_json(answer_plan(kind, decode_json(body, "body"), predictor, progress=progress))


def _export_body(predictor: Predictor, kind: str, body: bytearray) -> bytes:
    files: dict[str, str] = {}
    answer_plan(kind, decode_json(body, "body"), predictor, export=files.update)
    return zipped(files)


def _report_body(predictor: Predictor, body: bytearray) -> bytes:
    from gpucast_planner.export.report import report_html
    from gpucast_planner.plans.search import front_beside

    document = decode_json(body, "body")
    answer = answer_plan("fleet", document, predictor)
    return report_html(answer, front_beside(answer, document, predictor)).encode()


def paths() -> dict[str, Schema]:
    found = {
        f"/v1/plan/{kind}": operation(
            f"plan_{kind}", described.summary, schema_of(described.answer_type), named("Plan")
        )
        for kind, described in KINDS.items()
    }
    for kind in ("search", "fleet"):
        found[f"/v1/plan/{kind}"]["post"]["requestBody"]["content"]["application/json"]["example"] = _EXAMPLE
    for kind in EXPORTING:
        summary = f"The files that deploy a {kind} plan"
        found[f"/v1/plan/{kind}/export"] = operation(
            f"export_{kind}", summary, {"type": "string", "format": "binary"}, named("Plan"), media_type=_ZIP
        )
    found["/v1/plan/fleet/report"] = operation(
        "report_fleet", "A fleet plan as one page", {"type": "string"}, named("Plan"), media_type="text/html"
    )
    return found
