"""A new, empty notebook takes over ranks that hold an earlier one's names."""

CELLS = """
import dataclasses, torch
GAIN, cfg, rows = {gain}, {{"lr": {gain}}}, list(range(4))
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * GAIN + {gain}
model, idle = Net(1, 1), Net({gain}, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
"""
# What a new kernel has: no names, no classes that were sent, and no ledger.
START_AFRESH = """
from nbdist.names.names import Names
from nbdist.names.surroundings import setting_now
from nbdist.wire import definitions
del GAIN, cfg, rows, Net, model, idle, optimizer
definitions._token_of.clear(), definitions._class_of.clear()
pool._names.follow_cells(False)
pool._names = pool._dispatcher.names = Names(2, setting_now(), local=True)
pool._names.follow_cells(True)
pool._dispatcher.adopt()
"""


def test_running_the_cells_again_keeps_the_ranks_work_and_updates_the_rest(kernel):
    kernel.run(CELLS.format(gain=1))
    kernel.run("""%%prun --scatter rows
cfg, idle, optimizer
model.bias.data.fill_(4)
made = Net(1, 1)
made.bias.data.fill_(5), made.weight.data.zero_()
losses = [1, 2]""")
    kernel.run(START_AFRESH)
    assert "%nbdist fetch made" in kernel.run("made", "NameError").stderr
    assert "absent" in kernel.run("%nbdist who").stdout
    kernel.run("GAIN = 10")
    assert kernel.ranks("made(torch.zeros(1)).item()") == [51, 51]

    kernel.run(CELLS.format(gain=2))
    assert kernel.eval("(type(pool.fetch('made')) is Net, pool.fetch('losses'))") == (True, [1, 2])
    assert "--push model" in kernel.run("%%prun\nmodel, optimizer;").text
    read = "model.bias.item(), isinstance(model, Net), cfg, idle.in_features, rows"
    assert kernel.ranks(read) == [(4, True, {"lr": 2}, 2, rows) for rows in ([0, 1], [2, 3])]
    assert kernel.ranks("made(torch.zeros(1)).item()") == [12, 12]

    kernel.run("%nbdist fetch model, optimizer")
    assert kernel.eval(
        "(model.bias.item(), optimizer.param_groups[0]['params'][1] is model.bias)"
    ) == (4, True)
    assert not kernel.run("%%prun\nmodel, optimizer;").stderr
    kernel.run("model = Net(3, 1)")
    assert kernel.ranks("model.in_features", "--push model") == [3, 3]
