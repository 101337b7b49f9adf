"""``kubectl get pods -o json`` as a job history: a pod holds its GPUs from its scheduling to its end."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gpucast_data.readers.cluster.bad_rows import BadRows
from gpucast_data.readers.cluster.job_rows import JobCells, records_batch
from gpucast_data.readers.cluster.node_labels import (
    WHOLE_GPU,
    described,
    gpus_asked,
    objects,
    part,
)
from gpucast_data.schema.notices import Notice

_USER_LABELS = ("user", "owner", "skypilot-user", "hub.jupyter.org/username")
_QUEUE_LABELS = ("kueue.x-k8s.io/queue-name", "kai.scheduler/queue", "volcano.sh/queue-name", "runai/queue")
_NAME_LABELS = ("batch.kubernetes.io/job-name", "job-name", "app.kubernetes.io/name", "app")
_FAILURES = {
    "DeadlineExceeded": "timeout",
    "OOMKilled": "oom",
    "Evicted": "preempted",
    "PreemptionByScheduler": "preempted",
    "NodeLost": "node_fail",
}


def pod_cells(pods: Sequence[msgspec.Raw]) -> JobCells:
    bad, records = BadRows("pods", "pod"), []
    for number, text in enumerate(pods, 1):
        pod = msgspec.json.decode(text)
        if objects(part(pod, "spec").get("containers")):
            records.append((number, _record(pod)))
        else:
            bad.add([number], "no containers")
    notice = Notice(
        "pods_only",
        "Kubernetes lists only the pods that still exist, so those that were deleted are missing. "
        "Running pods are counted up to the latest time in the list.",
    )
    return JobCells(
        source="pods", batches=[records_batch(records)], bad=bad, limit_unit_s=1, notices=[notice]
    )


def _record(pod: Mapping[str, Any]) -> dict[str, object]:
    metadata, spec, status = (part(pod, key) for key in ("metadata", "spec", "status"))
    labels = {**part(metadata, "annotations"), **part(metadata, "labels")}
    conditions = {str(it.get("type")): it for it in objects(status.get("conditions"))}
    scheduled = conditions.get("PodScheduled", {})
    start = (
        scheduled.get("lastTransitionTime") if scheduled.get("status") == "True" else status.get("startTime")
    )
    statuses = objects(status.get("containerStatuses")) + objects(status.get("initContainerStatuses"))
    endings = [part(it, "state", "terminated") for it in statuses]
    # An evicted pod's containers may have no end of their own.
    ends = [it.get("finishedAt") for it in endings if it.get("finishedAt")]
    ends = ends or [it.get("lastTransitionTime") or "" for it in conditions.values()]
    state = str(status.get("phase"))
    if state == "Failed":
        causes = (status, conditions.get("DisruptionTarget", {}), *endings)
        state = next(filter(None, (_FAILURES.get(str(it.get("reason"))) for it in causes)), state)
    elif state != "Succeeded":
        state = "running" if start else "pending"
    amounts = _gpus(spec)
    resource = max(amounts, key=amounts.__getitem__, default=WHOLE_GPU)
    selected = described(part(spec, "nodeSelector"))["gpu"] if resource == WHOLE_GPU else resource
    return {
        "job": f"{metadata.get('namespace', 'default')}/{metadata.get('name')}",
        "user": _first(labels, _USER_LABELS) or metadata.get("namespace"),
        "account": metadata.get("namespace"),
        "queue": _first(labels, _QUEUE_LABELS),
        "qos": spec.get("priorityClassName"),
        "name": _first(labels, _NAME_LABELS) or metadata.get("generateName") or metadata.get("name"),
        "node_list": spec.get("nodeName"),
        "state": state,
        "submit": metadata.get("creationTimestamp"),
        "start": start,
        "end": None if state in ("running", "pending") else max(map(str, ends), default=start),
        "limit": spec.get("activeDeadlineSeconds"),
        "priority": spec.get("priority"),
        "gpus": sum(amounts.values()),
        "nodes": 1,
        "gpu": selected if isinstance(selected, str) else None,
    }


def _first(labels: Mapping[str, object], names: Sequence[str]) -> object:
    return next(filter(None, map(labels.get, names)), None)


def _gpus(spec: Mapping[str, Any]) -> dict[str, int]:
    """The containers run together, after the init containers have run one by one."""
    amounts: dict[str, int] = {}
    for container in objects(spec.get("containers")):
        amounts |= {name: amounts.get(name, 0) + amount for name, amount in gpus_asked(container).items()}
    for container in objects(spec.get("initContainers")):
        amounts |= {name: max(amounts.get(name, 0), amount) for name, amount in gpus_asked(container).items()}
    return amounts
