import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def plots(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum(kind.startswith("image/") for output in outputs for kind in output.get("data", {}))


@each_notebook
def test_it_is_stored_small_with_its_plots_and_no_paths(path):
    assert plots(nbformat.read(path, 4)) > 0
    assert path.stat().st_size < 100_000
    assert not re.search(r"""[\s"'=]/(tmp|home|root|Users|work|usr)/""", path.read_text())


@each_notebook
def test_it_runs_and_draws_as_much_as_is_stored(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    ran = NotebookClient(nbformat.read(path, 4), timeout=280, resources={"metadata": {"path": tmp_path}}).execute()
    assert plots(ran) == plots(nbformat.read(path, 4))
