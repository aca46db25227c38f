"""After a failure at any point of a step, DDP and FSDP give the gradients of an undisturbed one."""

import pytest

SETUP = """
import contextlib
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
class Trap(torch.nn.Module):
    place = None
    def forward(self, x):
        if self.place == "forward": 1 / 0
        if self.place == "backward": x.register_hook(lambda _: 1 / 0)
        return x
def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 4), Trap(), torch.nn.Linear(4, 2))
def static(net):
    model = DDP(net, static_graph=True)
    model.register_comm_hook(None, lambda _, bucket: allreduce_hook(None, bucket).then(lambda f: f.value() * 3))
    return model
def fsdp1(net, **options):
    return FullyShardedDataParallel(net, device_id=device, auto_wrap_policy=ModuleWrapPolicy({torch.nn.Linear}), **options)
def fsdp2(net):
    from torch.distributed.fsdp import fully_shard
    for part in (net[0], net): fully_shard(part, mesh=mesh)
    return net
def forward(model):
    model.zero_grad()
    return model(torch.ones(1, 2) + rank).square().sum()
def gradients(model):
    return [getattr(p.grad, "to_local", lambda: p.grad)().tolist() for p in model.parameters() if p.numel()]
def step(model, place=None):
    Trap.place = place
    loss = forward(model)
    if place == "between": 1 / 0
    loss.backward()
    return gradients(model)
"""
WRAPPERS = {
    "static DDP": "static(network())",
    "FSDP1": "fsdp1(network())",
    "FSDP1, original parameters": "fsdp1(network(), use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)",
    "FSDP1, mixed precision": "fsdp1(network(), mixed_precision=MixedPrecision(torch.bfloat16))",
    "FSDP2": "fsdp2(network())",
    "DDP": "DDP(network())",
}


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    kernel.run("%%prun\nmesh = init_device_mesh('cpu', (world_size,))")
    return kernel


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_step_after_a_failure_is_right(kernel, wrapper):
    expected = kernel.ranks(f"model = {WRAPPERS[wrapper]}\nstep({WRAPPERS[wrapper]})")
    for place in (
        "rank and 'between'",
        "'backward'",
        "'between'",
        "'forward'",
        "rank and 'backward'",
    ):
        kernel.run(f"%%prun\nstep(model, {place})", "RankError")
        assert kernel.ranks("step(model)") == kernel.ranks("step(model)") == expected, place


@pytest.mark.parametrize("wrapper", ["DDP", "static DDP", "FSDP2"])
def test_an_error_elsewhere_leaves_a_forward_pass_ready_for_its_backward(kernel, wrapper):
    expected = kernel.ranks(f"model = {WRAPPERS[wrapper]}\nstep(model)")
    kernel.run("%%prun\nloss = forward(model)\ntorch.nn.MSELoss()(loss, None)", "RankError")
    assert kernel.ranks("loss.backward()\ngradients(model)") == expected


def test_a_forward_pass_from_before_a_repair_is_refused(kernel):
    kernel.run("%%prun\nmodel = DDP(network())\nloss = forward(model)")
    kernel.run("%%prun --ranks 0\ndist.barrier()", "DeadlockError")
    assert "inplace operation" in kernel.run("%%prun\nloss.backward()", "RankError").traceback


def test_a_model_that_cannot_be_reset_is_named_and_the_pool_lives_on(kernel):
    kernel.run("%%prun\nodd = DDP(network())\nodd._update_process_group = None")
    cell = kernel.run("%%prun --ranks 0\ndist.barrier()", "DeadlockError")
    assert cell.text.count("DistributedDataParallel could not be cleared") == 1
    assert kernel.ranks("del odd.reducer, odd\nnbdist.all_reduce(1)") == [2, 2]


def test_compiled_replicas_are_compared(kernel):
    kernel.run("%%prun\ncompiled = torch.compile(DDP(network()), backend='eager')")
    cell = kernel.run("%%prun\nnext(compiled.parameters()).data += rank\n1 / 0", "RankError")
    assert "the replicas of `compiled` now differ" in cell.text
    assert "differ" not in kernel.run("%%prun\nnbdist.resync(compiled)\n1 / 0", "RankError").text


def test_the_stop_button_frees_a_rank_that_waits_in_the_store(kernel):
    wait = "dist.distributed_c10d._get_default_store().get('never set')"
    cell = kernel.run(f"%%prun --timeout 0.2\nkept = rank\nif rank: {wait}", "KeyboardInterrupt")
    assert "has not stopped" not in cell.traceback
    assert kernel.ranks("dist.barrier()\nkept") == [0, 1]


ACCUMULATE = """
def micro_batch(model, last):
    model.set_requires_gradient_sync(last)
    model(torch.ones(1, 2) + rank + 2 * last).square().sum().backward()
    return last and gradients(model)
Trap.place = None
model, other = fsdp2(network()), fsdp2(network())
"""


@pytest.mark.parametrize(
    ("failure", "error", "kept"),
    [
        ("if rank: dist.barrier()", "DeadlockError", True),
        ("step(other, 'backward')", "RankError", True),
        ("Trap.place = 'forward'\nmicro_batch(model, False)", "RankError", False),
        ("Trap.place = rank and 'backward'\nmicro_batch(model, True)", "RankError", False),
        # Rank 0 never enters the pass, and must not keep what rank 1 loses.
        ("1 / rank\nmicro_batch(model, False)", "RankError", False),
    ],
)
def test_accumulated_fsdp2_gradients_are_kept_or_else_dropped_and_told(
    kernel, failure, error, kept
):
    first = "micro_batch(other, False)\n" if kept else ""
    expected = kernel.ranks(f"{ACCUMULATE}{first}micro_batch(other, True)")
    kernel.run("%%prun\nmicro_batch(model, False)")
    cell = kernel.run(f"%%prun\n{failure}", error)
    assert ("that `model` had accumulated were dropped" not in cell.text) == kept
    assert (
        kernel.ranks("Trap.place = None\nmodel.zero_grad()\nmicro_batch(model, True)") == expected
    )
