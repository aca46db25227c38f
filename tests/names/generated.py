"""Generated notebooks, each run in a real kernel and, for every rank, in one plain namespace.

    python -m tests.names.generated FIRST_SEED COUNT

A read is wrong if it differs from the plain one, and silently so if its cell names no variable.
"""

import contextlib
import io
import pathlib
import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.kernel import Kernel

RANKS = 2
PRELUDE = """
import argparse, collections, dataclasses, functools, threading, types
import numpy as np, torch
class Box:
    def __init__(self, item): self.item = item
"""


class Kind(NamedTuple):
    """In the texts, V is the variable and N a new number."""

    make: str
    read: str
    edits: tuple[str, ...] = ()
    reset: str = ""  # An edit that leaves a new value as it is.
    part: tuple[str, str] | None = None  # An object inside it, and how to read that.
    before: str = ""


def _keyed(make, place, part=None, before=""):
    return Kind(make, place, (f"{place} = N",), f"{place} = 0", part, before)


KINDS = {
    "number": Kind("V = 0", "V", ("V = N",), "V = 0"),
    "dict": Kind("V = {'lr': 0, 'b': 0}", "(V['lr'], V['b'])", ("V['lr'] = N", "V['b'] = N", "V.update(lr=N)"), "V['lr'] = 0"),
    "nested dict": _keyed("V = {'opt': {'lr': 0}}", "V['opt']['lr']", ("V['opt']", "V['lr']")),
    "list": Kind("V = []", "list(V)", ("V.append(N)", "V[:] = [N]"), "V.clear()"),
    "list item": _keyed("V = [0, 0]", "V[0]"),
    "set": Kind("V = set()", "sorted(V)", ("V.add(N)",), "V.clear()"),
    "deque": Kind("V = collections.deque(maxlen=2)", "list(V)", ("V.append(N)",), "V.clear()"),
    "defaultdict": _keyed("V = collections.defaultdict(int, a=0)", "V['a']"),
    "tuple": _keyed("V = ({'lr': 0}, 1)", "V[0]['lr']", ("V[0]", "V['lr']")),
    "namespace": _keyed("V = argparse.Namespace(lr=0)", "V.lr"),
    "dataclass": _keyed("V = V_cls(Box(0))", "V.opt.item", ("V.opt", "V.item"), "@dataclasses.dataclass\nclass V_cls:\n    opt: Box"),
    "slots": _keyed("V = V_cls(); V.lr = 0", "V.lr", before="class V_cls:\n    __slots__ = ('lr',)"),
    "own pickle": Kind(
        "V = V_cls(); V.lr = 0", "V.lr", ("V.lr = N",), "V.lr = 0",
        before="class V_cls:\n    def __getstate__(self): return (self.lr,)\n    def __setstate__(self, state): (self.lr,) = state",
    ),
    "dict subclass": _keyed("V = V_cls(lr=0)", "V['lr']", before="class V_cls(dict): pass"),
    "meter": Kind(
        "V = V_cls(); V.reset()", "V.total", ("V.put(N)",), "V.reset()",
        before="class V_cls:\n    def reset(self): self.total = 0\n    def put(self, n): self.total = n",
    ),
    "class": _keyed("class V:\n    lr = 0", "V.lr"),
    "inner class": _keyed("class V:\n    class Train:\n        lr = 0", "V.Train.lr", ("V.Train()", "V.lr")),
    "function": _keyed("def V(): pass\nV.lr = 0", "V.lr"),
    "closure": Kind("V = V_make()", "V[0]()", ("V[1](N)",), before="def V_make():\n    n = 0\n    def put(new):\n        nonlocal n\n        n = new\n    return (lambda: n), put"),
    "cached": Kind("V_k = 0; V.cache_clear()", "V()", ("V_k = N; V.cache_clear()",), before="@functools.lru_cache\ndef V(): return V_k"),
    "array": Kind("V = np.zeros(3)", "V.tolist()", ("V[0] = N", "V[:] = N"), "V.fill(0)", ("torch.from_numpy(V)", "V.tolist()")),
    "tensor": Kind("V = torch.zeros(3)", "V.tolist()", ("V[0] = N", "V.data.fill_(N)"), "V.zero_()", ("V.detach()[:2]", "V.tolist()")),
    "loss weights": Kind("V = torch.ones(2)", "V.tolist()", ("V[0] = N",), "V.fill_(1)", ("torch.nn.CrossEntropyLoss(weight=V)", "V.weight.tolist()")),
    "dataset": _keyed(
        "V = V_cls(); V.size = 0", "V.size", ("torch.utils.data.DataLoader(V)", "next(iter(V)).item()"),
        "class V_cls(torch.utils.data.Dataset):\n    def __len__(self): return 1\n    def __getitem__(self, i): return self.size",
    ),
    "model": Kind("V = torch.nn.Linear(1, 1); V.weight.data.zero_(); V.bias.data.zero_()", "V.bias.item()", ("V.bias.data.fill_(N)",), part=("torch.nn.Sequential(V)", "V[0].bias.item()")),
    "dropout": _keyed("V = torch.nn.Sequential(torch.nn.Dropout(0))", "V[0].p", ("V[0]", "V.p")),
    "optimizer": _keyed("V = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0)", "V.param_groups[0]['lr']"),
    "module": _keyed("import V", "V.LR"),
    "module's dict": _keyed("import V", "V.OPTIONS['lr']", ("V.OPTIONS", "V['lr']")),
    "module's import": Kind("import V", "V.imported()", ("V.base.CFG.lr = N",), "V.base.CFG.lr = 0"),
    "module's default": Kind("import V", "V.default()", ("V.OPTIONS['lr'] = N", "V.options().update(lr=N)"), "V.OPTIONS['lr'] = 0"),
    "module's function": Kind("import V", "V.rate()", ("V.LR = N", "V.configure(N)"), "V.LR = 0"),
}  # fmt: skip
# Only for seeds from here on, so that those which tests name stay the same notebooks.
LATER_SEEDS = 200_000
LATER_KINDS = {
    "node with a parent": _keyed(
        "V = {}; V['k'] = V_cls(V)", "V['k'].lr", ("V['k']", "V.lr"),
        "class V_cls:\n    def __init__(self, parent): self.parent, self.lr = parent, 0\n    def __getstate__(self): return dict(vars(self))",
    ),
    "copied state": _keyed(
        "V = V_cls(); V.table = {'lr': 0}", "V.table['lr']",
        before="class V_cls:\n    def __setstate__(self, state): self.table = dict(state['table'])",
    ),
}  # fmt: skip
BASE = "import types\nCFG = types.SimpleNamespace(lr=0)"
MODULE = """
import V_base as base
from V_base import CFG
LR = 0
OPTIONS = {'lr': 0}
def rate(): return LR
def imported(): return CFG.lr
def default(options=OPTIONS): return options['lr']
def options(): return OPTIONS
def configure(lr):
    global LR
    LR = lr
"""

# How a way to the value is made, under the name W, and then gives the value.
WAYS = (
    ("def W(): return V", "W()"),
    ("class W:\n    def get(self): return V", "W().get()"),
    ("W = [V]", "W[0]"),
    ("W = Box({'k': V})", "W.item['k']"),
    ("W = lambda v=V: v", "W()"),
    ("W = functools.partial(lambda v: v, V)", "W()"),
    ("W = V", "W"),
    ("W = []\nW.append(lambda: V)", "W[0]()"),
)
DIRECT = ("V", "V", "eval('V')", "globals()['V']")


class Cell(NamedTuple):
    source: str
    ranks: tuple[int, ...] | None = None  # None for an ordinary cell.
    flags: str = ""
    error: str | None = None
    plain: str | None = None  # What one kernel would run, if that is not the source.

    def text(self):
        if self.ranks is None:
            return self.source
        part = f"--ranks {self.ranks[0]}" if len(self.ranks) == 1 else ""
        return f"%%prun {part} {self.flags}\n{self.source}"


def _show(expression):
    return f"print(f'@{{rank}}={{{expression.replace(chr(39), chr(34))}!r}}@')"


def _indented(code):
    return "\n".join(f"    {line}" for line in code.splitlines())


class Notebook:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.name = f"v{seed}x"
        kinds = KINDS | LATER_KINDS if seed >= LATER_SEEDS else KINDS
        self.kind_name = self.random.choice(sorted(kinds))
        self.kind = kinds[self.kind_name]
        self.numbers = iter(range(1, 100))
        self.ways = []  # Each is an expression that reads, and the ranks where it can.
        self.ranks_wrote = self.ranks_differ = False
        self.cells = [Cell(self.fill(f"{self.kind.before}\n{self.kind.make}")), self.read()]
        steps = {
            self.edit: 6, self.rebind: 2, self.new_way: 4, self.read: 3, self.mishap: 3,
            self.ranks_edit: 1, self.rounds: 0.5, self.read_here: 0.5, self.fetch: 1,
        }  # fmt: skip
        for step in self.random.choices(
            list(steps), list(steps.values()), k=self.random.randint(3, 7)
        ):
            self.cells.append(step())
        self.cells += [self.mishap()] * self.random.randint(0, 1)
        everywhere = tuple(range(RANKS))
        for read, ranks in self.random.sample(self.ways, len(self.ways)):
            self.cells.append(Cell(_show(read), ranks))
        self.cells.append(Cell(_show(self.fill(self.kind.read)), everywhere))

    def fill(self, text, value=None):
        text = re.sub(r"\bN\b", lambda _: str(next(self.numbers)), text)
        return re.sub(r"\bV(?=_|\b)", lambda _: value or self.name, text)

    def some_ranks(self):
        return self.random.choice([tuple(range(RANKS))] * 3 + [(0,), (1,)])

    def an_edit(self):
        resets = [self.kind.reset] if self.kind.reset else []
        return self.fill(self.random.choice([*self.kind.edits, *resets]))

    def edit(self):
        code, helper = self.an_edit(), f"{self.name}_edit"
        names = f"global {self.name}, {self.name}_k"
        function = f"def {helper}():\n    {names}\n{_indented(code)}\n"
        return Cell(self.random.choice([
            code, code, f"{function}{helper}()", f"for _ in range(2):\n{_indented(code)}",
            f"{function}{helper}_t = threading.Thread(target={helper})\n{helper}_t.start(); {helper}_t.join()",
        ]))  # fmt: skip

    def rebind(self):
        return Cell(self.fill(self.kind.make))

    def new_way(self):
        name = f"{self.name}_w{next(self.numbers)}"
        ranks = self.random.choice([None, self.some_ranks(), self.some_ranks()])
        if self.kind.part and ranks and self.random.random() < 0.5:
            make, read = f"W = {self.kind.part[0]}", self.fill(self.kind.part[1], name)
        else:
            make, value = self.random.choice(WAYS)
            read = self.fill(self.kind.read, value.replace("W", name))
        self.ways.append((read, ranks or tuple(range(RANKS))))
        return Cell(self.fill(make).replace("W", name), ranks)

    def read(self):
        direct = self.fill(self.kind.read, self.fill(self.random.choice(DIRECT)))
        read, ranks = self.random.choice([(direct, self.some_ranks()), *self.ways])
        if self.random.random() < 0.8 or "eval" in read or "globals" in read:
            return Cell(_show(read), ranks)
        call = f"pool.options(ranks={list(ranks)}).run(lambda rank: {_show(read)});"
        return Cell(call, plain=f"if rank in {ranks}: {_show(read)}")

    def read_here(self):
        show = _show(self.fill(self.kind.read))
        return Cell(f"[{show} for rank in range({RANKS})];", plain=show)

    def fetch(self):
        """In one kernel it would do nothing."""
        if self.ranks_differ:
            return self.read()
        self.cells.append(Cell(_show(self.fill(self.kind.read)), tuple(range(RANKS))))
        return Cell(f"%nbdist fetch {self.name}", plain="")

    def mishap(self):
        read, everywhere = self.fill(self.kind.read), tuple(range(RANKS))
        return self.random.choice([
            Cell(read, everywhere, "--ranks 9", "UsageError", ""),
            Cell(f"{read}, lock", everywhere, "", "TransferError", ""),
            Cell(f"{read}, unloadable", everywhere, "", "TransferError", ""),
            Cell(f"1 / 0\n{self.an_edit()}", everywhere, "", "RankError", ""),
            Cell("pass", self.some_ranks()),
            Cell(f"1 / 0\n{self.an_edit()}", None, "", "ZeroDivisionError", ""),
        ])  # fmt: skip

    def ranks_edit(self):
        self.ranks_wrote = True
        made = [self.fill(self.kind.make)] * ("import" not in self.kind.make)
        ranks = self.some_ranks()
        self.ranks_differ |= len(ranks) < RANKS
        return Cell(
            self.random.choice([self.an_edit(), self.an_edit(), self.an_edit(), *made]), ranks
        )

    def rounds(self):
        """Each round starts afresh, and the ranks then change the value."""
        self.ranks_wrote = True
        work = f"{self.name}_work"
        body = f"global {self.name}, {self.name}_k\n{_show(self.fill(self.kind.read))}\n{self.fill(self.kind.edits[0])}"
        start = self.fill(self.kind.reset or self.kind.make)
        loop = f"def {work}(rank):\n{_indented(body)}\nfor i in range(2):\n{_indented(start)}\n    for j in range(2):\n        "
        return Cell(f"{loop}pool.run({work})", plain=f"{loop}{work}(rank)")


def _values(text):
    return sorted(re.findall(r"@(\d)=(.*?)@", text))


def run_plainly(notebook):
    """For each cell, what it prints on all the ranks together."""
    printed = [""] * len(notebook.cells)
    for rank in range(RANKS):
        namespace = {"rank": rank}
        exec(PRELUDE, namespace)
        for module in (notebook.name, f"{notebook.name}_base"):
            sys.modules.pop(module, None)
        for index, cell in enumerate(notebook.cells):
            if cell.ranks is None or rank in cell.ranks:
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(cell.source if cell.plain is None else cell.plain, namespace)
                printed[index] += output.getvalue()
    return list(map(_values, printed))


@dataclass
class Tally:
    notebooks: int = 0
    silently_wrong: list = field(default_factory=list)
    needless_notes: list = field(default_factory=list)  # The ranks had only read.
    noted: Counter = field(
        default_factory=Counter
    )  # Notebooks in which a call had a note, by kind.


def prepare(kernel):
    kernel.run(PRELUDE + """
lock = threading.Lock()
class Unloadable:
    def __reduce__(self): return int, ("no number",)
unloadable = Unloadable()""")  # fmt: skip


def compare(kernel, seed, tally):
    notebook = Notebook(seed)
    if "import V" in notebook.kind.make:
        (kernel.folder / f"{notebook.name}.py").write_text(
            MODULE.replace("V_", f"{notebook.name}_")
        )
        (kernel.folder / f"{notebook.name}_base.py").write_text(BASE)
    sys.path_importer_cache.clear()
    sys.path.append(str(kernel.folder))
    try:
        expected = run_plainly(notebook)
    finally:
        sys.path.pop()
    story, noted, wrong, needless = f"seed {seed}", False, False, False
    stale = []  # Ways that a cell made of an old value, and was told so.
    for cell, plain in zip(notebook.cells, expected, strict=True):
        story += f"\n----\n{cell.text()}"
        try:
            output = kernel.run(cell.text(), cell.error)
        except AssertionError as error:
            is_refused = re.search(rf"`{notebook.name}\w*` shares objects with.*--push", str(error))
            story, wrong = f"{story}\n>>> {error}", not is_refused
            noted |= bool(is_refused)
            break
        told = re.search(
            rf"`{notebook.name}.*(--push|%nbdist fetch|on the ranks|%%prun)", output.stderr
        )
        if told:
            story += f"\n>>> {output.stderr}"
            # A number that a rank has copied keeps no tie to its name, as an object does.
            made = cell.source if notebook.kind_name == "number" else cell.text()
            stale += re.findall(rf"^({notebook.name}_w\d+) =", made)
        if (
            _values(output.stdout) != plain
            and not told
            and not any(way in cell.source for way in stale)
        ):
            story, wrong = f"{story}\n>>> {_values(output.stdout)}, not {plain}", True
            break
        if noted and "%nbdist fetch" in cell.source:  # It has chosen the ranks' side.
            break
        noted |= bool(told) and (cell.ranks is not None or "pool." in cell.source)
        is_due = notebook.ranks_wrote or re.search("still holds|is a module", output.stderr)
        needless |= bool(told) and not is_due
    tally.notebooks += 1
    tally.silently_wrong += [story] * wrong
    tally.needless_notes += [story] * needless
    tally.noted.update([notebook.kind_name] * noted)
    forget = f"for _ in [n for n in dir() if n.startswith('{notebook.name}')]: del get_ipython().kernel.shell.user_ns[_]"
    kernel.run(forget)
    kernel.run(
        f"%%prun\nimport sys\nfor _ in [n for n in dir() if n.startswith('{notebook.name}')]: delattr(sys.modules[__name__], _)"
    )
    return story


def main(first, count):
    tally = Tally()
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(pathlib.Path(folder))
        try:
            kernel.run(f"%nbdist start --cpus {RANKS}\nimport nbdist\npool = nbdist.current_pool()")
            prepare(kernel)
            stories = [compare(kernel, seed, tally) for seed in range(first, first + count)]
        finally:
            kernel.close()
    print(*(stories if count == 1 else tally.silently_wrong + tally.needless_notes), sep="\n\n")
    print(
        f"{tally.notebooks} notebooks: {len(tally.silently_wrong)} silently wrong, {tally.noted.total()} with a "
        f"note, {len(tally.needless_notes)} with a needless one. Notes by kind: {dict(tally.noted)}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
