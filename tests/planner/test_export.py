"""The files that deploy a plan."""

import io
import json
import os
import shlex
import subprocess
import zipfile
from functools import cache

import pytest

import gpucast
from gpucast_data.gpus import catalogue, gpus_named
from gpucast_data.readers.cluster.node_labels import described, labels_for
from gpucast_models.loading import load_predictor
from gpucast_service.app import create_app
from tests.planner.exports import EXPORTED_PLANS, SMALL, manifests_in


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name):
        folder = tmp_path_factory.mktemp("export")
        return folder, gpucast.plan("replay", EXPORTED_PLANS[name], export=folder)

    return export


def of_kind(folder, kind):
    return [it for it in manifests_in(folder) if it["kind"] == kind]


def words_run(script, pool, tmp_path):
    """What a script hands to vLLM."""
    stand_in = tmp_path / "vllm"
    stand_in.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\" > words\n")
    stand_in.chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["sh", script, pool], cwd=tmp_path, env=path, check=True, capture_output=True)
    return (tmp_path / "words").read_text().split("\0")[:-1]


def test_a_deployment_runs_the_plans_command_on_the_plans_gpus(exported):
    folder, tables = exported("small")
    [deployment], [service] = of_kind(folder, "Deployment"), of_kind(folder, "Service")
    pod = deployment["spec"]["template"]
    [container], planned = pod["spec"]["containers"], shlex.split(tables["pools"]["command"][0])
    assert container["command"][: len(planned)] == planned
    assert (deployment["spec"]["replicas"], container["resources"]["limits"]) == (2, {"nvidia.com/gpu": 1})
    assert described(pod["spec"]["nodeSelector"])["gpu"] == "l40s"
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()


def test_the_autoscaler_acts_at_the_load_where_the_slo_breaks(exported):
    [scaler] = of_kind(exported("small")[0], "HorizontalPodAutoscaler")
    target = int(scaler["spec"]["metrics"][0]["pods"]["target"]["averageValue"].removesuffix("m")) / 1000

    def at(rate_rps):
        summary = gpucast.plan("replay", SMALL | {"traffic": SMALL["traffic"] | {"rate_rps": rate_rps}})
        row = summary["summary"].iloc[0]
        in_flight = rate_rps / 2 * (row["replay_ttft_ms_p50"] + 39 * row["replay_tpot_ms_p50"]) / 1000
        return row["replay_slo_attainment_with_headroom"] >= 0.95, in_flight

    loads = [at(rate_rps) for rate_rps in (6, 10, 14, 20, 28)]
    assert (
        max(n for holds, n in loads if holds) < 1.1 * target < 1.3 * min(n for holds, n in loads if not holds)
    )
    assert (scaler["spec"]["minReplicas"], scaler["spec"]["maxReplicas"]) == (2, 4)


def test_split_pools_have_llm_ds_roles_and_the_decoders_its_sidecar(exported):
    pods = {
        it["spec"]["template"]["metadata"]["labels"]["llm-d.ai/role"]: it["spec"]
        for it in of_kind(exported("split")[0], "Deployment")
    }
    assert {role: spec["replicas"] for role, spec in pods.items()} == {"prefill": 2, "decode": 1}
    assert ["initContainers" in pods[role]["template"]["spec"] for role in ("prefill", "decode")] == [0, 1]
    assert "LLM_D_ROUTING_SIDECAR_IMAGE" in (exported("split")[0] / "README.txt").read_text()


def test_a_replica_across_nodes_is_a_leader_with_headless_workers(exported):
    [group] = (
        it["spec"]["leaderWorkerTemplate"] for it in of_kind(exported("two nodes")[0], "LeaderWorkerSet")
    )
    leader, worker = (group[name]["spec"]["containers"][0] for name in ("leaderTemplate", "workerTemplate"))
    assert (group["size"], worker["resources"]["limits"]) == (2, {"nvidia.com/gpu": 8})
    assert worker["command"] == [*leader["command"], "--headless"]
    assert {"--node-rank=$(LWS_WORKER_INDEX)", "--master-addr=$(LWS_LEADER_ADDRESS)"} < {*worker["command"]}


def test_a_pool_that_cannot_be_exported_is_named(tmp_path):
    pools = [{"gpu": "h100-sxm", "replicas": 1, "tp": 8, "pp": 2, "backend": "trtllm"}]
    tables = gpucast.plan("replay", SMALL | {"pools": pools}, export=tmp_path)
    assert "not_exported" in list(tables["notices"]["code"])
    assert not manifests_in(tmp_path)


@pytest.mark.parametrize("name", ["small", "split"])
def test_the_benchmarks_result_calibrates_the_same_servers(name, exported, tmp_path, cli):
    folder, tables = exported(name)
    gpu = tables["pools"]["gpu"][0]
    words = words_run(folder / "benchmark.sh", f"llama-3-1-8b-{gpu}", tmp_path)
    assert f"--request-rate={3 if name == 'small' else 6}" in words
    metadata = dict(word.split("=", 1) for word in words[words.index("--metadata") + 1 : -2])
    result = {"backend": "openai", "model_id": SMALL["model"], "completed": 900, "num_prompts": 900}
    result |= {"total_input_tokens": 540_000, "total_output_tokens": 36_000, "duration": 300}
    result |= {"request_rate": 3, "request_throughput": 3, "mean_ttft_ms": 90, "mean_tpot_ms": 20}
    (tmp_path / "run.json").write_text(json.dumps(result | metadata))
    arguments = ["calibrate", "--from", str(tmp_path / "run.json"), "--out", str(tmp_path / "bundle")]
    ran = cli(*arguments)
    assert (ran.status, gpu in ran.out, "Ignored" in ran.out + ran.err) == (0, True, False), ran


def test_a_models_odd_name_stays_text(tmp_path):
    model = tmp_path / "7 $(touch x) `id`\"': y"
    model.mkdir()
    config = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32000}
    config |= {"num_hidden_layers": 4, "num_attention_heads": 8, "torch_dtype": "bfloat16"}
    (model / "config.json").write_text(json.dumps(config))
    gpucast.plan("replay", SMALL | {"model": str(model)}, export=tmp_path / "out")
    [deployment] = of_kind(tmp_path / "out", "Deployment")
    name, pod = deployment["metadata"]["name"], deployment["spec"]["template"]["spec"]
    assert name[0].isalpha() and name.replace("-", "").isalnum()
    assert pod["containers"][0]["command"][2] == str(model).replace("$", "$$")
    assert words_run(tmp_path / "out/launch.sh", name, tmp_path)[1] == str(model)
    assert f"--model={model}" in words_run(tmp_path / "out/benchmark.sh", name, tmp_path)
    assert not (tmp_path / "x").exists()


def test_every_gpus_selector_reads_back_as_that_gpu():
    whole = [gpu for gpu in catalogue().values() if not gpu.parent and "gpucast/gpu" not in labels_for(gpu)]
    assert len(whole) > 30
    for gpu in whole:
        assert gpu.name in [it.name for it in gpus_named(described(labels_for(gpu))["gpu"])]


def test_the_command_and_the_service_give_the_same_files_and_no_folder_is_overwritten(
    exported, tmp_path, cli
):
    (tmp_path / "plan.json").write_text(json.dumps(SMALL))
    arguments = ["plan", "replay", str(tmp_path / "plan.json"), "--export", str(tmp_path / "out")]
    assert cli(*arguments).status == 0
    client = create_app(load_predictor(None)).test_client()
    archive = zipfile.ZipFile(io.BytesIO(client.post("/v1/plan/replay/export", json=SMALL).data))
    assert len(archive.namelist()) == 4
    for name in archive.namelist():
        assert archive.read(name) == (tmp_path / "out" / name).read_bytes()
        assert archive.read(name) == (exported("small")[0] / name).read_bytes()
    with pytest.raises(gpucast.InputError, match="new or empty folder"):
        gpucast.plan("replay", SMALL, export=tmp_path / "out")
    with pytest.raises(gpucast.InputError, match="something to export"):
        gpucast.plan("search", SMALL, export=tmp_path / "other")
