"""The notebooks are committed with their outputs, and `pytest -m notebooks` runs them."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def assert_ran_cleanly(notebook):
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output["output_type"] == "error" for output in outputs)
    return outputs


@each_notebook
def test_it_is_stored_with_its_outputs(path):
    text = path.read_text(encoding="utf-8")
    assert not any(output.get("name") == "stderr" for output in assert_ran_cleanly(json.loads(text)))
    assert re.search(r'^\s*"assert ', text, re.MULTILINE)


@pytest.mark.notebooks
@pytest.mark.timeout(900)
@each_notebook
def test_it_runs(path, request, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    if "SmolLM2-135M-Instruct" in path.read_text(encoding="utf-8"):
        request.getfixturevalue("smollm")
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # as a user runs it, without the suite's quick compiler
    nbclient.execute(notebook, cwd=str(tmp_path))
    assert "IProgress" not in str(assert_ran_cleanly(notebook))
