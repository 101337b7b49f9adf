"""A Kubernetes node as a candidate: its GPUs, from whichever labels name them, and whether it takes pods."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

from gpucast_data.gpus import Gpu, gpus_named
from gpucast_data.gpus.variants import gpu_of_instance, narrowed, with_memory
from gpucast_data.schema.errors import InputError

WHOLE_GPU = "gpu"
PRICE_LABEL = "gpucast/usd-per-gpu-hour"
_INSTANCE_LABEL = "node.kubernetes.io/instance-type"
_NVIDIA, _GKE = "nvidia.com/", "cloud.google.com/gke-"
_RESOURCE = re.compile(r"nvidia\.com/(?:gpu|(mig-.+?))(?:\.shared)?|amd\.com/(?:gpu|[sdtqc]px_nps\d)")
_COUNT = re.compile(r"([1-9][0-9]{0,6})(G?)")
_AMOUNT = re.compile(r"[0-9]{1,4}(\.[0-9]{1,9})?")
_TAINT = "node.kubernetes.io/"
_UNFIT_TAINTS = {
    f"{_TAINT}unschedulable": "It is cordoned.",
    f"{_TAINT}not-ready": "It is NotReady.",
    f"{_TAINT}unreachable": "It is NotReady: the control plane cannot reach it.",
    f"{_TAINT}out-of-service": "It is marked out of service.",
    "karpenter.sh/disrupted": "Karpenter is removing it.",
    "ToBeDeletedByClusterAutoscaler": "The cluster autoscaler is removing it.",
}
# AMD's labeller can leave out the product's name, but not its PCI id. The second is the virtual function's.
_AMD_DEVICES = {
    "738c": "mi100",
    "740f": "mi210",
    "740c": "mi250x/mi250",
    "7408": "mi250x",
    "74a0": "mi300a",
    "74a2": "mi308x",
    **dict.fromkeys(("74a1", "74b5"), "mi300x"),
    **dict.fromkeys(("74a5", "74b9"), "mi325x"),
    **dict.fromkeys(("75a0", "75b0"), "mi350x"),
    **dict.fromkeys(("75a3", "75b3"), "mi355x"),
}
_AMD_COUNTS = {f"beta.amd.com/gpu.device-id.{device}": name for device, name in _AMD_DEVICES.items()}
# What NVIDIA's GPU Feature Discovery calls the cards that clusters commonly have.
_PRODUCTS = {
    "t4": "Tesla-T4",
    **{name: f"NVIDIA-{name.upper()}" for name in ("a10", "a10g", "a30", "a40", "l4", "l20", "l40", "l40s")},
    **{name: f"NVIDIA-{name.upper()}" for name in ("h20", "h100-nvl", "h200-nvl", "gb200", "gb300")},
    **{f"{name}-sxm": f"NVIDIA-{name.upper()}" for name in ("h200", "h800", "b200")},
    **{f"rtx-{card}": f"NVIDIA-GeForce-RTX-{card}" for card in (3090, 4090, 5090)},
    "a100-sxm-80gb": "NVIDIA-A100-SXM4-80GB",
    "a100-sxm-40gb": "NVIDIA-A100-SXM4-40GB",
    "a100-pcie-80gb": "NVIDIA-A100-80GB-PCIe",
    "a100-pcie-40gb": "NVIDIA-A100-PCIE-40GB",
    "h100-sxm": "NVIDIA-H100-80GB-HBM3",
    "h100-pcie": "NVIDIA-H100-PCIe",
    "gh200": "NVIDIA-GH200-480GB",
    "b300-sxm": "NVIDIA-B300-SXM6-AC",
    "rtx-a6000": "NVIDIA-RTX-A6000",
    "rtx-6000-ada": "NVIDIA-RTX-6000-Ada-Generation",
    "rtx-pro-6000-server": "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition",
}


def labels_for(gpu: Gpu, *, is_shared: bool = False) -> dict[str, str]:
    """What selects the nodes of a GPU. One whose label we do not know gets a label for the user to set."""
    card = gpu.parent or gpu.name
    if card in _PRODUCTS:
        return {f"{_NVIDIA}gpu.product": _PRODUCTS[card] + "-SHARED" * is_shared}
    if device := next((device for device, names in _AMD_DEVICES.items() if card == names), None):
        return {"amd.com/gpu.device-id": device}
    return {"gpucast/gpu": re.sub(r"[^A-Za-z0-9]+", "-", card)[:63].strip("-")}


class LabelledFields(TypedDict):
    """Those of a candidate that a node's labels give."""

    gpu: str | Mapping[str, object] | None
    gpus: int | None
    shared_by: int
    sharing: str
    usd_per_gpu_hour: float | None


class _Labeller(NamedTuple):
    """The labels that one program writes."""

    product: str
    memory: str = ""
    gpus: str = ""
    replicas: str = ""
    strategy: str = ""
    partition: str = ""
    sms: str = ""


@lru_cache(maxsize=64)
def _labellers(resource: str) -> list[_Labeller]:
    """The programs that label nodes. Those that ask the driver for the GPU come first."""
    nvidia = ("product", "memory", "count", "replicas", "sharing-strategy")
    gke = ("accelerator-count", "max-shared-clients-per-gpu", "gpu-sharing-strategy", "gpu-partition-size")
    return [
        _Labeller(*(f"{_NVIDIA}{resource}.{suffix}" for suffix in nvidia)),
        *(
            _Labeller(f"{prefix}.product-name", f"{prefix}.vram", sms=f"{prefix}.cu-count")
            for prefix in ("amd.com/gpu", "beta.amd.com/gpu")
        ),
        _Labeller(f"{_GKE}accelerator", "", *(_GKE + suffix for suffix in gke)),
        *(
            _Labeller(f"{prefix}-gpu-name", f"{prefix}-gpu-memory", f"{prefix}-gpu-count")
            for prefix in (
                "karpenter.k8s.aws/instance",
                "eks.amazonaws.com/instance",
                "karpenter.azure.com/sku",
            )
        ),
        _Labeller("gpu.nvidia.com/model", gpus="gpu.nvidia.com/count"),  # CoreWeave's
        _Labeller("k8s.amazonaws.com/accelerator"),
    ]


def label_names(resource: str) -> tuple[str, ...]:
    """All that ``described`` reads. Nodes that agree in these are alike."""
    others = (f"{_NVIDIA}gpu.product", "amd.com/gpu.device-id", _INSTANCE_LABEL, PRICE_LABEL, *_AMD_COUNTS)
    return (*(name for labeller in _labellers(resource) for name in labeller if name), *others)


def part(value: object, *keys: str) -> Mapping[str, Any]:
    """The object at that path, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def objects(value: object) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def gpu_amounts(resources: Mapping[str, Any]) -> dict[str, int]:
    """Among a node's or a container's resources, the amount of ``gpu`` and of each like ``mig-1g.5gb``."""
    amounts: dict[str, int] = {}
    for name, amount in resources.items():
        if found := ".com/" in str(name) and _RESOURCE.fullmatch(name):
            resource = found[1] or WHOLE_GPU
            amounts[resource] = amounts.get(resource, 0) + (_count(str(amount)) or 0)
    return amounts


def gpus_asked(container: Mapping[str, Any]) -> dict[str, int]:
    resources = part(container, "resources")
    return gpu_amounts({**part(resources, "requests"), **part(resources, "limits")})


def unfit_taints(node: object) -> dict[str, str]:
    """Why it takes no new pods, by the taint that a pod would have to tolerate."""
    spec = part(node, "spec")
    keys = [
        str(it.get("key")) for it in objects(spec.get("taints")) if it.get("effect") != "PreferNoSchedule"
    ]
    if spec.get("unschedulable") is True:
        keys.append(f"{_TAINT}unschedulable")
    for condition in objects(part(node, "status").get("conditions")):
        if condition.get("type") == "Ready" and str(status := condition.get("status")) != "True":
            keys.append(f"{_TAINT}unreachable" if status == "Unknown" else f"{_TAINT}not-ready")
    return {key: _UNFIT_TAINTS[key] for key in keys if key in _UNFIT_TAINTS}


def described_node(node: Mapping[str, Any]) -> dict[str, object]:
    """A candidate's fields, from a whole Node. One that has only MIG slices offers its largest."""
    amounts = gpu_amounts(part(node, "status", "allocatable"))
    offered = [name for name, amount in amounts.items() if amount]
    resource = min(offered, key=lambda name: (name != WHOLE_GPU, -_slice_gb(name)), default=WHOLE_GPU)
    return {
        **described(part(node, "metadata", "labels"), resource, amounts.get(resource)),
        "name": part(node, "metadata").get("name"),
        "unavailable": " ".join(unfit_taints(node).values()) or None,
    }


def _slice_gb(resource: str) -> int:
    return int(found[1]) if (found := re.search(r"(\d{1,4})gb", resource)) else 0


def described(
    labels: Mapping[str, Any], resource: str = WHOLE_GPU, allocatable: int | None = None
) -> LabelledFields:
    """A candidate's fields. ``resource`` is ``gpu``, or under the mixed strategy one like ``mig-1g.5gb``.

    A label that is absent or malformed says nothing.
    """

    def text(name: str) -> str:
        return value[:253] if isinstance(value := labels.get(name), str) else ""

    written = [_Labeller(*map(text, labeller)) for labeller in _labellers(resource)]
    own = next((it for it in written if it.product), written[1] if written[1].sms else written[0])
    instance, counted = text(_INSTANCE_LABEL), next(filter(text, _AMD_COUNTS), "")
    unnamed = _AMD_DEVICES.get(text("amd.com/gpu.device-id")) or _AMD_COUNTS.get(counted)
    product = own.product or text(f"{_NVIDIA}gpu.product") or unnamed or gpu_of_instance(instance)
    is_shared, product = product.endswith("-SHARED"), product.removesuffix("-SHARED")
    if profile := own.partition or (resource if resource != WHOLE_GPU and not written[0].product else ""):
        product, own = product and f"{product}-{profile}", own._replace(memory="")
    shared_by = _count(own.replicas) or (2 if is_shared else 1)
    gpus = _count(own.gpus) or _count(text(counted))
    if allocatable is not None:
        # A GPU that has failed is still labelled. One that is shared is allocatable once for each user.
        usable = -(-allocatable // shared_by)
        gpus = usable if own.partition else min(usable, gpus or usable)
    return {
        "gpu": _gpu(product, _count(own.memory), _count(own.sms), instance) if product else None,
        "gpus": gpus,
        "shared_by": shared_by,
        "sharing": "mps" if own.strategy == "mps" else "time_slicing",
        "usd_per_gpu_hour": float(price) if _AMOUNT.fullmatch(price := text(PRICE_LABEL)) else None,
    }


def _count(text: str) -> int | None:
    """``192G`` is in MiB, as the other labels of memory are."""
    found = _COUNT.fullmatch(text)
    return int(found[1]) * (1024 if found[2] else 1) if found else None


def _gpu(product: str, memory_mib: int | None, sms: int | None, instance: str) -> str | Mapping[str, object]:
    """A name, or a spec sheet where the node has other memory or fewer SMs than the catalogue's card."""
    try:
        named = gpus_named(product)
    except InputError:
        return product
    sized = with_memory(product, memory_mib / 1024) if memory_mib else named
    usual, *others = gpus = narrowed(sized or named, instance)
    sheet: dict[str, object] = {}
    if sms and sms <= usual.sms / 2:  # One of the partitions of an AMD GPU
        sheet = {"sms": sms, "bandwidth_gb_s": usual.bandwidth_gb_s * sms / usual.sms}
    if sheet or not sized:
        size = memory_mib or usual.memory_mib
        return sheet | {"like": usual.name, "name": f"{usual.name}-{size / 1024:.0f}gb", "memory_mib": size}
    # A name that still means several is kept as it was written, so that the answer says so.
    return product if others and usual is named[0] and len(gpus) == len(named) else usual.name
