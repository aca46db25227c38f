"""Small functions that the pool runs on ranks. The notebook imports this, so it stays light."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbdist.errors import SpecError
from nbdist.spmd import context
from nbdist.wire.codec import main_namespace

if TYPE_CHECKING:
    from nbdist.engine.tracing.tracer import Tracer

# What maps and executors keep on a rank between calls, until a `Forget` request.
stash: dict[str, Any] = {}
last_failure: BaseException | None = None
tracer: Tracer | None = None


def forget(key: str | None) -> None:
    for kept in list(stash) if key is None else [key]:
        stash.pop(kept, None)


def nothing() -> None:
    """Every call ends by waiting for the rank's device, so this one does only that."""


def read(name: str) -> Any:
    if name not in main_namespace():
        error = NameError(f"name {name!r} is not defined")
        error.name = name
        raise error
    return main_namespace()[name]


def trace_job(seconds: float) -> bool:
    return tracer is not None and tracer.join_job(seconds)


def fetch(names: Sequence[str], ranks: Sequence[int], together: bool, token: str) -> Any:
    from nbdist.engine.fetch.sending import Sending
    from nbdist.engine.names.namespace import RankNames

    return Sending(RankNames.current, names).run(ranks, together, token)


def who() -> Any:
    from nbdist.engine.fetch.listing import variables
    from nbdist.engine.names.namespace import RankNames

    return variables(RankNames.current)


def on_snapshots(verb: str, *args: Any) -> Any:
    """A refusal is the same on all ranks, and comes back as the result."""
    try:
        return getattr(context.current.snapshots, verb)(*args)
    except SpecError as refusal:
        return SpecError(str(refusal))


def debug() -> None:
    from nbdist.engine.prompts import post_mortem

    post_mortem(last_failure.__traceback__ if last_failure else None)
