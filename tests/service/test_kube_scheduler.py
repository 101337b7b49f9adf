"""A real etcd, kube-apiserver and kube-scheduler on loopback, with the configuration in the manual."""

import json
import re
import secrets
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import gpucast
from tests.planner.exports import EXPORTED_PLANS, manifests_in

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SERVING = {
    "op": "llm_inference",
    "model": "meta-llama/Llama-3.1-8B",
    "input_tokens": 500,
    "output_tokens": 50,
}
PRODUCTS = {
    "t4": "Tesla-T4",
    "l4": "NVIDIA-L4",
    "a100": "NVIDIA-A100-SXM4-80GB",
    "h100": "NVIDIA-H100-80GB-HBM3",
}
LABELS = {name: {"nvidia.com/gpu.product": product, "name": name} for name, product in PRODUCTS.items()}
PODS = "/api/v1/namespaces/default/pods"


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Cluster:
    def __init__(self, folder, program):
        self.folder, self.program, self.processes = folder, program, []
        self.token, self.certificate = secrets.token_hex(16), folder / "certs" / "apiserver.crt"

    def run(self, name, **flags):
        arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes.append(subprocess.Popen([self.program(name), *arguments], stdout=log, stderr=log))

    def start(self, extender_url=None):
        *ports, port = free_ports(3)
        client, peer = (f"http://127.0.0.1:{it}" for it in ports)
        self.url = f"https://127.0.0.1:{port}"
        self.run(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=client,
            advertise_client_urls=client,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        key_file = self.write("key.pem", key.decode())
        self.run(
            "kube-apiserver",
            etcd_servers=client,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=self.certificate.parent,
            token_auth_file=self.write("tokens.csv", f"{self.token},admin,1,system:masters\n"),
            service_account_key_file=key_file,
            service_account_signing_key_file=key_file,
            service_account_issuer=self.url,
            disable_admission_plugins="ServiceAccount,TaintNodesByCondition",
        )
        self.until(lambda: self.call("/readyz") and self.call("/api/v1/namespaces/default"))
        if extender_url:
            self.run("kube-scheduler", config=self.scheduler_config(extender_url), secure_port=0)

    def scheduler_config(self, extender_url):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        manual = (ROOT / "docs/schedulers.md").read_text(encoding="utf-8")
        block = re.search(r"```yaml\n(apiVersion: kubescheduler.*?)```", manual, re.DOTALL)[1]
        config = yaml.safe_load(block.replace("http://127.0.0.1:8000", extender_url))
        config["extenders"][0]["httpTimeout"] = "60s"  # A busy test machine must not look like an outage.
        config["clientConnection"] = {"kubeconfig": str(self.write("kubeconfig", json.dumps(kubeconfig)))}
        config["leaderElection"] = {"leaderElect": False}
        return self.write("scheduler.json", json.dumps(config))

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def call(self, path, body=None):
        trust = ssl.create_default_context(cafile=self.certificate)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = Request(self.url + path, body and json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({}), HTTPSHandler(context=trust)).open(
            request, timeout=30
        ) as response:
            return response.read()

    def until(self, found):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and all(process.poll() is None for process in self.processes):
            with suppress(OSError):
                if value := found():
                    return value
            time.sleep(0.2)
        pytest.fail("\n".join(log.read_text()[-2000:] for log in self.folder.glob("*.log")))

    def outcome(self, name, workload=None, objective="runtime", only_on=None):
        """The node that a new pod is bound to, or else why it is pending."""
        annotations = {"gpucast/workload": json.dumps(workload), "gpucast/objective": objective}
        container = {"name": "job", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
        spec = {"containers": [container], "nodeSelector": {"name": only_on} if only_on else {}}
        self.call(PODS, {"metadata": {"name": name, "annotations": workload and annotations}, "spec": spec})

        def decided():
            pod = json.loads(self.call(f"{PODS}/{name}"))
            return pod["spec"].get("nodeName") or (pod["status"].get("conditions") or [{}])[0].get("message")

        return self.until(decided)


@pytest.fixture
def cluster(tmp_path, program):
    started = Cluster(tmp_path, program)
    yield started
    for process in reversed(started.processes):
        process.kill()
        process.wait()


def test_pods_land_on_the_gpu_ranked_first_and_still_land_when_we_are_down(cluster, serve):
    server = serve()
    cluster.start(server.url)
    room = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "8"}
    for name, labels in LABELS.items():
        status = {"capacity": room, "allocatable": room}
        cluster.call("/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})
    for name in LABELS:  # Once a pod is bound to each, the scheduler knows them all.
        cluster.outcome(f"plain-{name}", only_on=name)
        cluster.until(
            lambda name=name: json.loads(cluster.call(f"{PODS}/plain-{name}"))["spec"].get("nodeName")
        )

    profile = json.loads((ROOT / "tests/models/stored/job-profile-1-traced.json").read_text())
    nodes = [{"name": name, "labels": labels} for name, labels in LABELS.items()]
    landed = set()
    for at, (workload, objective) in enumerate(
        [(SERVING, "runtime"), (SERVING, "cost"), (profile, "runtime")] * 2
    ):
        first = gpucast.rank(workload, nodes, objective=objective)["ranking"][0]["name"]
        assert cluster.outcome(f"job-{at}", workload, objective) == first
        landed.add(first)
    assert len(landed) > 1
    assert "gpucast: It does not fit" in cluster.outcome("too-large", SERVING, only_on="t4")
    assert cluster.outcome("misspelt", SERVING | {"op": "serve"}, only_on="t4") == "t4"

    server.stop()
    assert cluster.outcome("unadvised", SERVING, only_on="t4") == "t4"
    assert cluster.outcome("anywhere", SERVING) in LABELS


def test_the_api_server_accepts_an_export_in_a_dry_run(cluster, tmp_path):
    cluster.start()
    kinds = set()
    for number, plan in enumerate(EXPORTED_PLANS.values()):
        gpucast.plan("replay", plan, export=tmp_path / f"export{number}")
        for manifest in manifests_in(tmp_path / f"export{number}"):
            kinds.add(kind := manifest["kind"])
            bodies = [manifest]
            if kind == "LeaderWorkerSet":  # Not built in, but its pods are.
                group = manifest["spec"]["leaderWorkerTemplate"]
                shell = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": manifest["metadata"]}
                bodies = [shell | {"template": group[name]} for name in ("leaderTemplate", "workerTemplate")]
            for body in bodies:
                api = f"{'apis' if '/' in body['apiVersion'] else 'api'}/{body['apiVersion']}"
                path = f"/{api}/namespaces/default/{body['kind'].lower()}s?dryRun=All&fieldValidation=Strict"
                assert json.loads(cluster.call(path, body))["kind"] == body["kind"]
    assert kinds == {"Deployment", "LeaderWorkerSet", "Service", "HorizontalPodAutoscaler"}
