"""Trials stay on their own GPUs."""

import pytest

from tests.gpu.sharing import sharing_a_gpu
from tests.gpu.test_on_gpus import start

pytestmark = pytest.mark.gpu

TRIAL = """
import tempfile
def opened():
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
def fit(target):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).cuda())
    torch.nn.init.zeros_(model.module.weight)
    (model(torch.ones(1, device="cuda")) - target).square().sum().backward()
    dist.all_reduce(on_host := torch.ones(1))
    return model.module.weight.grad.item(), on_host.item(), dist.get_backend(), opened()
def on_each_rank(trial):
    return [next(pool.options(ranks=r).map(trial, [10 * r])) for r in range(2)]
"""
DEVICES = {
    "accelerate": "[accelerate.Accelerator().prepare(torch.nn.Linear(1, 1)).weight.device]",
    "transformers": "[(a := transformers.TrainingArguments(tempfile.mkdtemp())).device] * a.n_gpu",
    "lightning": "[lightning.Fabric().setup(torch.nn.Linear(1, 1)).weight.device]",
    "ignite": "[ignite.distributed.auto_model(torch.nn.Linear(1, 1)).weight.device]",
}
TOGETHER = "nbdist.all_reduce(torch.ones(1, device=device)).item()"


@pytest.mark.gpu(count=2)
def test_two_items_stay_on_their_own_gpus(new_kernel):
    kernel = start(new_kernel, "--gpus 2")
    kernel.run(TRIAL)
    assert kernel.eval("on_each_rank(fit)") == [(0, 1, "nccl", [0]), (-20, 1, "nccl", [1])]
    assert kernel.ranks(TOGETHER) == [2, 2]


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("library", DEVICES)
def test_a_library_takes_only_the_items_gpu(new_kernel, library):
    pytest.importorskip(library)
    kernel = start(new_kernel, "--gpus 2")
    kernel.run(f"import {library}\n{TRIAL}")
    kernel.run(f"found = on_each_rank(lambda _: ([d.index for d in {DEVICES[library]}], opened()))")
    assert kernel.eval("found") == [([0], [0]), ([1], [1])]


def test_items_train_alone_on_nccl_and_outlive_a_lack_of_memory(new_kernel, tmp_path):
    kernel = start(new_kernel, "--gpus 0,0 --backend nccl", **sharing_a_gpu(tmp_path))
    kernel.run(TRIAL)
    assert kernel.eval("on_each_rank(fit)") == [(0, 1, "nccl", [0]), (-20, 1, "nccl", [0])]
    allocate = "lambda size: len(torch.empty(size, device='cuda'))"
    kernel.run(f"sizes = list(pool.map({allocate}, [1 << 45, 1], errors='return'))")
    assert kernel.eval("(type(sizes[0]).__name__, sizes[1])") == ("OutOfMemoryError", 1)
    assert kernel.ranks(TOGETHER) == [2, 2]


def test_logging_a_cuda_tensor_does_not_wait_for_the_gpu(new_kernel):
    kernel = start(new_kernel, "--gpus 1")
    code = """
loss = torch.ones((), device=device, dtype=torch.bfloat16)
nbdist.log(loss=loss); loss.add_(1); torch.cuda.synchronize()
torch.cuda._sleep(1 << 30)
nbdist.log(loss=loss)
loss.add_(1)
torch.cuda.current_stream().query()"""
    assert kernel.ranks(code) == [False]
    assert kernel.eval("[row['loss'] for row in pool.metrics]") == [1, 2]
