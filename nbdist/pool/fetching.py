"""`fetch` and `who`. Both run as looks, so they do not wait for the end of a job."""

from __future__ import annotations

import contextlib
import difflib
import uuid
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from nbdist.cluster.roster import Roster
from nbdist.devices.selection import name_ranks
from nbdist.engine import tasks
from nbdist.errors import SpecError, TransferError
from nbdist.pool import waiting
from nbdist.pool.dispatch import Dispatcher
from nbdist.wire import fetching
from nbdist.wire.fetching import Answer, Variable
from nbdist.wire.messages import INJECTED

_IN_A_JOB = "a job is running, so this is what the ranks had between two of its steps"
_MODULE = (
    "`{name}` is a module, and each process has its own. For a variable in it, assign "
    "`x = {name}.x` in a %%prun cell, and fetch that"
)


class Fetcher:
    def __init__(
        self, cluster: Roster, dispatcher: Dispatcher, ranks: Sequence[int], timeout: float | None
    ) -> None:
        self._dispatcher = dispatcher
        self._size = len(cluster.members)
        self._reachable = cluster.reachable(range(self._size))
        self._ranks = cluster.reachable(ranks)
        self._timeout = timeout

    def _call(self, ranks: Sequence[int], task: Callable[..., Any], *args: Any) -> dict[int, Any]:
        dispatcher = self._dispatcher
        call = dispatcher.function_call(ranks, task, args, timeout=self._timeout, now=True)
        return dict(dispatcher.run(call).by_rank)

    def who(self) -> dict[int, list[tuple[Variable, str]]]:
        """Each rank's names, with how the notebook's value compares."""
        found = self._call(self._ranks, tasks.who)
        return self._dispatcher.names.compare(found)

    def fetch(self, names: Sequence[str]) -> None:
        if own := sorted(set(names) & set(INJECTED)):
            raise SpecError(f"`{own[0]}` is the ranks' own; pool.pull({own[0]!r}) gives its values")
        notes, uses = self._fetch(names, only_equal=False)
        namespace = self._dispatcher.namespace
        notes += [_MODULE.format(name=n) for n in names if isinstance(namespace[n], ModuleType)]
        # Code from the ranks runs in the notebook's namespace, which may lack what it reads.
        extra: set[str] = set()
        while missing := sorted(uses - namespace.keys() - extra):
            extra.update(missing)
            with contextlib.suppress(TransferError, SpecError):  # Then a NameError names it.
                uses |= self._fetch(missing, only_equal=True)[1]
        if came := sorted(extra & namespace.keys()):
            notes.append(f"also fetched what its code uses: {', '.join(came)}")
        notes += self._dispatcher.names.notes_on(uses)
        if notes:
            console = self._dispatcher.console(self._ranks)
            for note in notes:
                console.note(note)
            console.close()

    def _fetch(self, names: Sequence[str], *, only_equal: bool) -> tuple[list[str], set[str]]:
        """Returns notes, and the names that the code in these values reads."""
        token = uuid.uuid4().hex
        answers = self._ask(self._ranks, names, token)
        is_sharded = any(s.peers - {r} for r in answers for s in answers[r].summaries.values())
        if is_sharded and len(answers) < len(self._reachable):
            answers = self._ask(self._reachable, names, token)
        summaries = {rank: answer.summaries for rank, answer in answers.items()}
        if obstacle := fetching.obstacle(summaries, names):
            raise TransferError(f"nothing was fetched: {obstacle}")
        senders = {name: fetching.senders(summaries, name, self._ranks) for name in names}
        senders = {name: ranks for name, ranks in senders.items() if not (only_equal and ranks[1:])}
        answers = {rank: answers[rank] for rank in self._ranks}
        for name, ranks in senders.items():
            if not ranks:
                raise SpecError(self._missing(name, answers))
            if not all(answers[rank].buffers for rank in ranks):
                raise TransferError(f"`{name}` is sharded, and gathering it needs every rank")
        notes = self._dispatcher.names.take_fetched(answers, senders, token, waiting.uninterrupted)
        notes += [self._note(name, ranks, summaries) for name, ranks in senders.items()]
        notes += [_IN_A_JOB] * any(answer.in_a_job for answer in answers.values())
        uses = {used for name in senders for used in summaries[senders[name][0]][name].uses}
        return list(filter(None, notes)), uses

    def _ask(self, ranks: Sequence[int], names: Sequence[str], token: str) -> dict[int, Answer]:
        return self._call(ranks, tasks.fetch, names, self._ranks, len(ranks) == self._size, token)

    def _note(self, name: str, senders: list[int], summaries: fetching.Summaries) -> str:
        if senders[1:] and self._dispatcher.names.is_scattered(name):
            return (
                f"`{name}` is scattered, so it is now a PerRank of the ranks' slices. "
                f"{name}.reduce('cat') joins them"
            )
        if senders[1:]:
            return (
                f"`{name}` differs between the ranks, so it is now a PerRank of their values. "
                f"%nbdist fetch {name} --ranks {senders[0]} takes one"
            )
        have = fetching.owners(summaries, name, self._ranks)
        if own := fetching.own_attributes(summaries, name, have):
            first = f"{name}.{own[0]}"
            return (
                f"`{first}`{f' and {len(own) - 1} more' * bool(own[1:])} came from rank "
                f"{senders[0]}, and the other ranks have other values. A `%%prun --out NAME` cell "
                "brings each rank's"
            )
        return f"`{name}` is only on {name_ranks(have)}" * (len(have) < len(self._ranks))

    def _missing(self, name: str, answers: dict[int, Answer]) -> str:
        known = {other for answer in answers.values() for other in answer.known}
        near = difflib.get_close_matches(name, sorted(known), 1)
        hint = f"Did you mean {near[0]}?" if near else "%nbdist who lists what they have."
        if holder := self._dispatcher.names.holder_of(name):
            hint = f"They got it as part of `{holder}`, and %nbdist fetch {holder} updates both."
        return f"nothing was fetched: there is no `{name}` on {name_ranks(self._ranks)}. {hint}"
