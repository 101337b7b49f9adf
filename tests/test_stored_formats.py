"""What users stored with a release still opens, and means the same.

Each folder in ``stored`` was written by the release that brought its formats, and is never written again. Its
bundle is cut down, and its readings are made up. Job profiles, traces and the observation store have samples
beside their own tests.
"""

import json
import shutil
from pathlib import Path

import pytest

from gpucast_data.io.flattening import flattened
from gpucast_data.stores.compiler_labels import read_labels

STORED = Path(__file__).with_name("stored")
CASES = [
    pytest.param(path.parent, case, id=f"{path.parent.name}: {case['command']}")
    for path in sorted(STORED.glob("*/cases.json"))
    for case in json.loads(path.read_text())
]


@pytest.mark.parametrize(("folder", "case"), CASES)
def test_a_command_still_gives_its_answer(cli, folder, case, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    run = cli(*case["command"].split(), "--json")
    assert not run.status, run.err
    answer = json.loads(run.out)
    for step in case["within"]:
        answer = answer[step]
    found = dict(flattened(answer))
    for name, given in case["gives"].items():
        if name == "power_w" and found.get("basis_power", "calibrated") != "calibrated":
            continue  # It came from the first release's power forests, which are no longer read.
        if f"{name}_low" in found:  # Formulas may improve, so an estimate need only stay near what it was.
            assert found[f"{name}_low"] <= given <= found[f"{name}_high"], name
        elif not name.endswith("_high"):
            assert found[name] == (given if isinstance(given, str) else pytest.approx(given, rel=1e-3)), name


def test_compiler_labels_open():
    [label] = read_labels(STORED / "1/compiled-labels.jsonl")
    assert (label.compiler, label.family, label.seed) == ("iree", "matmul", 0)
    assert label.kernels[0].registers > 0
