"""What the steps of the notebook's code wrote and read. It looks at values, and runs no code."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from types import CellType, FrameType, ModuleType
from typing import Any

from nbdist.names import callbacks, calls, paths, steps, users_code
from nbdist.names.aliases import Aliases
from nbdist.names.modules import ModuleSettings, is_setting
from nbdist.names.observer import Observer
from nbdist.names.reads import UNSEEN_SETTERS
from nbdist.names.resolving import (
    Found,
    attribute_of,
    home_of,
    omegaconf_node,
    parameters_of,
    receiver_of,
)
from nbdist.names.steps import END, REPLACES_ALL, RESUMED, START, Program
from nbdist.names.surroundings import FOLDER
from nbdist.values import kinds
from nbdist.wire import definitions, scopes, switches
from nbdist.wire.objects import ATOMS, GONE, REQUIRES_GRAD

_NO_ARGUMENTS = ast.Call(ast.Name("_"), [], [])
_STEPS = 3000  # Of the functions that the code calls, this many are read.
_DEPTH = 4
_WAITS = inspect.CO_GENERATOR | inspect.CO_COROUTINE  # Such a body runs later, or never.
_PATCHED = (
    "the notebook replaced `{name}`, but the ranks have the library's own. "
    "Replace it in a %%prun cell too"
)
_GRADIENTS = "the ranks' gradients are their own, so put the notebook's `{call}` in a %%prun cell"
_NOT_SENT = (
    "the notebook changed {what}, but the ranks have their own. Change it in a %%prun cell too"
)


class Effects:
    def __init__(
        self,
        observer: Observer,
        modules: ModuleSettings,
        on_read: Callable[[str, bool], None],
        set_on_ranks: Callable[[], set[str]],
    ) -> None:
        """`on_read` gets a name, and whether it has since been assigned.

        `set_on_ranks` gives the variables of modules that only the ranks have set.
        """
        self.observer = observer
        self.modules = modules
        self.on_read = on_read
        self.set_on_ranks = set_on_ranks
        self.seeds: dict[str, int] = {}  # By the function that the notebook seeded itself with.
        self.switches: set[str] = set()  # Those that it has set, if only to what they were.
        self.settings: dict[str, str] = {}  # Calls that set what ranks do not follow, by function.
        self.notes: set[str] = set()  # On writes that cannot be sent.
        self.budget = 0
        self.assigned_by_functions: set[str] = set()  # The notebook's, with `global`.

    def apply(
        self,
        program: Program,
        ran: paths.Ran,
        frame: FrameType | None = None,
    ) -> None:
        self.budget = _STEPS
        self.assigned_by_functions |= program.declared_global
        variables = frame.f_locals if frame and program.locals and ran else {}
        namespace = frame.f_globals if frame else self.observer.namespace
        _Reading(self, program, namespace, variables, 0).run(ran, surely=True)


class _Reading(Aliases):
    """Of one program. It is done after the fact, so a name has its latest value."""

    def __init__(
        self,
        effects: Effects,
        program: Program,
        namespace: dict[str, Any],
        variables: Mapping[str, Any],
        depth: int,
    ) -> None:
        super().__init__(effects.observer, program, namespace, variables)
        self._effects = effects
        self._volatile = effects.assigned_by_functions
        self._depth = depth
        self.cells: dict[str, CellType] = {}  # Of a closure.
        self.receivers: list[Found] = []  # Of a method. In a loop there are several.

    def run(self, ran: paths.Ran, *, surely: bool) -> None:
        self._begin(step for step, _ in ran)
        for step, doubts in ran:
            is_for_all = self._reach(step)
            entered = {self._was_entered(block, doubts) for block in doubts}
            sure = surely and is_for_all and None not in entered
            match step.node:
                case ast.Name(name, ast.Store()) if False in entered:
                    self._to_come[name] -= 1
                case _ if False in entered:
                    pass
                case ast.Name(name, ast.Load()):
                    self._read(name)
                case ast.Name(steps.STAR):
                    for name in users_code.exported(step.source.module):
                        self._assigned(self._prefix + name, sure)
                case ast.Name(name) if isinstance(step.source, ast.AugAssign):
                    self._augment(name, step.source, sure)
                case ast.Name(name):
                    self._bind(name, step, doubts)
                    self._assign(name, sure)
                case ast.Attribute(owner, attribute):
                    path = f"{getattr(owner, 'attr', '')}.{attribute}"
                    self._effects.switches.update(switches.set_by(path) if sure else ())
                    self._write(self._resolve(owner), attribute, sure, is_attribute=True)
                case ast.Subscript(owner, index):
                    self._write_item(self._resolve(owner), index, sure)
                case ast.Call() as call if RESUMED not in doubts or self._is_lazy(call):
                    self._call(call, sure)

    def _is_lazy(self, call: ast.Call) -> bool:
        return any(inspect.isgeneratorfunction(found.value) for found in self._resolve(call.func))

    def _read(self, name: str) -> None:
        if self._is_global(name):
            self._effects.on_read(self._prefix + name, self._to_come[name] > 0)
            self._read_inside(self._namespace.get(name), _DEPTH)

    def _read_inside(self, owner: Any, depth: int) -> None:
        """The variables of a module, or of a class in one, as in `settings.LR`."""
        self._effects.modules.was_read(owner)
        if depth and issubclass(type(owner), (ModuleType, type)):
            for attribute in self._program.attributes & vars(owner).keys():
                home = home_of(owner, attribute)
                if scopes.is_users_module(home.partition(":")[0]):
                    self._effects.on_read(home, False)
                    self._read_inside(vars(owner)[attribute], depth - 1)

    def _augment(self, name: str, statement: ast.AugAssign, sure: bool) -> None:
        """It assigns a number, and changes a dict or an array in place."""
        self._to_come[name] -= 1
        for found in self._look_up(name):
            if isinstance(found.value, dict) and not found.inside:
                self._write_keys([found], self._keys(statement.value), sure)
            elif type(found.value) in ATOMS and self._is_global(name):
                self._assigned(self._prefix + name, sure)
            elif isinstance(statement.op, ast.Mult):  # As in `total *= 0`.
                self._write([found], ..., False, is_attribute=False)

    def _assign(self, name: str, sure: bool) -> None:
        if self._is_global(name):
            self._assigned(self._prefix + name, sure)
        elif name in self.cells:
            self._observer.wrote(self.cells[name], "cell_contents", sure, inside=False)
            self._tell_if_not_sent(self.cells[name])

    def _assigned(self, name: str, sure: bool) -> None:
        if ":" in name:
            self._effects.modules.was_set(name, by_module=bool(self._prefix))
        self._observer.assigned(name, surely=sure)

    def _write(self, owners: list[Found], key: Any, sure: bool, *, is_attribute: bool) -> None:
        for owner in owners:
            if owner.value is self._namespace and type(key) is str and not owner.inside:
                self._assigned(self._prefix + key, sure)
                continue
            if owner.value is os.environ and type(key) is str and sure:
                self._effects.switches.add(f"${key}")
            for callback in callbacks.observers(owner.value, key) if is_attribute else ():
                self._call_back(callback, sure=False)  # It runs only if the value is new.
            if is_attribute and not owner.inside and users_code.is_patch(owner.value, key):
                self._effects.notes.add(_PATCHED.format(name=f"{owner.value.__name__}.{key}"))
            if is_attribute and not owner.inside and (home := home_of(owner.value, key)):
                self._assigned(home, sure)
                continue
            if not (owner.inside or owner.as_dict or key is ...):
                setter, before = users_code.setter(owner.value, key, is_attribute=is_attribute)
                if setter:
                    self._follow(setter, [owner, *map(Found, before)], _NO_ARGUMENTS, sure)
            self._tell_if_not_sent(owner.value)
            if owner.home:
                is_whole = self._observer.value(owner.home) is owner.value and not owner.inside
                where = key if is_whole else ...
                self._effects.modules.was_set(owner.home, where, by_module=bool(self._prefix))
            if node := omegaconf_node(owner, key):
                self._observer.wrote(node.value, ..., sure, inside=False)
            else:
                is_sure = sure and not owner.inside
                self._observer.wrote(owner.value, key, is_sure, inside=owner.inside)

    def _tell_if_not_sent(self, written: Any) -> None:
        """No variable of a module leads to what its functions have cached or closed over."""
        places = [f"what `{function}` has cached" for function in users_code.caches_of(written)]
        for module, variable in users_code.closures_of(written):
            if not self._prefix or is_setting(self._prefix + variable):
                places.append(f"`{variable}` in a closure of `{module}`")
        self._effects.notes.update(_NOT_SENT.format(what=place) for place in places)

    def _write_item(self, owners: list[Found], index: ast.expr, sure: bool) -> None:
        match index:
            case ast.Slice(None, None, None) | ast.Constant(builtins.Ellipsis):
                self._write(owners, ..., sure, is_attribute=False)
            case _:
                self._write_keys(owners, self._atoms(index), sure)

    def _call(self, call: ast.Call, sure: bool) -> None:
        match call:
            case ast.Call(
                ast.Attribute(_, "run_line_magic"), [ast.Constant(magic), ast.Constant(str(line))]
            ):
                return self._magic(magic, line, sure)
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), method)):
                return self._super(method, call, sure)
        owners = self._resolve(call.func.value) if isinstance(call.func, ast.Attribute) else []
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        for found in owners if name == "cache_clear" else ():
            if definitions.is_cached(f := found.value) and scopes.is_users_module(f.__module__):
                cleared = self._effects.modules.cleared
                cleared[f"{f.__module__}:{f.__qualname__}"] = self._observer.stamp
        is_partial = name == "load_state_dict" and calls.is_lenient(call)
        if name in REPLACES_ALL and sure and not is_partial:
            for found in owners:
                self._observer.replaced(found.value)
        receivers: list[Found | None] = [*owners] or [None]
        for owner in receivers:
            callee = (
                attribute_of(owner, name) if owner else next(iter(self._resolve(call.func)), None)
            )
            first = list(filter(None, [owner and receiver_of(owner, name)]))
            if callee:
                callee, first = calls.unbound(callee, first)
            if owner and owner.as_dict:
                self._method(owner, name, call, sure)
            elif callee and not callee.inside and (function := users_code.unwrapped(callee.value)):
                runs = sure and not definitions.is_cached(callee.value)
                self._follow(function, first, call, runs)
            elif callee and not callee.inside and (function := users_code.called(callee.value)):
                self._follow(function, [callee], call, sure)
            elif owner is None or calls.is_function_of(owner.value, is_bound=bool(first)):
                self._function(name, call, sure and callee is not None)
            else:
                self._method(owner, name, call, sure)
        for keyword in call.keywords:
            if keyword.arg == "out":
                self._write(self._resolve(keyword.value), ..., False, is_attribute=False)

    def _magic(self, magic: object, line: str, sure: bool) -> None:
        if magic == "run":
            self._exec(steps.program_of_script(line), sure)
        elif magic == "cd" and sure:
            self._effects.switches.add(FOLDER)
        elif magic in ("env", "set_env") and sure and (found := re.match(r"(\w+)[= ]", line)):
            self._effects.switches.add(f"${found[1]}")

    def _call_back(self, given: Any, sure: bool) -> None:
        """A library calls it."""
        callee, first = calls.unbound(Found(given), [])
        if function := users_code.unwrapped(callee.value):
            self._follow(function, first, _NO_ARGUMENTS, sure)

    def _super(self, method: str, call: ast.Call, sure: bool) -> None:
        own_class = self._exact(ast.Name("__class__"))
        for receiver in self.receivers:
            if function := users_code.inherited(receiver.value, own_class, method):
                self._follow(function, [receiver], call, sure)
            elif (
                method == "__setitem__"
                and (key := self._atom(next(iter(call.args), None))) is not GONE
            ):
                self._observer.wrote(receiver.value, key, sure, inside=receiver.inside)
            else:
                self._method(receiver, method, call, sure)

    def _function(self, name: str, call: ast.Call, sure: bool) -> None:
        for setter in [name, *(f"{name}({k.arg})" for k in call.keywords)] * sure:
            self._effects.switches.update(switches.set_by(setter))
        if name in calls.SEEDS and sure:
            seed = self._atoms(call.args[0])[-1] if call.args else GONE
            if type(seed) is int and ".cuda." not in (function := ast.unparse(call.func)):
                self._effects.seeds[function] = seed
        elif name in calls.OWN_SETTINGS and call.args and sure:
            if not calls.HARMLESS_SETTINGS.search(str(self._atom(call.args[0]))):
                self._effects.settings[name] = ast.unparse(call.func)
        elif name in ("Thread", "Timer"):
            for given in map(self._exact, [*call.args, *(k.value for k in call.keywords)]):
                self._call_back(given, sure=False)
        elif name == "chdir" and sure and self._exact(call.func) is os.chdir:
            self._effects.switches.add(FOLDER)
        elif name == "exec" and call.args and type(source := self._atom(call.args[0])) is str:
            homes = [self._exact(home) for home in call.args[1:]]
            in_globals = homes or not self._program.locals
            if in_globals and all(home is self._namespace for home in homes):
                self._exec(steps.program_of_source(source), sure)
        elif name == "reload" and call.args:
            if isinstance(module := self._exact(call.args[0]), ModuleType):
                modules = self._effects.modules
                modules.was_reloaded(module.__name__)
                for variable in modules.set_in(module.__name__, self._effects.set_on_ranks()):
                    self._assigned(variable, sure)
        elif name in calls.FILLS_ARGUMENT and call.args:
            self._write(self._resolve(call.args[0]), ..., sure, is_attribute=False)
        elif name == "setattr" and call.args[1:]:
            owners, keys = self._resolve(call.args[0]), self._atoms(call.args[1])
            self._write_keys(owners, keys, sure, is_attribute=True)
        elif call.args and calls.MAY_RESET_ARGUMENT.fullmatch(name):
            for owner in self._resolve(call.args[0]):
                self._write([owner._replace(inside=True)], ..., False, is_attribute=False)

    def _method(self, owner: Found, name: str, call: ast.Call, sure: bool) -> None:
        keys: list[Any] = []
        is_dict = isinstance(owner.value, dict) or owner.as_dict or owner.value is os.environ
        if is_dict and name == "pop":
            keys = self._atoms(call.args[0]) if call.args else []
            sure = sure and not keys[1:]
        elif is_dict and name == "update" and not isinstance(owner.value, Counter):
            keys = list(self._keywords(call))
            for argument in call.args:
                keys += self._keys(argument)
        elif name in ("train", "eval") and owner.inside:
            self._write([owner], "training", False, is_attribute=True)
        elif name in ("train", "eval") and kinds.is_module(owner.value):
            self._observer.set_mode(owner.value, sure)
        elif name == "set_params":  # scikit-learn's, where `ridge__alpha` is a part's.
            for key in self._keywords(call):
                *path, key = key.split("__") if key is not GONE else [GONE]
                self._write_keys([owner._replace(inside=True) if path else owner], [key], sure)
        elif name == "click" and kinds.is_a(owner.value, "ipywidgets", "Button"):
            for callback in callbacks.click_handlers(owner.value):
                self._call_back(callback, sure)
        elif name == "apply" and call.args and kinds.is_module(owner.value):
            if users_code.is_users(function := self._exact(call.args[0])):
                self._follow(function, [owner._replace(inside=True)], _NO_ARGUMENTS, sure=False)
        elif (
            name == "zero_grad" and self._depth == 0 and "backward" not in self._program.attributes
        ):
            if id(owner.value) in self._observer.table.by_id:
                self._effects.notes.add(_GRADIENTS.format(call=ast.unparse(call)))
        elif name in REPLACES_ALL and name != "load_state_dict":
            keys = [...]
        elif name == "requires_grad_":
            tensors = [owner] if owner.inside else parameters_of(owner.value) or [owner]
            self._write(tensors, REQUIRES_GRAD, sure, is_attribute=True)
        elif calls.is_in_place(call):
            keys = [GONE]
        elif calls.MAY_RESET.fullmatch(name) or name in UNSEEN_SETTERS:
            self._write([owner._replace(inside=True)], ..., False, is_attribute=False)
        self._write_keys([owner], keys, sure)

    def _write_keys(
        self, owners: list[Found], keys: list[Any], sure: bool, *, is_attribute: bool = False
    ) -> None:
        sure = sure and not (owners[1:] and keys[1:])  # Each may have had a key of its own.
        for key in keys:
            if key is GONE:
                self._write(owners, ..., False, is_attribute=False)
            else:
                self._write(owners, key, sure, is_attribute=is_attribute and type(key) is str)

    def _exec(self, program: Program, sure: bool) -> None:
        if self._depth < _DEPTH:
            reading = _Reading(self._effects, program, self._namespace, {}, self._depth + 1)
            reading.run(paths.between(program, START, END), surely=sure)

    def _follow(self, function: Any, first: list[Found], call: ast.Call, sure: bool) -> None:
        code = function.__code__
        program = steps.program_of_function(code)
        if program is None and first:  # As a dataclass's `__init__`, which has no source.
            self._method(first[0], code.co_name, call, sure)
        if program is None or self._depth == _DEPTH or self._effects.budget <= 0:
            return
        sure = sure and not code.co_flags & _WAITS
        self._effects.budget -= len(program.steps)
        reading = _Reading(self._effects, program, function.__globals__, {}, self._depth + 1)
        reading.aliases = self._arguments(function, first, call)
        reading.receivers = reading.aliases.get(code.co_varnames[0], []) if code.co_argcount else []
        for found in itertools.chain(*reading.aliases.values()):
            if found.home:
                self._effects.on_read(found.home, False)
        reading.cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in reading.cells.items():
            with contextlib.suppress(ValueError):  # The cell is empty.
                reading.aliases[name] = [Found(cell.cell_contents)]
        reading.run(paths.between(program, START, END), surely=sure)
