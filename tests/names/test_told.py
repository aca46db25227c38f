"""No stale value without a word: generated notebooks, and what they do not generate."""

import pytest

from tests.names import generated


def test_generated_notebooks_read_as_one_kernel_would(kernel):
    tally = generated.Tally()
    generated.prepare(kernel)
    hard = (175, 310, 870, 1340, 1539, 1568, 1954, 10109, 100652, 101407, 101936, 200542, 200723)
    for seed in (*range(25), *hard):
        generated.compare(kernel, seed, tally)
    assert not tally.silently_wrong and not tally.needless_notes
    assert tally.noted.total() <= 11  # The later seeds were chosen for being hard.


def test_a_thread_that_runs_between_two_pool_cells(kernel):
    kernel.run("""
import os, threading
box = [1]
os.mkfifo("go"), os.mkfifo("done")
def later():
    open("go").read()
    box[0] = 2
    open("done", "w").close()
threading.Thread(target=later).start()""")
    kernel.run("%%prun\nassert box[0] == 1")
    (kernel.folder / "go").write_text("")
    (kernel.folder / "done").read_text()
    assert kernel.ranks("box[0]") == [2, 2]


@pytest.mark.parametrize(
    "work",
    [
        "net.bias.data += 1",
        "net(torch.ones(1)).backward(); torch.optim.SGD(net.parameters(), lr=1).step()",
        "net = torch.nn.parallel.DistributedDataParallel(net)",
    ],
)
def test_an_ordinary_cell_is_told_that_the_ranks_model_has_moved_on(kernel, work):
    kernel.run("net = torch.nn.Linear(1, 1)")
    kernel.run("@torch.no_grad()\ndef evaluate(): return net(torch.ones(1))")
    kernel.run("%%prun --push net\nnet(torch.ones(1));")
    assert not kernel.run("evaluate()").stderr
    kernel.run(f"%%prun\n{work}")
    save = "torch.save(net.state_dict(), 'net.pt')"
    magics = ("%timeit -n1 -r1 net.training", "!echo {net.training}", "%env MODE=$net.training")
    for cell in ("evaluate()", save, f"%%capture\n{save}", *magics):
        assert kernel.run(cell).stderr.count("%nbdist fetch net") == 1
    assert not kernel.run("net = torch.nn.Linear(1, 1)\nevaluate()").stderr
    assert "--push net" in kernel.run("%%prun\nnet;").text
    assert not kernel.run("%%prun\n!true").stderr
    assert "%nbdist fetch net" in kernel.run("evaluate()").stderr


def test_an_edit_that_misses_what_the_ranks_assigned_is_told_to_its_holders(kernel):
    kernel.run("conf = {'opt': {'lr': 1}}")
    kernel.run("%%prun\nconf = {'opt': {'lr': 1}}\npart, apart = conf['opt'], [1]")
    kernel.run("conf['opt']['lr'] = 2")
    assert not kernel.run("%%prun\napart;").text.strip()
    for cell in ("part", "conf", "part"):
        assert "`conf`" in kernel.run(f"%%prun\n{cell};").text


def test_a_pool_that_the_magics_do_not_use_follows_the_cells_too(kernel):
    kernel.run("other, log = nbdist.DevicePool(cpus=1), []")
    kernel.run("other.run(lambda _: log.append(1));")
    assert "pool.fetch('log')" in kernel.run("len(log)").stderr
    kernel.run("log.clear()")
    assert kernel.eval("list(other.run(lambda _: log.append(2) or log))") == [[2]]
    kernel.run("other.close()")
    assert not kernel.run("len(log)").stderr


def test_a_frame_is_edited_in_place(kernel):
    kernel.run("frame = __import__('pandas').DataFrame({'a': [1.0, 2.0]})")
    kernel.run("%%prun\nheld = [frame]")
    kernel.run("frame['b'] = frame.a * 2")
    assert not kernel.run("%%prun\nassert held[0].b.tolist() == [2, 4]").text.strip()


def test_a_mode_that_the_notebook_sets_again_arrives(kernel):
    kernel.run("drop = torch.nn.Sequential(torch.nn.Dropout()).eval()")
    kernel.run("%%prun\ndrop.train();")
    kernel.run("drop.eval();")
    assert kernel.ranks("drop[0].training") == [False, False]


def test_seeding_the_notebook_is_told_once_and_not_copied(kernel):
    kernel.run("import random\nrandom.seed(7); torch.manual_seed(7);")
    assert "random.seed(7 + rank); torch.manual_seed(7 + rank)" in kernel.run("%%prun\npass").text
    assert not kernel.run("%%prun\npass").text.strip()
    assert len(set(kernel.ranks("torch.rand(1).item()"))) == 2
    kernel.run("torch.manual_seed(8);")
    assert not kernel.run("%%prun\ntorch.manual_seed(rank);").text.strip()
    kernel.run("torch.manual_seed(9);")
    assert "torch.manual_seed(9 + rank)" in kernel.run("%%prun\npass").text


def test_a_cell_that_spoils_rank_is_told(kernel):
    assert "`rank` has another value" in kernel.run("%%prun\nfor rank in range(2): pass").text
    assert not kernel.run("%%prun\nrank = nbdist.get_rank()").text.strip()


@pytest.mark.parametrize(
    ("switch", "read"),
    [
        ("torch.backends.cudnn.allow_tf32 = not {}", "not torch.backends.cudnn.allow_tf32"),
        ("torch.backends.cuda.matmul.allow_tf32 = {}", "torch.backends.cuda.matmul.allow_tf32"),
        ("torch.autograd.set_detect_anomaly({})", "torch.is_anomaly_enabled()"),
        ("torch.set_grad_enabled(not {})", "not torch.is_grad_enabled()"),
        ("torch.backends.cuda.enable_math_sdp(not {})", "not torch.backends.cuda.math_sdp_enabled()"),
        ("import numpy; numpy.seterr(over='raise' if {} else 'warn')", "numpy.geterr()['over'] == 'raise'"),
        ("import sklearn; sklearn.set_config(transform_output='pandas' if {} else 'default')", "sklearn.get_config()['transform_output'] == 'pandas'"),
    ],
)  # fmt: skip
def test_the_ranks_follow_a_switch_on_and_off(kernel, switch, read):
    for on in (True, False):
        kernel.run(switch.format(on))
        assert kernel.ranks(read) == kernel.ranks(read) == [on, on]
    assert kernel.ranks(f"{switch.format(True)}\n{read}") == [True, True]
    kernel.run(switch.format(False))  # It leaves the notebook's as it was.
    assert kernel.ranks(read) == [False, False]


def test_each_queued_job_has_the_switches_from_when_it_was_submitted(kernel):
    kernel.run("""
jobs = [pool.submit(lambda _: dist.barrier())]
for dtype in (torch.float64, torch.float32):
    torch.set_default_dtype(dtype)
    jobs.append(pool.submit(lambda _: torch.ones(1).element_size()))""")
    assert kernel.eval("[job.result()[0] for job in jobs[1:]]") == [8, 4]


def test_loading_a_whole_model_names_the_class_to_push(kernel):
    kernel.run("class Saved(torch.nn.Linear): pass\ntorch.save(Saved(1, 2), 'whole.pt')")
    load = "torch.load('whole.pt', weights_only=False).out_features"
    assert "--push Saved" in kernel.run(f"%%prun\n{load}", "RankError").traceback
    assert kernel.ranks(load, "--push Saved") == [2, 2]


def test_an_object_whose_setstate_reads_globals_arrives(kernel):
    kernel.run("""
import time
STEP = 3
def doubled(n): return 2 * n
class Stamped:
    def __setstate__(self, state): self.n, self.when = doubled(STEP), time.time()
stamped = Stamped(); stamped.n = 0""")
    assert kernel.ranks("stamped.n") == [6, 6]
    kernel.run("STEP = 4")
    assert kernel.eval("list(pool.run(lambda _, given: given.n, stamped))") == [8, 8]


@pytest.mark.parametrize("mend", ["del gone", "gone = gone"])
def test_reading_what_the_notebook_deleted_is_told(kernel, mend):
    kernel.run("gone = 0.1")
    kernel.run("%%prun\ngone;")
    kernel.run("del gone")
    for _ in range(2):
        assert "`gone` was deleted" in kernel.run("%%prun\nassert gone == 0.1").text
    assert not kernel.run(f"%%prun\n{mend}").text.strip()
    assert not kernel.run("%%prun\ntry: gone\nexcept NameError: pass").text.strip()


def test_a_pushed_value_is_not_taken_for_a_deleted_one(kernel):
    kernel.run("__import__('nbdist').current_pool().push(only_there=[1])")
    assert not kernel.run("%%prun\nonly_there;").text.strip()


def test_a_reset_inside_exec_arrives(kernel):
    kernel.run("total, seen = 0, []")
    kernel.run("%%prun\ntotal += 1; seen.append(1)")
    kernel.run("exec('total = 0', {})")
    assert kernel.ranks("total") == [1, 1]
    kernel.run("exec('total = 0; seen.clear()')")
    assert kernel.ranks("total, seen") == [(0, [])] * 2


@pytest.mark.parametrize(
    ("base", "items", "edit"),
    [
        ("dict", "{'lr': 1}", "own['lr'] = 2"),
        ("collections.OrderedDict", "{'lr': 1}", "own['decay'] = 2"),
        ("list", "[1]", "own.append(2)"),
        ("list", "range(500)", "own[250] = 2"),
        ("set", "[1]", "own.add(2)"),
        ("collections.deque", "[1]", "own[0] = 2"),
    ],
)
def test_a_change_to_the_items_of_the_users_own_container_is_told(kernel, base, items, edit):
    kernel.run(f"import collections\nclass Own({base}): pass\nown = Own({items})")
    kernel.run("%%prun\nlen(own)")
    assert not kernel.run("len(own)").stderr
    kernel.run(f"%%prun\n{edit}")
    assert "%nbdist fetch own" in kernel.run("len(own)").stderr


@pytest.mark.parametrize(
    "definition",
    [
        "def uses(x=best): pass",
        "uses = lambda *, x=best: x",
        "class Uses:\n    x: int = best",
        "class Uses:\n    def method(self, x=best): pass",
        "import functools\n@functools.lru_cache(best)\ndef uses(): pass",
    ],
)
def test_a_definition_that_takes_a_value_which_the_ranks_changed_is_told(kernel, definition):
    kernel.run("best = 1")
    kernel.run("%%prun\nbest += 1")
    assert not kernel.run("def later(): return best").stderr
    assert "fetch best" in kernel.run(definition).stderr


@pytest.fixture
def stepped(kernel):
    kernel.run("import torch\nnet = torch.nn.Linear(1, 1); sgd = torch.optim.SGD(net.parameters())")
    kernel.run("%%prun --push net,sgd\nnet(torch.ones(1)).backward(); sgd.step()")


@pytest.mark.parametrize(
    ("edit", "check"),
    [
        ("for group in sgd.param_groups: group['lr'] = 5", "sgd.param_groups[0]['lr'] == 5"),
        (
            "for weight in net.parameters(): weight.requires_grad = False",
            "not net.bias.requires_grad",
        ),
        ("net.eval();", "not net.training"),
    ],
)
def test_a_cell_that_only_sets_is_not_told_to_fetch(kernel, stepped, edit, check):
    assert not kernel.run(edit).text.strip()
    assert not kernel.run(f"%%prun\nassert {check}").text.strip()
    assert "%nbdist fetch net" in kernel.run("for weight in net.parameters(): weight.sum()").text


def test_zero_grad_in_the_notebook_is_told_to_miss_the_ranks(kernel, stepped):
    kernel.run("sgd.zero_grad()")
    assert (
        "put the notebook's `sgd.zero_grad()` in a %%prun cell" in kernel.run("%%prun\npass").text
    )


def test_a_dict_that_is_its_own_attributes_stays_one(kernel):
    kernel.run("""
class AttrDict(dict):
    def __init__(self, **settings): super().__init__(settings); self.__dict__ = self
knobs_of_run = AttrDict(lr=1, step=0)""")
    kernel.run("%%prun\nknobs_of_run;")
    kernel.run("knobs_of_run.lr = 2")
    kernel.run("%%prun\nknobs_of_run.step = 5; assert knobs_of_run == {'lr': 2, 'step': 5}")
    kernel.run("%nbdist fetch knobs_of_run")
    assert kernel.eval("(knobs_of_run.step, knobs_of_run['step'])") == (5, 5)


@pytest.mark.parametrize(
    "freeze", ["for layer in normed.modules(): hold(layer)", "normed.apply(hold)"]
)
def test_holding_some_layers_again_arrives_or_is_told(kernel, freeze):
    kernel.run(f"""
import torch
def hold(layer):
    if isinstance(layer, torch.nn.BatchNorm1d): layer.eval()
normed = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
{freeze}""")
    kernel.run("%%prun --push normed\nnormed.train();")
    kernel.run(freeze)
    said = kernel.run("%%prun\nprint(normed[1].training)").text
    assert "False" in said or "--push normed" in said


@pytest.mark.parametrize(
    ("value", "reading", "write"),
    [
        ("np.zeros(100_000)", "x.sum()", "x[7] = 1"),
        ("np.zeros((1000, 1000), order='F')", "x.T @ x[0]", "np.add.at(x, (3, 5), 1)"),
        ("frame(50_000)", "x.describe(), x.values, x.loc[3]", "x.fillna(0, inplace=True)"),
        ("frame(50_000)", "x.groupby('s').n.sum()", "x['s'] = x['s'].str.upper()"),
        ("torch.zeros(100_000)", "x.data.sum()", "x.data[7] = 1"),
        # These are too large to hash after each call.
        ("frame(3_000_000)[['n']]", "x.n.sum()", "x['n'] *= 2"),
        ("frame(8_000_000)[['n']]", "x.n.sum()", "x.loc[7, 'n'] = 5"),
        ("np.zeros(2**24)", "x.sum()", "x[7] = 1"),
        ("torch.zeros(2**25)", "x.numpy().sum()", "x.numpy()[7] = 1"),
    ],
)
def test_a_write_to_a_large_value_in_a_function_is_told(kernel, value, reading, write):
    kernel.run(f"""
import numpy as np, pandas as pd
def frame(n): return pd.DataFrame({{"n": np.r_[1, np.nan, np.ones(n)], "s": "a"}})
def read(x): {reading}
def write(x): {write}
large = {value}""")
    kernel.run("%%prun --push large\nread(large)")
    assert not kernel.run("read(large)").stderr
    kernel.run("%%prun\nwrite(large)")
    assert "%nbdist fetch large" in kernel.run("read(large)").stderr


@pytest.mark.parametrize(
    ("work", "load", "is_told"),
    [
        ("", "loaded.load_state_dict(saved)", False),
        ("", "loaded.load_state_dict({}, strict=False)", True),
        ("loaded.eval()", "loaded.load_state_dict(saved)", True),
        ("loaded.eval()", "loaded.load_state_dict(saved); loaded.eval()", False),
        ("loaded.eval(); loaded.limit = 2", "loaded.load_state_dict(saved); loaded.eval()", True),
    ],
)
def test_a_load_in_the_notebook_excuses_only_what_it_brings(kernel, work, load, is_told):
    kernel.run("loaded = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())")
    kernel.run("loaded.limit = 1")
    train = "loaded[0].bias.data += 1\ntorch.save(loaded.state_dict(), f'{rank}.pt')"
    kernel.run(f"%%prun --push loaded\n{work}\n{train}")
    kernel.run(f"saved = torch.load('0.pt')\n{load}")
    assert ("%nbdist fetch loaded" in kernel.run("loaded(torch.ones(1))").stderr) == is_told


def test_loading_an_optimizer_is_no_edit_to_its_model(kernel):
    kernel.run("part = torch.nn.Linear(1, 1)\nadam = torch.optim.Adam(part.parameters())")
    kernel.run("%%prun --push part,adam\npart.bias.sum().backward(); adam.step()")
    kernel.run("adam.load_state_dict(torch.optim.Adam(part.parameters()).state_dict())")
    assert not kernel.run("%%prun\npart;").stderr


def test_a_gradient_hook_that_is_added_later_is_told(kernel):
    kernel.run("masked = torch.nn.Linear(1, 1)")
    assert not kernel.run("%%prun\nmasked;").stderr
    kernel.run("masked.weight.register_hook(lambda gradient: gradient * 0);")
    assert "hooks on the tensors of `masked`" in kernel.run("%%prun\nmasked;").stderr


def test_a_holder_of_two_trained_models_names_both(kernel):
    kernel.run("G, D = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)\nnets = {'G': G, 'D': D}")
    kernel.run("%%prun\nG.bias.data += 1; D.bias.data += 1")
    assert "%nbdist fetch D, G," in kernel.run("nets['G'].bias").stderr


def test_a_pool_is_no_holder_of_what_it_has_sent(kernel):
    kernel.run("sent = torch.nn.Linear(1, 1)")
    kernel.run("%%prun\nsent.bias.data += 1")
    kernel.run("from nbdist.wire.twins import reach")
    assert kernel.run("id(sent._parameters) in reach([pool], 10**5)").value == "False"


def test_a_setting_that_the_ranks_do_not_follow_is_told(kernel):
    kernel.run("import pandas as pd\npd.set_option('display.max_rows', 9)")
    assert not kernel.run("%%prun\npass").stderr
    kernel.run("torch.set_default_device('meta')")
    said = kernel.run("%%prun\npass").stderr
    kernel.run("torch.set_default_device(None)")
    assert "`torch.set_default_device`" in said
    assert not kernel.run("%%prun\ntorch.set_default_device(None)").stderr


def test_a_kept_value_stays_kept_though_the_ranks_undo_their_change(kernel):
    new = "sgd = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0)"
    kernel.run(new)
    kernel.run("%%prun --push sgd\nsgd.param_groups[0]['lr'] = 1")
    kernel.run(new)
    assert "--push sgd" in kernel.run("%%prun\nbox = [sgd]\nsgd.param_groups[0]['lr'] = 0").stderr
    kernel.run("sgd.param_groups[0]['lr'] = 5")
    assert "--push sgd" in kernel.run("%%prun\nsgd, box[0].param_groups[0]['lr'];").stderr


@pytest.mark.parametrize(
    ("on_ranks", "here", "read", "expected"),
    [
        ("os.environ['MODE'] = 'b'", "os.environ['MODE'] = 'a'", "os.environ['MODE']", "a"),
        ("os.environ['MODE'] = 'b'", "%env MODE=a", "os.environ['MODE']", "a"),
        ("os.environ['MODE'] = 'b'", "os.environ.update(MODE='a')", "os.environ['MODE']", "a"),
        ("os.environ['MODE'] = 'b'", "%env MODE\nos.environ['OTHER'] = ''", "os.environ['MODE']", "b"),
        ("os.environ['DEBUG'] = '1'", "os.environ.pop('DEBUG', None)", "os.getenv('DEBUG')", None),
        ("os.chdir('/')", "os.chdir(home)", "os.getcwd() == home", True),
        ("os.chdir('/')", "%cd -q $home", "os.getcwd() == home", True),
    ],
)  # fmt: skip
def test_setting_the_environment_back_arrives(kernel, on_ranks, here, read, expected):
    kernel.run("import os\nhome = os.getcwd()\nos.environ['MODE'] = 'a'")
    kernel.run(f"%%prun\n{on_ranks}")
    kernel.run(here)
    assert kernel.ranks(read) == [expected] * 2


def test_autocast_around_a_call_is_told_once(kernel):
    calls = "with torch.autocast('cpu'):\n    for _ in range(3): pool.run(work)"
    assert kernel.run(f"def work(_): pass\n{calls}").text.count("`torch.autocast`") == 1
    own = "def work(_):\n    with torch.autocast('cpu'): pass"
    assert not kernel.run(f"{own}\n{calls}").text.strip()


@pytest.mark.parametrize(
    ("make", "place"),
    [
        ("import pandas\nowner = pandas.DataFrame({'a': [1]})", "owner.attrs['unit']"),
        ("import array\nowner = {'a': array.array('i', [0])}", "owner['a'][0]"),
        *(
            (f"{kind.before}\n{kind.make}".replace("V", "owner"), kind.read.replace("V", "owner"))
            for kind in generated.LATER_KINDS.values()
        ),
    ],
)
def test_edits_to_an_object_with_its_own_pickling_keep_arriving(kernel, make, place):
    kernel.run(make)
    for n in range(5):
        kernel.run(f"{place} = {n}")
        assert not kernel.run(f"%%prun\nassert {place} == {n}").text.strip()


def test_the_ranks_edit_to_a_part_that_setstate_copied_is_not_lost(kernel):
    kind = generated.LATER_KINDS["copied state"]
    kernel.run(f"{kind.before}\n{kind.make}".replace("V", "copier"))
    kernel.run("%%prun\ncopier.table['best'] = 1")
    assert "%nbdist fetch copier" in kernel.run("print(copier.table)").stderr
    kernel.run("copier.table['lr'] = 2")
    assert "--push copier" in kernel.run("%%prun\nassert copier.table['best'] == 1").text


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("class Both(dict): pass", "both['a']", "both['b']"),
        ("class Both(dict):\n    __setattr__ = dict.__setitem__\n"
         "    def __getattr__(self, k): return self[k] if k in self else object.__getattribute__(self, k)",
         "both.a", "both.b"),
        ("class Both:\n    def __getstate__(self): return dict(vars(self))", "both.a", "both.b"),
        ("Both = lambda: torch.nn.GRU(1, 1)", "both.dropout", "both.training"),
    ],
)  # fmt: skip
def test_each_side_sets_its_own_key_of_an_object_with_its_own_pickling(kernel, kind, first, second):
    kernel.run(f"{kind}\nboth = Both()\n{first} = {second} = 0")
    kernel.run("%%prun --push both\npass")
    for n in (1, 2, 2, 0):
        kernel.run(f"%%prun\n{first}, {second} = {n + 10}, 9")
        kernel.run(f"{second} = {n}")
        check = f"%%prun\nassert ({first}, {second}) == ({n + 10}, {n})"
        assert not kernel.run(check).text.strip()
    kernel.run(f"{second} = [1]")
    assert "--push both" in kernel.run(f"%%prun\nassert {first} == 10").text


def test_an_estimators_parameters_arrive_and_leave_the_ranks_their_fit(kernel):
    kernel.run("from sklearn.linear_model import Ridge\nridge = Ridge()")
    for _ in range(2):
        kernel.run("%%prun\nridge.fit([[0], [1]], [0, 1]); ridge.alpha = 9")
        kernel.run("ridge.set_params(alpha=3);")
        assert kernel.ranks("ridge.alpha, len(ridge.coef_)") == [(3, 1)] * 2
