"""The step guard on real ranks, with a stand-in for the GPU. tests/gpu has the real thing."""

import pytest

TRAINING = """%%prun
import copy, os
os.environ["NBDIST_GUARD_STEPS"] = "undo"
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.NAdam(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
def tensors():
    held = [value for entry in optimizer.state.values() for value in entry.values()]
    return [*model.state_dict().values(), *average.parameters(), *held]
gpu.tensors = tensors
def everything():
    return [t.tolist() for t in tensors()], optimizer.param_groups[0]["lr"], scheduler.last_epoch
def backward(healthy):
    optimizer.zero_grad()
    model(torch.arange(12.0).view(3, 4) ** (rank + 1)).sin().sum().backward()
    for parameter in model.parameters(): gpu.all_reduce(parameter.grad)
    if healthy: gpu.drain()
def step(healthy=False, closure=False):
    if closure: optimizer.step(closure=lambda: backward(healthy))
    else: backward(healthy); optimizer.step()
    scheduler.step()
    for mean, parameter in zip(average.parameters(), model.parameters()): mean.lerp_(parameter.detach(), 0.5)
def without_statistics(state):  # The forward pass before the stuck collective is sound, and stays.
    return state[0][:4] + state[0][7:], *state[1:]
step(True); step(True)
before = without_statistics(everything())
sound = lambda: without_statistics(everything()) == before
"""


@pytest.fixture(scope="module")
def gpu(kernel):
    kernel.run(f"import sys\nsys.path.append({__file__.rpartition('/tests/')[0]!r})")
    kernel.run("%%prun\nfrom tests.engine import fake_gpu\ngpu = fake_gpu.install()")


@pytest.fixture
def training(kernel, gpu):
    kernel.run(TRAINING)
    return kernel


def fail(kernel, code):
    return kernel.run(f"%%prun\nif rank: 1 / 0\n{code}", "RankError").text


def test_only_an_optimizers_first_step_waits(training):
    code = "gpu.waits = 0\nstep(True); step(True, closure=True)\ngpu.waits"
    assert training.ranks(code) == [0, 0]


@pytest.mark.parametrize("closure", [False, True])
def test_queued_steps_are_undone_before_the_cell_goes_on(training, closure):
    text = fail(
        training,
        f"try:\n    for _ in range(3): step(closure={closure})\n    gpu.drain()\n"
        "finally: print('sound:', sound())",
    )
    assert "sound: True" in text and "3 optimizer steps that were queued" in text
    assert training.ranks("sound()") == [True, True]
    first, second = training.ranks("step(True)\nsound(), without_statistics(everything())")
    assert first == second and not first[0]


def test_a_rank_that_has_failed_too_is_restored_with_no_abort_before_the_repair(training):
    assert "1 optimizer step that was" in fail(training, "step()\n1 / 0")
    assert training.ranks("sound()") == [True, True]


def test_steps_that_every_rank_queued_stay(training):
    assert "undone" not in training.run("%%prun\nstep(True)\n1 / 0", "RankError").text
    assert training.ranks("scheduler.last_epoch") == [3, 3]


def test_waiting_and_no_guard(training):
    training.run("%%prun\nos.environ['NBDIST_GUARD_STEPS'] = 'wait'")
    assert "undone" not in fail(training, "step(closure=True)")
    assert training.ranks("sound()") == [True, True]
    training.run("%%prun\nos.environ['NBDIST_GUARD_STEPS'] = '0'")
    fail(training, "step()\ngpu.drain()")
    assert training.ranks("sound()") == [False, True]


def test_an_optimizer_that_does_not_update_in_place_goes_on_waiting(training):
    code = """
class Rebinding(torch.optim.Optimizer):
    def step(self):
        for p in self.param_groups[0]["params"]: p.data = p.data - 1
other, gpu.waits = Rebinding(average.parameters(), {}), 0
for _ in range(3): other.step()
gpu.waits"""
    assert training.ranks(code) == [3, 3]


def test_a_compiled_step_is_not_broken_up_and_is_undone(training):
    training.run("""%%prun
class Plain(torch.optim.Optimizer):
    def step(self):
        for p in self.param_groups[0]["params"]: p.data.sub_(p.grad)
compiled = torch.compile(Plain(model.parameters(), {}).step, backend="eager", fullgraph=True)
backward(True); compiled()
before = without_statistics(everything())""")
    assert "an update that was queued" in fail(
        training, "backward(False); gpu.mark(); compiled(); gpu.drain()"
    )
    assert training.ranks("sound()") == [True, True]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("guard.free_host_bytes = lambda: 0", "", "the host has no room"),
        ("verdict.extent = lambda *_: verdict.Extent.TRAINED", "", "such as a moving average"),
        ("gpu.answers.clear(); backup._Errands.run.__kwdefaults__['seconds'] = 0.3", "", "did not answer"),
        ("", "model.double()", "was converted"),
    ],
)  # fmt: skip
def test_what_cannot_be_kept_is_told(training, before, after, words):
    training.run("""%%prun
from nbdist.engine.training import backup, guard, verdict
usual = verdict.extent, guard.free_host_bytes, dict(backup._Errands.run.__kwdefaults__)""")
    text = fail(training, f"{before}\nstep()\n{after}\ngpu.drain()")
    training.run(
        "%%prun\nverdict.extent, guard.free_host_bytes, backup._Errands.run.__kwdefaults__ = usual\ngpu.answers.set()"
    )
    assert "on rank 0 may be damaged" in text and words in text and "sound" not in text
    assert training.ranks("nbdist.all_reduce(1)") == [2, 2]
