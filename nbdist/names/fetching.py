"""The notebook's side of a fetch: put what came into its own objects, and square the accounts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.errors import TransferError
from nbdist.names.ledger import Ledger
from nbdist.names.observer import Group, Node
from nbdist.names.scope import look_for
from nbdist.values import kinds
from nbdist.values.per_rank import PerRank
from nbdist.wire import codec, definitions, fetching, objects, scopes
from nbdist.wire.fetching import Answer, Part
from nbdist.wire.objects import Form
from nbdist.wire.offers import Fetched, Path
from nbdist.wire.sharing import Change, Reader, Writer, body_of
from nbdist.wire.survey import fingerprint
from nbdist.wire.twins import NEAR, Entry, reach

Parts = dict[Path, Part]
_UNDONE = "the notebook had changed `{name}` since the ranks got it, and the fetch undid that"
_SWITCHED = "`{name}` is now in the ranks' mode, so call its eval() or train() again"


class Arrival:
    """Making it runs users' code and may raise, but changes nothing. `commit` does that."""

    def __init__(
        self, ledger: Ledger, answers: Mapping[int, Answer], senders: Mapping[str, Sequence[int]]
    ) -> None:
        """A name with one sender is the same on all the ranks that have it."""
        self._ledger, self._observer = ledger, ledger.observer
        self._namespace = ledger.observer.namespace
        self._answers = answers
        self._form = ledger.observer.form
        self._values: dict[tuple[str, int], Any] = {}  # By name and sender.
        self._parts: dict[tuple[str, int], dict[Path, Any]] = {}
        self._changes: list[tuple[Any, Any]] = []  # One of the notebook's objects, and its body.
        self._holders: list[Any] = []  # Rebuilt from parts that have yet to change.
        self._spared: set[int] = set()  # The ids of those that the ranks do not have as they are.
        self._edited: dict[Node, bytes] = {}  # With their digests before the fetch.
        self._left: dict[str, list[Node]] = {}  # By name. New objects take their place.
        self._displaced: dict[str, list[Node]] = {}  # Those of them that had been edited.
        self._switched: set[int] = set()  # Of layers whose `eval()` or `train()` it undoes.
        self._senders = senders
        self._observer.epoch += 1
        for rank in sorted({rank for ranks in senders.values() for rank in ranks}):
            try:
                values, parts = codec.unpack(self._answers[rank].buffers)
                values = {name: values[name] for name in senders if rank in senders[name]}
                self._graft(rank, values, parts, [name for name in values if not senders[name][1:]])
            except Exception as error:  # Unpickling runs users' code.
                names = ", ".join(f"`{name}`" for name in senders if rank in senders[name])
                cause = f"{type(error).__name__}: {error}"
                raise TransferError(f"{names} cannot be rebuilt here: {cause}") from error

    # Which of the notebook's objects each one that came goes into

    def _graft(
        self, rank: int, values: codec.Namespace, parts: dict[str, Parts], agreed: list[str]
    ) -> None:
        pairs = self._pair({name: self._pairable(parts[name]) for name in agreed})
        found = {name: {path: part.value for path, part in parts[name].items()} for name in values}
        for name in values:
            left = self._left_over(parts[name], pairs)
            self._left.setdefault(name, []).extend(left)
            self._displaced.setdefault(name, []).extend(self._undone(rank, left))
        if pairs:
            values, found = self._relink(rank, values, found, pairs)
            paired = {id(old) for _, old in pairs}
            for own in found.values():
                self._holders += _holders([p for p in own if id(own[p]) in paired], own)
        for name, value in values.items():
            self._values[name, rank], self._parts[name, rank] = value, found[name]

    def _pairable(self, parts: Parts) -> Parts:
        """Of what only an object's own pickling leads to, just that which has a name too."""
        enclosed = [path for path in parts if fetching.ENCLOSED in path]
        names = set(map(id, list(self._namespace.values()))) if enclosed else ()
        by_number, named = self._observer.table.by_number, set[Path]()
        for path in enclosed:  # A holder comes before its parts.
            nodes = filter(None, map(by_number.get, parts[path].numbers))
            if any(node.id in names for node in nodes) or not named.isdisjoint(_ways_to(path)):
                named.add(path)
        return {p: part for p, part in parts.items() if p in named or fetching.ENCLOSED not in p}

    def _pair(self, parts: dict[str, Parts]) -> list[tuple[Part, Any]]:
        """First by what the ranks were sent, and then the rest of such a model by its shape."""
        by_number = self._observer.table.by_number
        pairs: dict[int, tuple[Part, Any]] = {}
        used: set[int] = set()

        def pair(part: Part, old: Any) -> None:
            if id(part.value) not in pairs and id(old) not in used and self._fits(old, part.value):
                pairs[id(part.value)] = part, old
                used.add(id(old))

        for found in parts.values():
            for part in found.values():
                for node in filter(None, map(by_number.get, part.numbers)):
                    pair(part, node.get())
        roots = {name: found[()].value for name, found in parts.items() if () in found}
        for name in sorted(roots, key=lambda name: not kinds.is_module(roots[name])):
            _, old = pairs.get(id(roots[name]), (None, None))
            if _is_training_state(old):
                olds = fetching.parts(old, self._form)
                news = {
                    p: part.value for p, part in parts[name].items() if fetching.ENCLOSED not in p
                }
                if type(old) is type(roots[name]) and _shapes(olds) == _shapes(news):
                    named = self._settings(list(olds.values()))
                    for path in (path for path in olds if path in news):
                        if id(olds[path]) not in named and self._form(olds[path]) is not Form.CODE:
                            pair(parts[name][path], olds[path])
        return list(pairs.values())

    def _left_over(self, parts: Parts, pairs: list[tuple[Part, Any]]) -> list[Node]:
        """The notebook's objects whose twins came, and that take nothing in."""
        paired, by_number = {id(old) for _, old in pairs}, self._observer.table.by_number
        known = filter(None, (by_number.get(n) for part in parts.values() for n in part.numbers))
        return [node for node in known if node.id not in paired and node.form is not Form.CODE]

    def _undone(self, rank: int, nodes: list[Node]) -> list[Node]:
        """Those with edits that the rank lacks, and that will never reach it."""
        edited = self._unsent(rank, nodes)
        settings = self._settings([node.get() for node in nodes]) if edited else ()
        for node in (node for node in edited if node.id in settings):
            node.version = self._observer.stamp + 1  # It must count as later than the fetch.
        return [node for node in edited if node.id not in settings]

    def _unsent(self, rank: int, nodes: list[Node]) -> list[Node]:
        self._observer.refresh(Group(nodes))
        versions = self._ledger.accounts[rank].versions
        return [node for node in nodes if node.version > versions.get(node.number, node.version)]

    def _fits(self, old: Any, new: Any) -> bool:
        """Whether `old` can become as `new` is, or already is."""
        form = self._form(new)
        if type(old) is not type(new) or (isinstance(new, type) and old is not new):
            return False
        if kinds.is_tensor(old):
            is_plain = not (old.is_meta or old.is_inference() or old.is_sparse)
            return is_plain and old.is_leaf and 0 not in old.stride()
        if kinds.is_ndarray(old):
            return bool(old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype))
        if form is not Form.OPAQUE or _changes_in_place(old):
            return True
        return fingerprint(old, self._namespace) == fingerprint(new, self._namespace)

    def _settings(self, values: list[Any]) -> set[int]:
        """The ids of the settings among these: what has a name and no weights, and its parts."""
        named = {id(v) for name, v in list(self._namespace.items()) if name not in self._senders}
        found = [v for v in values if id(v) in named and not kinds.holds_weights(v)]
        found = [value for value in found if not kinds.is_tensor(value)]
        return {id(part) for one in found for part in fetching.parts(one, self._form).values()}

    def _relink(
        self,
        rank: int,
        values: codec.Namespace,
        found: dict[str, dict[Path, Any]],
        pairs: list[tuple[Part, Any]],
    ) -> tuple[codec.Namespace, dict[str, dict[Path, Any]]]:
        """The values again, made of the notebook's objects. Tensors are not copied for it."""
        self._spare_edited_settings(rank, [old for _, old in pairs])
        known = {id(part.value): Entry(n, Form.VALUE, 0) for n, (part, _) in enumerate(pairs)}
        writer = Writer(self._namespace, known, lambda _: True)
        handles = {n: {k: definitions.handle_of(v) for k, v in found[n].items()} for n in found}
        writer.write_values({"values": values, "parts": handles})
        for number, (part, old) in enumerate(pairs):
            form = self._form(old)
            stays = part.body is None if isinstance(old, type) else False
            stays = stays or (form is Form.OPAQUE and not _changes_in_place(old))
            if not stays and id(old) not in self._spared:
                body = part.body if isinstance(old, type) else body_of(part.value, form)
                writer.write_change(Change(number, 0, {}, body))
        reader = Reader(writer.finish(), lambda number: pairs[number][1])
        loaded = dict(reader.values())
        self._changes += [(pairs[change.number][1], change.body) for change in reader.changes()]
        return loaded["values"], loaded["parts"]

    def _spare_edited_settings(self, rank: int, olds: list[Any]) -> None:
        """Fetching a model must not undo an edit to the settings that it holds.

        Other edits that the rank has yet to hear of give way, as do those to what it changed too.
        """
        edited, account = (
            self._unsent(rank, self._nodes(map(id, olds))),
            self._ledger.accounts[rank],
        )
        settings = self._settings(olds) if edited else ()
        self._spared |= {
            n.id for n in edited if n.id in settings and n.number not in account.changed
        }
        self._edited.update({node: node.digest for node in edited})

    def _nodes(self, ids: Any) -> list[Node]:
        return list(filter(None, map(self._observer.table.by_id.get, ids)))

    # Committing

    def commit(self, token: str) -> list[str]:
        """Returns notes on the edits of the notebook's that it undid."""
        observer = self._observer
        newer = {n: self._fingerprint(n) for n in self._senders if self._is_assigned_since(n)}
        for node in self._nodes(id(old) for old, body in self._changes if _is_mode(old, body)):
            self._switched |= {node.number} if self._edited.pop(node, None) else set()
        for old, body in objects.parts_first(self._changes, lambda pair: self._form(pair[0])):
            objects.overwrite(old, self._form(old), body)
            if kinds.is_tensor(old):
                old.grad = None  # It was for the old values.
        changed = {id(old) for old, _ in self._changes}
        for holder in (holder for holder in self._holders if id(holder) not in changed):
            objects.set_state_again(holder)
        for node in self._nodes(id(old) for old, _ in self._changes):
            node.digest = b""  # So that this does not count as the notebook's change.
        observer.epoch += 1
        for name, senders in self._senders.items():
            items = [self._values[name, rank] for rank in senders]
            self._namespace[name] = PerRank(items, senders) if senders[1:] else items[0]
            ranks = [rank for rank, answer in self._answers.items() if name in answer.linked]
            for account in map(self._ledger.accounts.__getitem__, ranks):
                account.unfetched.update({node.number: name for node in self._left[name]})
            binding = self._ledger.take_fetched(name, ranks)
            for rank in ranks:
                if look := look_for(binding, rank):
                    parts = self._parts[name, rank if senders[1:] else senders[0]]
                    numbers, is_work = (
                        self._numbers(parts),
                        name in self._answers[rank].worked,
                    )
                    told = Fetched(
                        token, observer.stamp, name, look.key, look.own, numbers, is_work
                    )
                    self._ledger.accounts[rank].fetched(told, look.group, self._displaced[name])
        undone = {node.number for node, digest in self._edited.items() if node.digest != digest}
        notes = []
        for name, senders in self._senders.items():
            own = {n for look in observer.bindings[name].looks.values() for n in look.own}
            is_new = name in newer and newer[name] != self._fingerprint(name)
            was_refused = any(name in self._answers[rank].disputed for rank in senders)
            if self._displaced[name] or undone & own or is_new or was_refused:
                notes.append(_UNDONE.format(name=name))
            elif self._switched & own:
                notes.append(_SWITCHED.format(name=name))
        return notes

    def _fingerprint(self, name: str) -> bytes | None:
        return fingerprint(self._namespace[name], self._namespace)

    def _is_assigned_since(self, name: str) -> bool:
        """Whether the notebook has since assigned what came, or edited an object that it ousts."""
        rank, *others = self._senders[name]
        account, binding = self._ledger.accounts[rank], self._observer.current(name)
        is_newer = binding is None or binding.bound > account.settled.get(name, 0)
        look = look_for(binding, rank)
        is_apart = binding and name in account.assigned and account.assigned[name] > binding.fetched
        if look and look.root and is_apart and not self._is_in(look.root, name):
            self._observer.refresh(look.group)
            if look.edited() > account.assigned[name]:
                return True
        return name in account.taken and is_newer and not others and name in self._namespace

    def _is_in(self, node: Node, name: str) -> bool:
        return self._values[name, self._senders[name][0]] is node.get()

    def _numbers(self, parts: dict[Path, Any]) -> dict[Path, tuple[int, int]]:
        """Of the objects that are now as the rank's. The notebook's own class did not come."""
        nodes = {
            path: self._observer.table.by_id.get(id(value))
            for path, value in parts.items()
            if path[-1:] != ("__class__",) or definitions.is_received(value)
            if id(value) not in self._spared
        }
        return {path: (node.number, node.version) for path, node in nodes.items() if node}


def _ways_to(path: Path) -> list[Path]:
    return [path[:end] for end in range(len(path))]


def _holders(paths: list[Path], parts: dict[Path, Any]) -> list[Any]:
    """The opaque objects that enclose these parts, the innermost first."""
    ways = {way for path in paths for way in _ways_to(path) if path[len(way)] == fetching.ENCLOSED}
    return [parts[way] for way in sorted(ways, key=len, reverse=True)]


def _is_training_state(value: Any) -> bool:
    return kinds.is_module(value) or kinds.is_optimizer(value) or kinds.is_scheduler(value)


def _is_mode(old: Any, body: Any) -> bool:
    """Whether it is a layer, and would change in no more than its mode."""
    if not (kinds.is_module(old) and type(body) is dict):
        return False
    now = objects.contents(old)
    if now.keys() != body.keys():
        return False
    pairs = ((key, item, body[key]) for key, item in now.items())
    changed = [k for k, a, b in pairs if a is not b and not (_is_plain(a, b) and a == b)]
    return changed == ["training"]


def _is_plain(*values: Any) -> bool:
    return all(type(v) in objects.ATOMS or (type(v) is tuple and _is_plain(*v)) for v in values)


def _changes_in_place(value: Any) -> bool:
    """For one with its own way of pickling. A library's may have state that is out of reach."""
    is_container = isinstance(value, (dict, list, set))
    is_users = scopes.is_users_class(type(value)) and not _may_be_tied(value)
    return _is_training_state(value) or is_container or is_users


def _may_be_tied(value: Any) -> bool:
    """Whether unpickling runs its constructor, which may make a closure over the new object."""
    runs_code = any("__reduce__" in vars(base) for base in type(value).__mro__[:-1])
    return runs_code and id(value) in reach(objects.attributes(value).values(), NEAR)


def _shapes(parts: dict[Path, Any]) -> dict[Path, Any]:
    real = {path: p for path, p in parts.items() if kinds.is_parameter(p)}
    return {path: "Uninitialized" in type(p).__name__ or p.shape for path, p in real.items()}
