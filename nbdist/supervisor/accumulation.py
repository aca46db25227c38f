"""Whether the gradients that FSDP2 models have accumulated are still a whole batch's."""

from __future__ import annotations

from collections.abc import Iterable

from nbdist.wire.messages import Accumulation, Settled


def spoiled(answers: Iterable[Settled]) -> frozenset[str]:
    """The models with gradients, where a rank was in a pass or has made fewer than another."""
    by_model: dict[str, list[tuple[Accumulation, ...]]] = {}
    for answer in answers:
        for model, states in answer.accumulations.items():
            by_model.setdefault(model, []).append(states)
    return frozenset(model for model, ranks in by_model.items() if _is_spoiled(ranks))


def _is_spoiled(ranks: list[tuple[Accumulation, ...]]) -> bool:
    counts = {tuple(sorted(state.passes for state in states if state.passes)) for states in ranks}
    cut_short = any(state.cut_short for states in ranks for state in states)
    return any(counts) and (cut_short or len(counts) > 1)


def describe_dropped(model: str) -> str:
    return (
        f"the gradients that {model} had accumulated were dropped, as one of its passes was cut "
        "short. Start that step again, from zero_grad() and its first micro-batch"
    )
