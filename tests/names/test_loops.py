"""Writes that leave the notebook's value as it was, under keys and names that the code computes."""

import pytest

SETUP = """
import functools
class Settings:
    def __init__(this): this.lr, this.wd, this.best = 1, 1, 1
    def update(this, **changes): this.__dict__.update(changes)
    def set(this, *_, loud=False, **changes):
        for key, value in changes.items(): setattr(this, key, value)
    def reset(this): this.lr = this.wd = 1
    @staticmethod
    def restore(other): other.lr = other.wd = 1
class Child(Settings):
    def reset(this): super().reset()
    @property
    def rates(this): return vars(this)
    @rates.setter
    def rates(this, value): this.lr = this.wd = value
    def __setitem__(this, key, value): setattr(this, key, value)
def reset_all(*settings):
    for one in settings: one.reset()
def put_in(key, table=None):
    if table is None: table = cfg
    table[key] = 1
def put_for(mode):
    if mode == "rate": key = "lr"
    else: key = "best"
    cfg[key] = 1
def put(table, key): table[key] = 1
args = Child(); reset = args.reset
cfg = {"lr": 1, "wd": 1, "best": 1}; defaults = {"lr": 1, "wd": 1}; names = ["lr", "wd"]
"""


@pytest.fixture
def halved(kernel):
    kernel.run(SETUP)
    kernel.run("%%prun\nfor table in (cfg, vars(args)): table.update(lr=.5, wd=.5, best=.5)")


@pytest.mark.parametrize(
    "edit",
    [
        "for k, v in defaults.items(): cfg[k] = v",
        "for k, v in {'lr': 1, 'wd': 1}.items(): cfg[k] = v",
        "for k, v in [('lr', 1), ('wd', 1)]: cfg[k] = v",
        "for k in defaults: cfg[k] = 1",
        "for k in sorted(defaults.keys()): put(cfg, k)",
        "for k in names:\n    key = k; cfg[key] = 1",
        "for k in ['best', 'wd']: pass\ncfg[k] = cfg['lr'] = 1",
        "cfg.update(**defaults)",
        "made = None\nif made is None:\n    made = 1; cfg['lr'] = cfg['wd'] = 1",
        "for k, v in defaults.items(): setattr(args, k, v)",
        "args.update(lr=1, wd=1)",
        "args.set(loud=True, **defaults)",
        "args.reset()",
        "reset()",
        "Settings.reset(args)",
        "Child.reset(args)",
        "args.rates = 1",
        "args['lr'] = args['wd'] = 1",
        "reset_all(args)",
        "both = [args]; reset_all(*both)",
        "for one in {'only': args}.values(): one.reset()",
        "cfg['wd'] = 1; put_for('rate')",
        "cfg['wd'] = 1; put_in('lr'); put_in('best', {})",
        "put_cfg = functools.partial(put, cfg); put_cfg('lr'); put_cfg('wd')",
        "if names[0] == 'lr': key = 'lr'\nelse: key = 'best'\ncfg[key] = cfg['wd'] = 1",
        "Settings().restore(args); args.restore(args)",
    ],
)
def test_each_key_arrives_and_no_other(kernel, halved, edit):
    kernel.run(edit)
    table = "cfg" if "cfg" in edit else "vars(args)"
    assert not kernel.run(f"%%prun\nfound = list({table}.values())").text.strip()
    assert kernel.ranks("found") == [[1, 1, 0.5]] * 2


@pytest.mark.parametrize(
    "edit",
    [
        "for k in 'lr wd'.split(): cfg[k] = 1",
        "for k in ['LR', 'WD']:\n    key = k.lower(); cfg[key] = 1",
        "for k in ['LR'.lower(), 'wd']: cfg[k] = 1",
        "for k in iter(names): put(cfg, k)",
        "for k, v in zip(names, [1, 1]): cfg[k] = v",
        "for k in names:\n    cfg[k] = 1\n    break",
        "for k in names: cfg[k] = 1\nnames.append('best')",
        "cfg.update(defaults); defaults['best'] = 1",
        "put_for('RATE'.lower())",
        "stage = 0\nfor _ in range(2):\n    if stage == 1: cfg['lr'] = 1\n    stage = 1",
        "put_in('best', dict())",
        "put_in(**dict(key='lr'))",
    ],
)
def test_keys_that_cannot_be_worked_out_are_told(kernel, halved, edit):
    kernel.run(edit)
    assert "--push cfg" in kernel.run("%%prun\nassert cfg['best'] == .5").text


def test_a_test_on_a_name_that_a_later_call_assigns_is_told(kernel, halved):
    kernel.run("mode = 'warm'\ndef go_on():\n    global mode; mode = 'train'")
    kernel.run("if mode == 'warm': cfg['lr'] = 1\ngo_on()")
    assert "--push cfg" in kernel.run("%%prun\ncfg;").text


def test_lists_under_a_loops_keys_are_cleared(kernel):
    kernel.run("curves = {'loss': [], 'score': []}")
    kernel.run("%%prun\nfor curve in curves.values(): curve.append(1)")
    kernel.run("for k in curves: curves[k].clear()")
    assert kernel.ranks("curves") == [{"loss": [], "score": []}] * 2


@pytest.mark.parametrize(
    ("make", "change", "reset"),
    [
        ("Table(opt=Table(lr=1))", "conf.opt.lr = 2", "conf.opt.lr = 1"),
        ("Holder()", "conf.table['lr'] = 2", "conf.table['lr'] = 1"),
        ("Holder()", "conf.table['lr'] = 2", "getattr(conf, '_table')['lr'] = 1"),
        ("Plain()", "conf.lr = 2", "conf.__init__()"),
    ],
)
def test_a_write_by_a_way_that_code_computes_arrives_or_is_told(kernel, make, change, reset):
    kernel.run(f"""
import dataclasses
class Table(dict):
    __setattr__ = dict.__setitem__
    def __getattr__(self, key): return self[key] if key in self else object.__getattribute__(self, key)
class Holder:
    def __init__(self): self._table = {{"lr": 1}}
    table = property(lambda self: self._table)
@dataclasses.dataclass
class Plain:
    lr: int = 1
conf = {make}""")
    kernel.run(f"%%prun --push conf\n{change}")
    kernel.run(reset)
    said = kernel.run(f"%%prun\nprint({change.partition(' = ')[0]} == 1)").text
    assert "True" in said or "--push conf" in said


def test_a_loop_that_calls_the_pool_writes_one_item_a_round(kernel):
    kernel.run("first, second = [], []\ndef grow(_): first.append(1), second.append(1)")
    kernel.run("pool.run(grow)\nfor log in (first, second):\n    log.clear(); pool.run(grow)")
    assert kernel.ranks("len(first), len(second)") == [(2, 1)] * 2


@pytest.mark.parametrize(
    ("make", "change", "reset", "check"),
    [
        ("numpy.zeros(3)", "kept += 1", "numpy.copyto(kept, 0)", "not kept.any()"),
        ("numpy.zeros(3)", "kept += 1", "numpy.multiply(kept, 0, out=kept)", "not kept.any()"),
        ("numpy.zeros((2, 2))", "kept[0, 0] = 1", "numpy.fill_diagonal(kept, 0)", "not kept.any()"),
        ("{'lr': 1}", "kept['lr'] = 2", "operator.setitem(kept, 'lr', 1)", "kept['lr'] == 1"),
        ("{'lr': 1}", "kept['lr'] = 2", "dict.update(kept, lr=1)", "kept['lr'] == 1"),
        ("{'lr': 1}", "kept['lr'] = 2", "kept.__setitem__('lr', 1)", "kept['lr'] == 1"),
        ("[]", "kept.append(1)", "list.clear(kept)", "kept == []"),
        ("[]", "kept.append(1)", "(lambda: kept.clear())()", "kept == []"),
        ("[]", "kept.append(1)", "list(map(list.clear, [kept]))", "kept == []"),
        ("[]", "kept.append(1)", "list(map(lambda log: log.clear(), [kept]))", "kept == []"),
        ("Child()", "kept.lr = 2", "list(map(Child.reset, [kept]))", "kept.lr == 1"),
        ("[]", "kept.append(1)", "if is_first: kept.clear()\nadvance()", "kept == []"),
    ],
)
def test_a_write_by_way_of_other_code_arrives_or_is_told(kernel, make, change, reset, check):
    kernel.run(f"{SETUP}\nimport numpy, operator\nkept = {make}; is_first = True")
    kernel.run("def advance():\n    global is_first; is_first = False")
    kernel.run(f"%%prun --push kept\n{change}")
    kernel.run(reset)
    said = kernel.run(f"%%prun\nprint({check})").text
    assert "True" in said or "--push kept" in said


@pytest.mark.parametrize(
    "read", ["set(kept)", "sorted(kept)", "list(map(str, kept))", "kept.setdefault('lr', 1)"]
)
def test_a_library_that_only_reads_raises_no_doubt(kernel, read):
    kernel.run("kept = {'lr': 1}")
    kernel.run("%%prun --push kept\nkept['lr'] = 2")
    assert "%nbdist fetch kept" in kernel.run(read).stderr
    assert not kernel.run("%%prun\nassert kept['lr'] == 2").text.strip()
