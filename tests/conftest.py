import os

import pytest
from hypothesis import settings

import nbdist
from nbdist.devices.discovery import discover
from nbdist.pool.named import registry
from tests.kernel import Kernel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        needed = marker.kwargs.get("count", 1)
        if (found := len(discover().gpus)) < needed:
            pytest.skip(f"needs {needed} NVIDIA GPU(s), and {found} are visible")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With NBDIST_NO_SKIPS=1, only a missing GPU excuses a test."""
    report = yield
    if report.skipped and os.environ.get("NBDIST_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, which is not allowed: {report.longrepr}",
        )
    return report


@pytest.fixture(scope="session", autouse=True)
def own_named_pools(tmp_path_factory):
    """No test sees the developer's named pools, and none leaves one running."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
        for entry in registry.entries():
            registry.stop(entry)


@pytest.fixture(scope="session")
def pool():
    """Two CPU ranks, shared by tests that leave them usable."""
    with nbdist.DevicePool(cpus=2) as pool:
        yield pool


@pytest.fixture(scope="session")
def pool3():
    with nbdist.DevicePool(cpus=3) as pool:
        yield pool


@pytest.fixture
def new_kernel(tmp_path):
    """Makes kernels with nbdist loaded and no pool."""
    kernels = []

    def make(**env):
        kernels.append(Kernel(tmp_path, env))
        return kernels[-1]

    yield make
    for kernel in kernels:
        kernel.close()


@pytest.fixture(scope="module")
def kernel(request, tmp_path_factory):
    """One kernel a module, with torch imported and a pool of its RANKS (or 2) CPU ranks."""
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    try:
        kernel.run(f"%nbdist start --cpus {getattr(request.module, 'RANKS', 2)}")
        kernel.run("import nbdist, torch, torch.distributed as dist\npool = nbdist.current_pool()")
        yield kernel
    finally:
        kernel.close()
