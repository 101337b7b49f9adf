"""The file that says which model runs on which GPU, as llm-d's requests do not."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpucast_data.fields import Field
from gpucast_data.gpus import Gpu
from gpucast_data.io.documents import read_document
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.stores.observations.observation import digest_of
from gpucast_data.workloads.llm_inference import LlmInference
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.overflow import overflow_of, overflow_warning
from gpucast_models.workloads.llm_serving.spec import LLM_INFERENCE
from gpucast_models.workloads.registry import OPS

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
MAX_DEPLOYMENTS = 100

_USUAL_LENGTHS = {"input_tokens": 1024, "output_tokens": 256}
_STREAMING = Field(name="streaming", type="boolean", help="")


@dataclass(frozen=True, kw_only=True)
class ConfiguredDeployment:
    key: str
    """What its training entries are stored under. Those of another model or GPU would mislead."""
    gpu: Gpu
    usual: LlmInference
    streaming: bool
    """If not, the gateway takes a whole request's time for its TTFT."""

    def deployment(self, predictor: Predictor) -> Deployment:
        return Deployment(predictor, self.gpu, replace(self.usual, prefix_cache_hit_rate=0.0))


def read_deployments(path: Path, predictor: Predictor) -> dict[str, ConfiguredDeployment]:
    document = read_document(path, "deployments")
    if not isinstance(document, Mapping) or not 0 < len(document) <= MAX_DEPLOYMENTS:
        raise InputError(
            "deployments",
            f"{path} must give 1 to {MAX_DEPLOYMENTS} deployments by name, "
            "like chat: {model: Qwen/Qwen3-32B, gpu: h100-sxm, tp: 2}.",
        )
    deployments = {}
    for name, fields in document.items():
        try:
            deployments[str(name)] = _configured(str(name), fields, path.parent, predictor)
        except InputError as error:
            raise error.about(f"{path}, deployment {shown(name)}", "deployments") from error
    return deployments


def _configured(name: str, fields: Any, folder: Path, predictor: Predictor) -> ConfiguredDeployment:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError("name", "A name stands in a URL. Use up to 100 letters, digits, dots and dashes.")
    if not isinstance(fields, Mapping):
        raise InputError("name", f"Under each name, give its model and gpu, not {shown(fields)}.")
    query: dict[str, Any] = {"op": LLM_INFERENCE.op, **_USUAL_LENGTHS}
    query |= {key: value for key, value in fields.items() if value is not None}
    streaming = _STREAMING.check(query.pop("streaming", True))
    if OPS.op_of(query) != LLM_INFERENCE.op:
        raise InputError("op", f"op must be {LLM_INFERENCE.op}, or left out.")
    for key in ("model", "draft_model", "gpu"):
        if isinstance(query.get(key), str) and query[key].lower().endswith(".json"):
            query[key] = read_document(folder / query[key], key)
    asked = LLM_INFERENCE.parse(query)
    usual = asked.workload
    if usual.batching != "continuous":
        raise InputError("batching", "batching must be continuous: llm-d sends requests to a running batch.")
    deployment = Deployment(predictor, asked.gpu, usual)
    if overflow := overflow_of(deployment, usual.input_tokens + usual.output_tokens):
        raise InputError("tp", str(overflow_warning(deployment, overflow)), "does_not_fit")
    who, pool = deployment.identity, deployment.prefill_pool()
    if pool and (overflow := overflow_of(pool, usual.input_tokens + 1)):
        raise InputError("prefill", f"For prefill: {overflow_warning(pool, overflow)}", "does_not_fit")
    prefills = [pool.gpu.name, pool.identity.split] if pool else []
    key = digest_of([who.model, asked.gpu.name, who.backend, who.dtype, who.split, streaming, *prefills])
    return ConfiguredDeployment(key=f"{name}/{key}", gpu=asked.gpu, usual=usual, streaming=streaming)
