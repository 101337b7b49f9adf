"""Every example in the manual is run: a page's in order, in one folder.

Servers take a free port, which replaces the manual's. All else that is not run as it is printed is in the
tables below, with the reason.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from gpucast_models.bundle.storage import SHIPPED, load_bundle, save_bundle
from gpucast_models.loading import load_predictor
from gpucast_service.app import create_app
from tests.manual import users_files
from tests.manual.pages import PAGES, ROOT, Example, examples_on

# The keys of all four tables are patterns that an example matches from its start.
OTHER_PROGRAMS = {
    "make ": ".ci/run does this.",
    "pip install ": "test_install.py installs the wheel.",
    "docker build ": "It needs Docker. test_deploy.py checks what the Dockerfile copies.",
    "kubectl (apply|-n|label) ": "It needs a cluster. test_deploy.py gives a real API server the manifests.",
}

# These need a GPU that PyTorch can use, and must say so. The stand-in for NVML answers as a driver does.
NO_CUDA = "built without CUDA|can use no GPU"
REFUSALS = {
    "gpucast doctor": NO_CUDA,
    "gpucast collect (quick|full|audit)": NO_CUDA,
    "gpucast audit": "no rows of the audit",
    r"\S+ python -m gpucast_collector collect": NO_CUDA,
    "gpucast calibrate --out": NO_CUDA,
    "gpucast tune gemm .*--measure": NO_CUDA,
    # The study refits every kernel on the public measurements, which a checkout lacks.
    "python -m research.calibration": "DATA_FOLDER does not exist",
}

# What runs in an example's place, or after its refusal: a replacement for the matching part.
REPLACEMENTS = {
    # A rehearsal on the CPU, of a sweep and a shape that are small enough for one.
    "gpucast collect quick": "gpucast collect sweep.json --simulate",
    r"(PYTHONPATH=data:collector .*) audit --part power": r"\1 sweep.json --simulate",
    "gpucast collect full": "gpucast collect full --dry-run --simulate",
    "gpucast tune gemm .*--measure$": "gpucast tune gemm --m 40 --n 48 --k 32 --dtype fp16 --top 1 "
    "--gpu l40s --measure --simulate",
    # The next command needs the bundle, or the rows, that a GPU would have given.
    "gpucast calibrate --out": "gpucast calibrate --from mine.csv --out",
    "gpucast tune gemm --m 8192 .*--measure.*": "gpucast data import mine.csv",
    # Thousands of programs take an hour to compile.
    r"(gpucast collect compile .*) --count \d+ --jobs \d+": r"\1 --count 1 --jobs 1",
    # There is no cluster, no Slurm, and no MLflow server but the page's own store.
    "kubectl get nodes -o json": "cat nodes.json",
    "sbatch ": "echo ",
    r"MLFLOW_TRACKING_URI=\S+": "MLFLOW_TRACKING_URI=sqlite:///$GPUCAST_HOME/mlflow/mlflow.db",
    r"(?s)(import mlflow.*)/path/to": r"\1$GPUCAST_HOME",
    # The page shows only the lines that matter.
    r"text = jax\.jit": "import gpucast, jax\nmodel, inputs = jax.nn.gelu, [jax.numpy.ones((8, 8))]\n\\g<0>",
}

# What the reader has done before an example, as its page says in words.
PREPARATIONS = {
    "gpucast calibrate --from shapes.csv": lambda reader: reader.measure_the_listed_shapes(),
    "gpucast data fetch": lambda reader: reader.start_a_mirror(),
    "gpucast (promote shipped|train)": lambda reader: reader.thin_the_shipped_scores(),
    "MLFLOW_TRACKING_URI=": lambda reader: reader.run(Example("gpucast promote shipped")),
    "gpucast (calibrate|evaluate) --observations": lambda reader: reader.send_observations(),
}

_SLOW = re.compile(r"serve|train |ui\b|collect|calibrate|--measure|torch|jax|mlirbc|watch|data fetch")
_ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):\d+")
_SHELL_SYNTAX = re.compile(r"[|<>$&]")
_USES_THE_DRIVER = re.compile(r"gpucast (collect|doctor|watch|calibrate --out)|--measure")


def entry_for(text, table):
    return next(((pattern, value) for pattern, value in table.items() if re.match(pattern, text)), None)


class Reader:
    """Follows one page. Plain gpucast commands run in this process, which saves a second for each."""

    def __init__(self, cli, serve, until, monkeypatch, cleanups):
        self._cli, self._serve, self._until = cli, serve, until
        self._monkeypatch, self._cleanups = monkeypatch, cleanups
        self._server = self._mirror = None

    def run(self, example):
        text = example.text
        if entry_for(text, OTHER_PROGRAMS):
            return
        if preparation := entry_for(text, PREPARATIONS):
            preparation[1](self)
        if refusal := entry_for(text, REFUSALS):
            status, output = self._outcome(text)
            assert status == 1 and re.search(refusal[1], output), f"{text}\n{output}"
        if replacement := entry_for(text, REPLACEMENTS):
            text = re.sub(*replacement, text, count=1).replace("$GPUCAST_HOME", os.environ["GPUCAST_HOME"])
        elif refusal:
            return
        status, output = self._outcome(text, example.is_python)
        assert not status and "Traceback" not in output, f"{text}\n{output}"
        assert output.startswith(example.shown_output)

    def _outcome(self, text, is_python=False):
        users_files.write_files_named_in(text)
        if _ADDRESS.search(text):
            text = _ADDRESS.sub(f"127.0.0.1:{self._server.port}", text)
        if "data fetch" in text:
            text = text.replace("fetch", f"fetch --base-url http://127.0.0.1:{self._mirror.server_port}")
        assert not re.search(r"https?://(?!127\.0\.0\.1:)", text), f"This would reach another host: {text}"
        if is_python:
            return self._in_a_process([sys.executable, "-c", text])
        words = shlex.split(text)
        if server := re.match(r"(?:(\w+)=(\S+) )?gpucast serve ?(.*?)( &)?$", text):
            return self._start_the_service(server[3], {server[1]: server[2]} if server[1] else {})
        if words[:2] == ["gpucast", "ui"]:
            return self._start_the_ui(words)
        if words[0] == "export":
            return self._export(text)
        if words[0] == "curl":
            return self._curl(text)
        if words[0] == "gpucast" and not (_SHELL_SYNTAX.search(text) or _USES_THE_DRIVER.search(text)):
            run = self._cli(*words[1:])
            return run.status, run.out + run.err
        assert re.match(r"(\w+=\S+ )?(gpucast|python|cat|echo) ", text), f"No table here has {text}"
        return self._in_a_process(["bash", "-o", "pipefail", "-c", text])

    def _in_a_process(self, command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        return done.returncode, done.stdout + done.stderr

    def _export(self, text):
        status, output = self._in_a_process(["bash", "-c", f"{text} && env -0"])
        variables = dict(line.split("=", 1) for line in output.split("\0") if line)
        for name in re.findall(r"(\w+)=", text):
            self._monkeypatch.setenv(name, variables[name])
        return status, ""

    def _curl(self, text):
        status, output = self._in_a_process(["bash", "-c", f"{text} --silent --show-error --fail-with-body"])
        assert status or json.loads(output)
        return status, output

    def _start_the_service(self, flags, variables):
        if self._server:
            self._server.stop()
        self._server = self._serve(*shlex.split(flags), "--port", 0, env=variables)
        return 0, self._server.log_file.read_text()

    def _start_the_ui(self, words):
        log = Path("ui.log")
        with log.open("w") as file, subprocess.Popen([*words, "--port", "0"], stderr=file) as ui:
            try:
                self._until(lambda: "The MLflow UI is at" in log.read_text() or ui.poll() is not None)
            finally:
                ui.terminate()
        return ui.returncode, log.read_text()

    def measure_the_listed_shapes(self):
        """This is the page's other way to the same bundle."""
        users_files.fill_in_runtimes("shapes.csv")
        shutil.rmtree("my-gpu")

    def start_a_mirror(self):
        """Of one small file, which stands for the public sources."""
        name, content = "pipeweave/dataset/gemm_fp8_train.csv", users_files.pipeweave_csv().encode()
        (path := Path("mirror", name)).parent.mkdir(parents=True)
        path.write_bytes(content)
        digests = {name: hashlib.sha256(content).hexdigest()}
        self._monkeypatch.setattr("gpucast_data.importers.fetch.registry", lambda sources: digests)
        handler = partial(SimpleHTTPRequestHandler, directory="mirror")
        mirror = self._cleanups.enter_context(HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=mirror.serve_forever, args=(0.01,)).start()
        self._cleanups.callback(mirror.shutdown)
        self._mirror = mirror

    def thin_the_shipped_scores(self):
        """To those of one op, as the plots of all take most of the time to register or report on a bundle."""
        shipped, folder = load_bundle(SHIPPED), Path("thinned").absolute()
        kept = {
            name: [it for it in shipped.scores[name] if it["op"] == "conv"]
            for name in ("groups", "histograms")
        }
        save_bundle(replace(shipped, scores=shipped.scores | kept), folder)
        for module in ("bundle.storage", "loading"):
            self._monkeypatch.setattr(f"gpucast_models.{module}.SHIPPED", folder)

    def send_observations(self):
        sent = [{"query": query, "measured": {"runtime_ms": ms}} for query, ms in users_files.gemms(100)]
        receipts = create_app(load_predictor(None)).test_client().post("/v1/observations", json=sent).json
        assert all("id" in receipt for receipt in receipts)


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    """A folder with this environment's ``gpucast`` and ``python``."""
    folder = tmp_path_factory.mktemp("tools")
    for name, flags in (("python", ""), ("gpucast", "-m gpucast")):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {flags} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def stand_in_driver(program, tmp_path, monkeypatch):
    library, source = tmp_path / "libnvidia-ml.so.1", ROOT / "tests/collector/nvml_stand_in.c"
    subprocess.run(
        [program("gcc"), "-shared", "-fPIC", "-pthread", "-DNEW_DRIVER", "-o", library, source], check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("NVML_STAND_IN", str(tmp_path / "nvml-state"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def reader(cli, serve, until, tools, tmp_path, monkeypatch):
    for name in [name for name in os.environ if re.match("MLFLOW_|GPUCAST_(?!TEST)", name)]:
        monkeypatch.delenv(name)
    offline = {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}
    for name, value in (offline | {"GPUCAST_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # For research/, which is not installed.
    monkeypatch.chdir(tmp_path)
    with ExitStack() as cleanups:
        yield Reader(cli, serve, until, monkeypatch, cleanups)


def _marked(page):
    is_slow = any(_SLOW.search(example.text) for example in examples_on(page))
    return pytest.param(page, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("page", [_marked(page) for page in PAGES if any(examples_on(page))])
def test_a_pages_examples_run_in_order(reader, request, page):
    examples = list(examples_on(page))
    if any(_USES_THE_DRIVER.search(example.text) for example in examples):
        request.getfixturevalue("stand_in_driver")
    for example in examples:
        reader.run(example)


def test_each_exception_is_for_an_example_that_exists():
    texts = [example.text for page in PAGES for example in examples_on(page)]
    patterns = [*OTHER_PROGRAMS, *REFUSALS, *REPLACEMENTS, *PREPARATIONS]
    assert [pattern for pattern in patterns if not any(re.match(pattern, text) for text in texts)] == []
