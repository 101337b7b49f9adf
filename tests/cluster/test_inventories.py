"""Nodes from Slurm and Kubernetes, and which GPU each has."""

import json

import pytest

import gpucast
from gpucast import InputError
from gpucast._cluster_api import cluster_from

SCONTROL = """\
NodeName=g01 Arch=x86_64 CoresPerSocket=32
   AvailableFeatures=ib,40gb,pcie
   Gres=gpu:a100:4(S:0-1)
   State=MIXED ThreadsPerCore=1
   Partitions=batch,short
   CfgTRES=cpu=64,mem=500G,gres/gpu=4
   AllocTRES=cpu=8,gres/gpu=3

NodeName=g02 Arch=x86_64
   AvailableFeatures=ib,40gb,pcie
   Gres=gpu:a100:4(S:0-1)
   State=IDLE+DRAIN ThreadsPerCore=1
   Partitions=batch
   Reason=Xid 79, State=bad [root@2026-05-14T09:00:00]

NodeName=g03 AvailableFeatures=l40s Gres=gpu:2 State=IDLE+CLOUD+POWERED_DOWN Partitions=batch

NodeName=c01 Gres=(null) State=DOWN Partitions=cpu

NodeName=g99 Gres=gpu:b200:8 State=FUTURE
"""
SINFO = """\
NODELIST|PARTITION|TIMELIMIT|STATE|GRES|AVAIL_FEATURES|REASON
g01|batch*|1-00:00:00|mixed|gpu:a100:4(S:0-1)|ib,40gb,pcie|none
g01|short|30:00|mixed|gpu:a100:4(S:0-1)|ib,40gb,pcie|none
g02|batch*|1-00:00:00|drained|gpu:a100:4(S:0-1)|ib,40gb,pcie|Xid 79 | again
g03|batch*|1-00:00:00|idle~|gpu:2|l40s|none
c01|cpu|infinite|down*|(null)|(null)|Not responding
"""
FIELDS = [
    ("g01", "gpu:a100:4", ["MIXED"]),
    ("g02", "gpu:a100:4", ["IDLE", "DRAIN"]),
    ("g03", "gpu:l40s:2", ["IDLE"]),
]
EXPECTED = [("g01", "a100-pcie-40gb", 4, 0), ("g02", "a100-pcie-40gb", 4, 4), ("g03", "l40s", 2, 0)]


def inventory(text, **options):
    return cluster_from(nodes=text.encode(), **options).inventory


def listed(text, **options):
    return [(it.name, it.gpu, it.gpus, it.down_gpus) for it in inventory(text, **options).nodes]


@pytest.mark.parametrize(
    "text",
    [SCONTROL, SCONTROL.replace("\n   ", " "), SINFO, SINFO.replace(" | ", " ").replace("|", "   ")],
    ids=lambda _: "",
)
def test_slurms_nodes_with_the_variant_from_their_features(text):
    assert listed(text) == EXPECTED
    first, second, _ = inventory(text).nodes
    assert first.queues == ("batch", "short")
    assert "Xid 79" in second.reason
    assert "root@" not in second.reason


@pytest.mark.parametrize(
    "text",
    [
        "batch* g01 mix gpu:a100:4\nbatch* g02 drain gpu:a100:4\nbatch* g03 idle gpu:l40s:2\n",
        json.dumps({"nodes": [{"name": name, "gres": gres, "state": state} for name, gres, state in FIELDS]}),
        json.dumps(
            {
                "sinfo": [
                    {"nodes": {"nodes": [name]}, "gres": {"total": gres}, "node": {"state": state}}
                    for name, gres, state in FIELDS
                ]
            }
        ),
        "Node;GPU type;GPUs;State\ng01;A100;4;\ng02;A100;4;Down\ng03;NVIDIA L40S;2;up\n",
    ],
    ids=["no header", "scontrol's JSON", "sinfo's JSON", "table"],
)
def test_other_lists_with_the_variant_from_the_user(text):
    assert listed(text, gpu="a100=a100-pcie-40gb") == EXPECTED


def test_what_only_some_lists_say():
    assert inventory(SCONTROL).nodes[0].allocated_gpus == 3
    assert inventory(SINFO).queue_limits_s == {"batch": 86_400, "short": 1800}
    with pytest.raises(InputError, match="sinfo -a -N"):
        inventory("PARTITION AVAIL TIMELIMIT NODES STATE NODELIST\nbatch* up 1:00:00 2 idle g[1-2]\n")


def node(name, labels, capacity, allocatable=None, ready="True", **spec):
    status = {
        "capacity": capacity,
        "allocatable": allocatable or capacity,
        "conditions": [{"type": "Ready", "status": ready}],
    }
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def nvidia(product, count, **more):
    return {"nvidia.com/gpu.product": product, "nvidia.com/gpu.count": str(count), **more}


def test_kubernetes_nodes_by_each_labeller():
    whole, h100 = "nvidia.com/gpu", nvidia("NVIDIA-H100-80GB-HBM3", 8)
    nodes = [
        node("one-failed", h100, {whole: "8"}, {whole: "7"}),
        node("no-plugin", h100, {"cpu": "96"}),
        node("cordoned", {"cloud.google.com/gke-accelerator": "nvidia-l4"}, {whole: "2"}, unschedulable=True),
        node("lost", {"amd.com/gpu.device-id": "74a1"}, {"amd.com/gpu": "8"}, ready="Unknown"),
        node("karpenter", {"karpenter.k8s.aws/instance-gpu-name": "a10g"}, {whole: "4"}),
        node("shared", nvidia("Tesla-T4-SHARED", 2, **{"nvidia.com/gpu.replicas": "4"}), {whole: "8"}),
        node("mixed", nvidia("NVIDIA-A100-SXM4-40GB", 2), {whole: "1", "nvidia.com/mig-1g.5gb": "7"}),
        node("cpu", {}, {"cpu": "4"}),
    ]
    assert listed(json.dumps({"kind": "List", "items": nodes})) == [
        ("one-failed", "h100-sxm", 8, 1),
        ("no-plugin", "h100-sxm", 8, 8),
        ("cordoned", "l4", 2, 2),
        ("lost", "mi300x", 8, 8),
        ("karpenter", "a10g", 4, 0),
        ("shared", "t4", 2, 0),
        ("mixed", "a100-sxm-40gb", 1, 0),
        ("mixed", "a100-sxm-40gb-mig-1g.5gb", 7, 0),
    ]


def test_a_job_has_its_nodes_gpu_unless_it_names_another():
    jobs = (
        "job,start,end,gpus,node_list,gpu\n1,0,9,1,g[01-02],\n2,0,9,1,g03,\n3,0,9,1,g01,a100\n"
        "4,0,9,1,g01,t4\n5,0,9,1,,"
    )
    cluster = cluster_from(jobs=jobs.encode(), nodes=SINFO.encode())
    assert list(cluster.history.jobs.gpu) == ["a100-pcie-40gb", "l40s", "a100-pcie-40gb", "t4", ""]
    assert "unknown_gpu" in {notice.code for notice in cluster.notices}


def test_the_driver_names_a_gpu_that_slurm_has_a_nickname_for():
    metrics = b'DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="g1.example.org",modelName="NVIDIA GeForce RTX 3090"} 5'
    assert listed("NodeName=g1 Gres=gpu:rtx30:4 State=IDLE", metrics=metrics) == [("g1", "rtx-3090", 4, 0)]


def test_a_total_is_no_node_and_sinfo_may_have_semicolons():
    table = gpucast.cluster_report(nodes=b"node,gpu,gpus\nn1,h100-sxm,8\nn2,h100-sxm,8\nTotal,,16\n")
    assert table["gpus"] == 16 and "a total" in table["warnings"][0]
    assert gpucast.cluster_report(nodes=b"NODELIST;STATE;GRES\nn[1-2];idle;gpu:h100:8\n")["gpus"] == 16
