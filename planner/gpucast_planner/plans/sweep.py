"""``plan sweep``: a fleet for each combination of some values, here or on a Ray cluster."""

import copy
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, cast

from gpucast_data.gpus import resolve_gpu
from gpucast_data.io.extras import require
from gpucast_data.io.ray_cluster import connected
from gpucast_data.io.tables import snake_case
from gpucast_data.readers.prices import Prices
from gpucast_data.schema.errors import GpucastError, InputError
from gpucast_data.schema.notices import Notice, notices_in
from gpucast_models.bundle.storage import load_bundle, save_bundle
from gpucast_models.predictor import Predictor
from gpucast_planner.answers.plans import SweepCase, SweepPlan
from gpucast_planner.plans.fleet import plan_fleet
from gpucast_planner.spec.plan import Plan
from gpucast_planner.spec.sections import listed, mapping, missing
from gpucast_planner.spec.traffic_section import recorded_trace, traffic_section

MAX_CASES = 10_000
MAX_SERVED_CASES = 16

_Planned = tuple[SweepCase, list[Notice]]


def plan_sweep(plan: Plan) -> SweepPlan:
    if plan.given.sweep is None:
        raise missing("sweep", "an object like {traffic.rate_rps: [10, 20], slo.tpot_ms: [30, 50]}")
    most = MAX_CASES if plan.predictor.local else MAX_SERVED_CASES
    axes = {
        place: listed(values, f"sweep.{place}", most)
        for place, values in mapping(plan.given.sweep, "sweep", 16).items()
    }
    if math.prod(map(len, axes.values())) > most:
        raise InputError(
            "sweep", f"sweep has more than {most:,} combinations. Shorten its lists.", "too_large"
        )
    cases = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    documents = [_changed(plan.document, case) for case in cases]
    held = _traces_read(plan, documents)
    here = (_summary(document, plan.predictor, plan.folder) for document in documents)
    results = here if plan.ray_address is None else _on_ray(plan.ray_address, documents, plan)
    rows = []
    for case, (summary, notices) in zip(plan.counting("Planning", cases), results, strict=True):
        rows.append(cast(SweepCase, case | summary))
        plan.notices += notices
    del held
    if missed := sum(bool(row["slo_miss"]) for row in rows):
        text = f"{missed:,} of the {len(rows):,} cases miss their SLO: see slo_attainment."
        plan.notices.insert(0, Notice("slo_miss", text))
    if all(row["error"] for row in rows):
        raise InputError("sweep", f"No case of the sweep has a plan. The first: {rows[0]['error']}")
    plan.assumptions.append("Each case is a fleet plan. Run one alone for its evidence and assumptions.")
    return {"plan": "sweep", "cases": rows, **plan.explanation()}


def _traces_read(plan: Plan, documents: Sequence[Mapping[str, object]]) -> object:
    """Read each trace for the sweep's own assumptions. While the last is held, no case reads it again."""
    last = None
    for document in {repr((one.get("traffic"), one.get("workloads"))): one for one in documents}.values():
        with suppress(InputError):  # Its cases give the error.
            for _, service in Plan(document, plan.predictor, plan.folder).services:
                if service.traced is None and (given := traffic_section(service)).is_trace:
                    last = recorded_trace(plan, given)
    return last


def _changed(document: Any, case: Mapping[str, object]) -> dict[str, object]:
    changed = copy.deepcopy({snake_case(str(key)): value for key, value in document.items()})
    del changed["sweep"]
    for place, value in case.items():
        # Only the first dot divides: some GPUs' names have one.
        outer, _, inner = place.partition(".")
        outer = snake_case(outer)
        if not inner:
            changed[outer] = copy.deepcopy(value)
            continue
        section = changed.get(outer) or {}
        if not isinstance(section, Mapping):
            raise InputError(f"sweep.{place}", f"sweep.{place} is inside {outer}, which is not an object.")
        others = {key: item for key, item in section.items() if _meant(outer, key) != _meant(outer, inner)}
        changed[outer] = others | {inner: value}
    return changed


def _meant(section: str, key: object) -> str:
    """One spelling of a key."""
    if section in ("prices", "available"):
        with suppress(InputError):
            return resolve_gpu(str(key))[0].name
    return snake_case(str(key))


def _summary(document: object, predictor: Predictor, folder: Path) -> _Planned:
    try:
        answer = plan_fleet(Plan(document, predictor, folder), advises=False)
    except InputError as error:
        return SweepCase(
            usd_per_hour=None,
            fleet=None,
            slo_attainment=None,
            power_w=None,
            slo_miss=None,
            error=error.message,
        ), []
    pools = (
        f"{pool['replicas']} x {pool['gpus_per_replica']} {pool['gpu']}"
        + f" to {pool['phase']}" * (pool["phase"] != "both")
        for pool in answer["pools"]
    )
    summary: SweepCase = {
        "usd_per_hour": answer["usd_per_hour"],
        "fleet": ", ".join(pools),
        "slo_attainment": answer["slo_attainment"],
        "power_w": answer["replay"]["power_w"]["mean"],
        "slo_miss": answer.get("slo_miss"),
        "error": None,
    }
    return summary, [notice for notice in notices_in(answer) if notice.code != "slo_miss"]


def _on_ray(address: str, documents: Sequence[object], plan: Plan) -> Iterator[_Planned]:
    """Workers need gpucast, and the plan's files at the same paths."""
    require("ray", "ray", "--ray")
    with tempfile.TemporaryDirectory() as folder:
        save_bundle(plan.predictor.bundle, Path(folder))
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    with connected(address):
        import ray

        task, bundle = ray.remote(_in_worker), ray.put(files)
        futures = [
            task.remote(document, plan.folder.resolve(), bundle, plan.predictor.prices)
            for document in documents
        ]
        try:
            yield from map(ray.get, futures)
        except ray.exceptions.RayError as error:
            raise GpucastError(f"A Ray worker failed: {str(error).strip().splitlines()[-1]}") from error


def _in_worker(document: object, folder: Path, files: Mapping[str, bytes], prices: Prices) -> _Planned:
    with tempfile.TemporaryDirectory() as copy_of_bundle:
        for name, content in files.items():
            Path(copy_of_bundle, name).write_bytes(content)
        bundle = load_bundle(Path(copy_of_bundle))
    return _summary(document, Predictor(bundle, local=True, prices=prices), folder)
