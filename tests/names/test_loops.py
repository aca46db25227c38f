"""Writes that leave the notebook's value as it was, under keys and names that the code computes."""

import pytest

SETUP = """
from types import SimpleNamespace
class Settings:
    def __init__(this): this.lr, this.wd, this.best = 1, 1, 1
    def update(this, **changes): this.__dict__.update(changes)
    def set(this, *_, loud=False, **changes):
        for key, value in changes.items(): setattr(this, key, value)
    def reset(this): this.lr = this.wd = 1
    @staticmethod
    def restore(other): other.lr = other.wd = 1
def put(table, key): table[key] = 1
args = Settings(); reset = args.reset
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
        "for k, v in defaults.items(): setattr(args, k, v)",
        "args.update(lr=1, wd=1)",
        "args.set(loud=True, **defaults)",
        "args.reset()",
        "reset()",
        "Settings.reset(args)",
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
    ],
)
def test_keys_that_cannot_be_worked_out_are_told(kernel, halved, edit):
    kernel.run(edit)
    assert "--push cfg" in kernel.run("%%prun\ncfg;").text


def test_lists_under_a_loops_keys_are_cleared(kernel):
    kernel.run("curves = {'loss': [], 'score': []}")
    kernel.run("%%prun\nfor curve in curves.values(): curve.append(1)")
    kernel.run("for k in curves: curves[k].clear()")
    assert kernel.ranks("curves") == [{"loss": [], "score": []}] * 2


def test_a_loop_that_calls_the_pool_writes_one_item_a_round(kernel):
    kernel.run("first, second = [], []\ndef grow(_): first.append(1), second.append(1)")
    kernel.run("pool.run(grow)\nfor log in (first, second):\n    log.clear(); pool.run(grow)")
    assert kernel.ranks("len(first), len(second)") == [(2, 1)] * 2
