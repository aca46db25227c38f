"""What other libraries need in order to run in a long-lived rank.

A library's adapter waits for that library's import, so a rank that never uses it pays nothing.
"""

from __future__ import annotations

from nbdist.engine.adapters import (
    accelerate,
    dynamo,
    ignite,
    lightning,
    logs,
    process_group,
    run_magic,
    transformers,
)
from nbdist.wire.launch import RankSpec


def install(spec: RankSpec) -> None:
    """Called once, before the rank's process group is first made."""
    for adapter in (
        process_group,
        run_magic,
        logs,
        dynamo,
        accelerate,
        transformers,
        lightning,
        ignite,
    ):
        adapter.install(spec)
