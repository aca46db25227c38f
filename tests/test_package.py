"""The public surface, and installing outside the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import nbdist

ROOT = Path(__file__).parents[1]
PUBLIC = """
DeadlockError DevicePool Job ModelWithHooks NbdistError Parallel ParallelExecutor PerRank
RankDiedError RankError all_gather all_reduce assert_only_global_rank_zero
assert_only_local_rank_zero attach barrier barrier_on_entry broadcast current_pool get_array_module
get_device get_local_rank get_rank get_world_size global_rank_zero_only local_rank_zero_only log
log_on_entry log_runtime new_thread pause_point resync rollback snapshot
string_list_all_gather
"""


def test_the_public_names():
    assert sorted(nbdist.__all__) == PUBLIC.split()
    assert all(getattr(nbdist, name).__doc__ for name in nbdist.__all__)


def test_a_type_checker_knows_the_lazy_names():
    stub = ast.parse((ROOT / "nbdist" / "__init__.pyi").read_text())
    assert sorted(alias.asname for line in stub.body for alias in line.names) == PUBLIC.split()


@pytest.mark.integration
def test_a_type_checker_sees_the_real_signatures():
    program = "import nbdist\nreveal_type(nbdist.get_rank())\nnbdist.DevicePool(gpu=1)"
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent"]
    said = subprocess.run([*command, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert re.search(r'Revealed type is "(builtins\.)?int"', said.stdout)
    assert 'Unexpected keyword argument "gpu"' in said.stdout


@pytest.mark.integration
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_runs_the_quickstart(source, tmp_path):
    def run(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    requirement = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    run(sys.executable, "-m", "venv", "env")
    python = tmp_path / "env" / "bin" / "python"
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    packages = [torch, requirement, "nbclient", "scikit-learn"]
    run(python, "-m", "pip", "install", "--no-compile", *packages)
    shutil.copy(ROOT / "notebooks" / "quickstart.ipynb", tmp_path)
    shutil.copy(ROOT / "tests" / "notebooks.py", tmp_path)
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    assert "accuracy in the notebook: 9" in run(python, "notebooks.py", "quickstart.ipynb", env=env)
    assert list((tmp_path / "env").glob("lib/*/site-packages/nbdist/py.typed"))
