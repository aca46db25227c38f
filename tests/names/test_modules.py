"""Settings and state in the user's own modules."""

import itertools
import re
import subprocess
import sys

import pytest

from nbdist.errors import is_users_file
from tests.names.fetching import SETUP, quietly

_numbers = itertools.count()


@pytest.fixture(scope="module")
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


def write(kernel, code, **modules):
    """Gives the modules names that no other test has, also in the code that it returns."""
    number = next(_numbers)

    def renamed(text):
        return re.sub(rf"\b({'|'.join(modules)})\b", rf"\1_{number}", text)

    for name, source in modules.items():
        (kernel.folder / f"{name}_{number}.py").write_text(renamed(source))
    return f"import importlib; importlib.invalidate_caches()\n{renamed(code)}"


def test_an_edit_in_a_module_reaches_what_the_ranks_took_from_it(kernel):
    (kernel.folder / "knobs.py").write_text("OPTIONS = {'lr': 0, 'opt': {'decay': 0}}")
    kernel.run("import knobs")
    kernel.run("%%prun\noptions = knobs.OPTIONS; inner = options['opt']")
    for lr in (1, 2):
        kernel.run(f"knobs.OPTIONS['lr'] = knobs.OPTIONS['opt']['decay'] = {lr}")
        quietly(kernel, f"%%prun\nassert options['lr'] == options['opt']['decay'] == {lr}")
    assert "`inner` holds an older copy of `knobs.OPTIONS`" in kernel.run("%%prun\ninner;").stderr
    kernel.run("%%prun\ninner = options['opt']")
    kernel.run("knobs.OPTIONS['opt']['decay'] = 3")
    quietly(kernel, "%%prun\nassert inner['decay'] == 3")


def test_replacing_what_the_ranks_put_in_a_modules_list_is_told(kernel):
    (kernel.folder / "tally.py").write_text("LOG = []\ndef add(x): LOG.append(x)")
    kernel.run("import tally")
    kernel.run("%%prun\ntally.add(1); mine = tally.LOG")
    kernel.run("tally.add(2)")
    assert "both sides changed `tally.LOG`" in kernel.run("%%prun\nmine;").stderr


@pytest.mark.parametrize(
    "call",
    [
        "list(pool.run(rates.rate))",
        "list(pool.map(rates.rate, range(2)))",
        "list(pool.run(functools.partial(rates.rate)))",
        "list(pool.run(rates.Schedule().rate))",
        "pool.map_combine(rates.rate, list, number_of_batches=2)",
    ],
)
def test_a_modules_function_that_is_given_directly_gets_the_modules_settings(kernel, call):
    (kernel.folder / "rates.py").write_text(
        "LR = 0\ndef rate(*_): return LR\nclass Schedule:\n    def rate(self, _): return LR"
    )
    kernel.run("import functools, rates")
    for lr in (len(call), 0):
        kernel.run(f"rates.LR = {lr}")
        assert kernel.eval(call) == [lr, lr]


TRAINER = """
import torch
BEST, SCALE, HISTORY, TOTAL = 0, 1, {'loss': []}, torch.zeros(2)
class Count: steps = 0
def report(): return BEST
def main(_):
    global BEST
    BEST += SCALE; HISTORY['loss'].append(1); TOTAL.add_(1); Count.steps += 1
"""


@pytest.mark.parametrize("how", ["run", "cell"])
def test_reading_what_the_ranks_changed_in_a_module_is_told(kernel, how):
    (kernel.folder / f"by_{how}.py").write_text(TRAINER)
    call = {"run": "pool.run(trainer.main);", "cell": "%%prun\ntrainer.main(0)"}[how]
    kernel.run(f"import by_{how} as trainer")
    quietly(kernel, call)
    quietly(kernel, "trainer.SCALE, trainer.main")
    reads = {f"trainer.{name}": name for name in ("BEST", "HISTORY", "TOTAL", "Count.steps")}
    reads |= {"trainer.report()": "BEST", f"from by_{how} import HISTORY\nHISTORY": "HISTORY"}
    for read, name in reads.items():
        assert f"ends with `by_{how}.{name}`" in kernel.run(read).stderr
    quietly(kernel, "trainer.BEST = 5\ntrainer.BEST")
    quietly(kernel, call)
    assert f"`by_{how}.BEST`" in kernel.run("trainer.BEST").stderr
    assert kernel.ranks("trainer.BEST") == [6, 6]


CONFIG = """
import functools, types
CFG = dict(lr=1)
_hidden = types.SimpleNamespace(lr=1)
K = 1
def get(): return _hidden
def by_getter(_): return get().lr
def by_default(_, cfg=CFG): return cfg["lr"]
def by_number(_, lr=1): return lr
def by_attribute(_): return by_attribute.lr
by_attribute.lr = 1
@functools.lru_cache
def cached(_): return K
@functools.singledispatch
def dispatched(_): return 1
def _step(_): return K
by_partial = functools.partial(_step)
"""
READ = "def read(_): return X if type(X) in (int, float) else X[0].bias.item()"
TRAIN = "from config import CFG\ndef by_import(_): return CFG['lr']"


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("function", "edit"),
    [
        ("train.by_import", "config.CFG['lr'] = N"),
        ("train.by_import", "from config import CFG; CFG['lr'] = N"),
        ("config.by_getter", "config.get().lr = N"),
        ("config.by_default", "config.CFG['lr'] = N"),
        ("config.by_number", "config.by_number.__defaults__ = (N,)"),
        ("config.by_attribute", "config.by_attribute.lr = N"),
        ("config.by_partial", "config.K = N"),
        ("config.cached", "config.K = N; config.cached.cache_clear()"),
        ("config.dispatched", "config.dispatched.register(int, lambda _: N)"),
    ],
)
def test_an_edit_arrives_however_the_modules_code_reaches_it(kernel, function, edit, has_run):
    cells = ["import config, train", *[f"assert pool.run({function}) == [1, 1]"] * has_run]
    for n in "23":
        cells += [f"{edit.replace('N', n)}\nassert pool.run({function}) == [{n}, {n}]"]
    for cell in write(kernel, "\0".join(cells), config=CONFIG, train=TRAIN).split("\0"):
        quietly(kernel, cell)


def test_an_edit_before_the_second_module_was_imported_arrives(kernel):
    code = "from config import CFG\nCFG['lr'] = 2\nimport train\nassert pool.run(train.by_import) == [2, 2]"
    quietly(kernel, write(kernel, code, config=CONFIG, train=TRAIN))


@pytest.mark.parametrize("where", ["config", "train"])
def test_what_a_ranks_import_made_of_its_rank_outlasts_an_edit_beside_it(kernel, where):
    sources = {
        "config": "import os, types\ncfg = types.SimpleNamespace(lr=1, place=-1)\n",
        "train": "import os\nfrom config import cfg\ndef read(_): return cfg.lr, cfg.place\n",
    }
    sources[where] += "cfg.place = int(os.environ.get('RANK', 9))"
    code = """
import config, train
for lr in (1, 2, 3):
    if lr > 1: config.cfg.lr = lr
    assert pool.run(train.read) == [(lr, 0), (lr, 1)]"""
    assert "both sides" not in kernel.run(write(kernel, code, **sources)).stderr


@pytest.mark.parametrize("imports", ["import train", "import config, train"])
def test_what_one_import_sets_in_another_module_stays_each_ranks_own(kernel, imports):
    config = """
import os, types
cfg = types.SimpleNamespace(place=None)
def setup():
    global NEW
    NEW = cfg.place = int(os.environ.get("RANK", 9))"""
    train = "import config\nconfig.setup()\ndef read(_): return config.cfg.place + config.NEW"
    code = f"{imports}\nassert pool.run(train.read) == [0, 2]"
    quietly(kernel, write(kernel, code, config=config, train=train))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise puts its frame back")
def test_an_error_in_an_import_shows_only_the_users_frames(kernel):
    cell = kernel.run(write(kernel, "import train", train="1 / 0"), "ZeroDivisionError")
    assert "1 / 0" in cell.traceback
    assert not re.search("frozen|imports.py|contextlib", cell.traceback)


LAZY = """
import os, sqlite3, types, numpy, torch.distributed as dist
_rank, _memo, _conn, _cfg, ready = None, {}, None, None, False
RANK = WORLD = LR = None
IS_DIST = dist.is_initialized()
rng = numpy.random.default_rng(int(os.environ.get("RANK", 9)))
def place(): return dist.get_rank() if dist.is_initialized() else 0
def singleton(_):
    global _rank
    if _rank is None: _rank = place()
    return _rank
def memo(_):
    if "place" not in _memo: _memo["place"] = place()
    return _memo["place"]
def connected(_):
    global _conn
    _conn = _conn or sqlite3.connect(":memory:")
    return place()
def guarded(_):
    global ready, WORLD
    if ready: return WORLD
    ready, WORLD = True, place()
    return WORLD
def setup(lr):
    global RANK, LR
    RANK = dist.get_rank() if dist.is_initialized() else 0
    LR = lr
def read(_): return RANK, LR
def distributed(_): return place() * IS_DIST
def draws(_): return int(rng.random() == numpy.random.default_rng(1).random())
def get():
    global _cfg
    if _cfg is None: _cfg = types.SimpleNamespace(opt={"lr": 1})
    return _cfg
"""


@pytest.mark.parametrize(
    "function", ["singleton", "memo", "connected", "guarded", "distributed", "draws"]
)
def test_what_a_module_makes_for_the_notebooks_process_stays_there(kernel, function):
    code = f"import lazy\nlazy.{function}(0)\nassert pool.run(lazy.{function}) == [0, 1]\nlazy.{function}(0)"
    quietly(kernel, write(kernel, code, lazy=LAZY))


def test_a_setup_passes_on_its_setting_but_not_the_notebooks_rank(kernel):
    kernel.run(write(kernel, "import lazy as last\nlast.setup(1)", lazy=LAZY))
    assert "Run that code on the ranks" in kernel.run("pool.run(last.read)").stderr
    quietly(kernel, "%%prun\nlast.setup(1)")
    quietly(kernel, "last.setup(2)\nassert pool.run(last.read) == [(0, 2), (1, 2)]")


@pytest.mark.parametrize("edit", ["lazy.get().opt['lr'] = 2", "c = lazy.get(); c.opt['lr'] = 2"])
def test_a_cells_edit_to_a_lazy_singleton_arrives(kernel, edit):
    code = f"import lazy\n{edit}\nassert pool.run(lambda _: lazy.get().opt['lr']) == [2, 2]"
    quietly(kernel, write(kernel, code, lazy=LAZY))


@pytest.mark.parametrize("first", ["model = None", "model = torch.nn.Linear(1, 1)"])
def test_a_modules_model_that_the_ranks_trained_is_kept(kernel, first):
    train = f"""
import torch
{first}
def build():
    global model
    model = torch.nn.Linear(1, 1)
def step(_):
    if model is None: build()
    model.bias.data.fill_(5)"""
    kernel.run(write(kernel, "import train as last\npool.run(last.step)", train=train))
    kernel.run("last.build()")
    cell = kernel.run("assert pool.run(lambda _: last.model.bias.item()) == [5, 5]")
    assert "kept the ranks' own" in cell.stderr
    kernel.run("%%prun\nlast.build()")
    quietly(kernel, "%%prun\nlast.model;")


def test_the_first_edit_to_a_modules_dict_leaves_the_ranks_their_other_keys(kernel):
    kernel.run(write(kernel, "import config as last", config="CFG = dict(lr=1, best=0, n=0)"))
    kernel.run("%%prun\nlast.CFG.update(best=rank, added=1)")
    kernel.run("last.CFG['lr'] = 2")
    quietly(kernel, "%%prun\nassert last.CFG == dict(lr=2, best=rank, n=0, added=1)")


def test_a_large_variable_is_hashed_only_after_code_has_named_it(kernel):
    big = """
class Counted:
    pickled = []
    def __getstate__(self): self.pickled.append(1); return {}
ROWS = [Counted(), *([n] for n in range(6000))]
def read(_): return ROWS[1][0]"""
    kernel.run(write(kernel, "import big as last\npool.run(last.read)", big=big))
    count = "len(vars(last)['Counted'].pickled)"
    before = kernel.eval(count)
    kernel.run("for _ in range(3): pool.run(last.read)")
    assert kernel.eval(count) == before
    kernel.run("last.ROWS[1].insert(0, 7)\nassert pool.run(last.read) == [7, 7]")


def test_a_registry_that_imports_and_the_notebook_fill_needs_no_note(kernel):
    registry = "ALL = {}\nclass Base:\n    def __init_subclass__(cls): ALL[cls.__name__] = cls"
    models = (
        "from registry import ALL, Base\nclass A(Base): n = 1\ndef build(name): return ALL[name].n"
    )
    code = "import models\nclass B(models.Base): n = 2\nassert list(pool.map(models.build, 'AB')) == [1, 2]"
    quietly(kernel, write(kernel, code, registry=registry, models=models))
    code = "import models\npool.run(lambda _: models.build('A'))\nmodels.build('A')"
    quietly(kernel, write(kernel, code, registry=registry, models=models))


@pytest.mark.parametrize(
    ("source", "before"),
    [
        ("import random\nX = random.random()", ""),
        ("import torch\nX = torch.nn.Sequential(torch.nn.Linear(1, 1))", ""),
        ("from config import K as X", "config.K = 2"),
    ],
)
def test_an_import_that_gives_the_ranks_another_value_is_told(kernel, source, before):
    code = f"import config\n{before}\nimport train as last"
    kernel.run(write(kernel, code, config=CONFIG, train=f"{source}\n{READ}"))
    for _ in range(2):
        assert ".X` another value" in kernel.run("pool.run(last.read)").stderr
    quietly(kernel, "last.X = last.X\nassert pool.run(last.read) == [last.read(0)] * 2")


def test_a_value_that_is_meant_to_be_each_ranks_own_needs_no_note(kernel):
    train = """
import os, time
def place(): return int(os.environ.get("RANK", 9))
SEED = 100 + place()
START = time.time()
def read(_): return SEED + (START < 0)"""
    code = "import train\nassert pool.run(train.read) == [100, 101]"
    quietly(kernel, write(kernel, code, train=train))


def test_a_file_that_was_edited_before_the_ranks_imported_it_is_told(kernel):
    kernel.run(write(kernel, "import train as last", train="N = 1\ndef read(_): return N"))
    edited = "N = 22\ndef read(_): return N"
    kernel.run(f"_ = __import__('pathlib').Path(last.__file__).write_text({edited!r})")
    said = kernel.run("pool.run(last.read)").stderr
    assert "imported another version" in said and "last.N" not in said
    quietly(kernel, "importlib.reload(last)\nassert pool.run(last.read) == [22, 22]")


@pytest.mark.parametrize("cache", ["cache", "lru_cache"])
@pytest.mark.parametrize("edit", ["config.get().lr = 2", "own = config.get(); own.lr = 2"])
def test_an_edit_to_what_a_modules_function_has_cached_is_told(kernel, cache, edit):
    config = f"import functools, types\n@functools.{cache}\ndef get(): return types.SimpleNamespace(lr=1)"
    code = f"import config\n{edit}\npool.run(lambda _: config.get().lr)"
    assert ".get` has cached" in kernel.run(write(kernel, code, config=config)).stderr


def test_autoreload_leaves_the_ranks_the_variables_that_it_leaves_the_notebook(new_kernel):
    kernel = new_kernel()
    source = "LR = 1\ndef read(_): return {}, LR"
    (path := kernel.folder / "edited.py").write_text(source.format(1))
    kernel.run("%load_ext autoreload\n%autoreload 2\n%nbdist start --cpus 2\nimport edited, nbdist")
    kernel.run("edited.LR = 5\npool = nbdist.current_pool()\npool.run(edited.read)")
    path.write_text(source.format(22))
    quietly(kernel, "assert pool.run(edited.read) == [edited.read(0)] * 2")
    assert kernel.eval("edited.read(0)[0]") == 22


def test_an_edit_from_before_nbdist_was_loaded_arrives(tmp_path):
    (tmp_path / "config.py").write_text("CFG = {'lr': 1}")
    (tmp_path / "train.py").write_text(TRAIN)
    program = """
from config import CFG
import train
CFG["lr"] = 2
import nbdist
with nbdist.DevicePool(cpus=1) as pool:
    print(*pool.run(train.by_import))"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"2\n", b"")


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        ("import config", "config.K", "config.K = n"),
        ("import config", "config.CFG['lr']", "config.CFG['lr'] = n"),
        ("class Setup:\n    class Inner: k = 0", "Setup.Inner.k", "Setup.Inner.k = n"),
        ("import os", "int(os.environ['SETTING'])", "os.environ['SETTING'] = str(n)"),
        ("", "1 + torch.is_anomaly_enabled()", "torch.set_anomaly_enabled(n == 2)"),
    ],
)
def test_each_open_map_keeps_the_settings_that_it_began_with(kernel, make, read, change):
    code = f"""{make}
maps = []
for n in (1, 2, 1):
    {change}
    maps.append(pool.map(lambda _: {read}, range(50)))
assert list(map(set, maps)) == [{{1}}, {{2}}, {{1}}]"""
    quietly(kernel, write(kernel, code, config=CONFIG))


CLOSURES = """
import functools
def make():
    lr, options = 1, {}
    def put(new):
        nonlocal lr
        lr = new
    def configure(**changes): options.update(changes)
    return (lambda _: options.get("lr", lr)), put, configure
read, put, configure = make()
def remembered(function):
    known, calls = {}, 0
    @functools.wraps(function)
    def wrapper(x):
        nonlocal calls
        calls = calls + 1
        if x not in known: known[x] = function(x)
        return known[x]
    return wrapper
double = remembered(lambda x: 2 * x)
"""


@pytest.mark.parametrize(("edit", "name"), [("put(2)", "lr"), ("configure(lr=2)", "options")])
def test_a_setting_in_a_modules_closure_is_told(kernel, edit, name):
    kernel.run(write(kernel, f"import config as last\nlast.{edit}", config=CLOSURES))
    assert f"`{name}` in a closure" in kernel.run("pool.run(last.read)").stderr
    quietly(kernel, f"%%prun\nlast.{edit}\nassert last.read(0) == 2")


def test_other_closures_of_a_module_need_no_note(kernel):
    code = """
import config
config.double(1)
getter, setter, _ = config.make()
setter(2)
assert pool.run(getter) == [2, 2] and pool.run(config.double) == [0, 2]"""
    quietly(kernel, write(kernel, code, config=CLOSURES))


def test_a_module_whose_file_is_half_edited_when_nbdist_is_loaded_does_no_harm(tmp_path):
    (tmp_path / "config.py").write_text(source := "LR = 1\ndef read(_): return LR")
    program = f"""
import config, pathlib
pathlib.Path("config.py").write_text("def (")
import nbdist
with nbdist.DevicePool(cpus=1) as pool:
    pathlib.Path("config.py").write_text({source!r})
    config.LR = 2
    print(*pool.run(config.read))"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"2\n", b"")


@pytest.mark.parametrize(
    ("read", "reset"),
    [("config.by_default", "config.CFG['lr'] = 1"), ("train.by_import", "config.CFG['lr'] = 1")],
)
def test_a_reset_to_the_imported_value_arrives_under_any_name(kernel, read, reset):
    cells = [
        "import config, train",
        "%%prun\nconfig.CFG['lr'] = 5",
        reset,
        f"%%prun\nassert {read}(0) == 1",
        f"%%prun\nassert train.CFG['lr'] == config.CFG['lr'] == {read}(0) == 1",
    ]
    for cell in write(kernel, "\0".join(cells), config=CONFIG, train=TRAIN).split("\0"):
        kernel.run(cell)


@pytest.mark.parametrize("first", ["", "last.CFG['lr'] = 2"])
def test_reading_what_the_ranks_changed_through_a_default_is_told(kernel, first):
    kernel.run(write(kernel, f"import config as last\n{first}", config=CONFIG))
    kernel.run("%%prun\nlast.CFG['lr'] = 3")
    assert ".CFG`, but the ranks" in kernel.run("last.by_default(0)").stderr


def test_reloading_an_unedited_module_resets_what_the_ranks_set(kernel):
    cells = (
        "import dial|%%prun\ndial.LR = dial.EXTRA = 5; dial.LOG.append(1)|importlib.reload(dial)|"
    )
    cells += "%%prun\nassert (dial.LR, dial.LOG, dial.EXTRA, dial.RANK) == (1, [], 5, rank)"
    source = "import os\nLR, LOG = 1, []\nRANK = int(os.environ.get('RANK', 0))"
    *before, last = write(kernel, cells, dial=source).split("|")
    for cell in before:
        quietly(kernel, cell)
    assert ".LR" not in kernel.run(last).stderr


def test_a_library_is_known_by_its_record_in_any_folder(tmp_path, monkeypatch):
    (record := tmp_path / "tool-1.dist-info").mkdir()
    (record / "RECORD").write_text("tool/core.py,sha256=x,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_users_file(str(tmp_path / "tool" / "core.py"))
    assert is_users_file(str(tmp_path / "mine.py"))


def test_a_graph_of_sets_in_a_module_or_a_variable_holds_nothing_up(kernel):
    source = """
class Node:
    def __init__(self, name): self.name, self.near = name, set()
def clique(size):
    nodes = [Node(name) for name in range(size)]
    for node in nodes: node.near.update(nodes)
    return nodes
ALL = clique(12)"""
    kernel.run(write(kernel, "import graphs\nmine, other = graphs.clique(12), graphs.ALL", graphs=source))  # fmt: skip
    assert kernel.ranks("len(mine[0].near), len(other[0].near)") == [(12, 12)] * 2
    kernel.run("mine[0].near.pop()")
    assert kernel.ranks("len(mine[0].near)") == [11] * 2
    kernel.run("%nbdist fetch mine")
    assert kernel.eval("len(mine[0].near)") == 11
