import contextlib
import copy
import io
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbdist
from nbdist import ParallelExecutor, PerRank
from nbdist.engine import tasks


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = {"main": nn.Linear(4, 1), "rare": nn.Linear(4, 1), "unused": nn.Linear(1, 1)}
    return nn.ModuleDict(layers).double()


@pytest.fixture
def step():
    def step(model, batch):
        x, y = batch
        out = model["main"](x)
        if (rare := x[:, 0] > 1).any():  # Only some ranks get a gradient for this layer.
            out = out + rare[:, None] * model["rare"](x)
        return {"loss": (out - y).square().mean(), "out": out.squeeze(), "n": len(x)}

    return step


@pytest.fixture
def sgd():
    return lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1)


def batch_of(size):
    return torch.randn(size, 4).double(), torch.randn(size, 1).double()


def test_uneven_splits_train_as_one_device_does(pool3, model, step, sgd):
    executor = ParallelExecutor(pool3, model, step, optimizer=sgd, loss_name="loss")
    optimizer = sgd(model.parameters())
    for size in (7, 2, 1, 12, 4, None):
        x, y = batch_of(size or 5)
        feed = [x, y] if size else PerRank([(x[:0], y[:0]), (x[:4], y[:4]), (x[4:], y[4:])])
        loss, out = executor.run(["loss", "out"], feed=feed)
        optimizer.zero_grad()
        expected = step(model, (x, y))
        expected["loss"].backward()
        optimizer.step()
        assert_close(loss, expected["loss"])
        if size != 2:  # There every share is squeezed to a scalar.
            assert_close(out, expected["out"])
    assert_close(executor.state_dict(), model.state_dict())
    assert executor.run(["n"], batch_of(4)) == [(2 * 2 + 1 + 1) / 4]
    assert executor.run([], pool3.scatter(batch_of(4))) == []


def test_a_sharing_executor_evaluates_the_live_weights(pool, sgd):
    def step(model, batch):
        out = model(batch["x"])
        modes = [[model.training, model[2].training, torch.is_grad_enabled()]]
        return {"loss": (out - 1).square().mean(), "out": out, "modes": torch.tensor(modes)}

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout().eval())
    feed = {"x": np.random.default_rng(0).random((8, 2), "f4")}
    trainer = ParallelExecutor(pool, model, step, optimizer=sgd, loss_name="loss")
    judge = ParallelExecutor(pool, step=step, share_vars_from=trainer)
    for _ in range(2):
        assert trainer.run(["modes"], feed)[0].tolist() == [[True, False, True]] * 2
        out, modes = judge.run(["out", "modes"], feed)
        assert not modes.any()
        model.load_state_dict(trainer.state_dict())
        assert_close(out, model.eval()(torch.from_numpy(feed["x"])))


def test_a_failed_step_changes_no_weights(pool, model, step, sgd):
    def picky(model, batch):
        assert batch[0].isfinite().all()
        return step(model, batch)

    executor = ParallelExecutor(pool, model, picky, optimizer=sgd, loss_name="loss")
    clean = ParallelExecutor(pool, model, step, optimizer=sgd, loss_name="loss")
    good = batch_of(4)
    bad = copy.deepcopy(good)
    bad[0][3] = torch.nan
    with pytest.raises(nbdist.RankError, match="rank 1 raised AssertionError"):
        executor.run(["loss"], bad)
    assert executor.run(["loss"], good) == clean.run(["loss"], good)
    assert_close(executor.state_dict(), clean.state_dict())


def test_the_weights_outlive_a_rank(pool3, model, step):
    executor = ParallelExecutor(pool3, model, step)
    with pytest.raises(nbdist.RankDiedError):
        pool3.options(ranks=[0]).run(lambda _: os._exit(1))
    with pytest.raises(nbdist.NbdistError, match=r"rank 0 died.*state_dict"):
        executor.run(["loss"], batch_of(3))
    assert_close(executor.state_dict(), model.state_dict())


def test_replicas_are_freed_with_the_executor(pool, model, step):
    executor = ParallelExecutor(pool, model, step)
    key = executor._key
    assert pool.run(lambda _: key in tasks.stash) == [True, True]
    del executor
    assert pool.run(lambda _: key in tasks.stash) == [False, False]


def test_bad_arguments_are_named(pool, pool3, model, step, sgd):
    owner = ParallelExecutor(pool, model, step)
    for error, text, options in [
        (TypeError, "share_vars_from is a ParallelExecutor", {"share_vars_from": model}),
        (ValueError, "not both", {"model": model, "share_vars_from": owner}),
        (ValueError, "another pool", {"pool": pool3, "share_vars_from": owner}),
        (ValueError, "every rank", {"pool": pool.options(ranks=[0]), "model": model}),
        (TypeError, "Module", {}),
        (ValueError, "lazy", {"model": nn.LazyLinear(1)}),
        (ValueError, "loss_name", {"model": model, "optimizer": sgd}),
        (TypeError, "function of the parameters", {"optimizer": sgd(model.parameters())}),
    ]:
        with pytest.raises(error, match=text):
            ParallelExecutor(**{"pool": pool, "step": step, **options})
    with pytest.raises(nbdist.RankError, match="no 'los'; it has 'loss', 'out', 'n'"):
        owner.run(["los"], batch_of(2))
    with pytest.raises(TypeError, match="list of names"):
        owner.run("loss", batch_of(2))
    with pytest.raises(ValueError, match="no samples"):
        owner.run(["loss"], batch_of(0))
    with pytest.raises(ValueError, match="batches for rank 0, but the pool has ranks 0"):
        owner.run(["loss"], PerRank([batch_of(2)]))
    with pytest.raises(nbdist.RankError, match="must be one number"):
        ParallelExecutor(pool, model, step, optimizer=sgd, loss_name="out").run([], batch_of(4))


def test_a_count_that_is_averaged_is_told_once(pool3, model, step, capsys):
    executor = ParallelExecutor(pool3, model, step)
    for told in (1, 0):
        executor.run(["loss", "n"], batch_of(6))
        assert capsys.readouterr().err.count("is an integer") == told


@pytest.mark.parametrize("width", [2, 1 << 20])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_an_iterator_that_feeds_may_reuse_its_buffer(pool3, make, width):
    def batches():
        buffer, names = make((1, width)), [""]
        for number in range(3):
            buffer[:], names[0] = number, str(number)
            yield {"x": buffer, "names": names}

    fed = [pool3.feed_parallel(batches()) for _ in range(2)]
    for feed in fed:
        found = pool3.run(lambda _, batch: (batch["x"].mean().item(), *batch["names"]), feed)
        assert found == [(0, "0"), (1, "1"), (2, "2")]


def test_a_snapshot_says_that_it_leaves_the_replicas_out(pool3, model, step):
    executor = ParallelExecutor(pool3, model, step)

    def take(_):
        other = torch.nn.Linear(1, 1)
        nbdist.snapshot()
        return other.in_features

    with contextlib.redirect_stderr(io.StringIO()) as said:
        pool3.run(take)
    pool3._control.drop_snapshots(None)
    assert "ParallelExecutor's replicas are left out" in said.getvalue() and executor.state_dict()


def test_a_loaders_fields_of_one_shape_are_weighted_by_their_samples(pool3, capsys):
    x, y = torch.randn(9, 4), torch.arange(36.0).view(9, 4)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 4)
    model = nn.Linear(4, 4)

    def step(model, batch):
        return {"loss": (model(batch[-2]) - batch[-1]).square().mean()}

    executor, whole = ParallelExecutor(pool3, model, step), step(model, (x, y))["loss"]
    assert_close(executor.run(["loss"], pool3.feed_parallel(loader))[0], whole)
    of_samples = torch.utils.data.DataLoader(x, 3, collate_fn=list)
    assert [batch.shape for batch in pool3.feed_parallel(of_samples)] == [(3, 4)] * 3
    assert not capsys.readouterr().err
    for batches in (list(loader), iter(loader)):
        with pytest.warns(UserWarning, match="make it a tuple"):
            pool3.feed_parallel(batches)
    for _ in range(2):
        executor.run(["loss"], pool3.feed_parallel((torch.ones(2), *batch) for batch in loader))
    assert capsys.readouterr().err.count("[2, 2, 2], but another has [4, 4, 1]") == 1
