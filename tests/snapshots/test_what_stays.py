"""What a rollback leaves as it is, it tells."""

import re

import pytest


def test_the_advice_on_a_moving_average_keeps_its_counter(kernel, training):
    training.build()
    training.on_ranks("""
class Average:
    def __init__(self):
        self.shadow, self.updates = [p.detach().clone() for p in model.parameters()], 5
average = Average()""")
    only = re.search(r"(--only \S+)\.", kernel.run("%nbdist snapshot").stdout)[1]
    kernel.run(f"%nbdist snapshot {only}")
    training.on_ranks("average.updates = 50")
    kernel.run("%nbdist rollback")
    assert kernel.ranks("average.updates") == [5, 5]
    training.on_ranks("del average")


@pytest.mark.parametrize("only", ["", "--only model,splits", "--only model,loader,sampler"])
def test_a_loaders_next_shuffle_goes_back_and_it_stays_itself(kernel, training, only):
    training.on_ranks("""
from torch.utils.data import DataLoader, RandomSampler
model = network()
sampler = RandomSampler(range(50), generator=torch.Generator())
loader = DataLoader(range(50), 50, sampler=sampler)
splits = {"train": loader}""")
    assert ("or position" in kernel.run(f"%nbdist snapshot {only}").stdout) == ("loader" in only)
    order = "[batch.tolist() for batch in loader]"
    first = kernel.ranks(order)
    assert "Note" not in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks(order) == first != kernel.ranks(order)
    assert kernel.ranks("globals().pop('splits')['train'] is loader") == [True] * 2
    assert kernel.ranks("globals().pop('loader').sampler is globals().pop('sampler')") == [True] * 2


def test_a_generator_that_was_left_out_and_has_drawn_is_named(kernel, training):
    training.on_ranks("model, noise = network(), numpy.random.default_rng(0)")
    kernel.run("%nbdist snapshot --only model")
    assert "Note" not in kernel.run("%nbdist rollback").stdout
    training.on_ranks("noise.random()")
    assert "`noise` did not go back" in kernel.run("%nbdist rollback").stdout


def test_a_state_dict_that_was_taken_for_a_copy_is_named(kernel, training):
    training.build()
    kernel.run("%nbdist snapshot")
    training.train(1)
    training.on_ranks("kept = {0.1: model.module.state_dict()}")
    assert "`kept[0.1]` went back with `model`" in kernel.run("%nbdist rollback").stdout
    training.on_ranks("del kept")


def test_parts_of_a_scheduler_a_disabled_scaler_and_an_old_group_are_no_state(kernel, training):
    training.on_ranks("""
from torch.optim import lr_scheduler
(group,) = torch.optim.SGD(network().parameters(), 0.1).param_groups
model, scaler = network(), torch.amp.GradScaler("cpu", enabled=False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
first, second = (lr_scheduler.StepLR(optimizer, 2) for _ in range(2))
both = lr_scheduler.SequentialLR(optimizer, [first, second], [3])""")
    kernel.run("%nbdist snapshot --only model,optimizer,both")
    assert "Note" not in kernel.run("%nbdist rollback").stdout


def test_a_second_rollback_to_a_death_names_the_users_own(kernel, training):
    training.build()
    kernel.run("%nbdist snapshot")
    training.train(1)
    training.kill(1)
    training.build()
    assert "your own" not in kernel.run("%nbdist rollback").stdout
    assert "For your own: %nbdist rollback unnamed" in kernel.run("%nbdist rollback").stdout


def test_master_weights_are_no_moving_average(kernel, training):
    training.on_ranks("""
model = network()
master = [p.detach().clone().requires_grad_() for p in model.parameters()]
optimizer = torch.optim.Adam(master)""")
    assert "Note" not in kernel.run("%nbdist snapshot").stdout
    training.on_ranks("with torch.no_grad(): master[0].fill_(torch.nan)")
    kernel.run("%nbdist rollback")
    assert kernel.ranks("globals().pop('master')[0].equal(model[0].weight)") == [True, True]


def test_a_changed_buffer_that_is_not_persistent_is_named(kernel, training):
    training.on_ranks("""
model = network()
for name in ("centre", "mask"): model[0].register_buffer(name, torch.ones(2), persistent=False)""")
    kernel.run("%nbdist snapshot")
    training.on_ranks("model[0].mask.fill_(1)")
    assert "has changed" not in kernel.run("%nbdist rollback").stdout
    training.on_ranks("model[0].centre.fill_(torch.nan)")
    assert "in `model`, `0.centre` has changed" in kernel.run("%nbdist rollback").stdout


@pytest.mark.parametrize(
    "start, change, words",
    [
        ("self._calls = 3", "self._calls += 1", "`0._calls` (it was 3) has changed"),
        ("self.centre = torch.ones(2)", "self.centre = self.centre * 0.9", "`0.centre` has"),
        ("self.centre = None", "self.centre = torch.ones(2)", "`0.centre` has"),
        ("self.seen = numpy.zeros(2)", "self.seen += 1", "`0.seen` has"),
        ("self.bank = [torch.ones(2)]", "self.bank.append(torch.zeros(2))", "`0.bank` has"),
        ("self.own = torch.Generator()", "torch.rand(1, generator=self.own)", "`0.own` has"),
        ("self.plan = {'a': 1, 'b': 2, 'c': 3}", "self.plan['b'] *= 2", "`0.plan` has"),
        ("nn.utils.weight_norm(self)", "self.weight = self.weight.detach() + 1", ""),
        ("self.shown = self.weight * 2", "self.shown = self.weight * 3", ""),
        ("self.view = self.weight.data", "self.view += 1", ""),
        ("self.best = float('nan')", "self.eval()", ""),
    ],
)
def test_a_changed_attribute_of_a_layer_is_named(kernel, training, start, change, words):
    training.on_ranks(f"""
class Layer(nn.Linear):
    def start(self): {start}
    def change(self): {change}
model = nn.Sequential(Layer(2, 2))
model[0].start()""")
    kernel.run("%nbdist snapshot")
    training.on_ranks("model[0].change()")
    said = kernel.run("%nbdist rollback").stdout
    assert words in said and ("Note" in said) == bool(words)


def test_an_attribute_that_is_restored_by_name_gets_no_note(kernel, training):
    training.on_ranks("model = network(); model.calls = 3")
    kernel.run("%nbdist snapshot --only model,model.calls")
    training.on_ranks("model.calls = 9")
    assert "Note" not in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks("model.calls") == [3, 3]


def test_what_a_wrappers_state_dict_leaves_out_is_named(kernel, training):
    training.build()
    training.on_ranks("""
class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.state = {p: {"slow": p.detach().clone()} for p in model.parameters()}
    def state_dict(self): return self.inner.state_dict()
    def load_state_dict(self, state): self.inner.load_state_dict(state)
ahead = Lookahead(optimizer)""")
    kernel.run("%nbdist snapshot")
    training.train(2)
    assert "stays as it is" not in kernel.run("%nbdist rollback").stdout
    training.on_ranks("for own in ahead.state.values(): own['slow'] += 1")
    assert "in `ahead`, `state` has changed" in kernel.run("%nbdist rollback").stdout


def test_gradients_in_the_middle_of_an_accumulation_are_told(kernel, training):
    training.build()
    training.on_ranks("model(torch.randn(8, 8)).sum().backward()")
    assert "no step has used" in kernel.run("%nbdist snapshot").stdout
    training.on_ranks("optimizer.step()")
    assert "Note" not in kernel.run("%nbdist snapshot").stdout
    training.on_ranks("model(torch.randn(8, 8)).sum().backward(); optimizer.zero_grad(False)")
    assert "Note" not in kernel.run("%nbdist snapshot").stdout


def test_a_variable_that_became_the_snapshots_name_is_told(kernel, training):
    training.build()
    assert "--only model,optimizer" in kernel.run("%nbdist snapshot model optimizer").stdout


def test_a_death_with_nan_weights_leads_to_the_earlier_snapshot(kernel, training):
    training.build()
    training.train(2)
    good = training.mark(buffers=False)
    kernel.run("%nbdist snapshot good")
    training.on_ranks("model(torch.full((8, 8), torch.nan)).sum().backward(); optimizer.step()")
    error = training.kill(1)
    assert "hold NaN" in error
    training.build()
    kernel.run(re.search(r"%nbdist rollback \S+", error)[0])
    assert training.mark(buffers=False) == good
