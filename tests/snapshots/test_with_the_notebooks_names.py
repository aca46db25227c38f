"""Snapshots of what the notebook made, or has fetched."""

import pytest

from tests.names.fetching import quietly

BUILD = "net = nn.Linear(2, 1)\naverage = nn.Linear(2, 1)"
WRAP = """%%prun
net = DistributedDataParallel(net)
sgd = torch.optim.SGD(net.parameters(), lr=0.1)"""
STEP = """%%prun
net(torch.ones(2)).sum().backward(); sgd.step(); sgd.zero_grad()
average.load_state_dict(net.module.state_dict())"""
BIASES = "net.module.bias.item(), average.bias.item()"


@pytest.fixture
def trained(kernel, training):
    for cell in (BUILD, WRAP, STEP):
        kernel.run(cell)


@pytest.mark.parametrize("call", ["nbdist.{}()", "from nbdist import {0}\n{0}()"])
def test_what_the_notebook_did_before_a_call_comes_before_it(kernel, training, call):
    kernel.run("probe = nn.Linear(1, 1)")
    training.on_ranks("probe;")
    kernel.run("probe = nn.Linear(1, 1); bias = probe.bias.item()")
    training.on_ranks(call.format("snapshot"))
    kernel.run("probe = nn.Linear(1, 1)")
    training.on_ranks(call.format("rollback"))
    quietly(kernel, "%%prun\nassert probe.bias.item() == bias")


def test_what_the_notebook_did_before_a_magic_comes_before_it(kernel, training):
    kernel.run("probe = nn.Linear(1, 1); settings = {'lr': 1}; epoch = 1")
    training.on_ranks("probe, settings;")
    kernel.run("probe = nn.Linear(1, 1); bias = probe.bias.item(); settings['lr'] = 2")
    kernel.run("%nbdist snapshot all\n%nbdist snapshot plain --only settings,epoch")
    kernel.run("probe = nn.Linear(1, 1); settings['lr'] = 3; epoch = 3")
    kernel.run("%nbdist rollback all\n%nbdist rollback plain")
    quietly(kernel, "%%prun\nassert (probe.bias.item(), settings, epoch) == (bias, {'lr': 2}, 1)")


@pytest.mark.parametrize("line", ["%nbdist rollback", "%%prun\nnbdist.rollback()"])
def test_a_rollback_outdates_a_fetched_model(kernel, trained, line):
    for cell in ("%nbdist snapshot", STEP, "%nbdist fetch net"):
        kernel.run(cell)
    quietly(kernel, "net")
    kernel.run(line)
    assert "%nbdist fetch net" in kernel.run("net").stderr


def test_after_a_death_the_notebook_may_build_what_was_saved_again(kernel, training, trained):
    before = kernel.ranks(BIASES)
    training.kill(0)
    for cell in (BUILD, WRAP, "%nbdist rollback"):
        assert "kept the ranks' own" not in kernel.run(cell).text
    assert kernel.ranks(BIASES) == before
    quietly(kernel, STEP)
    kernel.run(BUILD)
    assert "--push net" in training.on_ranks("net;").text


def test_survivors_keep_what_no_snapshot_has(kernel, training, trained):
    training.kill(0)
    kernel.run("%%prun --ranks 1\naverage.bias.data += 1")
    kernel.run(BUILD)
    assert "--push average" in training.on_ranks("average;").text
    kernel.run("%nbdist snapshots --drop-all")
    assert "--push net" in training.on_ranks("net;").text


def test_a_model_that_the_ranks_only_read_needs_no_rescue(kernel, training):
    kernel.run("frozen = nn.Linear(1, 1)")
    training.on_ranks("frozen(torch.ones(1));")
    assert "rollback" not in training.kill(1) and training.listed() == []
    assert kernel.ranks("frozen.bias.item()") == [kernel.eval("frozen.bias.item()")] * 2
