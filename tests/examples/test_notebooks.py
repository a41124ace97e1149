from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples/notebooks").glob("*.ipynb"))


def test_the_notebooks_are_kept_without_outputs():
    cells = [cell for file in NOTEBOOKS for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    assert cells
    assert not any(cell.outputs or cell.execution_count for cell in cells)


@pytest.mark.slow
def test_the_notebooks_run_and_the_three_ways_agree(tmp_path, monkeypatch):
    """Each notebook's last cell fails if the curves part or the validation loss does not fall."""
    from nbclient import NotebookClient

    monkeypatch.setenv("CONVERGENCE_STEPS", "6")
    monkeypatch.setenv("CONVERGENCE_FOLDER", str(tmp_path))
    for file in NOTEBOOKS:
        notebook = NotebookClient(nbformat.read(file, 4), resources={"metadata": {"path": file.parent}}).execute()
        *_, figure, verdict = notebook.cells
        assert "image/png" in figure.outputs[-1].data
        assert "".join(output.text for output in verdict.outputs).count("at step 6") == 3
