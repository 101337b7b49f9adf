"""A bundle's errors on the audit's rows in a store."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from gpucast_collector.cases import Case
from gpucast_collector.sweeps.audit import audit_parts
from gpucast_data.io.formatting import counted
from gpucast_data.queries.parsing import parse_gpu
from gpucast_data.schema.answers import Estimate
from gpucast_data.schema.errors import GpucastError, InputError
from gpucast_data.schema.notices import Notice, Warned, warned
from gpucast_data.stores import measurements, parquet_store
from gpucast_models.predictor import Predictor
from gpucast_models.stats.errors import ErrorSummary, log_errors, rounded, summarise
from gpucast_models.tiles.ranking import rank_tiles

# Public readings of power are least trusted below about this.
_SHORT_KERNEL_MS = 0.1


class Compared(TypedDict):
    case: str
    measured: float
    predicted: float
    covered: bool | None


class AuditScore(ErrorSummary):
    """``bias`` is the median of predicted over measured, less 1."""

    gpu: str
    part: str
    reading: str
    rows: int
    bias: float
    coverage: float | None
    worst: Compared
    cases: list[Compared]


class AuditReport(Warned):
    model_version: str
    scores: list[AuditScore]


class _Row(NamedTuple):
    case: Case
    query: dict[str, Any]
    """With the GPU, and the cap and clock that it ran under."""
    runtime_ms: float
    power_w: float


def score_audit(folder: Path, predictor: Predictor) -> AuditReport:
    parts, left_out = audit_parts(), Counter[str]()
    stored = _stored(folder, [case for part in parts for case in part.cases], left_out)
    scores, notices = [], []
    for gpu, rows in stored.items():
        for part in parts:
            own = [rows[case.id] for case in part.cases if case.id in rows]
            if len(own) < len(part.cases):
                text = (
                    f"{gpu} has {len(own)} of the {len(part.cases)} cases of {part.name}. The others failed, "
                    "or `gpucast collect audit` has yet to reach them."
                )
                notices.append(Notice("audit_incomplete", text))
            by_reading = defaultdict(list)
            for reading, compared in (_tiles if part.name == "tiles" else _answers)(own, predictor, left_out):
                by_reading[reading].append(compared)
            scores += [_score(gpu, str(part.name), *found) for found in sorted(by_reading.items())]
    causes = [f"Left out {counted(count, 'row')}: {cause}" for cause, count in left_out.items() if count]
    if not scores:
        message = f"{folder} has no rows of the audit to score. Run `gpucast collect audit` on a GPU."
        raise InputError("store", " ".join([message, *causes]))
    notices += [Notice("rows_left_out", cause) for cause in causes]
    return {"model_version": predictor.bundle.version, "scores": scores, **warned(notices)}


def _stored(folder: Path, cases: Sequence[Case], left_out: Counter[str]) -> dict[str, dict[str, _Row]]:
    """By GPU and case. Of a case that was measured again, the latest row counts."""
    # --power and --no-power give a case another id.
    known = {replace(case, power=power).id: case for case in cases for power in (True, False)}
    found: dict[str, dict[str, _Row]] = defaultdict(dict)
    for op in sorted({case.op for case in cases}):
        rows = parquet_store.read(folder, op)
        rows = rows[rows["case_id"].isin(known)]
        simulated, disturbed = rows["simulated"], measurements.disturbed(rows) & ~rows["simulated"]
        left_out["simulated."] += int(simulated.sum())
        left_out["throttled, or beside another process."] += int(disturbed.sum())
        rows = rows[~simulated & ~disturbed].sort_values("measured_at", key=lambda times: times.astype(str))
        for row in rows.to_dict("records"):
            gpu = row["gpu"] if pd.isna(row["gpu_spec"]) else json.loads(row["gpu_spec"])
            label, settings = str(row["gpu"]), {"gpu": gpu}
            if row["power_limit_w"] < parse_gpu(gpu)[0].limit_w:
                label += f" at {row['power_limit_w']:g} W"
                settings["power_limit_w"] = row["power_limit_w"]
            if row["sm_clock_mhz"] > 0:
                settings["sm_clock_mhz"] = row["sm_clock_mhz"]
            case = known[row["case_id"]]
            found[label][case.id] = _Row(case, case.query | settings, row["runtime_ms"], row["power_w"])
    return found


def _answers(
    rows: Sequence[_Row], predictor: Predictor, left_out: Counter[str]
) -> Iterator[tuple[str, Compared]]:
    for row in rows:
        try:
            answer = predictor.predict(row.query)
        except GpucastError as error:
            left_out[f"gpucast gave no answer. {error}"] += 1
            continue
        yield "runtime", _compared(row.case, row.runtime_ms, answer["runtime_ms"])
        if row.power_w > 0:
            length = "short" if row.runtime_ms < _SHORT_KERNEL_MS else "long"
            reading = "power" if row.case.op == "mlir" else f"power of {length} kernels"
            yield reading, _compared(row.case, row.power_w, answer["power_w"])


def _compared(case: Case, measured: float, estimate: Estimate) -> Compared:
    covered = bool(estimate["low"] <= measured <= estimate["high"])
    return {"case": str(case), "measured": measured, "predicted": estimate["value"], "covered": covered}


def _tiles(
    rows: Sequence[_Row], predictor: Predictor, left_out: Counter[str]
) -> Iterator[tuple[str, Compared]]:
    """A ranking's times are relative to each other, so each GEMM's are scaled to its measured mean."""
    by_shape = defaultdict(list)
    for row in rows:
        by_shape[tuple(row.query[side] for side in "mnk")].append(row)
    for swept in by_shape.values():
        query = {name: swept[0].query[name] for name in ("op", "gpu", "dtype", "m", "n", "k")}
        relative = {
            (tile["tile"], tile["num_warps"], tile["num_stages"]): tile["relative_runtime"]
            for tile in rank_tiles(predictor.bundle, query, "runtime")["tiles"]
        }
        keys = [
            (row.query["tile"], row.case.options["num_warps"], row.case.options["num_stages"])
            for row in swept
        ]
        ranked = [(relative[key], row) for key, row in zip(keys, swept, strict=True) if key in relative]
        left_out["of tiles that ran, though `gpucast tune` says that they do not fit."] += len(swept) - len(
            ranked
        )
        if len(ranked) < 2:
            continue
        scale = np.exp(np.mean([np.log(row.runtime_ms / share) for share, row in ranked]))
        for share, row in ranked:
            yield "relative runtime", _unbounded(row.case, row.runtime_ms, float(scale * share))
        first = min(ranked, key=lambda pair: pair[0])[1]
        yield (
            "first choice over best",
            _unbounded(first.case, min(row.runtime_ms for row in swept), first.runtime_ms),
        )


def _unbounded(case: Case, measured: float, predicted: float) -> Compared:
    return {"case": str(case), "measured": measured, "predicted": predicted, "covered": None}


def _score(gpu: str, part: str, reading: str, cases: list[Compared]) -> AuditScore:
    errors = log_errors([one["predicted"] for one in cases], [one["measured"] for one in cases])
    covered = [one["covered"] for one in cases if one["covered"] is not None]
    return {
        "gpu": gpu,
        "part": part,
        "reading": reading,
        "rows": len(cases),
        **summarise(errors),
        "bias": rounded(np.expm1(-np.median(errors))),
        "coverage": rounded(np.mean(covered)) if covered else None,
        "worst": cases[int(np.argmax(abs(errors)))],
        "cases": cases,
    }
