"""Snapshots and rollbacks, from the magics and from code on the ranks."""

import re

import psutil
import pytest

from tests.snapshots.cells import STATE

RANKS = 3
WEIGHT_BYTES = 4 * 375_000


@pytest.mark.parametrize("how", ["ddp", "fsdp2", "tp"])
def test_training_on_from_a_rollback_is_bit_for_bit_the_same(kernel, training, how):
    training.build(repr(how))
    kernel.run("%nbdist snapshot new")
    warm = training.train(3)
    said = kernel.run("%nbdist snapshot warm").stdout
    assert "`model`, `optimizer`, `scheduler` after 3 optimizer steps" in said and "MiB" in said
    first = training.train(3)
    pointers = "[getattr(p, '_local_tensor', p).data_ptr() for p in model.parameters()]"
    before = kernel.ranks(pointers)
    training.on_ranks("model(torch.full((8, 8), torch.nan)).sum().backward(); optimizer.step()")
    assert "loader's position" in kernel.run("%nbdist rollback").stdout
    assert training.mark() == warm and kernel.ranks(pointers) == before
    assert training.train(3) == first
    kernel.run("%nbdist rollback new")
    assert training.train(3) == warm

    training.build(f"{how!r}, seed=5")
    kernel.run("%nbdist rollback warm")
    assert training.mark() == warm
    assert training.train(1) != warm


def test_a_rollback_that_does_not_fit_changes_nothing_and_offers_the_rest(kernel, training):
    training.build()
    training.on_ranks("probe = nn.Linear(2, 2); other = nn.Linear(2, 2)")
    warm = training.train(2)
    kernel.run("%nbdist snapshot")
    later = training.train(1)
    training.on_ranks("probe = nn.Linear(2, 3)\nif rank == 2: del other")
    said = kernel.run("%nbdist rollback", raises="UsageError").stderr
    assert "`probe.weight` was float32 of shape (2, 2), and is now float32 of shape (3, 2)" in said
    assert "on rank 2, there is no `other`" in said
    assert training.mark() == later
    kernel.run(re.search("%nbdist rollback .*", said)[0])
    assert training.mark() == warm


def test_an_optimizer_of_the_old_model_or_of_another_class_is_refused(kernel, training):
    training.build()
    kernel.run("%nbdist snapshot")
    training.on_ranks("model = wrap(network(), 'ddp')")
    assert "make it again" in kernel.run("%nbdist rollback", raises="UsageError").stderr
    training.on_ranks("optimizer = torch.optim.SGD(model.parameters())")
    assert "AdamW" in kernel.run("%nbdist rollback", raises="UsageError").stderr


def test_a_scheduler_of_the_old_optimizer_is_refused(kernel, training):
    training.build()
    kernel.run("%nbdist snapshot")
    training.on_ranks("optimizer = torch.optim.AdamW(model.parameters())")
    assert "`scheduler` holds an earlier" in kernel.run("%nbdist rollback", "UsageError").stderr


@pytest.mark.parametrize("only", [["model,optimizer,scheduler"], ["model", "optimizer,scheduler"]])
def test_an_optimizer_may_have_its_parameters_in_another_order(kernel, training, only):
    training.build()
    training.train(2)
    kernel.run("%nbdist snapshot")
    later = training.train(2)
    training.on_ranks(
        "optimizer = torch.optim.AdamW([*model.parameters()][::-1], foreach=False)\n"
        "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)"
    )
    for names in only:
        kernel.run(f"%nbdist rollback --only {names}")
    assert training.train(2) == later


def test_a_load_that_fails_on_one_rank_is_undone_on_all(kernel, training):
    training.build()
    training.on_ranks(
        "class Fussy:\n"
        "    def state_dict(self): return {'n': self.n}\n"
        "    def load_state_dict(self, saved):\n"
        "        assert rank != 1 or saved['n'], 'not zero'\n"
        "        self.n = saved['n']\n"
        "fussy = Fussy(); fussy.n = 0; nbdist.snapshot(); fussy.n = 1"
    )
    later = training.train(2)
    assert "on rank 1, `fussy`" in kernel.run("%nbdist rollback", raises="UsageError").stderr
    assert training.mark() == later and kernel.ranks("fussy.n") == [1] * RANKS


def test_named_variables_and_generators(kernel, training):
    draws = "[random.random(), numpy.random.rand(), torch.rand(1).item(), noise.random()]"
    training.on_ranks(
        "step, losses, noise = rank, [1.0], numpy.random.default_rng(rank)\n"
        "weights = [torch.ones(2, requires_grad=True)]; held = weights[0]; big = numpy.ones(50_000)"
    )
    kernel.run("%nbdist snapshot mine --only step, losses,noise weights big")
    first = kernel.ranks(draws)
    training.on_ranks("step = 9; losses.append(2.0); held.data += 1; big += 1")
    kernel.run("%nbdist rollback mine")
    assert kernel.ranks(draws) == first
    now = kernel.ranks("step, losses, weights[0] is held, held.tolist(), float(big.sum())")
    assert now == [(rank, [1.0], True, [1.0, 1.0], 50_000) for rank in range(RANKS)]


def test_a_loop_in_a_function_goes_back_on_a_nan(kernel, training):
    kernel.run(f"""
def loop(local_rank, spoil):
    {STATE} = build()
    step = 0
    while step < 6:
        if step % 2 == 0:
            nbdist.snapshot(only="{STATE}, step")
        train({STATE}, 1)
        step += 1
        if spoil and step == 4:
            model.module[0].weight.data.fill_(torch.nan)
            nbdist.rollback()
            spoil = step != 2
    return mark({STATE})
""")
    assert kernel.eval("list(pool.run(loop, True)) == list(pool.run(loop, False))")
    assert training.listed() == ["unnamed"]


def test_replicas_are_kept_once_unless_they_differ(kernel, training):
    def check():
        """Twice, since a repeated snapshot starts from what the last one found."""
        for _ in range(2):
            before = training.mark()
            kernel.run("%nbdist snapshot")
            training.train(1)
            kernel.run("%nbdist rollback")
            assert training.mark() == before
            yield kernel.eval("pool._control.catalog().records[-1].slot.size") / WEIGHT_BYTES
            training.train(1)

    training.build()
    training.train(1)
    assert all(3 < size < 3.5 for size in check())
    training.on_ranks("model.module[4].weight.data[300, 7] += rank")
    assert all(size > 5 for size in check())


def test_a_repeated_snapshot_is_of_the_tensors_that_are_there_now(kernel, training):
    training.on_ranks(
        "a, b = torch.full((9,), rank), torch.full((9,), 7)\n"
        "for _ in range(3): nbdist.snapshot(only='a, b')\n"
        "a, b = b, a.add_(10)\n"
        "nbdist.snapshot(only='a, b')\n"
        "a = b = None\n"
        "nbdist.rollback()"
    )
    assert kernel.ranks("int(a[0]), int(b[0])") == [(7, rank + 10) for rank in range(RANKS)]


def test_a_snapshot_keeps_no_live_tensor_alive(kernel, training):
    code = """
import gc, weakref
gc.disable()
net = network(); adam = torch.optim.Adam(net.parameters())
nbdist.snapshot(); nbdist.snapshot(); nbdist.rollback()
weight = weakref.ref(net[0].weight)
del net, adam
freed = weight() is None
gc.enable()
freed"""
    training.build()  # torch's first optimizer is kept by the frames of its imports.
    assert kernel.ranks(code) == [True] * RANKS


def test_the_magics_act_between_two_steps_of_a_job(kernel, training):
    training.build()
    kernel.run(
        "%%prun --background\nseen, going = {}, True\n"
        "while going:\n"
        "    model(torch.randn(8, 8)).square().mean().backward()\n"
        "    optimizer.step(); optimizer.zero_grad(); scheduler.step()\n"
        f"    seen.setdefault(scheduler.last_epoch, []).append(mark({STATE}))"
    )
    kernel.run("job = _\n%nbdist snapshot")
    (then,) = {int(n) for n in re.findall(r"after (\d+)", kernel.run("%nbdist snapshots").stdout)}
    kernel.run("%%prun --now\ntorch.rand(5);")
    kernel.run("%nbdist rollback")
    kernel.run("%%prun --now\nglobal going\ngoing = False")
    kernel.run("job.result()")
    for first, second in kernel.ranks(f"seen[{then + 1}]"):
        assert first == second


def test_what_does_not_fit_in_memory_is_refused(kernel, training):
    training.build()
    kernel.run("%nbdist snapshot kept")
    training.on_ranks("huge = torch.zeros(1).expand(2**42)")
    said = kernel.run("%nbdist snapshot kept --only huge", raises="UsageError").stderr
    assert re.search(r"needs 48.0 TiB of memory, and the host has [\d.]+ [GM]iB", said)
    kernel.run("%nbdist rollback kept")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("rollback", "has no snapshot"),
        ("snapshot", "reach no model"),
        ("snapshot model,step", "--only"),
        ("snapshot death-1", "after a death"),
        ("snapshot a --only nothing", "there is no `nothing`"),
        ("snapshot a --only exit()", "not a list of variables"),
        ("snapshot a --onyl rank", "Did you mean --only"),
        ("snapshots --drop b", "has no snapshot"),
    ],
)
def test_mistakes_are_explained(kernel, training, line, words):
    assert words in kernel.run(f"%nbdist {line}", raises="UsageError").stderr


def test_memory_is_freed_by_a_drop_and_with_the_pool(kernel, training):
    def held():
        maps = (m for p in kernel.process.children(True) for m in p.memory_maps(False))
        return sum(m.size for m in maps if "memfd:nbdist" in m.path)

    training.build()
    before = held()
    kernel.run("%nbdist snapshot a\n%nbdist snapshot b\n%nbdist snapshot b")
    assert held() > before + 3 * WEIGHT_BYTES
    kernel.run("%nbdist snapshots --drop a")
    assert training.listed() == ["b"]
    kernel.run("%nbdist snapshots --drop b")
    assert held() == before
    kernel.run("%nbdist snapshot last")
    processes = kernel.process.children(True)
    assert "snapshots end with it: last" in kernel.run("%nbdist stop").stderr
    assert not psutil.wait_procs(processes, 10)[1]
    kernel.run("%nbdist restart")


def test_each_trial_from_one_snapshot_has_its_own_rate(kernel, training):
    rates = kernel.ranks("""
model = network(); optimizer = torch.optim.SGD(model.parameters(), lr=1)
nbdist.snapshot()
rates = []
for lr in (0.1, 0.01):
    nbdist.rollback()
    optimizer.param_groups[0]["lr"] = lr
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    rates.append(optimizer.param_groups[0]["lr"])
rates""")
    assert rates == [[0.1, 0.01]] * RANKS


@pytest.mark.parametrize("only", ["average,run", "model,average,run"])
def test_a_named_variable_that_holds_the_model_keeps_it_and_gets_the_rest(kernel, training, only):
    training.build()
    training.on_ranks("""
class Average:
    def __init__(self, model): self.model, self.shadow = model, {"w": torch.zeros(1)}
average, run = Average(model.module), dict(optimizer=optimizer, step=5, lock=__import__("threading").Lock())""")  # fmt: skip
    assert "`run['lock']` cannot be saved" in kernel.run(f"%nbdist snapshot --only {only}").stdout
    training.on_ranks("average.shadow['w'] += 1; run['step'] = 9")
    kernel.run("%nbdist rollback")
    read = "average.model is model.module, average.shadow['w'].item(), run['step']"
    assert kernel.ranks(read) == [(True, 0, 5)] * RANKS


@pytest.mark.parametrize("alone", ["if rank == 0: nbdist.snapshot()\ndist.barrier()", "if rank == 1: nbdist.rollback()"])  # fmt: skip
def test_a_call_on_one_rank_costs_no_shard(kernel, training, alone):
    training.build("'fsdp2'")
    training.train(1)
    before = training.mark(buffers=False)
    error = training.on_ranks(f"{alone}\ntrain({STATE}, 1)", "DeadlockError").traceback
    assert "waits in nbdist." in error and training.mark(buffers=False) == before


@pytest.mark.parametrize("end", ["finally: dist.barrier()", "except Exception: nbdist.snapshot()"])
def test_an_error_is_shown_though_its_cleanup_waits(kernel, training, end):
    training.build()
    code = f"try:\n    if rank == 1: raise ValueError(6 * 7)\n    train({STATE}, 1)\n{end}"
    assert "rank 1 raised ValueError: 42" in training.on_ranks(code, "DeadlockError").traceback


def test_a_copy_of_the_weights_is_named_and_goes_back_only_if_asked(kernel, training):
    training.build()
    training.on_ranks("""
average = {key: t.clone().zero_() for key, t in model.state_dict().items()}
views, parameters, data = model.state_dict(), list(model.parameters()), [torch.ones(16, 8)]
class Strict:
    def __getattr__(self, name): raise KeyError(name)
strict = Strict()""")
    change, read = "for _ in average.values(): _ += 1", "average['module.0.bias'][0].item()"
    said = kernel.run("%nbdist snapshot").stdout
    assert "weights in `average` is left out" in said
    training.on_ranks(change)
    assert "does not have `average`." in kernel.run("%nbdist rollback").stdout
    assert (
        "Note" not in kernel.run(f"%nbdist snapshot {re.search('--only [a-z,]*', said)[0]}").stdout
    )
    training.on_ranks(change)
    assert "Note" not in kernel.run("%nbdist rollback").stdout
    assert kernel.ranks(read) == [1] * RANKS
    training.on_ranks("del average, views, parameters, data, strict")


def test_new_settings_that_a_rollback_undoes_are_told(kernel, training):
    training.build()
    kernel.run("%nbdist snapshot")
    training.on_ranks("""
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.5, 0.9), weight_decay=0)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000, 0.9)
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
model.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)""")
    assert re.findall("Note: (.*)", kernel.run("%nbdist rollback").stdout) == [
        "the communication hook of `model` keeps its state.",
        "`betas` of `optimizer` went back from (0.5, 0.9) to (0.9, 0.999).",
        "`weight_decay` of `optimizer` went back from 0 to 0.01.",
        "`step_size` of `scheduler` went back from 1000 to 2.",
    ]


@pytest.mark.parametrize("where", ["", "%%prun\n"])
def test_restored_code_reads_the_variables_as_they_are_now(kernel, training, where):
    kernel.run(f"""{where}
import dataclasses
scale = 1
@dataclasses.dataclass
class Plan:
    rate: object
    def read(self): return scale""")
    training.on_ranks("plan = Plan(lambda: scale); method = Plan.read")
    kernel.run("%nbdist snapshot --only plan")
    kernel.run("%nbdist rollback")
    kernel.run(f"{where}scale = 2")
    found = kernel.ranks("scale, plan.read(), plan.rate(), type(plan) is Plan, Plan.read is method")
    assert found == [(2, 2, 2, True, True)] * RANKS
    training.on_ranks("del plan, method")


def test_a_trials_result_is_not_overwritten_unasked(kernel, training):
    training.build()
    keep = "best = copy.deepcopy(model.module)"
    training.on_ranks(f"import copy\n{keep}\nresults = {{}}\nnbdist.snapshot()")
    assert not training.on_ranks("results['start'] = best\nnbdist.rollback()").stderr
    load = "best.load_state_dict(model.module.state_dict())"
    training.on_ranks(f"train({STATE}, 2)\n{load}\nresults = {{'a': (0.1, best)}}")
    bias = kernel.ranks("best[0].bias.tolist()")
    refusal = kernel.run("%nbdist rollback", raises="UsageError").stderr
    assert "`best` is the same object as `results['a'][1]`" in refusal
    assert "same object" not in kernel.run(refusal.rpartition("rest: ")[2]).text
    assert kernel.ranks("best[0].bias.tolist()") == bias
    said = training.on_ranks(f"train({STATE}, 1)\nresults = [model]\nnbdist.rollback()").stderr
    assert "`results[0]`, which went back too" in said
    assert kernel.ranks("best[0].bias.tolist()") != bias


def test_a_rollback_in_code_names_the_state_that_it_leaves(kernel, training):
    training.build()
    loop = f"nbdist.snapshot(only='model, optimizer')\ntrain({STATE}, 2)\nnbdist.rollback()"
    said = training.on_ranks(loop).stderr
    assert "does not have `scheduler`" in said and "learning rate" not in said


@pytest.mark.parametrize("rebuild", ["pass", f"{STATE} = build()"])
def test_a_sweep_that_is_run_again_keeps_each_trials_copy(kernel, training, rebuild):
    training.build()
    training.on_ranks("import copy\nresults, best = {}, network()")
    sweep = f"""
nbdist.snapshot()
wanted = {{{{}}}}
for trial in range(3):
    {rebuild}
    nbdist.rollback()
    train({STATE}, {{steps}} + trial)
    results[trial], wanted[trial] = copy.deepcopy(model.module), model.module[0].bias.tolist()
    best = best if trial else copy.deepcopy(model.module)
assert {{{{trial: kept[0].bias.tolist() for trial, kept in results.items()}}}} == wanted
assert best[0].bias.tolist() == wanted[0]"""
    for steps in (1, 2):
        said = training.on_ranks(sweep.format(steps=steps)).stderr
        assert "`best` is no longer the model" in said and "does not have" not in said
    assert "`results[0]` is no" in training.on_ranks("results = {}\nnbdist.rollback()").stderr


def test_a_best_copy_is_spared_though_the_snapshot_has_no_optimizer(kernel, training):
    training.on_ranks("import copy\nmodel = build()[0]\nbest = copy.deepcopy(model.module)")
    trial = "model.module[0].bias.data.fill_(7)\nbest = copy.deepcopy(model.module)"
    training.on_ranks(f"nbdist.snapshot()\n{trial}\nnbdist.rollback()")
    assert set(
        kernel.ranks("[m[0].bias[0].item() == 7 for m in (best, model.module)] == [1, 0]")
    ) == {True}


@pytest.mark.parametrize(("only", "is_spared"), [(None, True), (f"{STATE}, best", False)])
def test_a_copy_of_a_rebuilt_and_trained_model_is_spared_unless_named(
    kernel, training, only, is_spared
):
    training.build()
    training.on_ranks(f"import copy\nbest = network()\nnbdist.snapshot(only={only!r})")
    training.build()
    training.train(1)
    bias = kernel.ranks("best = copy.deepcopy(model.module)\nbest[0].bias.tolist()")
    assert (kernel.ranks("nbdist.rollback()\nbest[0].bias.tolist()") == bias) == is_spared


def test_a_left_over_loop_variable_does_not_take_a_rebuilt_members_place(kernel, training):
    training.on_ranks("members = [build(seed=n)[0] for n in range(2)]\nfor model in members: pass")
    before = kernel.ranks(read := "[member.module[0].bias.tolist() for member in members]")
    again = "with torch.random.fork_rng([]): members = [build(seed=9)[0] for _ in range(2)]"
    assert not training.on_ranks(f"nbdist.snapshot()\n{again}\nnbdist.rollback()").stderr
    assert kernel.ranks(read) == before


def test_only_leaves_what_a_loop_variable_has_now(kernel, training):
    training.on_ranks(f"members = [build(), build()]\nfor {STATE} in members: pass")
    kernel.run("%nbdist snapshot")
    training.build("seed=5")
    student = training.train(1)
    kernel.run("%nbdist rollback --only members")
    assert training.mark() == student


def test_a_moving_average_that_is_built_again_with_its_model_goes_back(kernel, training):
    build = f"{STATE} = build()\nema = torch.optim.swa_utils.AveragedModel(model.module)"
    training.on_ranks(f"{build}\ntrain({STATE}, 1)\nema.update_parameters(model.module)")
    bias = kernel.ranks("nbdist.snapshot()\nema.module[0].bias.tolist()")
    assert kernel.ranks(f"{build}\nnbdist.rollback()\nema.module[0].bias.tolist()") == bias


def test_a_loop_variable_that_has_moved_on_does_not_mix_an_ensemble_up(kernel, training):
    training.on_ranks(f"""
members = [build(seed=seed) for seed in range(3)]
for {STATE} in members: train({STATE}, 1)
marks = [mark(*member) for member in members]
nbdist.snapshot()
for {STATE} in members[::-1]: train({STATE}, 1)""")
    assert not training.on_ranks("nbdist.rollback()").stderr
    training.on_ranks("assert [mark(*member) for member in members] == marks")


def test_a_rate_that_a_rollback_in_code_undoes_before_any_step_is_told(kernel, training):
    training.build()
    training.train(1)
    trial = "optimizer.param_groups[0]['lr'] = 0.5\nnbdist.rollback()"
    assert "went back from 0.5" in training.on_ranks(f"nbdist.snapshot()\n{trial}").stderr


@pytest.mark.parametrize(
    ("is_frozen", "fill", "is_told"),
    [
        (True, "best.load_state_dict(model.module.state_dict())", True),
        (False, "best[0].bias.data += 1", True),
        (True, "best[0].bias += 1", False),  # As a moving average.
    ],
)
def test_a_best_model_that_was_filled_in_place_is_not_overwritten_in_silence(
    training, is_frozen, fill, is_told
):
    training.build()
    training.on_ranks(f"best = network().requires_grad_({not is_frozen})\nnbdist.snapshot()")
    trial = f"nbdist.rollback()\ntrain({STATE}, 1)"
    assert not training.on_ranks(f"{trial}\n{fill}").stderr
    assert ("overwrote `best`" in training.on_ranks(trial).stderr) == is_told


def test_only_says_that_a_loop_variable_has_moved_on(kernel, training):
    training.on_ranks("members = [network(), network()]\nmodel = members[0]\nnbdist.snapshot()")
    assert "another model" not in kernel.run("%nbdist rollback --only model").text
    training.on_ranks("model = members[1]")
    assert "The saved one is `members[0]`" in kernel.run("%nbdist rollback --only model").text
    assert "another model" not in kernel.run("%nbdist rollback --only model,members").text


@pytest.mark.parametrize(
    ("before", "rate", "words"),
    [
        ("pass", "random.random()", "drew the same random numbers"),
        ("torch.manual_seed(10 + trial)", "0.1", "undid torch's new seed"),
        ("pass", "0.1 * (trial + 1) + 0 * random.random()", ""),
        ("pass", "0.1 + 0 * torch.manual_seed(10 + trial).initial_seed()", ""),
    ],
)
def test_a_search_whose_trials_a_rollback_makes_equal_is_told(training, before, rate, words):
    training.build()
    said = training.on_ranks(f"""
nbdist.snapshot()
for trial in range(3):
    {before}
    nbdist.rollback()
    optimizer.param_groups[0]["lr"] = {rate}
    train({STATE}, 1)""").stderr
    assert words in said and bool(said) == bool(words)


@pytest.mark.parametrize("line", ["%nbdist rollback", "%%prun\nnbdist.rollback()"])
@pytest.mark.parametrize(
    "holder, counter",
    [("Warmup(optimizer)", "warmup._step"), ("dict(inner=optimizer, at=2)", "warmup['at']")],
)
def test_the_counter_of_a_scheduler_with_no_state_dict_is_named(
    kernel, training, line, holder, counter
):
    training.build()
    training.on_ranks(f"""
class Warmup:
    def __init__(self, optimizer): self.optimizer, self._step, self.length = optimizer, 2, 10
warmup, unrelated = {holder}, dict(at=2)""")
    kernel.run("%nbdist snapshot")
    assert "counters" not in told(kernel.run(line))
    training.on_ranks(f"{counter} += 5; unrelated['at'] += 5")
    assert f"at the snapshot were: {counter} = 2. " in told(kernel.run(line))
    kernel.run("%nbdist snapshot --only model,warmup")
    training.on_ranks(f"{counter} += 5")
    assert "counters" not in told(kernel.run(line))
    assert set(kernel.ranks(counter)) == {7}


def told(cell):
    return cell.stdout + cell.stderr


def test_a_group_that_was_added_later_is_asked_for(kernel, training):
    build = "model = network(); optimizer = torch.optim.SGD(model[0].parameters(), lr=1)"
    add = "optimizer.add_param_group({'params': model[3].parameters(), 'lr': 2})"
    training.on_ranks(f"{build}\n{add}\nnbdist.snapshot()\n{build}")
    assert "add_param_group again" in kernel.run("%nbdist rollback", "UsageError").stderr
    training.on_ranks(f"{add}\nnbdist.rollback()")
