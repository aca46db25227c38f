"""Models that reach the ranks as copies with no name."""

import pytest

from tests.names.fetching import SETUP, quietly

FUNCTIONS = """
def fit(_, net):
    wrapped = torch.nn.parallel.DistributedDataParallel(net)
    wrapped(torch.ones(1)).sum().backward()
    torch.optim.SGD(net.parameters(), 1).step()
    return net.state_dict()
def look(_, net): return torch.nn.parallel.DistributedDataParallel(net)(torch.ones(1)).item()
class Learner:
    def __init__(self, net): self.net = net
    def fit(self, _): self.net.bias.data += 1
"""
EXECUTOR = """
step = lambda net, x: {"loss": net(x).mean()}
executor = nbdist.ParallelExecutor(pool, given, step, optimizer=lambda p: torch.optim.SGD(p, 1), loss_name="loss")
for _ in range(2): executor.run(["loss"], torch.ones(2, 1))
"""


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(f"{SETUP}\n{FUNCTIONS}")
    return kernel


@pytest.mark.parametrize(
    "call",
    [
        "pool.run(fit, given)",
        "pool.submit(fit, net=given).result()",
        "pool.run(Learner(given).fit)",
        EXECUTOR,
    ],
)
def test_reading_a_model_whose_copy_was_trained_is_told(kernel, call):
    kernel.run("given = torch.nn.Linear(1, 1)")
    quietly(kernel, call)
    assert "state_dict()" in kernel.run("given.bias").stderr


@pytest.mark.parametrize(
    "call",
    [
        "pool.run(look, given)",
        "given.load_state_dict(pool.run(fit, given)[0])",
        "given = pool.run(lambda _, net: (fit(_, net), net)[1], given)[0]",
        f"{EXECUTOR}given.load_state_dict(executor.state_dict())",
    ],
)
def test_one_that_was_only_used_or_has_got_its_weights_needs_no_note(kernel, call):
    kernel.run("given = torch.nn.Linear(1, 1)")
    quietly(kernel, call)
    quietly(kernel, "given.bias")


def test_a_widget_is_refused_with_the_way_to_its_value(kernel):
    kernel.run("import ipywidgets, threading\nslider = ipywidgets.IntSlider(3)")
    kernel.run("slider.lock = threading.Lock()")  # Its comm has one too, on ipykernel 7.
    assert "`x = slider.value`" in kernel.run("%%prun\nslider.value", "TransferError").text
