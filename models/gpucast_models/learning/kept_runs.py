"""What a bundle keeps of a measured run. Bundles are shared, so it is no source, path or private name."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

from gpucast_data.fields import built
from gpucast_data.llm.resolving import config_of, resolve_model
from gpucast_data.queries.parsing import parse_gpu
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.observations.observation import digest_of
from gpucast_data.stores.runs import Run
from gpucast_data.workloads import torch
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.calibrator import Calibrator, ProgramRuns
from gpucast_models.workloads.registry import MEASURED_OPS, MEASURED_WORKLOADS

_MODELS = ("model", "draft_model")
# A larger object in a config lists modules or labels, and is needed whole or not at all.
_MOST_TRIMMED_KEYS = 200


def calibrator_of(op: str) -> Calibrator[Any]:
    if (calibrator := MEASURED_WORKLOADS[op].calibrator) is None:
        advice = " Give rows of op torch, or watch the job on that GPU." * (op == "job")
        raise InputError("op", f"Runs of op {op} are not calibrated from.{advice}", "unsupported")
    return calibrator()


def _programs(run: Run) -> ProgramRuns | None:
    calibrator = MEASURED_WORKLOADS[run.query["op"]].calibrator
    return calibrator().programs if calibrator else None


def with_shapes(predictor: Predictor, run: Run) -> Run:
    """A program that cannot be read is left as it is, for its calibration to say why."""
    if programs := _programs(run):
        with suppress(InputError):
            return programs.with_shapes(predictor, run)
    return run


def is_whole(run: Run) -> bool:
    """False for a kept run whose program or model could not be read, as where format 1 kept only a path."""
    if _programs(run):
        return run.shapes is not None
    declared = MEASURED_OPS.fields(run.query["op"])
    return all(name in run.query for name, field in declared.items() if field.required)


def kept(predictor: Predictor, run: Run) -> Run:
    """From a run that has its shapes, if it can have any. A model that cannot be read is left out of it."""
    if run.case:
        return run
    query = dict(run.query)
    if programs := _programs(run):
        query = {name: query[name] for name in ("op", "gpu", *programs.fields) if name in query}
    for name in query.keys() & _MODELS:
        try:
            if config := config_of(query[name], local=predictor.local):
                query[name] = _trimmed(json.dumps(config))
        except InputError:
            query = {name: value for name, value in query.items() if name not in _MODELS}
            break
    return replace(run, query=query, case=case_of(predictor, run), place="")


def case_of(predictor: Predictor, run: Run) -> str:
    """A digest that is equal for two spellings of the same work on the same GPU."""
    if run.case:
        return run.case
    op = run.query["op"]
    try:
        if op == torch.OP:
            workload: Any = built(torch.TorchSettings, run.query, op)
        else:
            workload = MEASURED_WORKLOADS[op].parse(run.query).workload
        # Only what differs from its default, so that a new field leaves the digest as it is.
        given = {
            field.name: value
            for field in fields(workload)
            if (value := getattr(workload, field.name)) != field.default
        }
        for name in given.keys() & _MODELS:
            model = resolve_model(given[name], local=predictor.local)
            given[name] = (model.hidden, model.layers, f"{model.parameters:.3g}", model.dtype)
        traced = run.shapes or run.query.get("program") if op == torch.OP else None
        return digest_of([op, parse_gpu(run.query["gpu"])[0].name, repr(sorted(given.items())), traced])
    except InputError:
        return digest_of(run.query)


@lru_cache(maxsize=64)
def _trimmed(text: str) -> Mapping[str, Any]:
    """A config with only the keys that shape its model."""
    config: dict[str, Any] = json.loads(text)
    model = resolve_model(config, local=False)

    def trim(part: dict[str, Any]) -> None:
        for key in list(part):
            value = part.pop(key)
            with suppress(InputError):
                if resolve_model(config, local=False) == model:
                    continue
            part[key] = value
            if isinstance(value, dict) and len(value) <= _MOST_TRIMMED_KEYS:
                trim(value)

    trim(config)
    return config
