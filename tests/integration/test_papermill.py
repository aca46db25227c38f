import nbformat
import pytest


def test_a_notebook_runs_headless_with_a_parameter(tmp_path):
    papermill = pytest.importorskip("papermill")
    sources = [
        "lr = 1",
        "%load_ext nbdist\n%nbdist start --cpus 2 --name headless",
        "%%prun --background --out rates\nimport time\ntime.sleep(0.5)\nprint('lr is', lr)\nlr",
        "%nbdist watch",
        "%nbdist stop\nlist(rates)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.cells[0].metadata.tags = ["parameters"]
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "", "language": "python"}
    nbformat.write(notebook, tmp_path / "in.ipynb")
    done = papermill.execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", {"lr": 0.25})
    assert "lr is 0.25" in "".join(output.get("text", "") for output in done.cells[-2].outputs)
    assert done.cells[-1].outputs[-1].data["text/plain"] == "[0.25, 0.25]"
