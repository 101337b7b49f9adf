"""What the Kubernetes extender makes of one pod and its nodes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from gpucast_data.io.json_text import parse_json
from gpucast_data.readers.cluster.node_labels import (
    WHOLE_GPU,
    described,
    gpu_amounts,
    gpus_asked,
    label_names,
    objects,
    part,
    unfit_taints,
)
from gpucast_data.schema.answers import Answer, ErrorAnswer, failed
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.rankings import OBJECTIVE_FIELDS, Ranking
from gpucast_planner.ranking.candidates import (
    MAX_DISTINCT_GPUS,
    OBJECTIVE,
    Candidate,
    RankRequest,
    read_workload,
)
from gpucast_planner.ranking.outcomes import ANSWER_FIELDS, Query
from gpucast_planner.ranking.rank import rank
from gpucast_service.context import ServiceContext

WORKLOAD_ANNOTATION = "gpucast/workload"
OBJECTIVE_ANNOTATION = "gpucast/objective"
MAX_ANNOTATION_CHARS = 256 * 2**10
TOP_SCORE = 10
_MOST_REMEMBERED = 4096
_NO_OPINION = ("unknown_gpu", "no_prediction")


@dataclass(frozen=True)
class Verdict:
    """About one node. The default has no opinion."""

    score: int = 0
    refusal: str | None = None


class Extender:
    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        # Prioritize follows filter, and a job's pods are alike.
        self._answers: dict[tuple[str, bytes, str], Answer] = {}

    def verdicts(self, pod: object, nodes: Sequence[object]) -> list[Verdict] | None:
        """One for each node, or None for a pod with no workload. Raises InputError for a bad annotation."""
        annotations = part(pod, "metadata", "annotations")
        if (text := annotations.get(WORKLOAD_ANNOTATION)) is None:
            return None
        if not isinstance(text, str) or len(text) > MAX_ANNOTATION_CHARS:
            raise InputError("workload", f"{WORKLOAD_ANNOTATION} must be JSON text of at most 256 KiB.")
        workload = read_workload(parse_json(text, "workload"))
        objective = OBJECTIVE.check(annotations.get(OBJECTIVE_ANNOTATION) or OBJECTIVE.default)
        resource = _gpu_resource(pod)
        kinds, candidates = _kinds_of(pod, nodes, resource or WHOLE_GPU)
        request = RankRequest(
            workload=workload,
            candidates=candidates,
            objective=objective,
            prices=self._context.predictor.prices,
            # A server's GPUs are in one pod. Other jobs span pods, whose own counts the scheduler checks.
            check_gpu_count=resource is None or workload.get("op") == "llm_inference",
        )
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        by_kind, no_opinion = _verdicts(rank(request, partial(self._predict_many, digest))), Verdict()
        return [by_kind.get(kind, no_opinion) for kind in kinds]

    def _predict_many(self, digest: bytes, queries: Sequence[Query]) -> list[Answer | ErrorAnswer]:
        version, asked = self._context.predictor.model_version, {repr(it["gpu"]): it for it in queries}
        answers: dict[str, Answer | ErrorAnswer] = {
            gpu: known for gpu in asked if (known := self._answers.get((version, digest, gpu)))
        }
        if missing := [gpu for gpu in asked if gpu not in answers]:
            if len(self._answers) > _MOST_REMEMBERED:
                self._answers.clear()
            for gpu, answer in zip(
                missing, self._context.predict_many([asked[it] for it in missing]), strict=True
            ):
                answers[gpu] = answer
                if not failed(answer):
                    kept = cast(Answer, {name: answer.get(name) for name in ANSWER_FIELDS})
                    self._answers[answer["model_version"], digest, gpu] = kept
        return [answers[gpu] for gpu in asked]


def _gpu_resource(pod: object) -> str | None:
    """What the pod asks for: ``gpu``, a MIG profile such as ``mig-1g.5gb``, or neither."""
    spec = part(pod, "spec")
    for container in objects(spec.get("containers")) + objects(spec.get("initContainers")):
        amounts = gpus_asked(container)
        if resource := next(filter(amounts.get, amounts), None):
            return resource
    return None


def _tolerates(pod: object, taint: str) -> bool:
    # Every pod has a NoExecute toleration for a node that is not ready, which does not let it start there.
    return any(
        (it.get("key") or taint) == taint and it.get("effect") in (None, "", "NoSchedule")
        for it in objects(part(pod, "spec").get("tolerations"))
    )


def _kinds_of(pod: object, nodes: Sequence[object], resource: str) -> tuple[list[str], list[Candidate]]:
    """Each node's kind, and a candidate named for each kind. A cluster has few."""
    names = label_names(resource)
    seen: dict[tuple[object, ...], str] = {}
    products: set[str] = set()
    kinds, candidates = [], []
    for node in nodes:
        labels = part(node, "metadata", "labels")
        allocatable = gpu_amounts(part(node, "status", "allocatable")).get(resource)
        unfit = " ".join(why for taint, why in unfit_taints(node).items() if not _tolerates(pod, taint))
        try:
            kind = seen.get(key := (allocatable, unfit, *map(labels.get, names)))
        except TypeError:
            kind = ""  # Its labels are not text.
        if kind is None:
            kind = seen[key] = str(len(seen))
            if len(products) < MAX_DISTINCT_GPUS:
                fields = described(labels, resource, allocatable)
                candidates.append(Candidate(name=kind, unavailable=unfit or None, **fields))
                products.add(repr(candidates[-1].gpu))
        kinds.append(kind)
    return kinds, candidates


def _verdicts(answer: Ranking) -> dict[str, Verdict]:
    """Only the first has the top score. The others' fall with their ratio to it, down to 1."""
    measure = OBJECTIVE_FIELDS[answer["objective"]]
    verdicts = {
        entry["name"]: Verdict(refusal=f"gpucast: {entry['reason']}")
        for entry in answer["dropped"]
        if entry["cause"] not in _NO_OPINION
    }
    for entry in answer["ranking"]:
        if entry["rank"] == 1:
            verdicts[entry["name"]] = Verdict(TOP_SCORE)
        elif (own := entry[measure]) and (least := answer["ranking"][0][measure]):
            share = least["value"] / own["value"]
            verdicts[entry["name"]] = Verdict(min(max(round(TOP_SCORE * share), 1), TOP_SCORE - 1))
    return verdicts
