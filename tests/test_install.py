"""The base install does the main job outside the checkout, from a wheel and from a git URL."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import gpucast
from tests.manual.pages import examples_on

ROOT = Path(__file__).parent.parent
GEMM = {"op": "gemm", "gpu": "h100-sxm", "m": 4096, "n": 14336, "k": 4096}
OVER_HTTP_AND_IN_BULK = """
import importlib.util, json, sys
import gpucast, gpucast_service.server, pandas
from gpucast_models.loading import load_predictor
from gpucast_service.app import create_app
query = json.loads(sys.argv[1])
assert gpucast.__file__.startswith(sys.prefix) and not importlib.util.find_spec("xgboost")
assert len(gpucast.predict_many(pandas.DataFrame([query]))) == 1
print(create_app(load_predictor(None)).test_client().post("/v1/predict", json=query).text)
"""


def run(*command, cwd=ROOT, stdin=None):
    done = subprocess.run(command, cwd=cwd, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a clone of it would be: without what git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


def wheel(source, folder):
    run(sys.executable, "-m", "build", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def git_url(source, folder):
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    repository = shutil.copytree(source, folder / "repository")
    for step in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run("git", *settings, *step, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_base_install_predicts(source, package, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/gpucast"
    pins = ("--constraint", source / "constraints.txt")
    run(python, "-m", "pip", "install", "--no-compile", *pins, package(source, tmp_path), cwd=tmp_path)

    query = json.dumps(GEMM)
    from_cli = run(command, "predict", "--input", "-", "--json", cwd=tmp_path, stdin=query)
    over_http = run(python, "-c", OVER_HTTP_AND_IN_BULK, query, cwd=tmp_path)
    assert json.loads(from_cli) == json.loads(over_http) == gpucast.predict(GEMM)
    shutil.copytree(source / "examples", tmp_path / "examples")
    for example in examples_on("README.md"):
        if example.shown_output and "torch" not in example.text:
            assert run(command, *shlex.split(example.text)[1:], cwd=tmp_path).startswith(example.shown_output)


def test_constraints_pin_every_dependency_without_addresses():
    text = (ROOT / "constraints.txt").read_text()
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    pinned = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    for wanted in (Requirement(line) for group in groups for line in group):
        assert pinned[canonicalize_name(wanted.name)] in wanted.specifier, "Run: make constraints"
    assert "://" not in text
