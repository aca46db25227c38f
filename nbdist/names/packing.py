"""What one rank lacks of a call's scope: the offers, and the pickle that goes with them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from nbdist.errors import TransferError
from nbdist.names.accounts import Account
from nbdist.names.observer import EVERY_RANK, Binding, Look, Node, Observer
from nbdist.names.scope import Scope, look_for
from nbdist.values import kinds
from nbdist.values.per_rank import PerRank
from nbdist.wire import definitions, objects, scopes
from nbdist.wire.codec import Namespace, explaining_failure
from nbdist.wire.objects import Form
from nbdist.wire.offers import Offer
from nbdist.wire.parcel import Package
from nbdist.wire.sharing import Change, Writer, body_of
from nbdist.wire.twins import descendants

_MAKE_IT_THERE = "Make it on the ranks instead, as in a %%prun cell."
_WIDGET = "`{name}` is a widget, and cannot be sent. Set `x = {name}.value` in an ordinary cell"
_NO_ITEM = "`{name}` is a PerRank with no item for rank {rank}; use --ranks, or send list({name})"


@dataclass
class Order:
    """What to pack for one rank."""

    offers: list[Offer] = field(default_factory=list)
    values: Namespace = field(default_factory=dict)
    changed: dict[int, Node] = field(default_factory=dict)
    pushed: dict[int, Node] = field(default_factory=dict)  # Sent whole, though the rank has them.
    notes: list[str] = field(default_factory=list)


class Packer:
    """For one call."""

    def __init__(self, scope: Scope, forced: set[str], from_out: set[str]) -> None:
        self._scope = scope
        self._observer: Observer = scope.observer
        self._forced = forced
        self._from_out = from_out
        self._packed: list[tuple[Any, dict[int, bool], Package, dict[int, int]]] = []

    def order(self, rank: int, account: Account) -> Order:
        order = Order()
        followers = self._followers(rank, account)
        for name, binding in {**self._scope.bindings, **followers}.items():
            forced, follows = name in self._forced, name in followers
            look = look_for(binding, rank)
            wanted = forced or follows or binding.bound > account.settled.get(name, -1)
            if look and name in account.assigned:
                wanted = wanted or look.edited() > account.assigned[name]
            if binding.problem or look is None:
                self._cannot_send(order, name, binding, rank, account, wanted)
                continue
            stamp = max(binding.bound, binding.doubt, look.group.stamp)
            if forced or follows or stamp > account.seen.get(look.key, -1):
                copied = _send_holders(look.group.nodes, account)
                offer = self._offer(name, binding, look, rank, stamp, account)
                edits = {n: when for n, when in offer.edited.items() if n not in copied}
                offer = replace(
                    offer, edited=edits, has_value=wanted, forced=forced, follows_forced=follows
                )
                order.offers.append(self._push(order, offer, rank) if forced or follows else offer)
                order.changed.update(_behind(look.group.nodes, account))
                if wanted:
                    order.values[name] = self._observer.share(name, rank)
        for group in self._scope.groups:
            if group.problem:
                order.notes.append(self._stale_note(group.nodes, group.problem))
            elif group.stamp > account.seen.get(group.key, 0):
                _send_holders(group.nodes, account)
                behind = _behind(group.nodes, account)
                order.changed.update(behind)
                if edited := {number: node.version for number, node in behind.items()}:
                    order.offers.append(Offer("", group.key, group.stamp, edited=edited))
        return order

    def _cannot_send(
        self, order: Order, name: str, binding: Binding, rank: int, account: Account, wanted: bool
    ) -> None:
        problem = binding.problem or _NO_ITEM.format(name=name, rank=rank)
        if wanted and name in self._scope.needed:
            if kinds.is_a(self._observer.value(name), "ipywidgets", "ValueWidget"):
                raise TransferError(_WIDGET.format(name=name))
            raise TransferError(f"{problem}\n{_MAKE_IT_THERE}" if binding.problem else problem)
        has_older = name in account.settled or ":" in name
        if has_older and (wanted or binding.failed > account.assigned.get(name, 0)):
            if name in self._scope.needed:
                raise TransferError(f"{problem}\n{_MAKE_IT_THERE}")
            order.notes.append(
                f"the ranks have an older `{scopes.shown(name)}`, since {problem}. {_MAKE_IT_THERE}"
            )

    def _stale_note(self, nodes: list[Node], problem: str) -> str:
        inside = {node.id for node in nodes}
        names = [n for n in self._observer.bindings if id(self._observer.value(n)) in inside]
        what = ", ".join(f"`{scopes.shown(name)}`" for name in names) or "an object"
        return (
            f"the ranks hold an older copy of {what}, which can no longer be sent: {problem}. "
            + _MAKE_IT_THERE
        )

    def _offer(
        self, name: str, binding: Binding, look: Look, rank: int, stamp: int, account: Account
    ) -> Offer:
        since = account.seen.get(look.key, 0)
        edited = {n.number: n.version for n in look.group.nodes if n.version > max(n.born, since)}
        lenders = {
            other: (its.key, its.weights & look.weights)
            for other, its in self._others(name, rank)
            if its.weights & look.weights and kinds.is_module(self._observer.value(other))
        }
        return Offer(
            name,
            look.key,
            stamp,
            binding.bound,
            binding.doubt,
            binding.replaced,
            root=look.root.number if look.root else None,
            numbers=look.own,
            edited=edited,
            weights=look.weights,
            lenders=lenders,
            from_out=name in self._from_out,
            from_others=bool(binding.sources) and rank not in binding.sources,
            is_scattered=name in self._observer.scattered,
            as_imported=self._scope.modules.unchanged_keys(name),
            was_edited=name in account.outdated,
        )

    def _others(self, name: str, rank: int) -> list[tuple[str, Look]]:
        looks = ((n, look_for(self._observer.current(n), rank)) for n in self._observer.bindings)
        return [(other, look) for other, look in looks if look and other != name]

    def _borrows(self, name: str) -> bool:
        """Pushing an optimizer must not cost the ranks their model."""
        value = self._observer.value(name)
        return kinds.is_optimizer(value) or kinds.is_scheduler(value)

    def _followers(self, rank: int, account: Account) -> dict[str, Binding]:
        """A pushed model is a new one, so the other names that hold its parameters go with it."""
        found: dict[str, Binding] = {}
        todo = list(self._forced & self._scope.bindings.keys())
        for name in todo:
            look = look_for(self._observer.bindings[name], rank)
            for other, its in self._others(name, rank) if look and look.weights else ():
                assert look is not None
                if self._borrows(name):
                    shares = self._borrows(other) and bool(_roots(look, its))
                else:
                    shares = bool(its.weights & look.weights)
                is_copy = account.taken.get(other) == its.key and other not in account.assigned
                if shares and is_copy and other not in todo:
                    found[other] = self._observer.observe(other)
                    todo.append(other)
        return found

    def _push(self, order: Order, offer: Offer, rank: int) -> Offer:
        lenders = offer.lenders.items() if self._borrows(offer.name) else ()
        borrowed = {
            n for name, (_, weights) in lenders if name not in self._forced for n in weights
        }
        nodes = self._observer.table.by_number
        order.pushed.update(
            {n: nodes[n] for n in offer.numbers if n not in borrowed and n in nodes}
        )
        shared = {
            number
            for other, its in self._others(offer.name, rank)
            if not its.weights and other not in self._forced and its.root
            if its.root.number != offer.root or its.root.form is not Form.ARRAY
            for number in its.own
        }
        weights = offer.weights - borrowed
        return replace(offer, shared=frozenset(shared.intersection(offer.numbers)), weights=weights)

    def pack(self, order: Order, account: Account) -> tuple[Package, dict[int, int]]:
        """The pickle, and the versions of the objects in it. Ranks share one where they can."""

        def has(number: int) -> bool:
            whole = number in order.pushed and order.pushed[number].form is not Form.CODE
            return number in account.versions and not whole

        values = dict(sorted(order.values.items(), key=lambda pair: self._turn(*pair)))
        ids = [(name, id(value)) for name, value in values.items()]
        what = ids, set(order.changed), order.pushed.keys() & account.versions.keys()
        for packed_what, asked, package, sent in self._packed:
            if packed_what == what and all(has(n) == answer for n, answer in asked.items()):
                return package, sent
        asked = {}
        known = self._observer.table.by_id
        writer = Writer(self._observer.namespace, known, lambda n: asked.setdefault(n, has(n)))
        sent = {}
        with explaining_failure(values, self._observer.namespace):
            writer.write_values(values)
            for node in self._changes(order, account, writer):
                body = body_of(node.get(), node.form)
                writer.write_change(Change(node.number, node.version, node.written or {}, body))
                sent[node.number] = node.version
            package = Package(writer.finish())
        sent.update({new.number: new.version for new in writer.new.values()})
        self._packed.append((what, asked, package, sent))
        return package, sent

    def _changes(self, order: Order, account: Account, writer: Writer) -> Iterable[Node]:
        for number, node in {**order.changed, **order.pushed}.items():
            whole = number in order.pushed and node.form is not Form.CODE
            is_sent = whole and number in writer.new
            if number in account.versions and not is_sent and node.get() is not None:
                yield node
        # The rank may have an older copy of a class, from an argument, and would use that one.
        done: set[int] = set()
        while numbers := writer.new.keys() - done:
            done |= numbers
            for node in filter(None, map(self._observer.table.by_number.get, numbers)):
                cls = node.get() if node.form is Form.CODE else None
                if isinstance(cls, type) and not definitions.is_received(cls):
                    yield node

    def _turn(self, name: str, value: Any) -> tuple[int, int]:
        """Rebuilding an object can run its code, so the names that code reads come first."""
        look = look_for(self._observer.bindings.get(name), EVERY_RANK)
        if look is None:
            return 2, 0
        runs_code = any(node.form is Form.OPAQUE for node in look.group.nodes)
        return (1, len(look.group.code.reads - {name})) if runs_code else (0, 0)


def _behind(nodes: list[Node], account: Account) -> dict[int, Node]:
    versions = account.versions
    return {n.number: n for n in nodes if n.version > versions.get(n.number, n.version)}


def _send_holders(nodes: list[Node], account: Account) -> set[int]:
    """An object's `__setstate__` may keep copies of its parts, or make an index of them.

    An edit to such a part counts as one to the object. Returns the parts that have no twins.
    """
    versions, found = account.versions, set[int]()
    for node in (node for node in nodes if node.form is Form.OPAQUE and node.number in versions):
        lacking = descendants([node], lambda part: part.number not in versions)[1:]
        found.update(part.number for part in lacking)
        for part in [*lacking, *(node.children if _derives(node) else ())]:
            if part.version > max(part.born, versions[node.number]):
                node.version = max(node.version, part.version)
                node.written = {**(node.written or {}), ...: (node.version, False)}
    return found


def _derives(node: Node) -> bool:
    """Whether it has a table that its `__setstate__` makes, and its pickle leaves out."""
    kind = type(value := node.get())
    has_own = scopes.is_users_class(kind) and hasattr(kind, "__setstate__")
    if not has_own or kinds.is_module(value):
        return False
    tables = (
        item for item in objects.attributes(value).values() if isinstance(item, (dict, list, set))
    )
    return bool({id(table) for table in tables if table} - {child.id for child in node.children})


def _roots(first: Look, second: Look) -> set[int]:
    """The values of either look that are inside the other."""
    pairs = ((first, second), (second, first))
    return {a.root.number for a, b in pairs if a.root and a.root.number in b.own}


def pack_given(
    given: Namespace, rank: int, observer: Observer, account: Account
) -> tuple[Package, Writer]:
    """Values for `pool.push` that are not the notebook's names. They go as they are now.

    Only an optimizer's parameters are shared, so that it trains the model that the rank has.
    """
    values = dict(given)
    for name, value in given.items():
        if isinstance(value, PerRank):
            if rank not in value.by_rank:
                raise TransferError(_NO_ITEM.format(name=name, rank=rank))
            values[name] = value.by_rank[rank]
    optimizers = [v.optimizer if kinds.is_scheduler(v) else v for v in values.values()]
    groups = [group for o in optimizers if kinds.is_optimizer(o) for group in o.param_groups]
    own = {id(p) for value in values.values() if kinds.is_model(value) for p in value.parameters()}
    nodes = map(observer.table.by_id.get, {id(p) for g in groups for p in g["params"]} - own)
    lent = {node.id: node for node in nodes if node and node.number in account.versions}
    writer = Writer(observer.namespace, lent, lambda _: True)
    with explaining_failure(values, observer.namespace):
        writer.write_values(values)
        return Package(writer.finish()), writer
