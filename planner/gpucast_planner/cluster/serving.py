"""``gpucast cluster serving``: each vLLM deployment's traffic, its headroom and the cheapest fleet for it."""

from collections.abc import Sequence
from typing import Any

from gpucast_data.io.formatting import first_few
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_data.readers.prices import Prices
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice, warned
from gpucast_data.schema.progress import Progress, silent
from gpucast_data.stores.runs import Run
from gpucast_models.predictor import Predictor
from gpucast_planner.cluster.serving_study import DeploymentStudy
from gpucast_planner.cluster.serving_traffic import (
    Observed,
    observed_deployments,
)
from gpucast_planner.cluster.serving_types import ClusterServing, ServingOptions
from gpucast_planner.spec.plan import MAX_WORKLOADS
from gpucast_planner.spec.slo import Slo

_USUAL_SLO = {"ttft_ms": 2000, "tpot_ms": 100}
_ONE_DEPLOYMENTS = ("llm", "dtype", "tp", "pp", "ep", "max_batch", "rate_rps")


def cluster_serving(
    cluster: Cluster,
    options: ServingOptions,
    predictor: Predictor,
    prices: Prices,
    progress: Progress = silent,
) -> tuple[ClusterServing, list[Run]]:
    """The answer, and the runs that it was calibrated on."""
    notices, runs, answers = list(cluster.notices), [], []
    limits = {name: ms for name in _USUAL_SLO if (ms := getattr(options, name))}
    slo = Slo(**limits or _USUAL_SLO, attainment=options.attainment)
    if not limits:
        notices.append(
            Notice("slo_assumed", f"The SLO is taken as {slo}. Give ttft_ms and tpot_ms for yours.")
        )
    for number, observed in enumerate(_chosen(observed_deployments(cluster), options)):
        study = DeploymentStudy(observed, cluster, options, slo, predictor, prices, progress)
        if number < MAX_WORKLOADS:
            study.work_out()
        else:
            study.warn("not_planned", f"Only the {MAX_WORKLOADS} busiest are planned. Name it in deployment.")
        answers.append(study.answer)
        runs += study.runs
        notices += [notice.about(observed.name) for notice in study.setup.notices]
    return {"slo": str(slo), "deployments": answers, **warned(notices)}, runs


def plan_file(answer: ClusterServing) -> dict[str, Any]:
    """One deployment's plan, or a fleet plan with a workload for each."""
    plans = [it["plan"] for it in answer["deployments"] if it["plan"]]
    if not plans:
        raise InputError(
            "plan", " ".join(["There is no plan to write.", *answer["warnings"]]), "missing_field"
        )
    if len(plans) == 1:
        return plans[0]
    workloads = [{name: plan[name] for name in ("model", "traffic", "serving")} for plan in plans]
    shared = {name: plans[0][name] for name in ("version", "slo", "prices") if name in plans[0]}
    return shared | {"workloads": workloads}


def _chosen(found: Sequence[Observed], options: ServingOptions) -> Sequence[Observed]:
    names = first_few((shown(it.name) for it in found), 12)
    if wanted := options.deployment:
        found = [it for it in found if it.name == wanted] or [
            it for it in found if it.kind.served_as == wanted
        ]
        if not found:
            raise InputError(
                "deployment", f"There is no deployment {shown(wanted)}. The metrics have {names}."
            )
    given = [name for name in _ONE_DEPLOYMENTS if getattr(options, name) is not None]
    if given and len(found) > 1:
        message = f"{given[0]} describes one deployment, so name it in deployment. The metrics have {names}."
        raise InputError("deployment", message, "missing_field")
    return found
