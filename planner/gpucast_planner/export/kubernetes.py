"""A pool as Kubernetes objects: its pods, a Service and an autoscaler."""

import re
from collections.abc import Iterator

from gpucast_data.gpus import Gpu
from gpucast_data.readers.cluster.node_labels import labels_for
from gpucast_planner.export.servers import Servers, label_text

Manifest = dict[str, object]

IN_FLIGHT_METRIC = "requests_in_flight"
PORT = 8000
# Where llm-d's sidecar looks for the engine.
_BEHIND_SIDECAR_PORT = 8200
_GROUP_PORT = 20000
_SIDECAR_CONNECTORS = {"vllm": "nixlv2", "sglang": "sglang"}
_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "intel": "gpu.intel.com/xe"}
_FROM_GROUP = {
    "NODE_RANK": "$(LWS_WORKER_INDEX)",
    "FIRST_NODE": "$(LWS_LEADER_ADDRESS)",
    "FIRST_NODE:PORT": f"$(LWS_LEADER_ADDRESS):{_GROUP_PORT}",
}
_START_MINUTES = 60


def obstacle(servers: Servers) -> str | None:
    """Why it gets no manifests."""
    if not servers.words:
        return "no engine has a command for its settings"
    if servers.nodes > 1 and servers.engine.worker_flags is None:
        return f"{servers.engine.name} spans nodes only under srun or mpirun"
    return None


def manifests(servers: Servers) -> Iterator[Manifest]:
    named = {"name": servers.name, "labels": {"app.kubernetes.io/part-of": servers.group}}
    selector = {"app.kubernetes.io/name": servers.name}
    leader = _pod(servers, selector | _llm_d_labels(servers), is_leader=True)
    spec: Manifest = {"replicas": servers.row["replicas"]}
    if servers.nodes == 1:
        kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
        # A surge would wait for GPUs that the plan does not have.
        strategy = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
        spec |= {"selector": {"matchLabels": selector}, "strategy": strategy, "template": leader}
    else:
        kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
        spec["leaderWorkerTemplate"] = {
            "size": servers.nodes,
            "restartPolicy": "RecreateGroupOnPodRestart",
            "leaderTemplate": leader,
            "workerTemplate": _pod(servers, {"app.kubernetes.io/part-of": servers.group}, is_leader=False),
        }
    yield {**kind, "metadata": named, "spec": spec}
    # LeaderWorkerSet makes a headless Service of its own name.
    yield {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": named | {"name": f"{servers.name}-api"},
        "spec": {"selector": selector, "ports": [{"name": "http", "port": PORT, "targetPort": PORT}]},
    }
    if servers.most_in_flight:
        target = {"type": "AverageValue", "averageValue": f"{max(round(1000 * servers.most_in_flight), 1)}m"}
        yield {
            "apiVersion": "autoscaling/v2",
            "kind": "HorizontalPodAutoscaler",
            "metadata": named,
            "spec": {
                "scaleTargetRef": {**kind, "name": servers.name},
                "minReplicas": max(servers.least_replicas, 1),
                "maxReplicas": 2 * servers.row["replicas"],
                "metrics": [
                    {"type": "Pods", "pods": {"metric": {"name": IN_FLIGHT_METRIC}, "target": target}}
                ],
                # A replica takes minutes to start again.
                "behavior": {"scaleDown": {"stabilizationWindowSeconds": 900}},
            },
        }


def node_selector(servers: Servers) -> dict[str, str]:
    return labels_for(servers.pool.option.gpu, is_shared=servers.pool.option.shared_by > 1)


def _llm_d_labels(servers: Servers) -> dict[str, str]:
    if servers.pool.phase == "both":
        return {}
    model = label_text(servers.pool.workload.name.rpartition("/")[2])
    return {
        "llm-d.ai/inference-serving": "true",
        "llm-d.ai/model": model,
        "llm-d.ai/role": servers.pool.phase,
    }


def _pod(servers: Servers, labels: dict[str, str], *, is_leader: bool) -> Manifest:
    engine, option = servers.engine, servers.pool.option
    connector = _SIDECAR_CONNECTORS.get(servers.row["backend"])
    has_sidecar = is_leader and servers.pool.phase == "decode" and connector
    port = _BEHIND_SIDECAR_PORT if has_sidecar else PORT
    flags = ["--host=0.0.0.0", f"--port={port}", *engine.metrics_flags]
    resource = _resource(option.gpu)
    token = {"secretKeyRef": {"name": "huggingface", "key": "HF_TOKEN", "optional": True}}
    own_address = {"fieldRef": {"fieldPath": "status.podIP"}}
    container: Manifest = {
        "name": "engine",
        "image": engine.images.get(option.gpu.vendor, "ENGINE_IMAGE"),
        "command": [
            *map(_argument, servers.words),
            *flags,
            *(() if is_leader else engine.worker_flags or ()),
        ],
        "env": [
            {"name": "HF_TOKEN", "valueFrom": token},
            *({"name": name, "valueFrom": own_address} for name in engine.address_variables),
        ],
        "resources": {"limits": {resource: option.gpus // servers.nodes}},
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    metadata: Manifest = {"labels": labels}
    if is_leader:
        health = {"httpGet": {"path": "/health", "port": port}, "periodSeconds": 10, "timeoutSeconds": 10}
        container |= {
            "ports": [{"containerPort": port}],
            "startupProbe": health | {"failureThreshold": 6 * _START_MINUTES},
            "readinessProbe": health,
        }
        scraping = {"scrape": "true", "port": str(port), "path": engine.metrics_path}
        metadata["annotations"] = {f"prometheus.io/{key}": value for key, value in scraping.items()}
    spec: Manifest = {
        "nodeSelector": node_selector(servers),
        "tolerations": [{"key": _RESOURCES.get(option.gpu.vendor, resource), "operator": "Exists"}],
        # A Service's variables, such as VLLM_PORT, would be read as the engine's settings.
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
    }
    if has_sidecar:
        sidecar = {
            "name": "routing-proxy",
            "image": "LLM_D_ROUTING_SIDECAR_IMAGE",
            "args": [f"--port={PORT}", f"--kv-connector={connector}", "--secure-serving=false"],
            "restartPolicy": "Always",
        }
        spec["initContainers"] = [sidecar]
    return {"metadata": metadata, "spec": spec}


def _resource(gpu: Gpu) -> str:
    if gpu.parent and (profile := re.search(r"mig-.+", gpu.name)):
        return f"nvidia.com/{profile[0]}"
    return _RESOURCES.get(gpu.vendor, _RESOURCES["nvidia"])


def _argument(word: str) -> str:
    """Kubernetes expands $(NAME) in a command, unless the dollar is doubled."""
    flag, _, value = word.partition("=")
    is_ours = flag.startswith("--") and value in _FROM_GROUP
    return f"{flag}={_FROM_GROUP[value]}" if is_ours else word.replace("$", "$$")
