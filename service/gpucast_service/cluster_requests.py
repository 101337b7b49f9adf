"""A request about a cluster. It holds the files' contents, and never a path or an address."""

from base64 import b64decode
from typing import TYPE_CHECKING, TypeVar, cast

from gpucast_data.fields import built, checked, fields_of, refuse_unknown
from gpucast_data.io.json_text import decode_json
from gpucast_data.io.text_files import MAX_FILE_BYTES, check_size
from gpucast_data.readers.cluster.options import ClusterSources, ReadingOptions
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.json_schema import Schema
from gpucast_service.schemas import array, record

if TYPE_CHECKING:
    from gpucast_data.readers.cluster.reading import Cluster

_Options = TypeVar("_Options")

MAX_METRIC_FILES = 1000
_MAX_LINES = 5_000_000
_FILE: Schema = {"anyOf": [{"type": "string"}, record(base64={"type": "string"})]}
_HOW = "Its text, or its bytes in base64, gzipped or not."
_FILES: dict[str, Schema] = {
    "jobs": _FILE | {"description": f"sacct's output, Kubernetes' pods or a table. {_HOW}"},
    "nodes": _FILE | {"description": f"scontrol's, sinfo's or Kubernetes' nodes, or a table. {_HOW}"},
    "metrics": {
        "description": f"Saved metrics of dcgm-exporter or vLLM, or a list of such files. {_HOW}",
        "anyOf": [*_FILE["anyOf"], array(_FILE, maxItems=MAX_METRIC_FILES)],
    },
}
_READING = {name: field for name, field in fields_of(ReadingOptions).items() if name not in ("days", "until")}


def cluster_in(body: bytearray, options: type[_Options], owner: str) -> "tuple[Cluster, _Options]":
    """``options`` is a dataclass of declared fields."""
    from gpucast_data.readers.cluster.reading import read_cluster

    given, fields = decode_json(body, "body"), fields_of(cast(type, options))
    if not isinstance(given, dict):
        raise InputError("body", f"The body must be an object, got {shown(given)}.")
    if "prometheus" in given:
        message = (
            "The service reaches no address that a request names. Send saved metrics as text, in metrics."
        )
        raise InputError("prometheus", message, "unknown_field")
    refuse_unknown(given, [*_FILES, *_READING, *fields], owner)
    own, reading = built(options, given, owner), ReadingOptions(**checked(_READING, given, owner))
    metrics = given.get("metrics")
    metrics = metrics if isinstance(metrics, list) else [] if metrics is None else [metrics]
    if len(metrics) > MAX_METRIC_FILES:
        raise InputError("metrics", f"metrics has at most {MAX_METRIC_FILES:,} files.", "too_large")
    jobs, nodes = (
        None if given.get(name) is None else _contents(name, given[name]) for name in ("jobs", "nodes")
    )
    sources = ClusterSources(
        jobs=jobs, nodes=nodes, metrics=[_contents("metrics", it, len(metrics)) for it in metrics]
    )
    return read_cluster(sources, reading), own


def _contents(field: str, file: object, among: int = 1) -> bytes:
    """Gzip lets a small request stand for a huge file, so the files of a field share one limit."""
    if isinstance(file, str):
        contents = file.encode(errors="replace")
    else:
        try:
            contents = b64decode(cast(dict[str, str], file)["base64"], validate=True)
        except (TypeError, KeyError, ValueError) as error:
            message = f'{field} must be a file\'s text, or {{"base64": its bytes}}, got {shown(file)}.'
            raise InputError(field, message) from error
    try:
        check_size(contents, max(MAX_FILE_BYTES // among, len(contents)), _MAX_LINES)
    except InputError as error:
        raise error.about(field, field) from error
    return contents


def request_schema(options: type) -> Schema:
    fields = {name: field.json_schema() for name, field in (_READING | fields_of(options)).items()}
    return {"type": "object", "properties": _FILES | fields, "additionalProperties": False}
