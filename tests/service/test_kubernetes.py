import json
import logging

import jsonschema
import pytest

import gpucast
from gpucast_models.loading import load_predictor
from gpucast_service.app import create_app
from gpucast_service.settings import ServiceSettings

GEMM = {"op": "gemm", "m": 4096, "n": 4096, "k": 4096}
SERVING = {
    "op": "llm_inference",
    "model": "meta-llama/Llama-3.1-8B",
    "input_tokens": 500,
    "output_tokens": 50,
}
TRAINING = {"op": "llm_training", "model": "meta-llama/Llama-3.1-8B", "gpus": 16, "seq_len": 2048, "zero": 3}


def node(name, product=None, more=()):
    labels = {f"nvidia.com/{key}": value for key, value in {"gpu.product": product, **dict(more)}.items()}
    metadata = {"name": name, "labels": labels} if product else {"name": name}
    return {"metadata": metadata, "status": {"allocatable": {"cpu": "8"}}}


def pod(workload, objective=None, resource="gpu"):
    text = json.dumps(workload) if isinstance(workload, dict) else workload
    annotations = {"gpucast/workload": text, "gpucast/objective": objective}
    return {
        "metadata": {"name": "job", "annotations": {key: it for key, it in annotations.items() if it}},
        "spec": {"containers": [{}, {"resources": {"limits": {f"nvidia.com/{resource}": "1"}}}]},
    }


NODES = [
    node("t4", "Tesla-T4"),
    node("l4", "NVIDIA-L4"),
    node("h100", "NVIDIA-H100-80GB-HBM3"),
    node("future", "NVIDIA-Z900"),
    node("cpu"),
]
EVERY = [it["metadata"]["name"] for it in NODES]


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(None)


@pytest.fixture
def client(predictor):
    return create_app(predictor).test_client()


def ask(client, verb, pod, nodes=NODES):
    response = client.post(f"/v1/kubernetes/{verb}", json={"Pod": pod, "Nodes": {"items": nodes}})
    assert response.status_code == 200
    return response.json


def passed(client, *arguments):
    return [it["metadata"]["name"] for it in ask(client, "filter", *arguments)["Nodes"]["items"]]


def scores(client, *arguments):
    return {it["Host"]: it["Score"] for it in ask(client, "prioritize", *arguments)}


def test_rank_gives_pythons_answer_in_its_documented_shape(client):
    request = {"workload": GEMM, "candidates": ["h100", "b200", "t4", "z900"], "objective": "cost"}
    answer = client.post("/v1/rank", json=request).json
    assert answer == gpucast.rank(**request)
    described = client.get("/openapi.json").json["paths"]["/v1/rank"]["post"]["responses"]["200"]
    jsonschema.validate(answer, described["content"]["application/json"]["schema"])
    assert client.post("/v1/rank", json={"workload": "job.json"}).status_code == 400


def test_filter_refuses_only_what_is_known_not_to_work(client):
    answer = ask(client, "filter", pod(SERVING))
    assert answer["Nodes"]["items"] == NODES[1:]
    assert list(answer["FailedAndUnresolvableNodes"]) == ["t4"]
    assert "15.0 GiB in t4" in answer["FailedAndUnresolvableNodes"]["t4"]
    assert (answer["FailedNodes"], answer["Error"]) == ({}, "")
    assert passed(client, pod(GEMM | {"dtype": "fp8"})) == EVERY[1:]


def test_scores_follow_the_pods_objective(client):
    fastest, cheapest = (
        scores(client, pod(GEMM)),
        scores(client, pod(SERVING, "Cost"), [*NODES, node("l40", "NVIDIA-L40")]),
    )
    assert fastest["h100"] == 10 > fastest["l4"] > fastest["future"] == fastest["t4"] == 0
    assert cheapest["l40"] == 10 > cheapest["h100"] > cheapest["l4"] == 0
    assert {type(score) for score in fastest.values()} == {int}
    owned = node("owned", "NVIDIA-H100-80GB-HBM3")
    owned["metadata"]["labels"]["gpucast/usd-per-gpu-hour"] = "0.5"
    priced = scores(client, pod(GEMM, "cost"), [*NODES, owned, node("unpriced", "NVIDIA-GB200")])
    assert (priced["owned"], priced["unpriced"]) == (10, 0)


@pytest.mark.parametrize(
    "odd",
    [
        None,
        pod(None),
        pod("{not json"),
        pod("[" * 100_000),
        pod("[1]"),
        pod(GEMM | {"m": -1}),
        pod(GEMM, "vibes"),
        pod(SERVING | {"model": "/etc/config.json"}),
        pod({"op": "torch", "program": "os:abort"}),
        {"metadata": {"annotations": {"gpucast/workload": 7}}, "spec": 7},
    ],
)
def test_a_pod_with_no_good_annotation_is_let_be(client, odd, caplog):
    assert passed(client, odd) == EVERY
    assert scores(client, odd) == dict.fromkeys(EVERY, 0)
    assert not [record for record in caplog.records if record.exc_info]


def test_a_fault_of_ours_blocks_nothing(predictor, monkeypatch):
    client = create_app(predictor).test_client()
    monkeypatch.setattr(predictor, "predict_many", None)
    assert passed(client, pod(SERVING)) == EVERY


def test_names_alone_all_pass(client):
    body = {"Pod": pod(SERVING), "Nodes": None, "NodeNames": ["a", "b"]}
    assert client.post("/v1/kubernetes/filter", json=body).json["NodeNames"] == ["a", "b"]


def test_mixed_mig_is_judged_by_the_slice_that_the_pod_asks_for(client):
    slices = {"mig-1g.5gb.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "mig-1g.5gb.memory": "4864"}
    nodes = [node("mixed", "NVIDIA-A100-SXM4-40GB", slices | {"mig-3g.20gb.memory": "19968"})]
    small = SERVING | {"dtype": "int8"}
    for resource, kept in {"gpu": 1, "mig-3g.20gb": 1, "mig-1g.5gb": 0, "mig-1g.5gb.shared": 0}.items():
        assert len(passed(client, pod(small, resource=resource), nodes)) == kept


def test_single_mig_is_judged_by_the_product(client):
    nodes = [node(it, f"NVIDIA-A100-SXM4-40GB-MIG-{it}") for it in ("1g.5gb", "7g.40gb", "INVALID")]
    assert passed(client, pod(SERVING), nodes) == ["7g.40gb", "INVALID"]


def test_a_shared_gpu_is_slower_and_under_mps_smaller(client):
    shared = [
        node(how, "NVIDIA-L40S-SHARED", {"gpu.replicas": "4", "gpu.sharing-strategy": how})
        for how in ("time-slicing", "mps")
    ]
    nodes = [node("alone", "NVIDIA-L40S", {"gpu.replicas": "1", "gpu.sharing-strategy": "none"}), *shared]
    assert passed(client, pod(SERVING), nodes) == ["alone", "time-slicing"]
    assert scores(client, pod(GEMM), nodes) == {"alone": 10, "time-slicing": 3, "mps": 3}


def test_a_server_needs_its_gpus_on_one_node_and_a_training_pod_does_not(client):
    nodes = [node(count, "NVIDIA-H100-80GB-HBM3", {"gpu.count": count}) for count in ("2", "4")]
    assert passed(client, pod(SERVING | {"tp": 4}), nodes) == ["4"]
    assert passed(client, pod(TRAINING), nodes) == ["2", "4"]


def test_shadow_mode_only_logs(predictor, caplog):
    client = create_app(predictor, ServiceSettings(shadow=True)).test_client()
    with caplog.at_level(logging.INFO, "gpucast.kubernetes"):
        assert passed(client, pod(SERVING)) == EVERY
        assert set(scores(client, pod(SERVING)).values()) == {0}
    told = [
        (it.verb, it.pod, it.first, it.refused) for it in caplog.records if it.name == "gpucast.kubernetes"
    ]
    assert told == [(verb, "default/job", ["h100"], ["t4"]) for verb in ("filter", "prioritize")]


def test_five_thousand_large_nodes_take_a_prediction_for_each_gpu(predictor, monkeypatch):
    asked, predict = [], predictor.predict
    client = create_app(predictor).test_client()
    monkeypatch.setattr(predictor, "predict", lambda query: asked.append(query["gpu"]) or predict(query))
    nodes = [
        node(f"n{at}", ("NVIDIA-L4", "NVIDIA-L40S")[at % 2]) | {"images": "x" * 30_000} for at in range(5000)
    ]
    assert list(scores(client, pod(GEMM), nodes).values()).count(10) == 2500
    assert len(passed(client, pod(GEMM), nodes[:10])) == 10
    assert asked == ["l4", "l40s"]


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b'{"Pod":' + b"[" * 10**5, b'{"Nodes":{"items":[{}]}}']
)
def test_a_body_that_no_scheduler_sends_is_refused(client, body):
    assert client.post("/v1/kubernetes/filter", data=body).status_code == 400


@pytest.mark.slow
def test_a_server_in_shadow_mode_writes_its_verdict_to_the_log(serve):
    server = serve("--shadow")
    body = json.dumps({"Pod": pod(SERVING), "Nodes": {"items": NODES}})
    assert server.request("POST", "/v1/kubernetes/filter", body)[1]["Nodes"]["items"] == NODES
    assert [(line["first"], line["refused"]) for line in server.logs() if "pod" in line] == [
        (["h100"], ["t4"])
    ]


def test_other_labellers_nodes_are_judged(client):
    def labelled(name, labels, allocatable):
        return {"metadata": {"name": name, "labels": labels}, "status": {"allocatable": allocatable}}

    nodes = [
        labelled("amd", {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}, {"amd.com/gpu": "8"}),
        labelled("gke", {"cloud.google.com/gke-accelerator": "nvidia-l4"}, {"nvidia.com/gpu": "2"}),
        labelled("gke-one", {"cloud.google.com/gke-accelerator": "nvidia-l4"}, {"nvidia.com/gpu": "1"}),
        labelled("eks", {"karpenter.k8s.aws/instance-gpu-name": "t4"}, {"nvidia.com/gpu": "1"}),
    ]
    assert passed(client, pod(SERVING | {"tp": 2}), nodes) == ["amd", "gke"]
    assert scores(client, pod(SERVING | {"tp": 2}), nodes)["amd"] == 10


def test_a_node_that_takes_no_pods_is_refused_unless_the_pod_tolerates_that(client):
    down = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    cordoned = {"spec": {"unschedulable": True}}
    nodes = [
        node("l4", "NVIDIA-L4"),
        node("down", "NVIDIA-H200") | down,
        node("held", "NVIDIA-H200") | cordoned,
    ]
    asking = pod(GEMM)
    asking["spec"]["tolerations"] = [{"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"}]
    reasons = ask(client, "filter", asking, nodes)["FailedAndUnresolvableNodes"]
    assert reasons == {"down": "gpucast: It is NotReady.", "held": "gpucast: It is cordoned."}
    assert scores(client, asking, nodes) == {"l4": 10, "down": 0, "held": 0}
    asking["spec"]["tolerations"].append({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"})
    assert passed(client, asking, nodes) == ["l4", "held"]
