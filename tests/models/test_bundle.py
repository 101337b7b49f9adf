import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpucast
from gpucast_models.bundle.forest import Forest
from gpucast_models.bundle.storage import MANIFEST, SHIPPED, load_bundle, save_bundle

STORED = Path(__file__).parent / "stored"
SOFTMAX = {"op": "softmax", "gpu": "t4", "dtype": "fp32", "rows": 4096, "cols": 1024}


@pytest.fixture
def small(tmp_path):
    shipped = load_bundle(SHIPPED)
    save_bundle(
        replace(shipped, families={"softmax-fp32": shipped.families["softmax-fp32"]}), tmp_path / "small"
    )
    return tmp_path / "small"


def test_the_shipped_bundle_is_small_plain_and_scored():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 25_000_000
    assert {path.suffix for path in SHIPPED.iterdir()} == {".json", ".npz"}
    manifest = json.loads((SHIPPED / MANIFEST).read_text())
    assert manifest["provenance"]["settings"]["sample"] == 1
    assert manifest["provenance"]["carried_over"] == []
    assert {"aiconfigurator", "neusight", "pipeweave"} <= set(manifest["provenance"]["data_digests"])
    assert "gemm_bf16_unseen_shapes_mean" in manifest["held_out_scores"]


def test_saving_keeps_answers_and_a_version_names_the_content(small, tmp_path):
    model = gpucast.load_model(small)
    assert model.predict(SOFTMAX) == gpucast.predict(SOFTMAX) | {"model_version": model.version}
    assert model.version != gpucast.load_model().version
    assert save_bundle(load_bundle(small), tmp_path / "again").version == model.version


def test_a_kernel_that_the_bundle_lacks_is_an_error(small):
    with pytest.raises(gpucast.InputError, match="no model of gemm"):
        gpucast.load_model(small).predict({"op": "gemm", "gpu": "h100", "m": 1, "n": 1, "k": 1})


@pytest.mark.parametrize(
    "name", [MANIFEST, "softmax-fp32.npz", "softmax-fp32.json", "part-power.json", "scores.json"]
)
def test_a_cut_file_is_noticed_on_loading(small, name):
    (small / name).write_bytes((small / name).read_bytes()[:-20])
    with pytest.raises(gpucast.InputError, match="damaged"):
        gpucast.load_model(small)


def test_a_newer_format_asks_for_an_upgrade(small):
    manifest = json.loads((small / MANIFEST).read_text())
    (small / MANIFEST).write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(gpucast.GpucastError, match="Upgrade gpucast"):
        gpucast.load_model(small)


def test_a_loaded_model_outlives_its_folder(small):
    model = gpucast.load_model(small)
    shutil.rmtree(small)
    assert model.predict(SOFTMAX)["runtime_ms"] == gpucast.predict(SOFTMAX)["runtime_ms"]
    with pytest.raises(gpucast.InputError, match="not a bundle"):
        gpucast.load_model(small)


def test_saving_replaces_a_bundle_but_nothing_else(small):
    bundle = load_bundle(small)
    save_bundle(bundle, small)
    (small / "notes.txt").write_text("mine")
    with pytest.raises(gpucast.InputError, match="something other than a bundle"):
        save_bundle(bundle, small)
    assert (small / "notes.txt").read_text() == "mine"


def test_trees_that_would_read_out_of_bounds_are_refused(small):
    arrays = load_bundle(small).families["softmax-fp32"].forests["shared"].to_arrays()
    with pytest.raises(ValueError, match="not listed"):
        Forest.from_arrays(arrays | {"features": np.array(["cols"])})
    with pytest.raises(ValueError, match="complete binary"):
        Forest.from_arrays(arrays | {"leaves": arrays["leaves"][:, :, :-1]})


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_a_released_format_still_answers_within_its_intervals(stored):
    """Each folder holds a cut-down bundle as its release wrote it. Never write these again."""
    model = gpucast.load_model(stored / "bundle")
    for case in json.loads((stored / "answers.json").read_text()):
        answer = model.predict(case["query"])
        if "power_limit_w" not in case["query"]:
            assert answer["runtime_ms"]["low"] <= case["runtime_ms"]["high"], case["query"]
            assert answer["runtime_ms"]["high"] >= case["runtime_ms"]["low"], case["query"]
        # Its power forests give way to the shipped model of power, and so does the effect of a cap.
        assert answer["power_w"]["value"] == pytest.approx(
            gpucast.predict(case["query"])["power_w"]["value"], rel=0.3
        )
        notices = [notice for notice in answer["notices"] if notice["code"] == "part_replaced"]
        assert len(notices) == (answer["op"] in ("collective", "gemm"))


def test_a_bundle_for_later_formulas_asks_for_an_upgrade(small):
    manifest = json.loads((small / MANIFEST).read_text())
    (small / MANIFEST).write_text(json.dumps(manifest | {"methods": {"softmax": 2}}))
    with pytest.raises(gpucast.GpucastError, match="Upgrade gpucast"):
        gpucast.load_model(small)
