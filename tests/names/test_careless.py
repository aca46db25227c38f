"""Ordinary habits around a model that lives on both sides."""

import pytest

from tests.names.fetching import SETUP, quietly

FRESH = "%%prun --push model\n"
TRAIN = "train(model, *trainers(model))"


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP + "def total(model): return sum(p.sum().item() for p in model.parameters())")
    return kernel


@pytest.fixture
def trained(kernel):
    kernel.run("model = Net()")
    kernel.run(f"{FRESH}model = DDP(model)\n{TRAIN}")


def test_each_fetch_of_a_sweep_gives_another_model(kernel):
    kernel.run("results = []")
    for value in (1, 2):
        kernel.run(f"%%prun\nswept = Net(); swept.up.bias.data.fill_({value});")
        quietly(kernel, "results.append(pool.fetch('swept'))")
    kernel.run("with nbdist.DevicePool(cpus=1) as other:\n"
               "    other.push(swept=Net()); results.append(other.fetch('swept'))")  # fmt: skip
    assert kernel.eval("[one.up.bias[0].item() for one in results[:2]]") == [1, 2]


def test_fetching_a_copy_leaves_the_original(kernel):
    kernel.run("student = teacher = Net()")
    kernel.run("%%prun\nstudent = copy.deepcopy(student); train(student, *trainers(student))")
    kernel.run("%nbdist fetch student")
    assert kernel.eval("total(teacher) == total(Net()) != total(student)")


def test_a_fetch_tells_of_the_edits_that_it_undoes(kernel, trained):
    kernel.run("model.drop.p = 0.5")
    assert "fetch undid" in kernel.run("%nbdist fetch model").text
    quietly(kernel, "assert model.drop.p == 0\n%nbdist fetch model")


def test_settings_that_both_sides_changed_come_with_their_model(kernel):
    kernel.run("model = Net(); model.conf = conf = {}")
    kernel.run(f"{FRESH}model.conf['a'] = 1")
    assert "fetch undid" in kernel.run("conf['b'] = 2\n%nbdist fetch model").text
    quietly(kernel, "assert model.conf is conf and conf == {'a': 1}")


@pytest.mark.parametrize(
    "switch", ["for p in model.parameters(): p.requires_grad = {}", "model.requires_grad_({});"]
)
def test_freezing_reaches_a_trained_model_and_keeps_its_weights(kernel, switch):
    kernel.run("model = Net()")
    kernel.run(f"{FRESH}{TRAIN}")
    weights = kernel.ranks("total(model)")
    kernel.run("%%prun\nmodel.up.requires_grad_(False);")
    for on in (True, False, True):
        kernel.run(switch.format(on))
        quietly(kernel, f"%%prun\nassert all(p.requires_grad is {on} for p in model.parameters())")
    assert kernel.ranks("total(model)") == weights
    kernel.run("model = Net()")
    assert "--push model" in kernel.run("%%prun\nmodel;").text


def test_a_model_that_was_trained_under_another_name_is_told(kernel):
    kernel.run("inner = Net(); box = {'model': inner}; weights = list(inner.parameters())")
    kernel.run("%%prun\ntrain(box['model'], *trainers(box['model']))")
    for name in ("inner", "weights"):
        assert "%nbdist fetch box" in kernel.run(f"{name};").stderr
    assert "fetch box" in kernel.run("%nbdist fetch inner", "UsageError").stderr
    quietly(kernel, "%nbdist fetch box")
    quietly(kernel, "assert total(inner) != total(Net()) and weights")


def test_a_model_that_the_notebook_compiled_stays_one_with_the_plain_one(kernel):
    kernel.run("raw = Net(); compiled = torch.compile(raw, backend='eager')")
    kernel.run("%%prun\nnext(compiled.parameters()).data.fill_(3);")
    assert kernel.ranks("raw.up.weight[0, 0].item()") == [3, 3]
    kernel.run("%nbdist fetch compiled")
    assert kernel.eval("raw.up.weight[0, 0].item()") == 3


def test_an_augmented_assignment_reads_the_notebooks_value(kernel):
    kernel.run("rate = 1.0")
    kernel.run("%%prun\nrate *= 0.5")
    assert "%nbdist fetch rate" in kernel.run("rate *= 0.1").stderr


@pytest.mark.parametrize(
    ("make", "place", "reset"),
    [
        ("{'lr': 1}", "given['lr']", "given |= {'lr': 1}"),
        ("__import__('argparse').Namespace(lr=1)", "given.lr", "vars(given).update(lr=1)"),
        ("1", "given", "given *= 1"),
    ],
)
def test_a_reset_to_the_notebooks_own_value_arrives(kernel, make, place, reset):
    kernel.run(f"given = {make}")
    kernel.run(f"%%prun\n{place} += 1")
    kernel.run(reset)
    assert kernel.ranks(place) == [1, 1]


def test_a_global_that_forward_reads_is_told(kernel):
    kernel.run(
        "HEAT = 1\nclass Warm(nn.Module):\n    def forward(self): return HEAT\nwarm = Warm()"
    )
    kernel.run("%%prun\nHEAT = 2")
    assert "%nbdist fetch HEAT" in kernel.run("warm()").stderr


def test_a_fetched_name_stays_scattered_or_is_told(kernel):
    kernel.run("rows = list(range(6))")
    kernel.run("%%prun --scatter rows\nrows;")
    kernel.run("%nbdist fetch rows\nrows = list(range(8))")
    assert kernel.ranks("sum(rows)") == [6, 22]
    assert "no longer scattered" in kernel.run("%nbdist fetch rows --ranks 0").text


def test_the_users_module_is_patched_and_reloaded_on_the_ranks(kernel):
    source = "class Twice:\n    def __call__(self): return {}\n"
    (kernel.folder / "own_library.py").write_text(source.format(1))
    kernel.run("import importlib, own_library")
    kernel.run("%%prun\ntwice = own_library.Twice()")
    (kernel.folder / "own_library.py").write_text(source.format(22))
    kernel.run("importlib.reload(own_library);")
    quietly(kernel, "%%prun\ntwice = own_library.Twice(); assert twice() == 22")
    kernel.run("own_library.Twice.__call__ = lambda self: 7")
    assert kernel.ranks("twice()") == [7, 7]
    assert "is a module" in kernel.run("%nbdist fetch own_library").text


def test_a_patch_to_a_library_is_told(kernel):
    kernel.run("nn.Softsign.forward = lambda self, x: x")
    assert "replaced `Softsign.forward`" in kernel.run("%%prun\npass").text


def test_reading_a_model_that_a_job_is_training_is_told(kernel):
    kernel.run("model = Net()")
    kernel.run(f"%%prun --push model --background\nwhile True: {TRAIN}")
    try:
        assert "a job is working" in kernel.run("total(model)").stderr
        kernel.run("%nbdist fetch model --ranks 0")
        quietly(kernel, "total(model)")
    finally:
        kernel.run("%nbdist interrupt")


def test_eval_reaches_the_wrapper(kernel, trained):
    kernel.run("%nbdist fetch model")
    for method, mode in (("eval", False), ("train", True)):
        kernel.run(f"model.{method}();")
        assert kernel.ranks("model.training, model.module.training") == [(mode, mode)] * 2


def test_a_fetch_from_one_rank_settles_the_note(kernel, trained):
    kernel.run("%nbdist fetch model --ranks 0")
    quietly(kernel, "total(model)")
    kernel.run(f"%%prun\n{TRAIN}")
    assert "%nbdist fetch model" in kernel.run("total(model)").stderr


def test_a_cell_that_makes_the_optimizer_again_is_not_told_to(kernel):
    for _ in range(2):
        kernel.run("model = Net()")
        quietly(kernel, f"{FRESH}model = DDP(model); sgd = torch.optim.SGD(model.parameters())")
    assert "`sgd`" in kernel.run(f"{FRESH}pass").text


def test_a_rank_that_is_no_ranks_is_told_each_time(kernel):
    kernel.run("rank = 8")
    assert all("`rank` is not sent" in kernel.run("%%prun\nrank;").text for _ in range(2))
    kernel.run("del rank")


@pytest.mark.parametrize(
    "loop", ["for _ in epoch(): pool.run(count)", "[pool.run(count) for _ in epoch()]"]
)
def test_what_a_loop_runs_over_is_made_once(kernel, loop):
    kernel.run("def count(_):\n    global seen\n    seen += 1")
    kernel.run("def epoch():\n    global seen\n    seen = 0\n    return range(3)")
    for _ in range(2):
        quietly(kernel, loop)
        assert kernel.ranks("seen") == [3, 3]


def test_a_generator_that_may_have_reset_a_value_is_told(kernel):
    kernel.run("def count(_):\n    global seen\n    seen += 1")
    kernel.run("def epoch():\n    global seen\n    for i in range(3):\n        seen = 0; yield i")
    assert "--push seen" in kernel.run("for _ in epoch(): pool.run(count)").text


@pytest.mark.parametrize(
    "reset",
    [
        "from own_defaults import *",
        "%run own_defaults.py",
        "%run -i own_defaults --verbose",
        "globals().update(decay=1)",
        "import argparse\nparsed = argparse.Namespace(decay=1)\nglobals().update(vars(parsed))",
        "defaults = {'decay': 1}\nglobals().update(defaults)",
        "start = lambda: globals().update({'decay': 1})\nstart()",
    ],
)
def test_loading_the_settings_again_resets_the_ranks(kernel, reset):
    (kernel.folder / "own_defaults.py").write_text("decay = 1\n")
    kernel.run("decay = 1")
    kernel.run("%%prun\ndecay += 1")
    kernel.run(reset)
    assert kernel.ranks("decay") == [1, 1]


def test_a_cached_function_is_not_taken_to_have_run_again(kernel):
    kernel.run("import functools\n@functools.cache\ndef once():\n    global runs\n    runs = 0")
    kernel.run("once()")
    kernel.run("%%prun\nruns += 1")
    kernel.run("once()")
    assert kernel.ranks("runs") == [1, 1]


def test_a_fetch_tells_of_an_assignment_that_it_undoes(kernel):
    kernel.run("table, rate, same = {'lr': 1}, 1, [1]")
    kernel.run("%%prun\ntable, rate, same;")
    kernel.run("table, rate, same = {'lr': 5}, 5, [1]")
    said = kernel.run("%nbdist fetch table, rate, same").text
    assert "`table`" in said and "`rate`" in said and "`same`" not in said


@pytest.mark.parametrize("target", ["model", "ddp.module"])
def test_the_way_to_go_on_from_a_checkpoint_keeps_the_wrapper_and_ends_the_notes(kernel, target):
    kernel.run("model = Net(); best = copy.deepcopy(model.state_dict())")
    kernel.run(f"{FRESH}ddp = DDP(model)\ntrain(ddp, *trainers(ddp))")
    kernel.run("model.load_state_dict(best);")
    assert "`model.load_state_dict(...)`" in kernel.run("%%prun\nddp;").text
    for unsettling in (f"{target}.load_state_dict({target}.state_dict());", "total(ddp);"):
        assert "--push model" in kernel.run(f"%%prun\n{unsettling}").text
    late = f"%%prun\ntotal(ddp)\n{target}.load_state_dict(best);"
    assert "--push model" in kernel.run(late).text
    kernel.run(f"%%prun\n{target}.load_state_dict(None)", "RankError")
    assert "`model.load_state_dict(...)`" in kernel.run("%%prun\nddp;").text
    quietly(kernel, f"%%prun\n{target}.load_state_dict(best);")
    quietly(kernel, "%%prun\nassert total(ddp) == total(Net())")


def test_loading_weights_on_the_ranks_does_not_settle_a_freeze(kernel):
    kernel.run("model = Net()")
    kernel.run(f"{FRESH}{TRAIN}")
    kernel.run("model.up.bias.data += 1; model.requires_grad_(False);")
    kernel.run("%%prun\nmodel.load_state_dict(Net().state_dict());")
    assert "--push model" in kernel.run("%%prun\nmodel;").text


def test_the_line_that_loads_weights_goes_past_the_wrappers(kernel):
    kernel.run("model = Net(); best = copy.deepcopy(model.state_dict())")
    kernel.run(f"{FRESH}model = torch.compile(DDP(model), backend='eager')")
    kernel.run("%%prun\nmodel.module.up.bias.data += 1")
    kernel.run("model.up.bias.data += 2")
    line = "model._orig_mod.module.load_state_dict"
    assert f"`{line}(...)`" in kernel.run("%%prun\nmodel;").text
    quietly(kernel, f"%%prun\n{line}(best);")
    quietly(kernel, "%%prun\nassert total(model) == total(Net())")


def test_a_model_that_the_ranks_built_leaves_the_notebooks_baseline(kernel):
    kernel.run(f"built = baseline = Net()\n{TRAIN.replace('model', 'built')}")
    before = kernel.eval("total(baseline)")
    kernel.run("%%prun\nbuilt = DDP(Net())")
    quietly(kernel, "%nbdist fetch built")
    assert kernel.eval("(total(baseline), total(built) == total(Net()))") == (before, True)


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize(
    "edit", ["model.down = nn.Linear(6, 1)", "model = Net()", "model.up.bias.data += 1"]
)
def test_a_fetch_tells_of_what_the_ranks_refused_or_would_refuse(kernel, trained, edit, is_read):
    kernel.run(edit)
    if is_read:
        assert "to replace the notebook's" in kernel.run("%%prun\nmodel;").text
    assert "fetch undid" in kernel.run("%nbdist fetch model").text
    quietly(kernel, "%nbdist fetch model")


def test_a_fetch_that_undoes_only_the_mode_says_that(kernel, trained):
    kernel.run("model.eval()")
    said = kernel.run("%nbdist fetch model").text
    assert "eval() or train() again" in said and "undid" not in said


def test_a_librarys_closure_is_not_taken_for_an_edit(kernel):
    kernel.run("""
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
source = Net()
ema = AveragedModel(source, multi_avg_fn=get_ema_multi_avg_fn(0.5))
exec("def hook(*_): pass", library := {"__name__": "library"})
ema.handle = ema.module.up.register_forward_hook(library["hook"])""")
    quietly(kernel, "%%prun\nema.update_parameters(source)")
    quietly(kernel, "%nbdist fetch ema")


def test_pushing_an_optimizer_leaves_weights_that_the_notebook_changed(kernel):
    kernel.run("model = Net()\noptimizer, scheduler = trainers(model)")
    kernel.run("%%prun --push model,optimizer,scheduler\ntrain(model, optimizer, scheduler)")
    before = kernel.ranks("total(model)")
    kernel.run("nn.init.zeros_(model.up.weight)\noptimizer = trainers(model)[0]")
    said = kernel.run("%%prun --push optimizer\noptimizer;").text
    assert "--push model" in said and "--push optimizer" not in said
    assert kernel.ranks("total(model)") == before
    kernel.run("del optimizer, scheduler")
    kernel.run("%%prun\ndel optimizer, scheduler")


def test_a_fetch_of_a_scattered_name_tells_how_to_join_it(kernel):
    kernel.run("sliced = [0, 1, 2, 3]")
    kernel.run("%%prun --scatter sliced\nsliced[0] += 10")
    assert "sliced.reduce('cat')" in kernel.run("%nbdist fetch sliced").text
    assert kernel.eval("sliced.reduce('cat')") == [10, 1, 12, 3]
    assert "--reduce cat" in kernel.run("%nbdist fetch sliced --ranks 0").text
    kernel.run("%%prun --out sliced --reduce cat\nsliced")
    assert kernel.eval("sliced") == [10, 1, 12, 3]


def test_a_fetch_names_the_results_that_each_replica_collected(kernel):
    kernel.run("model = Net(); model.seen, model.limit = [], 3")
    kernel.run(f"{FRESH}model = DDP(model)\nmodel.module.seen.append(rank)")
    assert "`model.seen` came from rank 0" in kernel.run("%nbdist fetch model").text


def test_reading_a_list_that_a_job_may_be_filling_is_told(kernel):
    kernel.run("filled = []")
    job = kernel.run("%%prun --background\nfilled.append(1); print('on')\nthreading.Event().wait()")
    kernel.until(lambda: "on" in job.stdout)
    assert "a job is working" in kernel.run("len(filled)").stderr
    kernel.run("%nbdist interrupt")


def test_a_push_that_is_refused_names_all_that_must_go_with_it(kernel):
    kernel.run("whole = Net()\nsteps, rates = trainers(whole)")
    kernel.run("%%prun\ntrain(whole, steps, rates)")
    refusal = kernel.run("%%prun --push whole\npass", "TransferError").traceback
    assert "--push rates,steps,whole" in refusal
    kernel.run("%%prun --push rates,steps,whole\nassert rates.last_epoch == 0")


def test_an_edit_that_reaches_only_the_fetched_rank_says_that(kernel):
    kernel.run("split = {'lr': 1}")
    kernel.run("%%prun\nsplit['loss'] = rank")
    kernel.run("%nbdist fetch split\n%nbdist fetch split --ranks 0\nsplit['lr'] = 2")
    assert "reached only the ranks that it was fetched from" in kernel.run("%%prun\nsplit;").text


@pytest.mark.parametrize(
    ("layer", "line"), [("GRU", "model.eval()"), ("Linear", "model = model.to(device).eval()")]
)
def test_a_new_model_replaces_one_that_was_only_evaluated(kernel, layer, line):
    kernel.run("%%prun\nmodel = 0\ndel model")
    for value in (1, 2):
        kernel.run(
            f"model = Net(); model.more = nn.{layer}(1, 1); model.up.bias.data.fill_({value});"
        )
        quietly(kernel, f"%%prun\n{line}\nassert model.up.bias[0] == {value}")


def test_a_mode_that_ends_a_chain_of_calls_arrives(kernel):
    kernel.run("chained = Net().eval()")
    kernel.run("%%prun\nchained = DDP(chained).train()")
    kernel.run("chained.to('cpu').requires_grad_(True).eval();")
    assert kernel.ranks("{layer.training for layer in chained.modules()}") == [{False}] * 2


def test_a_fetch_drops_the_gradients_of_the_old_weights(kernel, trained):
    kernel.run("model(torch.ones(3)).sum().backward()\n%nbdist fetch model")
    assert kernel.eval("{p.grad for p in model.parameters()}") == {None}


def test_a_scheduler_for_an_optimizer_that_the_ranks_have_does_not_warn(kernel):
    kernel.run("late = Net()\nstepper = torch.optim.SGD(late.parameters(), lr=1)")
    kernel.run("%%prun\nstepper.step()")
    kernel.run("decay = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.5)")
    cell = kernel.run(
        "%%prun\nstepper.step(); decay.step()\nassert stepper.param_groups[0]['lr'] == 0.5"
    )
    assert not cell.text.strip()


def test_a_cell_is_told_each_way_out_once(kernel, trained):
    said = kernel.run("for layer in model.modules(): print(layer)").stderr
    assert said.count("%nbdist fetch model") == 1


OWN_PICKLING = {
    "passes its parts": "def __getstate__(self): return dict(vars(self))",
    "copies its parts": "def __setstate__(self, state): vars(self).update(copy.deepcopy(state))",
}


@pytest.mark.parametrize("maker", ["", "%%prun\n"])
@pytest.mark.parametrize("method", OWN_PICKLING.values(), ids=OWN_PICKLING)
def test_work_inside_a_fetched_object_with_its_own_pickling_is_seen(kernel, method, maker):
    kernel.run(f"class Run:\n    {method}")
    kernel.run("%%prun\nrun = 0\ndel run")
    kernel.run(f"{maker}run = Run(); run.log = {{'step': 0, 'lr': 0}}")
    kernel.run("%%prun\nrun.log['step'] = 1")
    kernel.run("%nbdist fetch run")
    quietly(kernel, "%%prun\nrun;")
    quietly(kernel, "assert run.log['step'] == 1\nrun.log['lr'] = 1")
    quietly(kernel, "%%prun\nassert run.log == {'step': 1, 'lr': 1}")
    kernel.run("%nbdist fetch run")
    kernel.run("%%prun\nrun.log['step'] = 2")
    assert "%nbdist fetch run" in kernel.run("print(run.log)").stderr
    kernel.run("run.log['lr'] = 2")
    cell = kernel.run("%%prun\nassert run.log['step'] == 2\nprint(run.log['lr'] == 2)")
    assert "True" in cell.stdout or "--push run" in cell.text


@pytest.mark.parametrize(
    "ties",
    [
        "def __getstate__(self): return {'k': self.k}\n"
        "    def __setstate__(self, state): self.__init__(state['k'])",
        "def __reduce__(self): return Tied, (self.k,)",
    ],
)
def test_a_closure_that_unpickling_makes_stays_with_its_object(kernel, ties):
    init = "def __init__(self, k): self.k, self.get = k, lambda: self.k"
    kernel.run(f"class Tied:\n    {init}\n    {ties}\ntied = Tied(0)")
    for k in (1, 2, 3):
        kernel.run(f"tied.k = {k}")
        quietly(kernel, f"%%prun\nassert tied.get() == {k}")
    quietly(kernel, "%%prun\ntied.k = 4\nassert tied.get() == 4")
    quietly(kernel, "%nbdist fetch tied\ntied.k += 1\nassert tied.get() == 5")


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("maker", ["", "%%prun\n"])
def test_a_parametrized_model_comes_home(kernel, norm, maker):
    kernel.run("%%prun\nnormed = 0\ndel normed")
    kernel.run(f"{maker}normed = Net(); nn.utils.parametrizations.{norm}(normed.up);")
    kernel.run("%%prun\nnormed = DDP(normed)\ntrain(normed, *trainers(normed))")
    quietly(kernel, "%nbdist fetch normed\nnormed.eval();")
    result = "normed(torch.ones(3)).tolist()"
    assert kernel.ranks(result) == [kernel.eval(result)] * 2


def test_an_optimizer_with_its_own_setstate_takes_an_edit(kernel):
    kernel.run("""
class Own(torch.optim.SGD):
    def __setstate__(self, state): super().__setstate__(state)
own = Own(Net().parameters(), lr=1)""")
    for n in (1, 2, 3):
        kernel.run(f"own.clip = {n}")
        quietly(kernel, f"%%prun\nown.step()\nassert own.clip == {n}")
    kernel.run("%%prun\nown.steps = 7")
    kernel.run("own.clip = 4")
    quietly(kernel, "%%prun\nassert (own.steps, own.clip) == (7, 4)")


VOCABULARY = """
class Vocabulary:
    def __init__(self, words):
        self.words, self.n, self.cache = words, 0, {}
        self.index = {word: i for i, word in enumerate(words)}
    def add(self, word):
        self.index[word] = len(self.words)
        self.words.append(word)
    def __getstate__(self): return self.words, self.n
    def __setstate__(self, state): self.__init__(state[0]); self.n = state[1]
words = ["a"]
vocabulary = Vocabulary(words)
"""


def test_an_index_that_setstate_makes_follows_on_both_sides(kernel):
    kernel.run(VOCABULARY)
    kernel.run("%%prun --push vocabulary,words\npass")
    kernel.run("vocabulary.add('b')")
    quietly(kernel, "%%prun\nassert vocabulary.index == {'a': 0, 'b': 1}\nvocabulary.add('c')")
    quietly(kernel, "%nbdist fetch vocabulary")
    quietly(kernel, "assert vocabulary.words is words and vocabulary.index['c'] == 2")


def test_an_assignment_leaves_the_ranks_what_pickling_leaves_out(kernel):
    kernel.run(VOCABULARY)
    kernel.run("%%prun --push vocabulary,words\nvocabulary.cache['a'] = 1")
    for n, between in enumerate(["pass", "%nbdist fetch vocabulary"], 1):
        kernel.run(f"{between}\nvocabulary.n = {n}")
        quietly(kernel, f"%%prun\nassert (vocabulary.n, vocabulary.cache) == ({n}, {{'a': 1}})")


def test_a_fetch_keeps_an_object_with_its_own_pickling_tied_to_its_named_parts(kernel):
    kernel.run("""
class Fitter:
    def __getstate__(self): return dict(vars(self))
inner, options, fitter = Net(), {'lr': 1}, Fitter()
fitter.model, fitter.options = inner, options""")
    kernel.run("%%prun\ntrain(fitter.model, *trainers(fitter.model))")
    quietly(kernel, "%nbdist fetch fitter")
    quietly(kernel, "assert fitter.model is inner and fitter.options is options")
    assert kernel.ranks("total(fitter.model)") == [kernel.eval("total(inner)")] * 2


@pytest.mark.parametrize(
    "body",
    [
        "def __init__(self, **items):\n        for key in items: setattr(self, key, items[key])\n"
        "    def __setattr__(self, key, item):\n        item = list(item) if type(item) is list else item\n"
        "        super().__setattr__(key, item); super().__setitem__(key, item)\n"
        "    __setitem__ = __setattr__",
        "def __init__(self, **items): super().__init__(items); self.__dict__ = self",
    ],
    ids=["copies lists", "is its own dict"],
)  # fmt: skip
def test_a_configs_keys_and_attributes_stay_one(kernel, body):
    kernel.run(f"class Easy(dict):\n    {body}\neasy = Easy(lr=0, dims=[])")
    for n in (1, 2):
        kernel.run(f"easy.lr = {n}\neasy.dims.append({n})")
        check = f"easy.lr == easy['lr'] == len(easy.dims) == len(easy['dims']) == {n}"
        quietly(kernel, f"%%prun\nassert {check}")
    quietly(kernel, "%%prun\neasy.best = 7\nassert easy['best'] == 7")
    kernel.run("easy.lr = 5")
    quietly(kernel, "%%prun\nassert (easy['lr'], easy.best) == (5, 7)")
    quietly(kernel, "%nbdist fetch easy\neasy.lr = 3\nassert (easy['lr'], easy.best) == (3, 7)")
    quietly(kernel, "%%prun\nassert (easy['lr'], easy.best) == (3, 7)")


def test_a_fetch_does_not_claim_to_undo_an_edit_that_arrived(kernel):
    kernel.run("%%prun\nimport pandas\nscores = pandas.DataFrame({'a': [1]})")
    kernel.run("%nbdist fetch scores\nscores['b'] = 1")
    quietly(kernel, "%%prun\nscores['c'] = scores.b + 1")
    quietly(kernel, "%nbdist fetch scores\nassert list(scores) == ['a', 'b', 'c']")


def test_a_fetched_rnn_may_be_moved_and_its_optimizer_may_have_a_hook(kernel):
    kernel.run("rnn = nn.LSTM(1, 1)\nhooked = torch.optim.SGD(rnn.parameters(), lr=1)")
    kernel.run("%%prun\nhooked.register_step_post_hook(lambda *_: None)\n"
               "rnn(torch.ones(2, 1))[0].sum().backward(); hooked.step()")  # fmt: skip
    quietly(kernel, "%nbdist fetch rnn, hooked\nrnn.to('cpu').eval();")
    quietly(kernel, "%%prun\nassert not rnn.training")


def test_another_subclass_of_dict_is_sent_as_pickle_would(kernel):
    kernel.run("""
class Guarded(dict):
    def items(self): return [pair for pair in super().items() if pair[0] != 'lock']
guarded = Guarded(a=1, lock=threading.Lock())""")
    assert kernel.eval("list(pool.run(lambda _, given: dict(given), guarded))") == [{"a": 1}] * 2


def test_a_table_of_functions_with_each_ranks_own_keys_differs(kernel):
    kernel.run("%%prun\nimport collections\nby_rank = collections.OrderedDict({rank: abs})")
    kernel.run("%nbdist fetch by_rank")
    assert kernel.eval("[list(table) for table in by_rank]") == [[0], [1]]
