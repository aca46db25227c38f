"""`fetch` on NCCL, with ranks that share one GPU."""

import pytest

from tests.gpu.sharing import sharing_a_gpu
from tests.names.fetching import SETUP, WRAPS, check_a_model_comes_home

pytestmark = pytest.mark.gpu


@pytest.fixture
def kernel(new_kernel, tmp_path):
    kernel = new_kernel(**sharing_a_gpu(tmp_path))
    kernel.run("%nbdist start --gpus 0,0 --backend nccl")
    kernel.run(f"import nbdist, torch\npool = nbdist.current_pool()\n{SETUP}")
    return kernel


def test_models_come_to_the_host_without_cuda_in_the_notebook(kernel):
    for wrap in WRAPS.values():
        check_a_model_comes_home(kernel, wrap)
    assert not kernel.eval("torch.cuda.is_initialized()")


def test_shards_are_gathered_a_tensor_at_a_time(kernel):
    make = "nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16))).to(device)"
    kernel.run(f"%%prun\nwide = fully_shard({make}, mesh=mesh())")
    before = kernel.ranks("torch.cuda.reset_peak_memory_stats()\ntorch.cuda.memory_allocated()")
    assert kernel.eval("pool.fetch('wide')[15].weight.shape[0]") == 2048
    peaks = kernel.ranks("torch.cuda.max_memory_allocated()")
    layer = 2048 * 2048 * 4
    assert max(peak - start for peak, start in zip(peaks, before, strict=True)) <= 4 * layer
