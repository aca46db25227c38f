import pytest

from tests.snapshots.cells import Training


@pytest.fixture(scope="module")
def shared_training(kernel):
    return Training(kernel)


@pytest.fixture
def training(shared_training):
    shared_training.clear()
    return shared_training
