"""A rank's values as one process would have them: with no wrappers, and with whole tensors.

Nothing of the rank's is changed. Where an object will not do, another is shown in its place.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nbdist.engine.fetch import shards
from nbdist.engine.fetch.shards import Flattened, Shard
from nbdist.engine.training import state
from nbdist.values import kinds

_MARKS = ("__composable_api", "_is_fsdp", "_fsdp", "_flat_param", "_original_forward")
_HOOKS = [name for name in vars(torch.nn.Module()) if name.endswith("_hooks")]
_HOOK_FLAGS = ("_with_kwargs", "_always_called")


@dataclass(eq=False)
class Gathering:
    """What is shown is complete once every peer has called `run`. One that passes True keeps it."""

    shape: tuple[int, ...]
    peers: frozenset[int]
    local: list[torch.Tensor]
    run: Callable[[bool], None]


class Plain:
    def __init__(self) -> None:
        self.gatherings: dict[int, Gathering] = {}  # By the id of the rank's object.
        self._shown: dict[int, tuple[Any, Any]] = {}
        self._shards: dict[int, Any] = {}  # For what FSDP2 has gathered, by id.
        self._can_wrap = functools.cache(lambda kind: hasattr(kind, "state_dict"))
        self._flattened: dict[int, Flattened] = {}
        self._in_flat: defaultdict[int, list[Flattened]] = defaultdict(list)
        self._in_module: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for part in shards.flattened():
            self._flattened[id(part.parameter)] = part
            self._in_flat[id(part.flat)].append(part)
            for module, name in part.places:
                self._in_module[id(module)][name] = part.parameter

    def real(self, value: Any) -> Any:
        """The rank's object that this one stands for."""
        kind: Any = type(value)
        if not self._can_wrap(kind):
            return self._shards.get(id(value), value)
        value = state.unwrap(value)
        if type(value).__name__ == "CheckpointWrapper":
            return self.real(value._checkpoint_wrapped_module)
        return value

    def shown(self, value: Any) -> Any:
        value = self.real(value)
        if not issubclass(type(value), (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)):
            return value
        if id(value) not in self._shown:
            shown = self._show(value)
            self._shown.update({id(shown): (shown, shown), id(value): (value, shown)})
        return self._shown[id(value)][1]

    def _show(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            return self._module(value)
        if isinstance(value, torch.optim.Optimizer):
            return self._optimizer(value)
        if part := self._flattened.get(id(value)):
            shards.require_plain(part)
            return torch.nn.Parameter(self._whole(value, part.own_shard()), part.requires_grad)
        if not kinds.is_dtensor(value):
            return value
        whole = self._whole(value, shards.of_dtensor(value))
        is_parameter = isinstance(value, torch.nn.Parameter)
        return torch.nn.Parameter(whole, value.requires_grad) if is_parameter else whole

    def _whole(self, value: Any, shard: Shard) -> torch.Tensor:
        """Its pages cost nothing until they are written, which only a rank that keeps it does."""
        whole = torch.empty(shard.shape, dtype=shard.local.dtype, device="cpu")

        def run(keep: bool) -> None:
            gathered = shard.gather()
            if keep:
                whole.copy_(gathered)

        self.gatherings[id(value)] = Gathering(shard.shape, shard.peers, [shard.local], run)
        return whole

    def _module(self, module: Any) -> Any:
        kind, own = type(module), vars(module)
        if kinds.is_a(module, "torch.distributed.fsdp", "FSDPModule"):
            kind = kind.__bases__[-1]
            self._shards.update({id(now): shard for now, shard in shards.fsdp2_parameters(module)})
        flattened = self._in_module.get(id(module), {})
        dropped = [*flattened, *["forward"] * ("_original_forward" in own)]
        plain = {k: v for k, v in own.items() if not k.startswith(_MARKS) and k not in dropped}
        if flattened or "_flat_param" in own.get("_parameters", ()):
            plain["_parameters"] = own["_parameters"] | flattened
            plain["_parameters"].pop("_flat_param", None)
        for table in _HOOKS:
            if keys := {key for key, hook in own.get(table, {}).items() if _distributes(hook)}:
                for name in own.keys() & {table, *(table + flag for flag in _HOOK_FLAGS)}:
                    plain[name] = type(own[name])(p for p in own[name].items() if p[0] not in keys)
        if kind is type(module) and all(plain.get(key, self) is own[key] for key in own):
            return module
        return _with_attributes(kind, plain)

    def _optimizer(self, optimizer: Any) -> Any:
        """FSDP1's has a shard of each parameter's state, and perhaps flat parameters."""
        held = state.parameters_of(optimizer)
        parts = {
            id(p): self._in_flat.get(id(p)) or [self._flattened[id(p)]]
            for p in held
            if id(p) in self._in_flat or id(p) in self._flattened
        }
        if not parts:
            return optimizer

        def unflattened(parameter: Any) -> list[Any]:
            return [part.parameter for part in parts.get(id(parameter), ())] or [parameter]

        groups = [
            group | {"params": [one for p in group["params"] for one in unflattened(p)]}
            for group in optimizer.param_groups
        ]
        whole = defaultdict(dict, {p: s for p, s in optimizer.state.items() if id(p) not in parts})

        def run(keep: bool) -> None:
            for parameter in held:
                for part in parts.get(id(parameter), ()):
                    own = optimizer.state.get(parameter, {})
                    if found := self._state(part, own, parameter is part.flat, keep):
                        whole[part.parameter] = found

        peers = frozenset().union(*(part.peers for some in parts.values() for part in some))
        local = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
        self.gatherings[id(optimizer)] = Gathering((len(held),), peers, local, run)
        attributes = vars(optimizer) | {"param_groups": groups, "state": whole}
        return _with_attributes(type(optimizer), attributes)

    def _state(self, part: Flattened, own: dict[str, Any], is_flat: bool, keep: bool) -> Any:
        """A rank with no part of a parameter has no state for it, so the peers say what it has."""
        outline = {key: _outline(value) for key, value in own.items()}
        found: dict[str, Any] = next(filter(None, part.share(outline)), {})
        for key, dtype in found.items():
            if isinstance(dtype, torch.dtype):
                local = own.get(key, torch.empty(0, dtype=dtype))
                local = found[key] = part.cut(local) if is_flat else local.detach()
                self._shown[id(local)] = local, self._whole(local, part.shard(local))
                self.gatherings[id(local)].run(keep)
        return found


def _outline(value: Any) -> Any:
    """A scalar itself, and of a shard only its dtype."""
    if not torch.is_tensor(value):
        return value
    return value.dtype if value.ndim else value.to("cpu", copy=True)


def _with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


def _distributes(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # torch wraps those for `load_state_dict`.
    while isinstance(hook, functools.partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed")
