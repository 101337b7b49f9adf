"""Run MLflow's UI on loopback, and stop it with everything that it started.

MLflow 3.18's Assistant panel may print an ``is_auth_enabled`` traceback as a page loads. The runs still show.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from gpucast_data.schema.errors import GpucastError, InputError
from gpucast_models.mlops.tracking_store import QUIET, Store, connected

_HOST = "127.0.0.1"
_POLL_S = 0.2
_SHUTDOWN_GRACE_S = 10
# Browsing runs needs neither MLflow's job workers nor its price list of hosted LLMs, which it downloads.
_BROWSING_ONLY = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}


def run_ui(store: Store, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP. ``on_ready`` gets the address once it answers."""
    port = _free_port(port)
    with connected(store, "open MLflow's runs", create=store == Store.embedded()) as client:
        artifacts_uri = store.artifacts_uri
        newest = client.search_experiments(max_results=1, order_by=["creation_time DESC"])
    # MLflow's front page is about LLM tracing, and shows no runs.
    page = f"#/experiments/{newest[0].experiment_id}/runs?workflowType=machine_learning" if newest else ""
    command = [
        *(sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"),
        *("--no-serve-artifacts", "--default-artifact-root", artifacts_uri),
        *("--uvicorn-opts", "--log-level warning"),
    ]
    # The store's address may hold a password, so it stays off the command line.
    addresses = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_TRACKING_URI": store.uri}
    stop = threading.Event()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: stop.set())
    server = subprocess.Popen(
        command, env={**QUIET, **_BROWSING_ONLY, **os.environ, **addresses}, start_new_session=True
    )
    try:
        ready = False
        while not stop.wait(_POLL_S):
            if server.poll() is not None:
                raise GpucastError(f"The MLflow server stopped with status {server.returncode}.")
            if not ready and (ready := _answers(port)):
                on_ready(f"http://{_HOST}:{port}/{page}")
    finally:
        _stop_with_children(server)


def _free_port(port: int) -> int:
    try:
        with socket.create_server((_HOST, port)) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError("port", f"Cannot listen on port {port}: {cause}. Choose another --port.") from error


def _answers(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _stop_with_children(server: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(server.pid)], capture_output=True, check=False)
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(server.pid, number)
            server.wait(_SHUTDOWN_GRACE_S)
