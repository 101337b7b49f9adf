"""Readings of power beside the work that drew it, and the rule that says which of them can be trusted.

The public kernel tables average NVML's power, itself a mean over the last second, during a loop of at most a
second. So a reading is partly that of whatever ran before: low after a pause, high after a heavier kernel.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from gpucast_data.dtypes import DTYPE_ALIASES, DTYPES
from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.importers import ClockRuns, load_clock_runs
from gpucast_data.importers.datasets import PUBLIC_SOURCES
from gpucast_data.importers.power_readings import load_steady_serving, tables_with_power
from gpucast_data.kernels import KERNELS, Kernel
from gpucast_data.kernels.base import FLOPS_PER_FMA, Value
from gpucast_data.llm import resolve_model
from gpucast_data.llm.footprint import cache_bytes_per_request, weight_bytes
from gpucast_data.schema.errors import InputError
from gpucast_models.bundle.family import gpu_key
from gpucast_models.bundle.power import scopes_of
from gpucast_models.kernels.fitting.rows import Rows, split_rows
from gpucast_models.physics.power import sheet_draw
from gpucast_models.physics.runtime import Rates, hardware_of
from gpucast_models.physics.throttle import ClockModel
from gpucast_models.stats.arrays import Floats, Mask

TRUSTED = "trusted"
SHORT_LOOP = "from a loop shorter than the sensor's second"
HOST_BOUND = "of a kernel that waited for the host's launches"
NEVER_SETTLED = "from a table in which the sensor never caught up"
UNCONFIRMED = "not confirmed by kernels of like size"
OTHER_WORK = "faster than its list of operators allows"
WHOLE_JOB = "whole job"
"""In the place of an op."""

# A public loop replays a graph at most 3,000 times. It holds five GEMMs, or one call of another kernel.
_SENSOR_MS, _MOST_REPLAYS, _GEMMS_A_REPLAY = 1000, 3000, 5
# A library that the host holds up has a floor under its times. This multiple of the least is clear of it.
_CLEAR_OF_THE_FLOOR = 3
# Readings agree if they are within this share of the highest, and so many must.
_AGREEING, _LEAST_AGREEING = 0.9, 3
# Kernels are of like size if their FLOPs, bytes and times are each within this factor.
_LIKE_SIZE = 2.1
# Every table has heavy kernels, so this quantile of its readings should come near the limit.
_HEAVIEST = 0.95
# Readings of one table that are kept for each verdict. Each then stands for its share of the rest.
_SAMPLED = 1000
# ML.ENERGY gives no lengths of prompts. This is a rough mean for chats.
_CHAT_PROMPT_TOKENS = 512


def kernel_readings(paths: Sequence[Path], dropped: Counter[str]) -> pd.DataFrame:
    """A seeded sample, with each reading's ``verdict``. A user's own readings are all trusted."""
    samples = []
    for op, table in tables_with_power(paths):
        series = [rows for family in split_rows(KERNELS[op], table, dropped).values() for rows in family]
        is_public = table["source"].iloc[0] in PUBLIC_SOURCES
        if frames := [frame for rows in series for frame in _by_dtype(rows, is_public)]:
            found = pd.concat(frames, ignore_index=True).assign(public=is_public)
            if is_public and (found["power_w"] / found["limit_w"]).quantile(_HEAVIEST) < _AGREEING:
                found["verdict"] = NEVER_SETTLED
            for _, rows in found.groupby(["gpu", "verdict"]):
                sample = rows.sample(min(len(rows), _SAMPLED), random_state=0)
                samples.append(sample.assign(stands_for=len(rows) / len(sample)))
    return pd.concat(samples, ignore_index=True) if samples else pd.DataFrame()


def _by_dtype(series: Rows, is_public: bool) -> Iterator[pd.DataFrame]:
    dtypes = series.dtypes()
    for dtype in np.unique(dtypes):
        rows = series.take(dtypes == dtype)
        setting = rows.setting(Rates())
        work = rows.kernel.work(setting.dtype)
        moved = work.bytes + rows.kernel.schedule(setting.dtype, setting.hardware).extra_bytes
        verdict: Value = TRUSTED
        if is_public:
            calls = _MOST_REPLAYS * (_GEMMS_A_REPLAY if rows.kind.op == "gemm" else 1)
            confirmed = _confirmed(rows, np.column_stack([work.flops, moved, rows.runtime_ms]))
            is_short = rows.runtime_ms * calls < _SENSOR_MS
            waited = rows.runtime_ms < _CLEAR_OF_THE_FLOOR * rows.runtime_ms.min()
            verdict = np.select(
                [is_short, waited, ~confirmed], [SHORT_LOOP, HOST_BOUND, UNCONFIRMED], TRUSTED
            )
        yield _frame(rows.gpu, rows.kind, dtype, rows.power_w).assign(
            flops=work.flops / work.shortcut,
            bytes=moved,
            roof_ms=rows.speed_of_light_ms,
            runtime_ms=rows.runtime_ms,
            group=rows.site_hash.astype(str),
            verdict=verdict,
        )


def _confirmed(rows: Rows, amounts: Floats) -> Mask:
    """Which readings agree with the highest of like kernels at their site, and are not alone in that."""
    confirmed, logs = np.zeros(len(rows), dtype=bool), np.log(amounts, dtype=np.float32)
    for site in pd.Series(rows.site_hash).groupby(rows.site_hash).indices.values():
        alike = np.all([abs(log[:, None] - log) < np.log(_LIKE_SIZE) for log in logs[site].T], axis=0)
        theirs_w = alike * rows.power_w[site]
        agreeing = theirs_w >= _AGREEING * theirs_w.max(axis=1, keepdims=True)
        confirmed[site] = agreeing.diagonal() & (agreeing.sum(axis=1) >= _LEAST_AGREEING)
    return confirmed


def job_readings(paths: Sequence[Path], clocks: ClockModel) -> pd.DataFrame | None:
    """Whole jobs that ran for many seconds, and whose work can be counted. None without both tables."""
    passes, serving = load_clock_runs(paths), load_steady_serving(paths)
    if passes is None or serving is None:
        return None
    frames = [*_forward_passes(passes, clocks), *_serving_steps(serving)]
    jobs = pd.concat(frames, ignore_index=True)
    roof_ms = np.maximum(jobs["flops"] / jobs["flops_per_ms"], jobs["bytes"] / jobs["bytes_per_ms"])
    verdict = np.where(jobs["runtime_ms"] < roof_ms, OTHER_WORK, TRUSTED)
    return jobs.assign(op=WHOLE_JOB, roof_ms=roof_ms, verdict=verdict, public=True, stands_for=1)


def _forward_passes(passes: ClockRuns, clocks: ClockModel) -> Iterator[pd.DataFrame]:
    """EnergAIzer's runs that have a list of operators."""
    ops, job = passes.operators, ["model", "dtype", "batch", "seq_len"]
    m, n, k, batch = ops["m"], ops["n"], ops["k"], ops["op_batch"].fillna(1)
    tensors = np.where(ops["op"].str.startswith("pointwise", na=False), 3, 2)
    elements = batch * (m * k + k * n + m * n).fillna(ops["elements"] * tensors)
    sizes = ops["op_dtype"].map({name: dtype.output_bytes for name, dtype in DTYPES.items()})
    work = ops[job].assign(
        flops=ops["count"] * FLOPS_PER_FMA * batch * m * n * k, bytes=ops["count"] * elements * sizes
    )
    runs = passes.runs.merge(work.groupby(job, dropna=False, as_index=False).sum(), on=job)
    for (name, dtype), rows in runs.reset_index(drop=True).groupby(["gpu", "dtype"], observed=True):
        gpu = resolve_gpu(name)[0]
        clock = rows["mean_clock_mhz"].to_numpy() / gpu.max_clock_mhz
        frame = _frame(gpu, KERNELS["gemm"], str(dtype), rows["power_w"].to_numpy())
        frame[["flop_mj", "byte_mj", "busy_w"]] *= clocks.energy_factor(clock)[:, None]
        yield frame.assign(
            busy_w=frame["busy_w"] * clock,
            flops=rows["flops"].to_numpy(),
            bytes=rows["bytes"].to_numpy(),
            runtime_ms=rows["latency_ms"].to_numpy(),
            group=rows["model"].to_numpy(),
        )


def _serving_steps(runs: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """One GPU's share of a mean step, for ML.ENERGY's runs of the models that gpucast knows."""
    for (name, gpu, stored), rows in runs.groupby(["model", "gpu", "weight_dtype"], observed=True):
        with suppress(InputError):
            model = resolve_model(str(name).removesuffix("-FP8"), local=False)
            dtype = DTYPE_ALIASES.get(str(stored), str(stored))
            batch, outputs, gpus = rows[["mean_batch", "mean_output_tokens", "num_gpus"]].to_numpy().T
            cached = [cache_bytes_per_request(model, round(_CHAT_PROMPT_TOKENS + out / 2)) for out in outputs]
            tokens = batch * (1 + _CHAT_PROMPT_TOKENS / outputs)
            power_w = rows["total_power_w"].to_numpy() / gpus
            yield _frame(resolve_gpu(gpu)[0], KERNELS["gemm"], dtype, power_w).assign(
                flops=FLOPS_PER_FMA * model.active_parameters * tokens / gpus,
                bytes=(weight_bytes(model, dtype) + batch * cached) / gpus,
                runtime_ms=1000 * batch / rows["output_tokens_per_s"].to_numpy(),
                group=str(name),
            )


def _frame(gpu: Gpu, kind: type[Kernel], dtype: str, power_w: Floats) -> pd.DataFrame:
    """Readings, each with its data sheet's peak rates and the fields of its Draw."""
    labels = {"op": kind.op, "gpu": gpu_key(gpu), "twins": gpu.twin_group}
    scopes = [scopes_of(gpu, kind, DTYPES[dtype])] * len(power_w)
    draw = vars(sheet_draw(gpu, kind, DTYPES[dtype]))
    hardware = hardware_of(gpu, kind, DTYPES[dtype])
    rates = {"flops_per_ms": hardware.flops_per_ms, "bytes_per_ms": hardware.bytes_per_ms}
    return pd.DataFrame({"power_w": power_w, "scopes": scopes, **labels, **draw, **rates})
