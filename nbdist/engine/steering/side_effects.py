"""What looks disturb by accident, kept from the first of them and put back when the job goes on."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from nbdist.engine import seeding
from nbdist.engine.adapters.patching import around
from nbdist.engine.training import cuts, passes, state, wrappers
from nbdist.engine.training.state import Kind, Named
from nbdist.spmd.where import get_device

_GENERATORS = (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)
_NOT_SEARCHED = (type, ModuleType, FunctionType, CodeType, FrameType, torch.Tensor, torch.nn.Module)
_DEPTH = 6
_LONG = 1000
# Reading a loader restarts its persistent workers, and moves accelerate's counters.
_LOADER_STATE = ("_iterator", "iteration", "end_of_dataloader", "remainder")
_SMALL_BYTES = 1 << 20


class SideEffects:
    def __init__(self, named: Named, variables: list[Any]) -> None:
        models = [(found.name, found.value) for found in named.of(Kind.MODEL)]
        modules = named.modules
        held = _find([*variables, *(vars(model) for _, model in models)])
        self._on_purpose = False  # A look has trained, or loaded weights.
        self._buffers = [_Buffer(*found) for found in _buffers(models)]
        self._random = contextlib.ExitStack()
        self._generators: list[Any] = [value for value in held if isinstance(value, _GENERATORS)]
        with contextlib.ExitStack() as stack:
            self._keep_random_state()
            stack.callback(lambda: self._random.close())
            self._start_in_plain_modes(stack)
            self._notice_purpose(stack)
            for module in modules:
                stack.callback(vars(module).update, training=module.training)
            for loader in (value for value in held if isinstance(value, DataLoader)):
                _enter(stack, _own_iteration(loader))
            if accelerate := sys.modules.get("accelerate.state"):
                shared = accelerate.GradientState._shared_state
                stack.callback(shared.update, dict(shared))
            for scaler in named.of(Kind.SCALER):
                _enter(stack, cuts.own_records(scaler.value))
            _enter(stack, self._gradients(named))
            stack.callback(self._restore_statistics)
            for module in modules:
                if isinstance(module, wrappers.classes()):
                    _enter(stack, wrappers.undisturbed(module))
            self.undo = stack.pop_all().close

    @contextlib.contextmanager
    def jobs_random_state(self) -> Iterator[None]:
        """The generators are the job's meanwhile, and it goes on from where they are left."""
        self._random.close()
        try:
            yield
        finally:
            self._keep_random_state()

    def keep_buffers(self) -> None:
        self._on_purpose = True

    def _keep_random_state(self) -> None:
        self._random.enter_context(seeding.streams_kept())
        for generator in self._generators:
            if isinstance(generator, numpy.random.Generator):
                bits = generator.bit_generator
                self._random.callback(setattr, bits, "state", bits.state)
            elif not isinstance(generator, random.Random):
                self._random.callback(generator.set_state, generator.get_state())
            elif not isinstance(generator, random.SystemRandom):
                self._random.callback(generator.setstate, generator.getstate())

    def _start_in_plain_modes(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {"cpu", get_device().type}:
            stack.enter_context(torch.autocast(kind, enabled=False))

    def _notice_purpose(self, stack: contextlib.ExitStack) -> None:
        def notice(*_: Any) -> None:
            self._on_purpose = True

        stack.enter_context(register_optimizer_step_post_hook(notice))
        stack.callback(setattr, torch.nn.Module, "load_state_dict", torch.nn.Module.load_state_dict)

        @around(torch.nn.Module, "load_state_dict")
        def _(load: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            for buffer in self._buffers:
                buffer.loaded |= buffer.module in state.submodules(module)
            return load(module, *args, **kwargs)

    @contextlib.contextmanager
    def _gradients(self, named: Named) -> Iterator[None]:
        """The job may add to them without a `zero_grad()` first."""
        owners = (state.unwrap(found.value) for found in named.of(Kind.MODEL, Kind.OPTIMIZER))
        held = {p: p.grad for owner in owners for p in state.parameters_of(owner) if p.is_leaf}
        copies: dict[torch.Tensor, torch.Tensor] = {}

        def copy() -> None:
            fresh = (g for g in held.values() if g is not None and g not in copies)
            copies.update({gradient: gradient.detach().clone() for gradient in fresh})

        passes.listeners.append(copy)
        yield
        passes.listeners.remove(copy)
        for gradient, saved in copies.items():
            gradient.detach().copy_(saved)
        for parameter, before in held.items():
            if parameter.grad is not before:
                with contextlib.suppress(RuntimeError):  # The look moved or converted the model.
                    parameter.grad = before

    def _restore_statistics(self) -> None:
        counters = (b for b in self._buffers if b.key == "num_batches_tracked" and not b.loaded)
        moved = {b.module for b in counters if b.is_intact and bool(b.tensor > b.saved)}
        for buffer in self._buffers:
            if buffer.module in moved and not self._on_purpose:
                buffer.tensor.data.copy_(buffer.saved)

    def take_changed_buffers(self) -> list[str]:
        """A forward pass may have changed these, or the user. We cannot tell, so they stay."""
        others = [b for b in self._buffers if not hasattr(b.module, "num_batches_tracked")]
        changed = [b for b in others if not (b.loaded or self._on_purpose) and b.has_changed()]
        self._buffers = [buffer for buffer in self._buffers if buffer not in changed]
        return [buffer.name for buffer in changed]


def _enter(stack: contextlib.ExitStack, context: contextlib.AbstractContextManager[None]) -> None:
    """So that it ends as usual, even if something else could not be put back."""
    context.__enter__()
    stack.callback(context.__exit__, None, None, None)


class _Buffer:
    def __init__(self, name: str, module: torch.nn.Module, key: str, tensor: torch.Tensor) -> None:
        self.name, self.module, self.key, self.tensor = name, module, key, tensor
        self.saved = tensor.detach().clone()
        self.loaded = False

    @property
    def is_intact(self) -> bool:
        return getattr(self.module, self.key, None) is self.tensor

    def has_changed(self) -> bool:
        return not self.is_intact or not torch.equal(self.tensor, self.saved)


def _buffers(models: list[tuple[str, Any]]) -> Iterator[tuple[str, Any, str, torch.Tensor]]:
    for name, model in models:
        for path, module in model.named_modules(prefix=name):
            for key, tensor in module.named_buffers(recurse=False):
                is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
                is_state = key not in module._non_persistent_buffers_set and not tensor.is_meta
                if is_plain and is_state and tensor.nbytes <= _SMALL_BYTES:
                    yield f"{path}.{key}", module, key, tensor


@contextlib.contextmanager
def _own_iteration(loader: DataLoader[Any]) -> Iterator[None]:
    attributes = vars(loader)
    before = {name: attributes[name] for name in _LOADER_STATE if name in attributes}
    if "_iterator" in before:
        attributes["_iterator"] = None
    yield
    for name in _LOADER_STATE:
        attributes.pop(name, None)
    attributes.update(before)


def _find(values: list[Any]) -> list[Any]:
    """The loaders and random generators near these values."""
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        fresh = {id(value): value for value in values if id(value) not in seen}
        seen |= fresh
        values = gc.get_referents(*filter(_is_searched, fresh.values()))
    return [value for value in seen.values() if issubclass(type(value), (DataLoader, *_GENERATORS))]


def _is_searched(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict, set):
        return len(value) < _LONG
    return not issubclass(kind, _NOT_SEARCHED) and not str(kind.__module__).startswith("nbdist.")
