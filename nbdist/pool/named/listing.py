"""What the user's named pools are doing, asked without attaching to them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from nbdist.cluster import loop
from nbdist.errors import NbdistError
from nbdist.pool.named.channel import Channel
from nbdist.pool.named.registry import Entry
from nbdist.values.durations import in_words
from nbdist.values.tables import table

Summary = dict[str, Any]
_ANSWER_SECONDS = 3
_UNKNOWN: Summary = {
    **dict.fromkeys(("attached", "idle_seconds", "ends_in_seconds", "last_job")),
    "ranks": [],
    "calls": [],
}


def summaries(entries: Sequence[Entry]) -> list[Summary]:
    async def ask_all() -> list[Summary]:
        return await asyncio.gather(*map(_summary, entries))

    return loop.schedule(ask_all()).result()


async def _summary(entry: Entry) -> Summary:
    async def ask() -> Summary:
        channel = await Channel.connect(entry)
        try:
            return dict(await channel.ask("summary"))
        finally:
            channel.close()

    try:
        told = await asyncio.wait_for(ask(), _ANSWER_SECONDS)
    except (NbdistError, asyncio.TimeoutError) as error:
        state = "another version" if entry.mismatch else "not answering"
        told = {"state": state, "trouble": str(error)}
    known = {"name": entry.name, "pid": entry.record["pid"], "started": entry.record.get("since")}
    return known | _UNKNOWN | told


def overview(pools: Sequence[Summary]) -> str:
    if not pools:
        return "No named pool is running. Start one with %nbdist start --name NAME."
    rows = (
        (
            pool["name"],
            len(pool["ranks"]) or "-",
            in_words(time.time() - pool["started"]) if pool["started"] else "-",
            state_of(pool),
            pool["attached"] or "-",
        )
        for pool in pools
    )
    return table([("name", "ranks", "age", "state", "attached to"), *rows])


def state_of(pool: Summary) -> str:
    calls, last, left = pool["calls"], pool["last_job"], pool["ends_in_seconds"]
    parts = [" ".join([pool["state"], *calls[:1]])]
    parts += [f"{len(calls) - 1} queued"] * (len(calls) > 1)
    if last and not calls:
        parts.append(f"{last['title']} {'failed' if last['error'] else 'finished'}")
    return ", ".join(parts if left is None else [*parts, f"ends in {in_words(left)}"])


def details(pool: Summary) -> str:
    lines = [f"pool {pool['name']!r}: {state_of(pool)}"]
    lines.append(f"attached to {pool['attached']}" if pool["attached"] else "")
    lines.append(rank_table(pool["ranks"]) if pool["ranks"] else "")
    lines.append(pool["trouble"])
    lines.append(pool["last_job"]["error"] if pool["last_job"] and not pool["calls"] else "")
    return "\n".join(filter(None, lines))


def rank_table(ranks: Sequence[dict[str, Any]]) -> str:
    rows = ([("-" if value is None else value) for value in rank.values()] for rank in ranks)
    return table([list(ranks[0]), *rows])
