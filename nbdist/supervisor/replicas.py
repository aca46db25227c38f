"""Says where a cut has left the ranks' training state different, and how to mend it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from nbdist.devices.selection import name_ranks
from nbdist.wire.messages import Checksums


def diverged(checksums: Mapping[int, Mapping[str, Checksums]], *, by_look: bool) -> list[str]:
    models = sorted({model for found in checksums.values() for model in found})
    by_model = ({r: own[m] for r, own in sorted(checksums.items()) if m in own} for m in models)
    return list(filter(None, (_describe(ranks, by_look) for ranks in by_model)))


def _describe(ranks: Mapping[int, Checksums], by_look: bool) -> str:
    first = next(iter(ranks.values()))
    names = [name for name in first.sums if all(name in own.sums for own in ranks.values())]
    sums = {rank: tuple(own.sums[name] for name in names) for rank, own in ranks.items()}
    usual = Counter(sums.values()).most_common(1)[0][0]
    odd = [rank for rank, own in sums.items() if own != usual]
    if not odd:
        return ""
    source = min(sums.keys() - odd)
    differing = (name for name in names if len({own.sums[name] for own in ranks.values()}) > 1)
    listed = ", ".join(f"`{name}`" for name in differing)
    cause = f"{name_ranks(odd)} stopped at another point of the step than rank {source}"
    where = "run this on the ranks"
    if by_look:
        cause = f"this cell did not do the same on {name_ranks(odd)} as on rank {source}"
        where = "do it on all ranks, or run this with --now"
    if first.sharded:
        return (
            f"the ranks now differ in {listed}: {cause}. No rank has all of `{names[0]}` to copy, "
            "so go back to a snapshot or a checkpoint"
        )
    return (
        f"the replicas of {listed} now differ: {cause}. To mend them, {where}: "
        f"import nbdist; nbdist.resync({', '.join(names)}, src={source})"
    )
