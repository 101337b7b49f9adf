"""The two verbs of a Kubernetes scheduler extender. Whatever we cannot judge, we let through."""

import logging
from collections import Counter
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
from flask import Flask, Response

from gpucast_data.readers.cluster.node_labels import part
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.json_schema import Schema
from gpucast_service.context import ServiceContext
from gpucast_service.extender import TOP_SCORE, Extender, Verdict
from gpucast_service.json_io import body_bytes, json_response
from gpucast_service.schemas import array, operation, record

# Kubernetes supports 5,000 nodes. This allows each 32 KiB, with its images, labels and managed fields.
MAX_NODES_BYTES = 160 * 2**20
MAX_NODES = 20_000
_NAMED_IN_A_LOG = 10
_log = logging.getLogger("gpucast.kubernetes")


# Most of a node is of no use to us. It stays as the bytes that came, which is several times faster.
class _Metadata(TypedDict):
    name: str
    labels: NotRequired[Any]


class _Status(TypedDict, total=False):
    allocatable: Any
    conditions: Any


class _Node(TypedDict):
    metadata: _Metadata
    spec: NotRequired[Any]
    status: NotRequired[_Status | None]


class _NodeList(msgspec.Struct):
    items: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_NODES)] | None = None


_PARTS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_NAMES = msgspec.json.Decoder(Annotated[list[str], msgspec.Meta(max_length=MAX_NODES)] | None)
_NODE_LIST = msgspec.json.Decoder(_NodeList | None)
_NODE = msgspec.json.Decoder(_Node)


def register(app: Flask, context: ServiceContext) -> None:
    extender = Extender(context)

    @app.post("/v1/kubernetes/filter")
    def kubernetes_filter() -> Response:
        call = _Call("filter")
        refusals = [verdict.refusal for verdict in call.verdicts(extender, context.settings.shadow)]
        kept = [at for at, refusal in enumerate(refusals) if not refusal]
        answer = {
            # The scheduler goes on with the objects that we return, so they must be whole.
            "Nodes": None if call.nodes is None else {"items": [call.nodes[at] for at in kept]},
            "NodeNames": [call.names[at] for at in kept] if call.nodes is None else None,
            "FailedNodes": {},
            # Evicting other pods would not make the GPU any larger.
            "FailedAndUnresolvableNodes": {
                name: refusal for name, refusal in zip(call.names, refusals, strict=True) if refusal
            },
            "Error": "",
        }
        return json_response(answer)

    @app.post("/v1/kubernetes/prioritize")
    def kubernetes_prioritize() -> Response:
        call = _Call("prioritize")
        verdicts = call.verdicts(extender, context.settings.shadow)
        return json_response(
            [{"Host": name, "Score": it.score} for name, it in zip(call.names, verdicts, strict=True)]
        )


class _Call:
    """The scheduler's ExtenderArgs."""

    def __init__(self, verb: str) -> None:
        self.nodes: list[msgspec.Raw] | None = None
        self._read: list[_Node] | None = None
        try:
            # Go matches keys in any case.
            parts = {name.lower(): raw for name, raw in _PARTS.decode(body_bytes(MAX_NODES_BYTES)).items()}
            self._pod = msgspec.json.decode(parts.get("pod", b"null"))
            self.names = _NAMES.decode(parts.get("nodenames", b"null")) or []
            if (listed := _NODE_LIST.decode(parts.get("nodes", b"null"))) is not None:
                self.nodes = listed.items or []
                self._read = [_NODE.decode(node) for node in self.nodes]
                self.names = [node["metadata"]["name"] for node in self._read]
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            wanted = f"a scheduler's ExtenderArgs in JSON, with Pod and at most {MAX_NODES:,} Nodes"
            raise InputError("body", f"The body must be {wanted}: {error!s:.200}.") from error
        pod = part(self._pod, "metadata")
        name = f"{pod.get('namespace', 'default')}/{pod.get('name')}"
        self._facts: dict[str, object] = {"verb": verb, "pod": name[:320]}

    def verdicts(self, extender: Extender, shadow: bool) -> list[Verdict]:
        facts = self._facts | {"shadow": shadow, "nodes": len(self.names)}
        verdicts = None
        try:
            if self._read is not None:
                verdicts = extender.verdicts(self._pod, self._read)
            elif self.names:
                _log.warning("The nodes came with no labels. Set nodeCacheCapable: false.", extra=facts)
        except InputError as error:
            facts |= {"field": error.field, "reason": error.message}
            _log.warning("The pod's annotation is wrong, so every node passes.", extra=facts)
        except Exception:  # A fault of ours, or a busy service, must not leave a pod pending.
            _log.exception("The pod could not be judged, so every node passes.", extra=facts)
        if verdicts is not None:
            message = "Would have judged the nodes." if shadow else "Judged the nodes."
            _log.info(message, extra=facts | self._summary(verdicts))
        return [Verdict()] * len(self.names) if shadow or verdicts is None else verdicts

    def _summary(self, verdicts: list[Verdict]) -> dict[str, object]:
        first = [name for name, it in zip(self.names, verdicts, strict=True) if it.score == TOP_SCORE]
        refused = [name for name, it in zip(self.names, verdicts, strict=True) if it.refusal]
        reasons = Counter([verdict.refusal for verdict in verdicts if verdict.refusal])
        return {
            "first": first[:_NAMED_IN_A_LOG],
            "refused": refused[:_NAMED_IN_A_LOG],
            "refused_count": len(refused),
            "reasons": dict(reasons.most_common(_NAMED_IN_A_LOG)),
        }


def paths() -> dict[str, Schema]:
    text = {"type": "string"}
    nodes = {"type": ["array", "null"], "items": record(metadata=record(name=text)), "maxItems": MAX_NODES}
    node_list = {"type": ["object", "null"], "properties": {"items": nodes}}
    names = {"type": ["array", "null"], "items": text, "maxItems": MAX_NODES}
    reasons = {"type": "object", "additionalProperties": text}
    arguments = {
        "type": "object",
        "description": f"A scheduler's ExtenderArgs, of at most {MAX_NODES_BYTES // 2**20} MiB.",
        "properties": {"Pod": {}, "Nodes": node_list, "NodeNames": names},
    }
    filtered = record(
        Nodes=node_list, NodeNames=names, FailedNodes=reasons, FailedAndUnresolvableNodes=reasons, Error=text
    )
    score = record(Host=text, Score={"type": "integer", "minimum": 0, "maximum": TOP_SCORE})
    return {
        "/v1/kubernetes/filter": operation(
            "kubernetes_filter", "Refuse the nodes whose GPU cannot run a pod", filtered, arguments
        ),
        "/v1/kubernetes/prioritize": operation(
            "kubernetes_prioritize", "Score nodes for a pod", array(score), arguments
        ),
    }
