"""`%nbdist memory`: a table for each set of equal ranks, and remedies for what leaks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbdist.devices.selection import name_ranks
from nbdist.notebook import rich
from nbdist.pool.memory import Row
from nbdist.values import tables
from nbdist.wire.memory import HOST, describe_parts, in_units

_LISTED = 8
_SMALL = 1 << 20  # A smaller variable is listed only if there are no larger ones.
_WORTH_A_TABLE = 16 << 20  # Of variables, on a device that is not the rank's own.
_OUTSIDE = ("free", "other processes", "context", "cache")

Line = tuple[str, int, str]  # Its indented title, its size and a remark.


def render(rows: Sequence[Row], size: int) -> dict[str, str]:
    by_rank = {rank: [row for row in rows if row["rank"] == rank] for rank in range(size)}
    texts, html = [], []
    for ranks in _equal_ranks({rank: own for rank, own in by_rank.items() if own}):
        own = by_rank[ranks[0]]
        table = [[name_ranks(ranks), "size", ""]]
        table += ([title, in_units(n), remark] for title, n, remark in _lines(own))
        advice = [row["advice"] for row in own if row["advice"]][:_LISTED]
        width = max(len(line[1]) for line in table)
        plain = [(title.replace("`", ""), n.rjust(width), remark) for title, n, remark in table]
        texts.append("\n".join([tables.table(plain), *advice]))
        html += [rich.table(table, left=(0, 2)), *map(rich.paragraph, advice)]
    if silent := [rank for rank, own in by_rank.items() if not own]:
        texts.append(f"No answer from {name_ranks(silent)}: dead, or holding the GIL.")
        html.append(rich.paragraph(texts[-1]))
    return {"text/plain": "\n\n".join(texts), "text/html": "".join(html)}


def _equal_ranks(by_rank: dict[int, list[Row]]) -> list[list[int]]:
    groups: list[list[int]] = []
    for rank, own in by_rank.items():
        if group := next((g for g in groups if _are_equal(by_rank[g[0]], own)), None):
            group.append(rank)
        else:
            groups.append([rank])
    return groups


def _are_equal(first: list[Row], second: list[Row]) -> bool:
    """But for what differs between any two processes, or two readings."""
    one, other = (
        {(r["device"] == HOST, r["kind"], r["name"]): r["bytes"] for r in _worth_showing(rows)}
        for rows in (first, second)
    )
    total = sum(row["bytes"] for row in first if row["device"] == first[0]["device"])
    for key in one.keys() | other.keys():
        a, b = one.get(key, 0), other.get(key, 0)
        slack = {"variable": _SMALL, "unnamed": 64 * _SMALL}.get(key[1], total / 50)
        if abs(a - b) > max(slack, max(a, b) / 50):
            return False
    return True


def _worth_showing(rows: list[Row]) -> list[Row]:
    def named(device: str) -> int:
        return sum(r["bytes"] for r in rows if (r["device"], r["kind"]) == (device, "variable"))

    devices = {device for device in {r["device"] for r in rows} if named(device) >= _WORTH_A_TABLE}
    return [row for row in rows if row["device"] in (rows[0]["device"], *devices)]


def _lines(rows: list[Row]) -> Iterator[Line]:
    for device in dict.fromkeys(row["device"] for row in _worth_showing(rows)):
        own = [row for row in rows if row["device"] == device]
        title = "host" if device == HOST else "GPU" if device == rows[0]["device"] else device
        whole = own[0]["kind"] == "free"
        yield title if whole else f"{title}: this rank's part", sum(r["bytes"] for r in own), ""
        yield from ((f"  {r['name']}", r["bytes"], "") for r in own if r["kind"] in _OUTSIDE)
        inside = [row for row in own if row["kind"] not in _OUTSIDE]
        yield f"  {'this rank' if device == HOST else 'allocated'}", _total(inside), ""
        variables = [row for row in inside if row["kind"] == "variable"]
        listed = ([row for row in variables if row["bytes"] >= _SMALL] or variables)[:_LISTED]
        for row in listed:
            name, is_local, scope = row["name"].rpartition(" in ")
            label = f"`{name}` in {scope}" if is_local else f"`{scope}`"
            yield f"    {label}", row["bytes"], describe_parts(row["parts"])
        if rest := variables[len(listed) :]:
            yield f"    {len(rest)} more variable{'s' * (len(rest) > 1)}", _total(rest), ""
        yield from (("    unnamed", r["bytes"], r["name"]) for r in own if r["kind"] == "unnamed")


def _total(rows: list[Row]) -> int:
    return sum(row["bytes"] for row in rows)
