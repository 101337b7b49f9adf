import re
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def plots_in(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs_of(notebook))


def test_there_are_notebooks():
    assert len(NOTEBOOKS) >= 4


@each_notebook
def test_it_is_stored_small_with_its_plots_and_no_path(path):
    notebook = nbformat.read(path, 4)
    assert path.stat().st_size < 300_000
    assert plots_in(notebook)
    for output in outputs_of(notebook):
        output.get("data", {}).pop("image/png", None)
    assert not re.search(r"[\s\"'(]/(tmp|home|root|work|Users|var)/", nbformat.writes(notebook))


@pytest.mark.slow
@each_notebook
def test_it_runs_without_a_warning_and_leaves_no_file(path, tmp_path, monkeypatch):
    from nbclient import NotebookClient

    monkeypatch.setenv("GPUCAST_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    folder = tmp_path / "notebooks"
    folder.mkdir()
    (tmp_path / "examples").symlink_to(path.parents[1] / "examples")
    notebook = nbformat.read(path, 4)
    stored_plots = plots_in(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    assert plots_in(notebook) == stored_plots
    assert not [
        one.text for one in outputs_of(notebook) if "Warning" in one.get("text", "") and one.name == "stderr"
    ]
    assert not list(folder.iterdir())
