"""The rules for names, and code from ordinary cells, in a real kernel."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


def test_what_ordinary_cells_define_works_on_the_ranks(kernel):
    kernel.run("""
import dataclasses, enum, functools, typing, xml.dom.minidom
import torch.nn.functional as F
T = typing.TypeVar("T")
OFFSET, WIDTH, unused = 10, 3, __import__("threading").Lock()
class Colour(enum.Enum):
    RED = 1
@dataclasses.dataclass(frozen=True)
class Config(typing.Generic[T]):
    colour: Colour = Colour.RED
    sizes: list = dataclasses.field(default_factory=lambda: [WIDTH])
def twice(f):
    @functools.wraps(f)
    def wrapper(x): return f(f(x))
    return wrapper
def counter():
    n = 0
    def add():
        nonlocal n
        n += 1
    return add, lambda: n
add, count = counter()
def helper(x): return x + OFFSET
@twice
def shifted(x): return helper(x)
@functools.lru_cache
def cached(x): return x + WIDTH
class Base(torch.nn.Module):
    def forward(self, x): return F.relu(x) + OFFSET
class Child(Base):
    def forward(self, x): return super().forward(x) * rank
""")
    code = """
add()
(shifted(0), [f"{WIDTH}{i}" for i in range(1)], Child()(torch.tensor(-1.0)).item(), count(), cached(1),
 dataclasses.asdict(Config())["sizes"], Config().colour is Colour.RED,
 xml.dom.minidom.parseString("<a/>").firstChild.tagName)"""
    assert kernel.ranks(code) == [(20, ["30"], 10.0 * r, 1, 4, [3], True, "a") for r in (0, 1)]


def test_a_compiled_function_works_on_the_ranks(kernel):
    kernel.run("FACTOR = 2\n@torch.compile(backend='eager')\ndef fast(x): return x * FACTOR")
    assert kernel.ranks("fast(torch.tensor(rank)).item()") == [0, 2]


def test_names_in_a_magics_arguments_are_sent(kernel):
    kernel.run("word, timed = 'shell', 'magic'")
    output = kernel.run("%%prun\n!echo {word}\n%time print(timed)").stdout
    assert "shell" in output and "magic" in output


def test_a_redefinition_reaches_the_code_that_uses_it(kernel):
    kernel.run("K = 1\nclass A:\n    def f(self): return K\ndef make(): return A().f()")
    assert kernel.ranks("kept = A()\ndef local(): return K\nmake()") == [1, 1]
    kernel.run("K = 2")
    assert kernel.ranks("kept.f()") == [2, 2]
    kernel.run("K = 3\nclass A:\n    def f(self): return -K")
    assert kernel.ranks("local()") == [3, 3]
    assert kernel.eval("list(pool.run(lambda _: make()))") == [-3, -3]


@pytest.mark.parametrize(
    "cells",
    [
        ["class Own:\n    def __call__(self): return LATE", "box = [Own()]"],
        ["box = []", "box.append(late)"],
        ["box = {}", "box[0] = lambda: LATE"],
    ],
)
def test_a_change_reaches_code_that_a_value_on_the_ranks_holds(kernel, cells):
    kernel.run("LATE = 1\ndef late(): return LATE")
    for cell in cells:
        kernel.run(f"%%prun\n{cell}")
    kernel.run("LATE = 2")
    assert kernel.ranks("box[0]()") == [2, 2]


def test_names_imported_from_a_modules_own_state_use_the_ranks(kernel):
    kernel.run("""
import random, numpy
from os import environ
from random import random as draw, randint
from numpy.random import rand
def draws(seed):
    random.seed(seed), numpy.random.seed(seed)
    return draw(), randint(0, 10**9), rand()
""")
    assert kernel.ranks("draws(rank + 1)") == kernel.eval("[draws(1), draws(2)]")
    assert kernel.ranks("environ['RANK']") == ["0", "1"]


def test_sentinels_cached_properties_and_subclass_hooks(kernel):
    kernel.run("""
import functools
UNSET, REGISTRY = object(), {}
def is_unset(x=UNSET): return x is UNSET
class Registered:
    def __init_subclass__(cls, key): REGISTRY[key] = cls
class Small(Registered, key="small"):
    @functools.cached_property
    def size(self): return 3
""")
    kernel.run("%%prun\nUNSET")
    assert kernel.ranks("is_unset(), Small().size") == [(True, 3)] * 2
    kernel.run("%%prun\nclass Large(Registered, key='large'): pass")
    assert kernel.ranks("list(REGISTRY)") == [["small", "large"]] * 2


def test_a_round_trip_returns_the_notebooks_class_and_leaves_it_alone(kernel):
    kernel.run("class P:\n    tag = 'notebook'\n    def f(self): return 1\nbefore = dict(vars(P))")
    kernel.run("%%prun --out made\nP.tag = 'rank'\nP()")
    assert kernel.eval("type(made[0]) is P and all(vars(P)[k] is v for k, v in before.items())")
    assert kernel.ranks("made.tag") == ["rank", "rank"]
    kernel.run("P.extra = 5")
    assert kernel.ranks("made.extra", "--push P") == [5, 5]


@pytest.mark.parametrize("header", ["", "%%prun\n"])
def test_source_travels_with_code(kernel, header):
    kernel.run(header + "import inspect\ndef cube(x):\n    return x * x * x  # here\n")
    kernel.run(
        header
        + "class Scripted(torch.nn.Module):\n    def forward(self, x):\n        return cube(x)"
    )
    code = (
        "'# here' in inspect.getsource(cube), torch.jit.script(Scripted())(torch.tensor(2)).item()"
    )
    assert kernel.ranks(code) == [(True, 8)] * 2
    assert "x * x * x  # here" in kernel.run("%%prun\ncube('a')", "RankError").traceback


@pytest.mark.parametrize(
    ("method", "persistent"), [("fork", False), ("spawn", True), ("forkserver", False)]
)
def test_a_dataset_from_a_cell_works_in_loader_workers(kernel, method, persistent):
    kernel.run("""
import collections
GAIN = 3
Item = collections.namedtuple("Item", "value")
def gain(i): return i * GAIN
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, i): return Item(gain(i))
""")
    code = f"""
loader = torch.utils.data.DataLoader(Numbers(), num_workers=1, collate_fn=lambda items: items[0],
    multiprocessing_context={method!r}, persistent_workers={persistent})
[item.value for _ in range({1 + persistent}) for item in loader]"""
    assert kernel.ranks(code, "--ranks 1") == [[0, 3, 6] * (1 + persistent)]
    kernel.run("%%prun --ranks 1\ndel loader")


def test_an_edited_module_is_noted_once_or_follows_autoreload(kernel):
    def write(version):
        path = kernel.folder / "beside.py"
        path.write_text(f"def version(): return {version}")
        os.utime(path, (version * 10, version * 10))

    write(1)
    kernel.run("from beside import version")
    assert kernel.ranks("version()") == [1, 1]
    write(2)
    assert kernel.run("%%prun\nversion()").text.count("hold the old version") == 1
    assert "old version" not in kernel.run("%%prun\nversion()").text
    kernel.run("%load_ext autoreload\n%autoreload 2")
    write(3)
    assert kernel.ranks("version()") == [3, 3]
    kernel.run("%autoreload 0")


def test_a_name_that_cannot_be_sent_is_named_before_any_rank_starts(kernel):
    kernel.run("import threading, types\nbox = types.SimpleNamespace(a={'k': threading.Lock()})")
    cell = kernel.run("%%prun\nprint('started')\nbox", "TransferError")
    assert "`box.a['k']`" in cell.traceback and "started" not in cell.stdout
    assert kernel.ranks("box = rank\nbox") == kernel.ranks("box") == [0, 1]


def test_an_unchanged_array_is_neither_sent_nor_hashed_again(kernel):
    kernel.run("""
class Spy:
    def __getstate__(self):
        __import__("builtins").__dict__.setdefault("walks", []).append(1)
        return self.__dict__
spy = Spy(); spy.data = torch.zeros(4)""")
    walks = "len(__import__('builtins').__dict__.get('walks', []))"
    kernel.run("%%prun\nfirst = id(spy)")
    kernel.run("%%prun\nspy.data\n")
    kernel.run("%%prun\nspy.data\n")
    assert kernel.eval(walks) == 2  # One fingerprint, and one copy.
    assert kernel.ranks(f"id(spy) == first, {walks}") == [(True, 0)] * 2
    kernel.run(
        "f = lambda _: spy.data[0].item()\na = pool.run(f)\nspy.data.numpy()[0] = 1\nb = pool.run(f)"
    )
    assert kernel.eval("[*a, *b]") == [0, 0, 1, 1]


def test_deleting_a_name_frees_its_tensor_even_if_it_was_displayed(kernel):
    kernel.run("import weakref\nbig = torch.ones(1 << 20)")
    kernel.run("%%prun\nwatch = weakref.ref(big)\nbig")
    assert kernel.ranks("del big\nwatch() is None") == [True, True]
    assert "--push big" in kernel.run("%%prun\nbig", "RankError").traceback


def test_a_trained_model_is_kept_and_every_cell_that_reads_it_is_told(kernel):
    kernel.run("net = torch.nn.Linear(1, 1, bias=False)")
    kernel.run("%%prun\nnet")
    kernel.run("net = torch.nn.Linear(2, 1, bias=False)")
    assert kernel.ranks("net.in_features") == [2, 2]  # The ranks had not touched theirs.
    kernel.run("%%prun\nnet.weight.data.fill_(7)")
    kernel.run("net = torch.nn.Linear(3, 1, bias=False)")
    for _ in range(2):
        assert kernel.run("%%prun\nnet").text.count("--push net") == 1
    assert "--push" not in kernel.run("%%prun\nrank").text
    assert kernel.ranks("net.weight.tolist()") == [[[7, 7]]] * 2
    assert kernel.ranks("net.in_features", "--push net") == [3, 3]


def test_out_does_not_replace_what_the_ranks_assigned(kernel):
    kernel.run("%%prun --reduce sum --out loss\nloss = rank + 1\nloss")
    assert "--push loss" in kernel.run("%%prun\nloss").text
    assert (kernel.ranks("loss"), kernel.eval("loss")) == ([1, 2], 3)


def test_an_optimizer_sent_later_holds_the_ranks_parameters(kernel):
    holds = "opt.param_groups[0]['params'][0] is model.weight"
    kernel.run("model = torch.nn.Linear(1, 1)\nopt = torch.optim.SGD(model.parameters(), lr=1)")
    kernel.run("%%prun\nmodel.weight.data.fill_(5)")
    assert kernel.ranks(f"{holds}, model.weight.item()") == [(True, 5)] * 2
    kernel.run("%%prun\nopt.param_groups[0]['lr'] = 2")
    assert "--push model,opt" in kernel.run("%%prun --push model\npass", "TransferError").traceback
    code = f"{holds}, model.weight.item(), opt.param_groups[0]['lr']"
    assert kernel.ranks(code, "--push opt") == [(True, 5, 1)] * 2
    assert (
        kernel.ranks(f"{holds}, model.weight.item() == 5", "--push model,opt")
        == [(True, False)] * 2
    )
    kernel.run("model.weight.data.fill_(9)")
    assert kernel.ranks("model.weight.item()") == [9, 9]
    assert kernel.ranks(holds) == [True, True]


@pytest.mark.parametrize("wrap", ["", "m1 = torch.nn.parallel.DistributedDataParallel(m1)"])
def test_a_new_optimizer_and_scheduler_can_be_pushed_to_a_trained_model(kernel, wrap):
    make = "o1 = torch.optim.SGD(m1.parameters(), lr={})\ns1 = torch.optim.lr_scheduler.StepLR(o1, 1, 0.5)"
    step = "o1.zero_grad(); m1(torch.ones(1)).backward(); o1.step(); s1.step()\n"
    kernel.run(f"m1 = torch.nn.Linear(1, 1, bias=False)\nm1.weight.data.zero_()\n{make.format(1)}")
    cell = kernel.run(f"%%prun --push m1,o1,s1\n{wrap}\n{step}")
    assert "Warning" not in cell.text
    kernel.run(make.format(8))
    code = step + "next(m1.parameters()).item(), s1.get_last_lr()"
    assert kernel.ranks(code, "--push o1,s1") == [(-9, [4])] * 2


def test_an_optimizer_keeps_its_attributes_and_hooks(kernel):
    kernel.run("""
class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=3)
    def step(self): self.inner.step()
w = torch.zeros(1, requires_grad=True)
wrapping = Wrapping([w])
wrapping.register_step_post_hook(lambda *_: w.data.mul_(2))""")
    assert kernel.ranks("w.grad = torch.ones(1)\nwrapping.step()\nw.item()") == [-6, -6]


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad", "LBFGS"])
def test_an_optimizer_that_the_ranks_only_read_follows_the_notebook(kernel, name):
    for lr, flags in ((1, "--push idle"), (2, "")):
        kernel.run(f"idle = torch.optim.{name}([torch.nn.Parameter(torch.ones(1))], lr={lr})")
        kernel.run("torch.optim.lr_scheduler.StepLR(idle, 1);")
        assert kernel.ranks("idle.defaults['lr']", flags) == [lr, lr]


def test_an_optimizer_for_a_model_that_the_ranks_replaced_is_refused(kernel):
    kernel.run("m2 = torch.nn.Linear(1, 1)\no2 = torch.optim.SGD(m2.parameters(), lr=1)")
    kernel.run("%%prun\nold, m2 = m2, torch.nn.Linear(1, 1)")
    assert "--push m2,o2" in kernel.run("%%prun\no2.step()", "TransferError").traceback


def test_replacing_a_model_names_the_optimizer_left_behind(kernel):
    kernel.run("m3 = torch.nn.Linear(1, 1)")
    kernel.run("%%prun\no3 = torch.optim.SGD(m3.parameters(), lr=1)")
    assert "`o3` on the ranks still holds" in kernel.run("%%prun --push m3\npass").text


@pytest.mark.parametrize(
    ("make", "lr"),
    [("{'lr': 1}", "cfg['lr']"), ("__import__('argparse').Namespace(lr=1)", "cfg.lr")],
)
def test_edited_settings_reach_the_trained_model_that_holds_them(kernel, make, lr):
    kernel.run(f"cfg = {make}\nholder = torch.nn.Linear(1, 1)\nholder.cfg = cfg")
    kernel.run("%%prun --push cfg,holder\nholder.bias.data.fill_(4)")
    kernel.run(f"{lr} = 2")
    assert kernel.ranks(f"{lr}, holder.cfg is cfg, holder.bias.item()") == [(2, True, 4)] * 2


def test_settings_first_sent_inside_a_model_can_be_edited_after_it_is_wrapped(kernel):
    kernel.run("class Settings: pass\ninner = Settings()\ninner.p = 1")
    kernel.run("outer = torch.nn.Linear(1, 1)\nouter.settings = inner")
    kernel.run("%%prun\nouter = torch.nn.parallel.DistributedDataParallel(outer)")
    kernel.run("inner.p = 2")
    assert kernel.ranks("inner.p, outer.module.settings is inner") == [(2, True)] * 2


def test_scattered_names_stay_scattered_until_pushed(kernel):
    kernel.run("rows = [0, 1, 2]")
    assert kernel.ranks("rows", "--scatter rows") == kernel.ranks("rows") == [[0, 1], [2]]
    kernel.run("rows.append(3)")
    assert kernel.ranks("rows") == [[0, 1], [2, 3]]
    assert kernel.ranks("rows", "--push rows") == [[0, 1, 2, 3]] * 2


def test_a_per_rank_name_gives_each_rank_its_item(kernel):
    kernel.run("each, short = nbdist.PerRank('ab'), nbdist.PerRank('a')")
    assert (kernel.ranks("each"), kernel.ranks("short", "--ranks 0")) == (["a", "b"], ["a"])
    assert "no item for rank 1" in kernel.run("%%prun\nshort", "TransferError").traceback


def test_injected_names_are_the_ranks_and_copied_generators_warn_once(kernel):
    kernel.run(
        "import random\nrank, device, rng = 1, 'x', random.Random(0)\ndef who(): return rank"
    )
    first, second = (kernel.run("%%prun\nwho(), rng.random(), device.type").text for _ in "12")
    assert "own `rank` is not sent" in first and "same numbers" in first
    assert "not sent" not in second and "same numbers" not in second
    assert kernel.ranks("who()") == [0, 1]
    kernel.run("del rank, device")


def test_a_queued_job_sees_the_values_from_when_it_was_submitted(kernel):
    kernel.run("jobs = []\nfor knob in range(3):\n    jobs.append(pool.submit(lambda _: knob))")
    assert kernel.eval("[job.result()[1] for job in jobs]") == [0, 1, 2]


class Model:
    """Rules 2 and 3 for one list, written as plainly as possible."""

    def __init__(self):
        self.notebook = [0]
        self.ranks = [{"value": None, "news": "rebound", "origin": None} for _ in range(2)]

    def in_notebook(self, value, news):
        self.notebook = value
        for rank in self.ranks:
            rank["news"] = "rebound" if rank["news"] == "rebound" else news

    def read(self, index, force=False):
        rank = self.ranks[index]
        both_changed = rank["news"] == "changed" and rank["origin"] == "changed"
        if force or (rank["news"] and not both_changed):
            rank.update(value=list(self.notebook), origin="sent")
        rank["news"] = None
        return rank["value"]


ACTIONS = ["rebind", "change", "rank assigns", "rank changes", "read", "push"]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 1)), min_size=3, max_size=9))
def test_random_assignments_follow_the_rules(kernel, steps):
    model = Model()
    kernel.run("v = [0]")
    for n, (action, r) in enumerate([*steps, ("read", 0), ("read", 1)], start=1):
        rank = model.ranks[r]
        if action == "rebind":
            kernel.run(f"v = [{n}]")
            model.in_notebook([n], "rebound")
        elif action == "change":
            kernel.run(f"v.append({n})")
            model.in_notebook([*model.notebook, n], "changed")
        elif action == "rank assigns":
            kernel.run(f"%%prun --ranks {r}\nv = [-{n}]")
            rank.update(value=[-n], news=None, origin="assigned")
        elif action == "rank changes":
            kernel.run(f"%%prun --ranks {r}\nv.append(-{n})")
            model.read(r).append(-n)
            rank["origin"] = "assigned" if rank["origin"] == "assigned" else "changed"
        else:
            flags = f"--ranks {r}" + " --push v" * (action == "push")
            assert kernel.ranks("v", flags) == [model.read(r, force=action == "push")]


def test_assigning_the_same_object_again_is_still_the_latest_assignment(kernel):
    kernel.run("same = 1")
    assert kernel.ranks("same += 1\nsame") == kernel.ranks("same") == [2, 2]
    kernel.run("same = 1")
    assert kernel.ranks("same") == [1, 1]


def test_postponed_annotations_stay_in_force_from_either_side(kernel):
    annotated = "%%prun\ndef f(x: Undefined): pass"
    kernel.run("%%prun\nfrom __future__ import annotations")
    kernel.run(annotated)
    kernel.run("%%prun\ndel annotations")
    kernel.run("flags = get_ipython().compile.flags")
    kernel.run("from __future__ import annotations")
    kernel.run(annotated)
    kernel.run("get_ipython().compile.flags = flags")


def test_a_syntax_error_shows_only_the_cells_line(kernel):
    traceback = kernel.run("%%prun\nx = = 1", "RankError").traceback
    assert "x = = 1" in traceback and "ast.py" not in traceback


def test_unrelated_dataclasses_share_nothing(kernel):
    kernel.run("""
import dataclasses
@dataclasses.dataclass
class Shape: width: int
@dataclasses.dataclass
class Rate: lr: float = 1
shaped, rate = torch.nn.Linear(1, 1), Rate()
shaped.shape = Shape(1)""")
    kernel.run("%%prun\nshaped.bias.data.fill_(4); rate; alias = shaped")
    kernel.run("rate = Rate(2)")
    assert kernel.ranks("rate.lr") == [2, 2]
    assert kernel.ranks("alias is shaped", "--push rate,Rate") == [True, True]
    assert kernel.ranks("dataclasses.fields(Shape)[0].default is dataclasses.MISSING") == [True] * 2


def test_hooks_from_the_notebook_work_beside_those_that_a_rank_adds(kernel):
    kernel.run("""
hooked = torch.nn.Linear(1, 1, bias=False)
hooked.weight.data.fill_(1)
torch.utils.hooks.RemovableHandle.next_id = 0
hooked.register_forward_hook(lambda m, i, o: o * 2)
hooked.weight.register_hook(lambda grad: grad * 5);""")
    code = """
hooked.register_forward_hook(lambda m, i, o: o * 3)
hooked(torch.ones(1)).backward()
hooked.weight.grad.item()"""
    assert "hooks on the tensors of `hooked` are not sent" in kernel.run("%%prun\nhooked").text
    assert kernel.ranks(code) == [6, 6]


@pytest.mark.parametrize(
    ("make", "inside"),
    [("{'g': %s}", "['g']"), ("__import__('types').SimpleNamespace(m=[%s])", ".m[0]")],
)
def test_a_trained_model_inside_another_value_is_kept(kernel, make, inside):
    kernel.run(f"nets = {make % 'torch.nn.Linear(1, 1)'}")
    kernel.run(f"%%prun --push nets\nnets{inside}.bias.data.fill_(4)")
    kernel.run(f"nets = {make % 'torch.nn.Linear(1, 1)'}")
    assert "--push nets" in kernel.run("%%prun\nnets").text
    assert kernel.ranks(f"nets{inside}.bias.item()") == [4, 4]


def test_edits_reach_what_the_ranks_made_from_a_class_and_its_settings(kernel):
    kernel.run(
        "knobs = {'scale': 1}\nclass Scaler:\n    def __call__(self): return self.k['scale']"
    )
    kernel.run("%%prun\nscaler = Scaler(); scaler.k = knobs")
    kernel.run("knobs['scale'] = 5")
    assert kernel.ranks("scaler()") == [5, 5]
    kernel.run("Scaler.__call__ = lambda self: -self.k['scale']")
    assert kernel.ranks("scaler()") == [-5, -5]


def test_replacing_a_model_names_the_wrapper_left_behind(kernel):
    kernel.run("base = torch.nn.Linear(1, 1)")
    kernel.run("%%prun\nwrapper = torch.nn.Sequential(base)")
    kernel.run("base.bias.data.fill_(3)")
    assert kernel.ranks("wrapper[0].bias.item()") == [3, 3]
    kernel.run("base = torch.nn.Linear(1, 1)")
    assert "`wrapper` on the ranks still holds" in kernel.run("%%prun\nbase").text


def test_single_dispatch_and_parametrized_modules(kernel):
    kernel.run("""
import functools
@functools.singledispatch
def kind(x): return "other"
@kind.register
def _(x: int): return "int" + kind("")
normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 1))""")
    output = "normed(torch.ones(2)).item()"
    assert kernel.ranks(f"kind(1), {output}") == [("intother", kernel.eval(output))] * 2


def test_the_ranks_follow_the_notebooks_switches_when_they_change(kernel):
    read = "str(torch.ones(1).dtype), torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark"
    kernel.run("""import logging
def switch(on):
    torch.set_default_dtype(torch.float64 if on else torch.float32)
    torch.set_float32_matmul_precision("high" if on else "highest")
    logging.root.setLevel("INFO" if on else "WARNING")
switch(True)""")
    assert (
        "heard"
        in kernel.run(
            "%%prun\ntorch.backends.cudnn.benchmark = True\nlogging.getLogger('mine').info('heard')"
        ).text
    )
    assert kernel.ranks(read) == [("torch.float64", "high", True)] * 2
    kernel.run("switch(False)")
    assert kernel.ranks(read) == [("torch.float32", "highest", True)] * 2


def test_each_map_keeps_the_names_that_it_began_with(kernel):
    kernel.run("""
maps, table = [], {}
for factor in (1, 2, 3):
    table["offset"] = 10 * factor
    maps.append(pool.map(lambda x: x * factor + table["offset"], [1] * 50))""")
    assert kernel.eval("list(map(set, maps))") == [{11}, {22}, {33}]
    assert kernel.ranks("factor, table") == [(3, {"offset": 30})] * 2


def test_a_map_that_reads_a_scattered_name_warns(kernel):
    kernel.run("dealt = [0, 1]")
    kernel.run("%%prun --scatter dealt\npass")
    assert "`dealt` is scattered" in kernel.run("list(pool.map(lambda _: dealt, [0]))").text


def test_a_map_sees_the_present_value_of_a_name_that_only_its_items_read(kernel):
    kernel.run(
        "seen = []\nfor gain in (1, 2, 3): seen += pool.map(lambda f: f(), [lambda: gain] * 2)"
    )
    assert kernel.eval("seen") == [1, 1, 2, 2, 3, 3]


def test_a_setting_that_is_rebound_is_not_sent_with_what_was_made_from_it(kernel):
    kernel.run("plan = {'steps': 3}")
    kernel.run("%%prun\nsteps = plan['steps']")
    kernel.run("plan = {'steps': 4}")
    assert kernel.ranks("steps") == kernel.ranks("steps") == [3, 3]
    assert kernel.eval("list(pool.pull('plan'))") == [{"steps": 3}] * 2


def test_loop_variables_neither_block_a_push_nor_earn_a_note(kernel):
    make = "crew = [Coach()]\nfor coach in crew: coach.net = torch.nn.Sequential(torch.nn.Linear(1, 1))\nstack = crew[0].net"
    kernel.run(f"class Coach: pass\n{make}")
    kernel.run("%%prun\nfor coach in crew: coach.net[0].bias.data += 1\nfor layer in stack: pass")
    kernel.run(make)
    assert not kernel.run("%%prun --push crew,stack\npass").text.strip()


def test_the_notebooks_logging_level_leaves_the_ranks_free_to_configure_their_own(kernel):
    kernel.run("import logging\nlogging.root.setLevel('INFO')")
    assert kernel.ranks("logging.root.handlers, logging.root.level") == [([], 20)] * 2
    kernel.run("logging.root.setLevel('WARNING')")


def test_an_enum_of_a_users_module_is_the_ranks_own(kernel):
    (kernel.folder / "colours.py").write_text("import enum\nclass Colour(enum.Enum): RED = 1")
    kernel.run("from colours import Colour\nchosen = Colour.RED")
    assert kernel.ranks("chosen is Colour.RED") == [True, True]
