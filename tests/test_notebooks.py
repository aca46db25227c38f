"""Every notebook runs, and asserts its own results."""

import re
from pathlib import Path

import pytest

from nbdist.devices.discovery import discover
from tests.notebooks import execute, text_of

FOLDER = Path(__file__).parents[1] / "notebooks"
NEEDS_LIBRARIES = {"finetune_fsdp", "sweep"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[pytest.mark.integration] * (path.stem in NEEDS_LIBRARIES))
        for path in sorted(FOLDER.glob("*.ipynb"))
    ],
)
@pytest.mark.slow
def test_notebook(name, tmp_path):
    path = FOLDER / f"{name}.ipynb"
    if 0 < len(discover().gpus) < 4:  # As the quickstart says to.
        source, path = path.read_text(), tmp_path / path.name
        path.write_text(source.replace("--gpus 4", "--gpus 0,0,0,0"))
    cells = [cell for cell in execute(path, tmp_path).cells if cell.cell_type == "code"]
    for cell in cells:
        failed = any(output.output_type == "error" for output in cell.outputs)
        assert failed == ("raises-exception" in cell.metadata.get("tags", [])), cell.source
    if name == "quickstart":
        on_ranks, local = re.findall(r"accuracy.*: ([\d.]+)%", "\n".join(map(text_of, cells)))
        assert float(on_ranks) == float(local) >= 95
