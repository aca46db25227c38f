"""Every private API of DDP and FSDP that we use. Tried with torch 2.4, 2.10 and 2.13.

torch has no public way to clear a step that an error cut short.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.engine.groups import c10d
from nbdist.engine.training import passes

_FSDP2_SWITCHES = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")
# DDP hooks each weight's gradient accumulator, and `.to()` gives a weight a new one. Such a model
# would go on without averaging its gradients.
unhooked: weakref.WeakSet[Any] = weakref.WeakSet()


def accumulators(ddp: Any) -> dict[int, Any]:
    with torch.inference_mode(False), torch.enable_grad():
        trained = (p for p in ddp.parameters() if p.requires_grad and p.is_leaf)
        return {id(p): torch.autograd.graph.get_gradient_edge(p).node for p in trained}


def classes() -> tuple[type, ...]:
    return (DistributedDataParallel, *_loaded("FSDPModule"), *reset_after_any_error())


def reset_after_any_error() -> tuple[type, ...]:
    """With mixed precision, FSDP1's gradients are wrong after a forward pass with no backward."""
    return _loaded("FullyShardedDataParallel")


def _loaded(name: str) -> tuple[type, ...]:
    return tuple(filter(None, [getattr(sys.modules.get("torch.distributed.fsdp"), name, None)]))


def reset(model: Any) -> None:
    if isinstance(model, DistributedDataParallel):
        _reset_ddp(model)
    elif isinstance(model, _loaded("FSDPModule")):
        _reset_fsdp2(model)
    else:
        _reset_fsdp1(model)


@contextlib.contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """Between two steps. Forward passes with no backward pass leave nothing for the next step."""
    if issubclass(type(model), DistributedDataParallel):
        syncs, real = model.require_forward_param_sync, vars(model).get("reducer")
        model.reducer = lazy = _LazyReducer(real)
        passes.listeners.append(lazy.prepare)
        yield
        passes.listeners.remove(lazy.prepare)
        model.require_forward_param_sync = syncs
        if model.reducer is lazy:  # Or else a repair has made a new one.
            model.reducer = real
    elif is_fsdp2_root(model):
        root = model._get_fsdp_state()
        groups = [group for group in fsdp2_groups(root) if group.is_sharded]
        order, had_unreduced = list(root._comm_ctx.post_forward_order), unreduced_passes(model)
        switches = [(group, {n: getattr(group, n) for n in _FSDP2_SWITCHES}) for group in groups]
        switches.append((root._state_ctx, {"is_last_backward": root._state_ctx.is_last_backward}))

        def reshard(*_: Any) -> None:
            """A part that stayed gathered would take edits, and have old weights after a step."""
            for group in groups:
                group._to_sharded()

        with model.register_forward_hook(reshard):
            yield
        reshard()
        for group in groups:
            group._post_forward_indices.clear()
        root._comm_ctx.post_forward_order[:] = order
        for owner, values in switches:
            vars(owner).update(values)
        if not had_unreduced:
            drop_unreduced(model)
    else:
        yield


class _LazyReducer:
    """A reducer that is told of a forward pass expects to reduce, even later under `no_sync`."""

    def __init__(self, real: Any) -> None:
        self._real = real
        self._outputs: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def prepare_for_backward(self, outputs: list[Any]) -> None:
        self._outputs = outputs

    def prepare(self) -> None:
        outputs, self._outputs = self._outputs, None
        if outputs is not None:
            self._real.prepare_for_backward(outputs)


def _reset_ddp(model: Any) -> None:
    """Also makes the reducer use the model's current group."""
    if not hasattr(model, "reducer") or not c10d.members(model.process_group):
        return
    if model.static_graph or model in unhooked:
        _renew_reducer(model)
        unhooked.discard(model)
    if not model.static_graph:
        _rearrange_buckets(model)
    model.require_forward_param_sync = True
    # The reducer has forgotten any earlier forward pass. Its backward must fail, not go unaveraged.
    for parameter in model.parameters():
        torch.autograd.graph.increment_version(parameter)


def _rearrange_buckets(model: Any) -> None:
    """Only some ranks may have. In a group of its own, each now lays them out in the same way."""
    group = model.process_group
    with c10d.group_of_one() as alone:
        try:
            model._update_process_group(alone)
            model.reducer._push_all_rebuilt_params()
            model.reducer._rebuild_buckets()
        finally:
            model._update_process_group(group)


def has_rebuilt_buckets(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def forget_buckets(ddp: Any) -> None:
    """DDP rearranges them after its first step, which changes how three or more ranks round."""
    if len(c10d.members(ddp.process_group)) > 2 and getattr(ddp, "mixed_precision", None) is None:
        _renew_reducer(ddp)


def _renew_reducer(model: Any) -> None:
    """A static graph's reducer learns from its first step, and cannot unlearn half of one."""
    is_static = model.static_graph
    model._remove_autograd_hooks()
    del model.reducer, model.logger
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, is_static)
    model.static_graph = model._has_rebuilt_buckets = False
    if is_static:
        model._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)


def has_hook_state(model: Any) -> bool:
    """Such as PowerSGD's errors."""
    states = (state for _, state in getattr(model, "_comm_hooks", ()))
    return any(not isinstance(state, (type(None), dist.ProcessGroup)) for state in states)


def _reset_fsdp1(model: Any) -> None:
    from torch.distributed.fsdp import _common_utils, _runtime_utils

    if not model._is_root:
        return
    for handle in model._all_handles:
        handle._training_state = _common_utils.HandleTrainingState.IDLE
        if model._post_backward_callback_queued:  # Its gradients are half reduced.
            handle.flat_param.grad = None
            handle.flat_param._post_backward_called = False
            vars(handle.flat_param).pop("_saved_grad_shard", None)
        # The room for a gather that never ended would pass for gathered weights.
        handle.reshard(handle.uses_sharded_strategy)
    _runtime_utils._post_backward_final_callback(model, model)


def is_fsdp2_root(model: Any) -> bool:
    is_fsdp2 = isinstance(model, _loaded("FSDPModule"))
    return is_fsdp2 and bool(model._get_fsdp_state()._is_root)


def fsdp2_groups(root: Any) -> list[Any]:
    states = root._state_ctx.all_states
    found = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
    return [group for own in found for group in own if group]


def is_in_a_pass(fsdp2_root: Any) -> bool:
    root = fsdp2_root._get_fsdp_state()
    parts = (*root._state_ctx.all_states, *fsdp2_groups(root))
    return any(part._training_state.name != "IDLE" for part in parts)


def unreduced_passes(fsdp2_root: Any) -> int:
    """How many backward passes have added to gradients that are not yet reduced."""
    held = []
    for group in fsdp2_groups(fsdp2_root._get_fsdp_state()):
        held.append(group._partial_reduce_output)
        for parameter in group.fsdp_params:
            unsharded = getattr(parameter, "_unsharded_param", None)
            held += [parameter.unsharded_accumulated_grad, getattr(unsharded, "grad", None)]
    return max((gradient._version + 1 for gradient in held if gradient is not None), default=0)


def drop_unreduced(fsdp2_root: Any) -> None:
    """zero_grad() does not reach these gradients, and the next step would add to them."""
    for group in fsdp2_groups(fsdp2_root._get_fsdp_state()):
        group._partial_reduce_output = None
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def _reset_fsdp2(model: Any) -> None:
    """Keeps the gradients that it has accumulated."""
    root = model._get_fsdp_state()
    if not root._is_root:
        return
    states, groups = root._state_ctx.all_states, fsdp2_groups(root)
    for group in groups:
        group._all_gather_result = None
    if hasattr(model, "reset_iter_state"):
        partly_reduced = [group._partial_reduce_output for group in groups]
        model.reset_iter_state()
        for group, gradients in zip(groups, partly_reduced, strict=True):
            group._partial_reduce_output = gradients
        return
    for group in groups:  # An older torch is made to end the backward pass, with nothing to reduce.
        group._to_sharded()
        group._training_state = type(group._training_state).POST_BACKWARD
    for state in states:
        state._modules_to_run_forward.clear()
    root._state_ctx.iter_forward_root = root._comm_ctx.all_gather_state = None
    root._root_post_backward_final_callback()
