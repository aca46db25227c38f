"""MONAI's caching datasets, whose transforms keep state in threads and in loader workers."""

import pytest

DEFINITIONS = """
import tempfile
import monai.data as md
from monai.transforms import Compose, Randomizable, Transform

class Scale(Transform):
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor

class AddCalls(Randomizable, Transform):  # Being Randomizable, it runs after the cache.
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x + self.calls / 100

def two_passes(kind, workers, persistent):
    items = [torch.tensor([float(i)]) for i in range(6)]
    transform = Compose([Scale(10), AddCalls()])
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "CacheDataset": dict(progress=False),
            "SmartCacheDataset": dict(cache_num=4, replace_rate=0.5, progress=False),
            "PersistentDataset": dict(cache_dir=folder),
        }
        dataset = getattr(md, kind)(items, transform, **options[kind])
        loader = md.DataLoader(dataset, num_workers=workers, persistent_workers=persistent)
        smart = kind == "SmartCacheDataset"
        if smart:
            dataset.start()
        first = [batch.item() for batch in loader]
        if smart:
            dataset.update_cache()
        second = [batch.item() for batch in loader]
        if smart:
            dataset.shutdown()
    return first, second
"""


@pytest.fixture(scope="module")
def defined(notebook):
    pytest.importorskip("monai")
    notebook.run(DEFINITIONS)
    return notebook


@pytest.mark.parametrize("kind", ["CacheDataset", "SmartCacheDataset", "PersistentDataset"])
@pytest.mark.parametrize(
    ("workers", "persistent"), [(0, False), (1, False), (1, True), (2, False), (2, True)]
)
def test_ranks_get_what_one_process_gets(defined, kind, workers, persistent):
    call = f"two_passes({kind!r}, {workers}, {persistent})"
    first, second = alone = defined.eval(call)
    assert defined.ranks(call) == [alone, alone]
    # The transform's state lasts exactly as long as the process that runs it.
    assert first[0] % 10 == pytest.approx(0.01, abs=1e-4)
    assert (second[0] % 10 > 0.015) == (workers == 0 or persistent)
