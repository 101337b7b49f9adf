import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import httpx2
import pandas as pd
import pytest

import gpucast
from gpucast_data.schema.errors import GpucastError, InputError
from gpucast_models.bundle.storage import SHIPPED, load_bundle, save_bundle
from gpucast_models.mlops.logging_runs import log_bundle, prepare_destination
from gpucast_models.mlops.registry import bundle_at
from gpucast_models.mlops.tracking_store import Store, connected

GEMM = {"op": "gemm", "gpu": "h100-sxm", "m": 4096, "n": 14336, "k": 4096}
LABELS = {"split": "unseen_shapes", "target": "runtime", "op": "gemm"}
FIGURES = {"rows": 9, "mean": 0.04, "median": 0.02, "p90": 0.1, "coverage": None}
SCORES = {
    "headline": {"gemm (bf16) mean": 0.04},
    "groups": [LABELS | FIGURES | {"dtype": "all", "gpu": "all"}],
    "histograms": [LABELS | {"log10_step": 0.05, "cells": [[0, 1, 9]]}],
}
PROVENANCE = {"data_digests": {"user": "ab12"}, "settings": {"sample": 0.5}, "rows": {"gemm": 9}}


@pytest.fixture(scope="module", autouse=True)
def working_directory(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cwd")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
            patch.delenv(name)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("GPUCAST_HOME", str(tmp_path_factory.mktemp("home") / "my data é"))
        patch.chdir(folder)
        yield folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two bundles with different versions."""
    shipped = load_bundle(SHIPPED)
    families = {name: shipped.families[name] for name in shipped.families if name == "gemm-bf16"}
    first = replace(shipped, families=families, scores=SCORES, provenance=PROVENANCE)
    second = replace(first, clock_model=replace(first.clock_model, spread=0.123), scores={})
    folders = [tmp_path_factory.mktemp("bundle") for _ in range(2)]
    for bundle, folder in zip((first, second), folders, strict=True):
        save_bundle(bundle, folder)
    return folders


@pytest.fixture(scope="module")
def runs(folders):
    destination = prepare_destination(Store.named(), "gpucast")
    return [log_bundle(destination, folder) for folder in folders]


@pytest.fixture
def client(runs):
    with connected(Store.named(), "test") as client:
        pass
    return client


def test_a_run_holds_parameters_digests_scores_and_plots(client, runs):
    run = client.get_run(runs[0].run_id)
    assert run.info.status == "FINISHED"
    assert run.data.params == {"sample": "0.5", "data_digest.user": "ab12", "rows.gemm": "9"}
    assert run.data.metrics == {"gemm _bf16_ mean": 0.04} | {
        f"unseen_shapes/runtime/gemm/{name}": FIGURES[name] for name in ("mean", "median", "p90")
    }
    plots = [file.path for file in client.list_artifacts(run.info.run_id, "report/plots")]
    assert plots == ["report/plots/unseen_shapes-runtime-predicted_against_measured.png"]
    assert client.get_registered_model("gpucast").aliases == {}


def test_everything_is_under_the_home_folder_and_nothing_is_pickled(runs, working_directory):
    home = Path(os.environ["GPUCAST_HOME"])
    assert list(home.parent.iterdir()) == [home]
    assert len(list(home.rglob("manifest.json"))) == 2
    suffixes = {path.suffix for path in home.rglob("*")}
    assert suffixes <= {"", ".db", ".json", ".npz", ".md", ".png", ".yaml", ".txt"}
    assert not list(working_directory.iterdir())
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_a_run_carries_nothing_of_its_user_or_their_project(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUCAST_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOGNAME", "hush-user")
    monkeypatch.setattr(sys, "argv", ["hush-script.py"])
    for name in ("pyproject.toml", "uv.lock"):
        Path(name).write_text("# hush-project")
    log_bundle(prepare_destination(Store.named(), "gpucast"), folders[1])
    stored = b"".join(path.read_bytes() for path in Path("home").rglob("*") if path.is_file())
    assert (b"gpucast.model_version" in stored, b"hush-" in stored) == (True, False)
    assert not re.search(rb"mlflow\.(user|source)", stored)


def test_the_pyfunc_gives_gpucasts_answers(runs, folders):
    with connected(Store.named(), "test"):
        import mlflow

        logged = mlflow.pyfunc.load_model(runs[0].model_uri)
    direct = gpucast.load_model(folders[0])
    queries = [GEMM, GEMM | {"m": 7, "gpu": "l4"}, GEMM | {"m": 0}]
    assert logged.predict(GEMM) == direct.predict(GEMM)
    assert logged.predict(queries) == direct.predict_many(queries)
    frame = pd.DataFrame(queries)
    pd.testing.assert_frame_equal(logged.predict(frame), direct.predict_many(frame))


def test_each_form_of_uri_finds_its_bundle(client, runs, folders):
    first, second = (load_bundle(folder).version for folder in folders)
    assert first != second
    other = log_bundle(prepare_destination(Store.named(), "other"), folders[0])
    client.set_registered_model_alias("other", "staging", "1")
    expected = {
        "models:/gpucast/1": first,
        "models:/gpucast/2": second,
        "models:/gpucast/latest": second,
        "models:/other@staging": first,
        f"runs:/{runs[1].run_id}/model": second,
        f"runs:/{other.run_id}/model": first,
    }
    assert {uri: gpucast.load_model(uri).version for uri in expected} == expected
    assert gpucast.load_model("models:/gpucast/1").predict(GEMM)["model_version"] == first


@pytest.mark.parametrize(
    "uri",
    [
        *("models:/", "models:/gpucast", "models:/gpucast/9", "models:/gpucast/newest", "models:/gpucast@no"),
        *(
            "models:/no/1",
            "models:/no/latest",
            "runs:/",
            "runs:/no/model",
            "runs:/RUN/no",
            "runs:/RUN/report",
        ),
    ],
)
def test_a_uri_without_a_bundle_is_told_the_forms(runs, uri):
    with pytest.raises(InputError, match="models:/NAME/VERSION") as refusal:
        bundle_at(uri.replace("RUN", runs[0].run_id))
    assert refusal.value.field == "model"


def test_logged_code_is_not_run_and_damage_is_noticed(client, runs, folders, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(folders[0], model / "data/bundle")
    (model / "code").mkdir()
    (model / "code/custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (model / "MLmodel").write_text("flavors: {python_function: {loader_module: custom, code: code}}")
    client.log_artifacts(runs[1].run_id, str(model), "custom")
    assert bundle_at(f"runs:/{runs[1].run_id}/custom").version == load_bundle(folders[0]).version
    assert not (tmp_path / "ran").exists()

    (model / "data/bundle/gemm-bf16.npz").write_bytes(b"")
    client.log_artifacts(runs[1].run_id, str(model), "custom")
    with pytest.raises(InputError, match=r"bundle in runs:/\w+/custom is damaged"):
        bundle_at(f"runs:/{runs[1].run_id}/custom")


def test_the_database_lies_in_the_home_folder_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAST_HOME", str(tmp_path / "100%25 #1"))
    assert Store.named().sqlite_file == tmp_path / "100%25 #1/mlflow/mlflow.db"


def test_reading_creates_no_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAST_HOME", str(tmp_path))
    with pytest.raises(InputError, match="no MLflow runs"):
        bundle_at("models:/gpucast/1")
    assert not list(tmp_path.iterdir())


def test_a_deleted_experiment_is_refused(client):
    client.delete_experiment(prepare_destination(Store.named(), "old").experiment_id)
    with pytest.raises(GpucastError, match="was deleted"):
        prepare_destination(Store.named(), "old")


@pytest.mark.parametrize(("chosen", "used"), [(None, "true"), ("1", "1")])
def test_telemetry_is_off_unless_the_user_set_it(runs, monkeypatch, chosen, used):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    if chosen:
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", chosen)
    with connected(Store.named(), "test"):
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == used


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
        return response.read()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(*args):
    with subprocess.Popen([sys.executable, "-m", *args], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_ui_shows_the_runs_and_stops_with_its_children(runs, working_directory, stop):
    with running("gpucast", "ui", "--port", "0") as ui:
        link = next(line for line in ui.stderr if line.startswith("The MLflow UI is at")).split()[-1]
        url = link.partition("/#/experiments/")[0]
        assert url.startswith("http://127.0.0.1:")
        assert b"<title>MLflow</title>" in get(url)
        model = json.loads(get(f"{url}/api/2.0/mlflow/model-versions/get?name=gpucast&version=1"))
        assert model["model_version"]["run_id"] == runs[0].run_id
        assert b"4.0%" in get(f"{url}/get-artifact?run_uuid={runs[0].run_id}&path=report/report.md")
        search = f"{url}/ajax-api/2.0/mlflow/experiments/search"
        for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": url}):
            status = httpx2.post(search, json={"max_results": 1}, headers=headers).status_code
            assert status == (200 if url in headers.values() else 403)
        ui.send_signal(stop)
        # The children share this pipe, so it ends only when the last of them has gone.
        _, rest = ui.communicate(timeout=30)
        assert (ui.returncode, "Traceback" in rest) == (0, False)
    assert not listens(int(url.rpartition(":")[2]))
    assert not list(working_directory.iterdir())


@pytest.mark.slow
def test_a_tracking_server_takes_the_run_and_gives_the_bundle_back(folders, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    stores = (
        "--backend-store-uri",
        f"sqlite:///{tmp_path}/db",
        "--artifacts-destination",
        tmp_path / "files",
    )
    with running("mlflow", "server", "--port", str(port), "--workers", "1", *stores):
        wait_for(lambda: listens(port))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        run = log_bundle(prepare_destination(Store.named(), "remote"), folders[0])
        assert run.model_uri == "models:/remote/1"
        for uri in (run.model_uri, "models:/remote/latest", f"runs:/{run.run_id}/model"):
            assert bundle_at(uri).version == load_bundle(folders[0]).version
        with pytest.raises(InputError, match="not found"):
            bundle_at("models:/remote/2")
    assert len(list((tmp_path / "files").rglob("manifest.json"))) == 1
