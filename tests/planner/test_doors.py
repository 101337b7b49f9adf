"""The examples, through the CLI, Python and HTTP."""

import csv
import html
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gpucast
from gpucast_data.gpus import resolve_gpu
from gpucast_data.io.documents import read_document
from gpucast_models.loading import load_predictor
from gpucast_planner.plans.kinds import KINDS
from gpucast_service.app import create_app

EXAMPLES = Path(__file__).parents[2] / "examples"
PLANS = sorted(EXAMPLES.glob("*.yaml"))


@pytest.fixture(scope="module")
def client():
    return create_app(load_predictor(None)).test_client()


def test_the_cli_python_and_http_agree(cli, client):
    path = EXAMPLES / "fleet.yaml"
    (answer,) = cli("plan", "fleet", path, "--json").json_lines
    assert client.post("/v1/plan/fleet", json=read_document(path, "plan")).json == answer
    tables = gpucast.plan("fleet", path)
    assert tables["summary"].at[0, "replay_slo_attainment"] == answer["replay"]["slo_attainment"]
    assert tables["pools"]["replicas"].tolist() == [pool["replicas"] for pool in answer["pools"]]


def test_only_a_long_plan_shows_progress_and_only_on_stderr(cli, monkeypatch, tmp_path, base):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(base))
    runs = []
    for quiet_s in (1e9, 0):
        monkeypatch.setattr("gpucast.cli.output._QUIET_S", quiet_s)
        runs.append(cli("plan", "fleet", path, "--json"))
    assert runs[0].json_lines == runs[1].json_lines
    assert not runs[0].err
    assert "Sizing each GPU type" in runs[1].err


def test_every_kind_has_an_example():
    assert {path.stem for path in PLANS} >= set(KINDS)


@pytest.mark.slow
@pytest.mark.parametrize("path", [*PLANS, EXAMPLES / "measured-throughputs.json"], ids=lambda path: path.stem)
def test_each_example_is_planned_and_reported(cli, tmp_path, path):
    kind = path.stem.split("-")[0].replace("measured", "fleet")
    run = cli("plan", kind, path, "--report", tmp_path / "plan.html", "--csv", tmp_path / "plan.csv")
    assert run.status == 0, run.err
    assert f"gpucast {kind} plan" in (tmp_path / "plan.html").read_text()
    assert len((tmp_path / "plan.csv").read_text().splitlines()) > 1


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_script_prints_its_table(capsys, path):
    runpy.run_path(str(path))
    assert len(capsys.readouterr().out.splitlines()) >= 3


def test_files_are_found_beside_the_plan_and_users_text_stays_text(cli, tmp_path, base):
    (tmp_path / "=1+1<b>.csv").write_text("gpu;price\nL40S;0,99\n")
    (tmp_path / "trace.csv").write_text("time_s,isl,osl\n" + "".join(f"{at},500,20\n" for at in range(50)))
    (tmp_path / "plan.json").write_text(
        json.dumps(base | {"prices": "=1+1<b>.csv", "traffic": {"trace": "trace.csv"}})
    )
    run = cli(
        "plan",
        "fleet",
        tmp_path / "plan.json",
        "--json",
        "--report",
        tmp_path / "a.html",
        "--csv",
        tmp_path / "a.csv",
    )
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["price_source"], row["usd_per_hour"]) == ("'=1+1<b>.csv", "0.99")
    page = (tmp_path / "a.html").read_text()
    assert "<b>" not in page
    assert "http" not in page.replace("http-equiv", "").split("<img")[0]
    assert page.count('<img src="data:image/svg+xml') == page.count("<img") == 4
    assert "Its SLO is TTFT 1,000 ms and TPOT 50 ms for 95% of requests" in page
    assert "<td>fp8</td>" not in page
    assert all(sentence in html.unescape(page) for sentence in run.json_lines[0]["assumptions"])


def test_a_spec_sheet_is_a_candidate(plan):
    sheet = resolve_gpu("l40s")[0].to_json() | {"name": "ours"}
    assert plan("fleet", gpus=[sheet], prices={"ours": 1})["best_single_type"]["gpu"] == "ours"


@pytest.mark.parametrize("field", ["prices", "traffic.trace", "model"])
def test_the_service_reads_no_file_that_a_plan_names(client, base, tmp_path, field):
    path = tmp_path / "secret.csv"
    path.write_text("gpu,price\nl40s,1\n")
    change = {"traffic": {"trace": str(path)}} if field == "traffic.trace" else {field: str(path)}
    response = client.post("/v1/plan/fleet", json=base | change)
    assert (response.status_code, response.json["error"]["field"]) == (400, field)


# That server asks cloud metadata addresses where it runs, even with usage stats and the dashboard off.
ON_RAY = """
import sys, ray
from unittest import mock
from ray.cluster_utils import Cluster
from gpucast.cli import main

cluster = Cluster()
with mock.patch.object(ray._private.node.Node, "start_api_server"):
    cluster.add_node(num_cpus=2, include_dashboard=False, no_monitor=True, temp_dir=f"{sys.argv[2]}/ray")
try:
    main(["plan", "sweep", sys.argv[1], "--json", "--ray", cluster.address])
finally:
    cluster.shutdown()
"""


@pytest.mark.slow
def test_a_sweep_on_ray_gives_identical_results(cli):
    path = EXAMPLES / "sweep.yaml"
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-c", ON_RAY, path, folder]
        environment = os.environ | {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        on_ray = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert on_ray.returncode == 0, on_ray.stderr
    assert [json.loads(on_ray.stdout.splitlines()[-1])] == cli("plan", "sweep", path, "--json").json_lines
