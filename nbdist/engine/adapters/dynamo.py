"""torch.compile takes the rank and the world size for constants, but a solo call has others.

This adds a guard through dynamo's private API. Tried with torch 2.13.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from nbdist.engine.adapters.patching import after_import, around
from nbdist.spmd import context
from nbdist.wire.launch import RankSpec


def install(spec: RankSpec) -> None:
    after_import("torch._dynamo", _guard_the_world)


def _guard_the_world(dynamo: Any) -> None:
    attribute, guards = dynamo.source.AttrSource, dynamo.guards

    @around(dynamo.variables.TorchInGraphFunctionVariable, "call_function")
    def _(call: Any, self: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        if self.value is dist.get_rank or self.value is dist.get_world_size:
            alone = attribute(attribute(tracer.import_source(context.__name__), "current"), "alone")
            guards.install_guard(alone.make_guard(guards.GuardBuilder.TYPE_MATCH))
        return call(self, tracer, *args, **kwargs)
