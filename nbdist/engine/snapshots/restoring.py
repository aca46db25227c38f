"""One rank's side of a rollback. All is checked and allocated before anything is changed.

add      matches an entry with what has its name now, or raises
load     users' `load_state_dict`, which may fail, and can be undone
finish   copies the tensors in place, which cannot
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from nbdist.engine.groups import heap
from nbdist.engine.snapshots import entries, generators, holders, trainers, unsaved
from nbdist.engine.snapshots.entries import GROUP, STATE, WEIGHT, Entry, SavedModel, SavedOptimizer
from nbdist.engine.snapshots.packing import Table, Unpacker, identity, is_storable, local
from nbdist.engine.snapshots.scope import (
    GENERATOR,
    MODEL,
    OPTIMIZER,
    PROGRESS,
    VALUE,
    Scope,
)
from nbdist.engine.snapshots.targets import Targets
from nbdist.engine.snapshots.team import describe
from nbdist.engine.training import counters, state, wrappers
from nbdist.errors import SpecError
from nbdist.spmd.where import get_device, synchronize_device


class Plan:
    def __init__(self, scope: Scope, unpacker: Unpacker, targets: Targets) -> None:
        self.names: list[str] = []  # Of all the entries that it is to get.
        self.is_lent = False  # Another rank's attributes, such as its number, say nothing of ours.
        self.notes: list[str] = []
        self.rates: list[str] = []  # Notes on settings that training may have changed since.
        self.choices: list[str] = []  # On those that a new optimizer was made with.
        self.targets: set[int] = set()  # The ids of the objects that it restores.
        self._scope = scope
        self._unpacker = unpacker
        self._find = targets.of
        self._named = targets.only or ()
        self.models: dict[str, Any] = {}
        self._copies: dict[tuple[Any, ...], tuple[torch.Tensor, int]] = {}
        self._loads: list[tuple[str, Callable[[Any], Any], Any, Any]] = []  # With now and then.
        self._finishes: list[Callable[[], object]] = []
        self._later: list[Callable[[], str]] = []
        self._undo = contextlib.ExitStack()

    def add(self, entry: Entry) -> None:
        """Models must come before their optimizers."""
        if entry.kind == VALUE:
            return self._add_value(entry)
        if entry.kind == PROGRESS:
            return self._add_progress(entry)
        for target in self._find(entry):
            self._add_object(entry, target)
        return None

    def _add_object(self, entry: Entry, target: Any) -> None:
        core = state.unwrap(target)
        if entry.kind != MODEL and type(core).__name__ != entry.class_name:
            now = type(core).__name__
            raise SpecError(f"`{entry.name}` was of class {entry.class_name}, and is now of {now}")
        self.targets.add(id(core))
        if entry.marks is not None and not self.is_lent:
            self._later.append(functools.partial(unsaved.note, entry.name, core, entry.marks))
        if entry.kind == MODEL:
            return self._add_model(entry, target)
        if entry.kind == OPTIMIZER:
            return self._add_optimizer(entry, core)
        saved = self._unpacker.load(entry.rest)
        if entry.kind == GENERATOR:
            put = functools.partial(generators.set_generator_state, core)
            return self._loads.append((entry.name, put, generators.generator_state(core), saved))
        now = _copy_of(core.state_dict())
        if state.kind_of(core) is state.Kind.SCHEDULER and type(now) is type(saved) is dict:
            settings = inspect.signature(type(core)).parameters.keys() - {"last_epoch"}
            self.notes += _changed_settings(entry.name, sorted(settings), [now], [saved])
        return self._loads.append((entry.name, core.load_state_dict, now, saved))

    def at_finish(self, step: Callable[..., object], *args: Any) -> None:
        self._finishes.append(functools.partial(step, *args))

    def would_change(self, entry: Entry, model: Any) -> bool:
        tensors, _ = self._scope.model_state(entry.name, model)
        pairs = ((local(tensors[key]), self._unpacker.read(i)) for key, i in entry.tensors.items())
        return not all(torch.equal(now.cpu(), then) for now, then in pairs)

    def load(self) -> None:
        for name, put, now, saved in self._loads:
            self._undo.callback(_try, put, now)
            try:
                put(saved)
            except Exception as error:
                raise Refused(name, f"`{name}` cannot be loaded ({describe(error)})") from error

    def undo(self) -> None:
        self._undo.close()

    def finish(self) -> None:
        with torch.inference_mode():  # It allows writing to any tensor.
            for target, index in self._copies.values():
                _overwrite(target, self._unpacker.read(index))
        synchronize_device()
        torch.clear_autocast_cache()  # It holds casts of the old weights.
        for step in self._finishes:
            step()

    def left_as_it_is(self) -> list[str]:
        """Notes, for after `finish`: only then is it known what the rollback has reached."""
        return list(filter(None, (note() for note in self._later)))

    def _copy(self, target: torch.Tensor, index: int, what: str) -> None:
        was, now = self._unpacker.stored[index], self._unpacker.live.describe(target)
        if not was.fits(now):
            raise SpecError(f"{what} was {was.describe()}, and is now {now.describe()}")
        if self._copies.setdefault(identity(target), (local(target), index))[1] != index:
            raise SpecError(f"{what} is tied to another tensor now, and was not then")

    def _add_value(self, entry: Entry) -> None:
        """It is bound anew, but tensors that are trained stay the ones that optimizers hold."""
        name, scope = entry.name, self._scope
        saved = self._unpacker.load(entry.rest, self._trained_in(entry))
        current: Callable[[], Any]
        if name.isidentifier():
            places, notes = scope.stack.places(
                name, saved, entry.bindings, self.models, is_named=name in self._named
            )
            self.notes += notes
            if not places:
                return
            for place in places:
                self.at_finish(operator.setitem, *place)
            current = functools.partial(places[-1].home.get, places[-1].name)
        else:
            current = functools.partial(scope.evaluate, name)
            put = functools.partial(scope.assign, name)  # An attribute may refuse to be set.
            self._loads.append((name, put, current(), saved))
        sharing = holders.Holders(scope, entry.shares, current(), self.names)
        # Another entry may share it, so they get whichever has the name by then.
        self.at_finish(lambda: sharing.give(current()))
        self._later.append(lambda: sharing.note(name, current()))

    def _trained_in(self, entry: Entry) -> dict[int, torch.Tensor]:
        then, now = entry.rest.trained, []
        with contextlib.suppress(Exception):  # It is gone, or is something else by now.
            table = Table()
            now = [table.wholes[i] for i in table.pickle(self._scope.evaluate(entry.name)).trained]
        kept = dict(zip(then, now, strict=True)) if len(then) == len(now) else {}
        for index, tensor in kept.items():
            self._copy(tensor, index, f"a tensor of `{entry.name}`")
            self.at_finish(_clear_gradients, [tensor], False)
        return kept

    def _add_progress(self, entry: Entry) -> None:
        trainer = trainers.adapt(self._scope.evaluate(entry.name.rpartition(".")[0]))
        progress = self._unpacker.load(entry.rest)
        if trainer.is_running:
            self.notes.append(f"`{entry.name}` stays as it is, since the trainer is running")
        else:
            trainer.prepare(progress)
            self.at_finish(functools.partial(trainer.go_back, progress, starting=False))

    def _add_model(self, entry: Entry, model: Any) -> None:
        tensors, extra = self._scope.model_state(entry.name, model)
        saved: SavedModel = self._unpacker.load(entry.rest)
        then, now = {*entry.tensors, *saved.extra}, {*tensors, *extra}
        for keys, words in ((then - now, "no longer has"), (now - then, "now has")):
            if keys:
                more = f" and {len(keys) - 1} more" * (len(keys) > 1)
                raise SpecError(f"`{entry.name}` {words} {min(keys)}{more}")
        if odd := entry.tensors.keys() ^ tensors.keys():
            raise SpecError(f"`{entry.name}.{min(odd)}` has no values now, or had none then")
        for key, index in entry.tensors.items():
            self._copy(tensors[key], index, f"`{entry.name}.{key}`")
        core = state.unwrap(model)
        if extra:
            put = functools.partial(core.load_state_dict, strict=False)
            self._loads.append((entry.name, put, _copy_of(extra), saved.extra))
        self.models[entry.name] = model
        self.at_finish(_clear_gradients, state.parameters_of(core), saved.had_gradients)
        for root in filter(wrappers.is_fsdp2_root, state.submodules(core)):
            self.at_finish(wrappers.drop_unreduced, root)
        for ddp in self._scope.ddp_wrappers(model):
            self.at_finish(setattr, ddp, "require_forward_param_sync", saved.sends_buffers)
            if wrappers.has_hook_state(ddp):
                self.notes.append(f"the communication hook of `{entry.name}` keeps its state")
            if saved.is_new and not _graphs_exist():
                self.at_finish(wrappers.forget_buckets, ddp)

    def _add_optimizer(self, entry: Entry, optimizer: Any) -> None:
        parameters = state.parameters_of(optimizer)
        for parameter in parameters:
            self._unpacker.live.describe(parameter)  # New state goes on their meshes.
        saved: SavedOptimizer = self._unpacker.load(entry.rest)
        parameters = self._match_parameters(entry.name, optimizer, saved)
        moved = saved.on_cpu != all(parameter.is_cpu for parameter in parameters)
        for key, index in entry.tensors.items():
            if key[0] == WEIGHT:
                self._copy(parameters[key[1]], index, f"parameter {key[1]} of `{entry.name}`")
                continue
            word, place, field = key
            if word == GROUP:
                live, new = optimizer.param_groups[place], saved.groups[place]
            else:
                live, new = optimizer.state.get(parameters[place], {}), saved.state[place]
            follows = moved and word == STATE and field != "step"
            device = parameters[place].device if follows else None
            new[field] = self._reuse(live.get(field), index, device)
        cycled = ("momentum", "betas") if "max_momentum" in saved.groups[0] else ()
        settings = [k for k in getattr(optimizer, "defaults", ()) if k not in ("params", *cycled)]
        is_untried = counters.steps(optimizer) in (0, saved.steps)
        notes = self.notes if is_untried else self.rates
        notes += _changed_settings(entry.name, settings, optimizer.param_groups, saved.groups)
        first = (list(map(_unscheduled, own)) for own in (optimizer.param_groups, saved.groups))
        self.choices += _changed_settings(entry.name, settings, *first)
        self.at_finish(_set_optimizer, optimizer, parameters, saved)
        self.at_finish(_clear_gradients, parameters, saved.had_gradients)

    def _reuse(self, live: Any, index: int, device: torch.device | None) -> Any:
        """The tensor that is there, since a compiled step may point to it, or else a new one."""
        stored = self._unpacker.stored[index]
        fits = is_storable(live) and stored.fits(self._unpacker.live.describe(live))
        if fits and self._copies.setdefault(identity(live), (local(live), index))[1] == index:
            return live
        return self._unpacker.fresh(index, device)

    def _match_parameters(
        self, name: str, optimizer: Any, saved: SavedOptimizer
    ) -> list[torch.Tensor]:
        """In the order that they had. A group made from a set has another in each process."""
        counts = [len(group["params"]) for group in optimizer.param_groups]
        if counts != (then := [group["params"] for group in saved.groups]):
            way = ". Call its add_param_group again first" * (len(then) > len(counts))
            raise SpecError(f"`{name}` had groups of {then} parameters, and now has {counts}{way}")
        for model in {label[0] for label, _ in saved.parameters if label} - self.models.keys():
            with contextlib.suppress(Exception):  # Only to label its parameters.
                self._scope.model_state(model, self._scope.evaluate(model))
        parameters: list[torch.Tensor] = []
        for group in optimizer.param_groups:
            live = {self._scope.labels.get(id(p)): p for p in group["params"]}
            labels = [label for label, _ in saved.parameters[len(parameters) :][: len(live)]]
            is_same = len(live) == len(group["params"]) and live.keys() == set(labels)
            parameters += [live[label] for label in labels] if is_same else group["params"]
        outline = entries.outline(parameters, self._scope)
        for place, ((label, shape), now) in enumerate(zip(saved.parameters, outline, strict=True)):
            if shape != now[1]:
                raise SpecError(f"parameter {place} of `{name}` was {shape}, and is now {now[1]}")
            if label and label[0] in self.models and label != now[0]:
                raise SpecError(
                    f"`{name}` does not train `{'.'.join(label)}` as it did; make it again for "
                    "the model that is there now"
                )
        return parameters


class Refused(SpecError):
    def __init__(self, name: str, why: str) -> None:
        super().__init__(why)
        self.name = name


def _changed_settings(name: str, keys: Iterable[str], now: list[Any], then: list[Any]) -> list[str]:
    """`now` and `then` are groups of them. The user may have meant to try new ones."""
    notes = []
    for key in keys:
        pairs = ((_shown(a.get(key)), _shown(b.get(key))) for a, b in zip(now, then, strict=True))
        if change := next(((a, b) for a, b in pairs if a and b and a != b), None):
            what = "the learning rate" if key == "lr" else f"`{key}`"
            notes.append(f"{what} of `{name}` went back from {change[0]} to {change[1]}")
    return notes


def _unscheduled(group: dict[str, Any]) -> dict[str, Any]:
    """Without what a scheduler has done to it."""
    return group | {"lr": group.get("initial_lr", group.get("lr"))}


def _shown(setting: Any) -> str:
    """Empty for one that is not plain."""
    if isinstance(setting, (tuple, list, Counter)):
        return f"({', '.join(map(_shown, setting))})"
    if isinstance(setting, float):
        return f"{setting:.6g}"
    return repr(setting) if isinstance(setting, (int, str)) else ""


def _copy_of(value: Any) -> Any:
    """Unlike `deepcopy`, it takes whatever a snapshot does, such as a tensor with a history."""
    table = Table()
    pickled = table.pickle(value)
    unpacker = Unpacker(table.stored, lambda index: table.tensors[index].detach(), get_device())
    unpacker.live = table
    return unpacker.load(pickled)


def _try(put: Callable[[Any], Any], value: Any) -> None:
    with contextlib.suppress(Exception):  # It may be what refused the snapshot's too.
        put(value)


def _overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    if 0 in target.stride():  # An expanded tensor has one element in many places.
        first = tuple(slice(None if step else 1) for step in target.stride())
        target, source = target[first], source[first]
    target.copy_(source, non_blocking=True)


def _clear_gradients(parameters: list[torch.Tensor], had_gradients: bool) -> None:
    """They belong to the steps that were undone."""
    held = [(p, p.grad) for p in parameters if p.is_leaf and p.grad is not None]
    stay = bool(held) and (had_gradients or _graphs_exist())
    for parameter, gradient in held:
        gradient.detach().zero_()  # A held job gets this tensor back in any case.
        if not stay:
            parameter.grad = None


def _set_optimizer(optimizer: Any, parameters: list[torch.Tensor], saved: SavedOptimizer) -> None:
    for group, values in zip(optimizer.param_groups, saved.groups, strict=True):
        own = {key: group[key] for key in ("params", "param_names") if key in group}
        group.clear()  # A later scheduler's `initial_lr` would override the next one's rate.
        group.update(values, **own)
    new: dict[Any, Any] = dict(saved.shared)
    keeps_tensors = functools.cache(lambda: _starts_from_zero(optimizer) and _graphs_exist())
    for place, parameter in enumerate(parameters):
        live: Mapping[Any, Any] = optimizer.state.get(parameter, {})
        if place in saved.state:
            new[parameter] = saved.state[place]
        elif live and keeps_tensors():
            new[parameter] = {k: v.zero_() if torch.is_tensor(v) else v for k, v in live.items()}
    optimizer.state.clear()
    optimizer.state.update(new)
    counters.set_steps(optimizer, saved.steps)


def _starts_from_zero(optimizer: Any) -> bool:
    """Whether state that is all zeros gives the same step as no state."""
    names = ("Adam", "AdamW", "Adamax", "RAdam", "RMSprop", "Adadelta", "SGD")
    damped = any(group.get("dampening") for group in optimizer.param_groups)
    return type(optimizer).__name__ in names and not damped


def _graphs_exist() -> bool:
    """A CUDA graph points to the memory that was there when it was captured."""
    return torch.cuda.is_initialized() and bool(heap.instances(torch.cuda.CUDAGraph))
