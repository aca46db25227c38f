"""A step that was cut short leaves nothing behind that spoils the next."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch

import nbdist

STAGES = ["backward", "unscale", "inside the step", "step"]


def build(_, fused):
    import __main__

    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.1, fused=fused)
    __main__.run = SimpleNamespace(w=weight, opt=optimizer, scaler=torch.amp.GradScaler("cpu"))


def step(_, start=0, cut=None, to_none=True):
    from __main__ import run

    def fail(*_):
        hook.remove()
        raise ValueError

    if cut == "inside the step":
        hook = run.opt.register_step_pre_hook(fail)
    if start == 0:
        run.opt.zero_grad(set_to_none=to_none)
    stages = {
        "backward": lambda: run.scaler.scale(run.w.sum()).backward(),
        "unscale": lambda: cut == "inside the step" or run.scaler.unscale_(run.opt),
        "step": lambda: run.scaler.step(run.opt),
    }
    for name, stage in list(stages.items())[start:]:
        stage()
        if name == cut:
            raise ValueError
    run.scaler.update()
    return round(run.w.item(), 5)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("cut", STAGES)
@pytest.mark.parametrize("then", ["finish", "again", "again, in place"])
def test_a_scaled_step_can_be_finished_or_started_again(pool, fused, cut, then):
    pool.run(build, fused)
    with pytest.raises(nbdist.RankError, match="ValueError"):
        pool.run(step, cut=cut)
    if then == "finish":
        rest = {"backward": 1, "step": 3}.get(cut, 2)
        expected, found = 0.9, pool.run(step, start=rest)
    else:
        expected, found = 0.8 if cut == "step" else 0.9, pool.run(step, to_none=then == "again")
    assert found == [expected] * 2
    assert pool.run(step) == [round(expected - 0.1, 5)] * 2


def test_a_loader_with_persistent_workers_that_was_stopped_as_an_epoch_began(pool):
    def read(_, stop=False):
        import __main__

        if not hasattr(__main__, "lasting"):
            __main__.lasting = torch.utils.data.DataLoader(
                range(3), num_workers=1, persistent_workers=True
            )
        if stop:  # The workers have been told of the new epoch, and their answer is not yet read.
            iterator = __main__.lasting._iterator
            iterator._get_data = lambda: (
                vars(iterator).pop("_get_data") and os.kill(os.getpid(), signal.SIGINT)
            )
        return [int(item) for item in __main__.lasting]

    pool.run(read)
    with pytest.raises(nbdist.RankError, match="KeyboardInterrupt"):
        pool.run(read, stop=True)
    assert pool.run(read) == [[0, 1, 2]] * 2
