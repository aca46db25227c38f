"""The snapshot of the survivors' state after a death, and the words that tell the way back."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import xxhash

from nbdist.devices.selection import name_ranks
from nbdist.engine.snapshots import saving, shadows
from nbdist.engine.snapshots.bindings import Variables
from nbdist.engine.snapshots.entries import Capture
from nbdist.engine.snapshots.generators import generator_digests
from nbdist.engine.snapshots.loading import rollback_line
from nbdist.engine.snapshots.parts import Writer
from nbdist.engine.snapshots.plain import Asked, Value
from nbdist.engine.snapshots.saving import Loan
from nbdist.engine.snapshots.scope import GENERATOR, Scope, is_within
from nbdist.engine.snapshots.team import Team, describe
from nbdist.engine.training import counters, state
from nbdist.engine.training.state import Kind, Layout
from nbdist.errors import SpecError
from nbdist.values.durations import in_words
from nbdist.wire.catalog import Catalog, Record, list_names, variable_of

_THE_REST = "What is not sharded, and only that, can go on from the death:"
_ANYWAY = "To go on from the death all the same:"
_NO_SNAPSHOT = (
    "There is no snapshot to go back to. To have one next time, call nbdist.snapshot() every so "
    "many steps, or use %nbdist snapshot."
)


@dataclass(frozen=True)
class Holding:
    """What one rank has."""

    names: tuple[str, ...] = ()
    lendable: frozenset[str] = frozenset()
    replicated: frozenset[str] = frozenset()
    local: tuple[str, ...] = ()  # Only a function's variables reach these.
    steps: tuple[int, ...] = ()  # Of each optimizer.
    digests: Mapping[str, bytes] = field(default_factory=dict)
    optimizers: tuple[str, ...] = ()
    sharded: str = ""  # What it had to leave out, in words.
    numbers: Mapping[str, float] = field(default_factory=dict)
    due: tuple[str, ...] = ()  # As in a `Record`.
    generators: Mapping[str, bytes] = field(default_factory=dict)  # Digests.
    has_nan: bool = False
    plain: tuple[str, ...] = ()  # These three are as in a `Record`.
    unequal: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()


class Survey:
    def __init__(
        self, scope: Scope, is_work: Callable[[str], bool], asked: Asked, plain: list[Value]
    ) -> None:
        """Variables that are no work of the rank's, the notebook sends again."""
        self.capture = Capture(scope)
        self.is_saved = False
        self._plain = tuple(value.entry.name for value in plain)
        self._unequal = tuple(value.entry.name for value in plain if value.is_unequal)
        self._counts: list[str] = []
        self._problem = self.sharded = ""
        self._numbers: dict[str, float] = {}
        self._due: list[str] = []
        self._generators: dict[str, bytes] = {}
        try:
            layout, found = scope.named.layout, scope.named.found
            if sharded := [f.name for f in found if layout(f.value) is Layout.SHARDED]:
                self.sharded = f"`{sharded[0]}` is sharded, so a part of it went with the rank"
            if sharded and all(layout(f.value) is not Layout.REPLICATED for f in found):
                self._problem = self.sharded
            elif any(f.variable not in scope.lasting or is_work(f.variable) for f in found):
                items = scope.items(None)
                items = [x for x in items if not (sharded and scope.is_sharded(x.value))]
                items = [x for x in items if not any(is_within(x.name, name) for name in sharded)]
                self._generators = generator_digests(items)
                items += [x for x in shadows.find(scope) if is_work(variable_of(x.name))]
                self.capture.add_all(items)
                for value in plain:
                    self.capture.add_again(value.entry, value.now)
                self._counts = asked.notes(plain, self.capture.step_counts)
                self._numbers = shadows.numbers(scope)
                stepping = (x for x in items if x.kind == Kind.SCHEDULER.value)
                self._due = [x.name for x in stepping if counters.is_due(state.unwrap(x.value))]
        except Exception as error:  # It runs users' code, and must not cost the repair.
            self._problem = describe(error)

    def holding(self) -> Holding | str:
        """Or else why it cannot be saved."""
        capture, entries = self.capture, self.capture.entries
        return self._problem or Holding(
            tuple(entry.name for entry in entries),
            frozenset(e.name for e in entries if e.kind != GENERATOR).difference(self._unequal),
            frozenset(entry.name for entry in entries if entry.is_replicated),
            capture.local,
            tuple(capture.step_counts.values()),
            capture.digests(capture.comparable),
            tuple(capture.step_counts),
            self.sharded,
            self._numbers,
            tuple(self._due),
            self._generators,
            capture.has_nan(),
            self._plain,
            self._unequal,
            tuple(self._counts),
        )


def owners(scope: Scope, functions: list[Variables]) -> list[Variables]:
    """The locals of those functions that have a model or an optimizer of their own."""

    def trained(named: state.Named) -> set[int]:
        optimizers = (state.unwrap(found.value) for found in named.of(state.Kind.OPTIMIZER))
        return named.weights | set(map(id, optimizers))

    known, found = trained(scope.named), []
    for variables in functions:
        if own := trained(state.named(variables)) - known:
            known |= own
            found.append(variables)
    return found


def choose(holdings: Mapping[int, Holding]) -> tuple[list[int], list[str]]:
    """The ranks whose state is kept, and the names that are equal on all of them."""
    replicated = frozenset().union(*(holding.replicated for holding in holdings.values()))
    whole = {r: h for r, h in holdings.items() if h.digests and replicated <= set(h.names)}
    if not whole:
        raise SpecError(f"no survivor has all of {list_names(sorted(replicated))}")
    # A collective can end on some ranks and fail on others, which leaves those a step behind.
    ahead = max(whole.values(), key=lambda holding: sum(holding.steps))
    kept = [rank for rank, holding in whole.items() if not (replicated and _lags(holding, ahead))]
    digests = [holdings[rank].digests for rank in kept]
    alike = saving.equal(digests)
    compared = {name for name in saving.union(digests) if not alike or name in replicated}
    if differing := sorted(compared.difference(alike)):
        raise SpecError(
            f"{list_names(differing[:1])} differs between the survivors, who keep their own; "
            "nbdist.resync copies one's to the other ranks"
        )
    return kept, alike


def _lags(holding: Holding, ahead: Holding) -> bool:
    gaps = {most - own for own, most in zip(holding.steps, ahead.steps, strict=False)}
    return holding.names == ahead.names and 1 in gaps and gaps <= {0, 1}


def run(team: Team, survey: Survey, replaced: Collection[int]) -> str:
    try:
        answers = team.together(survey.holding)
        if problem := next((answer for answer in answers if isinstance(answer, str)), None):
            raise SpecError(problem)
        holdings = {r: h for r, h in enumerate(answers) if isinstance(h, Holding) and h.digests}
        if not holdings:
            return _from_earlier(team)
        sharded = next(filter(None, (holding.sharded for holding in holdings.values())), "")
        first = []  # An earlier snapshot may be the better way back.
        if sharded:
            first = [f"{sharded}.", _from_earlier(team) or _NO_SNAPSHOT, _THE_REST]
        elif any(holding.has_nan for holding in holdings.values()):
            first = [
                "The survivors' weights hold NaN.",
                _from_earlier(team) or _NO_SNAPSHOT,
                _ANYWAY,
            ]
        said = _save(team, survey.capture, holdings, replaced, tells_others=not first)
        survey.is_saved = True
        return "\n".join([*first, said])
    except SpecError as error:
        earlier = _from_earlier(team) or _NO_SNAPSHOT
        return f"The survivors' training state was not saved: {error}.\n{earlier}"


def _save(
    team: Team,
    capture: Capture,
    holdings: Mapping[int, Holding],
    replaced: Collection[int],
    *,
    tells_others: bool,
) -> str:
    kept, alike = choose(holdings)
    first, others = holdings[kept[0]], [holdings[rank] for rank in kept]
    differing = set(saving.union(holding.digests for holding in others)).difference(alike)
    lent = frozenset.intersection(*(holding.lendable for holding in others)) - differing
    lent = lent.union(saving.equal([holding.generators for holding in others]))
    names = saving.union(holding.names for holding in others)
    digest = xxhash.xxh3_128_digest(repr([(h.names, h.digests) for h in others[:1]]).encode())
    unsure = {n: first.digests[n] for n in alike if len(kept) == 1 and n not in first.replicated}
    earlier = team.catalog.automatic()
    waiting = [record for record in earlier if not record.restored]
    record = next((record for record in waiting if record.digest == digest and not differing), None)
    if record is None:
        borrowers = frozenset(range(len(team.hosts))).difference(kept)
        if team.rank in replaced:
            capture.random = b""
        slot, _ = saving.write(team, Writer(), capture, alike, Loan(kept[0], borrowers, lent))
        name = team.catalog.next_automatic_name()
        numbers, steps = {r: holdings[r].numbers for r in kept}, max(first.steps, default=None)
        record = Record(name, slot, time.time(), names, steps, numbers, digest=digest)
        record = replace(record, due=first.due, lent=unsure, lender=kept[0])
        record = replace(record, plain=first.plain, unequal=first.unequal, counts=first.counts)
    team.publish(team.catalog.with_record(record))
    lines = [
        f"The survivors' training state is safe in snapshot `{record.name}`: {record.contents}.",
        _way_back(record, first.local, first.replicated.difference(first.local)),
    ]
    if len(set(first.steps)) > 1:
        counts = zip(first.optimizers, first.steps, strict=True)
        lines.append(f"Steps: {', '.join(f'{steps:,} of `{name}`' for name, steps in counts)}.")
    lines += _other_deaths(team.catalog, record) if tells_others else []
    own = [name for name in names if name not in lent]
    such_as = f"its own {list_names(own)}" if own else "a best model that no other rank kept"
    lines.append(
        f"The random state of {name_ranks(replaced)} is lost, and so is whatever was only there, "
        f"such as {such_as}."
    )
    if unsure:
        lines.append(
            f"It gets rank {kept[0]}'s {list_names(unsure)}. If each rank had its own, "
            "that is lost too, and an earlier snapshot of yours is the way back."
        )
    lines += [
        f"Rank {kept[0]}'s `{name}` has not changed since it came from rank {old.lender} in "
        f"`{old.name}`. If only that rank kept it up, it is out of date."
        for old in earlier
        for name in unsure
        if old.lender != kept[0] and old.lent.get(name) == unsure[name]
    ]
    return "\n".join(lines)


def _other_deaths(catalog: Catalog, latest: Record) -> list[str]:
    return [
        f"Snapshot `{old.name}`, from an earlier death, "
        f"{'is further on' if old.restored else 'was never restored in full'}. "
        f"It has {old.contents}, and may be the one that you want:\n"
        f"    {rollback_line(old.name, in_code=False)}"
        for old in reversed(catalog.automatic())
        if old.name != latest.name
    ]


def _way_back(record: Record, local: Collection[str] = (), outer: Collection[str] = ()) -> str:
    """Running a function again does not build the `outer` models, which are global."""
    only = [name for name in record.names if name not in outer] if local and outer else ()
    line = rollback_line(record.name, only, in_code=bool(local))
    if local:
        return (
            f"To go on, run the function that builds {list_names(local)} again, with this line "
            f"after the building:\n    {line}"
        )
    return f"To go on, run the cell that builds the model again, and then:\n    {line}"


def _from_earlier(team: Team) -> str:
    """The latest gets a name of its own, since the cell that builds the model may replace it."""
    trained = [record for record in team.catalog.records if record.steps is not None]
    if (latest := trained[-1] if trained else team.catalog.find(None)) is None:
        return ""
    age = in_words(max(0, time.time() - latest.time))
    text = f"Snapshot `{latest.name}`, from {age} ago, has {latest.contents}."
    if not latest.is_automatic:
        latest = replace(latest, name=team.catalog.next_automatic_name(), source=latest.name)
        team.publish(team.catalog.with_record(latest))
        text += f" It is kept as `{latest.name}`."
    return "\n".join([text, _way_back(latest, latest.local), *_other_deaths(team.catalog, latest)])
