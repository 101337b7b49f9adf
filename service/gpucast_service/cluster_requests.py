"""A request about a cluster. It holds the files' contents, and never a path or an address."""

from typing import TYPE_CHECKING, TypeVar

from gpucast_data.fields import checked, fields_of, refuse_unknown
from gpucast_data.io.json_text import decode_json
from gpucast_data.readers.cluster.options import ClusterSources, ReadingOptions
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.json_schema import Schema
from gpucast_service.schemas import array

if TYPE_CHECKING:
    from gpucast_data.readers.cluster.reading import Cluster

_Options = TypeVar("_Options")

MAX_METRIC_FILES = 1000
_FILES: dict[str, Schema] = {
    "jobs": {"type": "string", "description": "The text of sacct's output, Kubernetes' pods or a table."},
    "nodes": {"type": "string", "description": "The text of scontrol's, sinfo's or Kubernetes' nodes."},
    "metrics": {
        "description": "The text of saved metrics of dcgm-exporter or vLLM, or of several such files.",
        "anyOf": [{"type": "string"}, array({"type": "string"}, maxItems=MAX_METRIC_FILES)],
    },
}
_READING = {name: field for name, field in fields_of(ReadingOptions).items() if name not in ("days", "until")}


def cluster_in(body: bytearray, options: type[_Options], owner: str) -> "tuple[Cluster, _Options]":
    """``options`` is a dataclass of declared fields."""
    from gpucast_data.readers.cluster.reading import read_cluster

    given, fields = decode_json(body, "body"), fields_of(options)
    if not isinstance(given, dict):
        raise InputError("body", f"The body must be an object, got {shown(given)}.")
    if "prometheus" in given:
        message = (
            "The service reaches no address that a request names. Send saved metrics as text, in metrics."
        )
        raise InputError("prometheus", message, "unknown_field")
    refuse_unknown(given, [*_FILES, *_READING, *fields], owner)
    own, reading = options(**checked(fields, given, owner)), ReadingOptions(**checked(_READING, given, owner))
    metrics = given.get("metrics")
    metrics = metrics if isinstance(metrics, list) else [] if metrics is None else [metrics]
    if len(metrics) > MAX_METRIC_FILES:
        raise InputError("metrics", f"metrics has at most {MAX_METRIC_FILES:,} files.", "too_large")
    jobs, nodes = (
        None if given.get(name) is None else _contents(name, given[name]) for name in ("jobs", "nodes")
    )
    sources = ClusterSources(jobs=jobs, nodes=nodes, metrics=[_contents("metrics", text) for text in metrics])
    return read_cluster(sources, reading), own


def _contents(field: str, text: object) -> bytes:
    if not isinstance(text, str):
        raise InputError(field, f"{field} must be a file's text, got {shown(text)}.")
    return text.encode(errors="replace")


def request_schema(options: type) -> Schema:
    fields = {name: field.json_schema() for name, field in (_READING | fields_of(options)).items()}
    return {"type": "object", "properties": _FILES | fields, "additionalProperties": False}
