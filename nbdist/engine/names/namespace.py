"""A rank's side of the rules for names: which offers it takes, and what it has assigned itself."""

from __future__ import annotations

import io
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.engine import mapping
from nbdist.errors import TransferError
from nbdist.values import kinds
from nbdist.wire import identity
from nbdist.wire.codec import Namespace
from nbdist.wire.messages import Offer, Receipt
from nbdist.wire.parcel import Buffer
from nbdist.wire.survey import fingerprint


@dataclass
class Held:
    stamp: int = 0  # Offers up to this one are old news.
    fingerprint: bytes | None = None  # Of the value as it came; None if the rank assigned it.
    lost: bool = False


def reason_to_keep(offer: Offer, held: Held, trained: bool, changed: Callable[[], bool]) -> str:
    """Why the rank keeps its own value in spite of a newer offer, or "" if it takes the offer."""
    if offer.forced:
        return ""
    if held.fingerprint is None:
        if offer.from_out:
            return "the ranks assigned it, and the notebook's came from --out"
        return "the ranks assigned it" if trained or offer.follows_forced else ""
    rebound = offer.bound > held.stamp
    return "the ranks changed it" if (trained or not rebound) and changed() else ""


class RankNames:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._held: dict[str, Held] = {}
        self._marks: dict[str, Any] = {}
        self._parts: dict[int, weakref.ref[Any]] = {}
        self._dead_parts: list[int] = []
        self.collect_assigned(0, ())
        self._held.clear()

    def prepare(
        self, offers: Sequence[Offer], loads: Iterable[list[Buffer]]
    ) -> Callable[[], Receipt]:
        """Rebuild what the rules allow. No name changes until the result is called."""
        newer = [o for o in offers if o.stamp > self._held.get(o.name, Held()).stamp]
        news = [o for o in offers if o in newer or o.forced or o.follows_forced]
        kept = {offer.name: why for offer in news if (why := self._reason_to_keep(offer))}
        taken = self._without_split_sharing(offers, news, kept)
        notes = [
            f"kept the ranks' own `{name}`, not the notebook's newer one: {why}. "
            f"To replace it, use --push {name}"
            for name, why in kept.items()
            if any(offer.name == name for offer in newer)
        ]
        values: dict[str, Any] = {}
        parts: dict[int, Any] = {}
        for buffers in loads if taken else ():
            reader = _Reader(buffers, lambda reference: self._resolve(reference, taken))
            values.update(reader.load())
            parts.update(reader.load())

        def commit() -> Receipt:
            notes.extend(self._take(taken, values, parts))
            for offer in newer:
                self._held[offer.name].stamp = offer.stamp
            return Receipt(frozenset(offer.name for offer in taken), tuple(notes))

        return commit

    def _reason_to_keep(self, offer: Offer) -> str:
        if offer.name not in self._namespace or offer.name not in self._held:
            return ""
        value = self._namespace[offer.name]
        trained = kinds.is_module(value) or kinds.holds_weights(value)
        held = self._held[offer.name]
        return reason_to_keep(offer, held, trained, lambda: self._is_touched(offer.name))

    def _without_split_sharing(
        self, offers: Sequence[Offer], news: list[Offer], kept: dict[str, str]
    ) -> list[Offer]:
        """Names that share objects are taken together or not at all."""
        taken = [offer for offer in news if offer.name not in kept]
        staying = [offer for offer in offers if offer not in taken]
        for stays in staying:  # Grows as it goes.
            for offer in [offer for offer in taken if offer.parts & stays.parts]:
                if self._can_update_in_place(offer):
                    continue
                if offer.forced or offer.name not in self._namespace:
                    raise TransferError(_cannot_share(stays.name, offer.name))
                kept[offer.name] = f"it shares objects with `{stays.name}`, which they keep"
                taken.remove(offer)
                staying.append(offer)
        return taken

    def _can_update_in_place(self, offer: Offer) -> bool:
        """A settings object that the notebook edited stays the one that the rank's objects hold."""
        held, value = self._held.get(offer.name, Held()), self._namespace.get(offer.name)
        same_object = held.fingerprint is not None and offer.bound <= held.stamp
        return same_object and kinds.is_editable(value)

    def _take(self, offers: list[Offer], values: Namespace, parts: dict[int, Any]) -> list[str]:
        replaced = {offer.name for offer in offers}
        notes = self._left_behind(replaced)
        mapping.keep_for_open_maps(replaced)
        for offer in offers:
            value = values[offer.name]
            shared = any(
                o.parts & offer.parts or offer.name in o.holds for o in offers if o != offer
            )
            if not shared and self._can_update_in_place(offer):
                new, value = value, _update(self._namespace[offer.name], value)
                parts = {token: value if part is new else part for token, part in parts.items()}
            self._namespace[offer.name] = value
            self._marks[offer.name] = identity.mark(value)
            self._held[offer.name] = Held(offer.stamp, offer.fingerprint)
            for token in offer.parts & parts.keys():
                self._parts[token] = weakref.ref(parts[token], self._on_death(token))
        return notes

    def _on_death(self, token: int) -> Callable[[Any], None]:
        def forget(_: Any) -> None:
            self._parts.pop(token, None)
            self._dead_parts.append(token)

        return forget

    def _resolve(self, reference: tuple[str, int | None], offers: list[Offer]) -> Any:
        """An object that the rank already has, as `owner` or as a part of it."""
        owner, token = reference
        whole = self._namespace.get(owner)
        part = whole if token is None else self._parts.get(token, lambda: None)()
        left_behind = (
            kinds.is_parameter(part)
            and kinds.is_module(whole)
            and not any(part is parameter for parameter in whole.parameters())  # type: ignore[union-attr]
        )
        if part is None or left_behind:
            user = next((offer for offer in offers if token in offer.parts), offers[0])
            raise TransferError(_cannot_share(owner, user.name))
        return part

    def _left_behind(self, replaced: set[str]) -> list[str]:
        """Notes on the optimizers and wrappers of models that are about to be replaced."""
        return [
            f"`{name}` on the ranks still holds the parameters of the old `{model}`; make it again"
            for model in replaced
            if kinds.is_model(old := self._namespace.get(model))
            for name, value in self._namespace.items()
            if name not in replaced and value is not old and _is_built_on(value, old)
        ]

    def collect_assigned(self, stamp: int, sure: Iterable[str]) -> frozenset[str]:
        """The names bound or deleted since the last look. `sure` ones may have kept their value."""
        current = dict(self._namespace)
        marks = self._marks
        assigned = {n for n, v in current.items() if not identity.is_marked(v, marks.get(n))}
        assigned.update(marks.keys() - current.keys(), sure)
        for name in assigned:
            self._held[name] = Held(stamp)
            if name in current:
                marks[name] = identity.mark(current[name])
            else:
                marks.pop(name, None)
        return frozenset(assigned)

    def collect_dead_parts(self) -> frozenset[int]:
        dead, self._dead_parts = self._dead_parts, []
        return frozenset(token for token in dead if token not in self._parts)

    def touched(self) -> frozenset[str]:
        return frozenset(filter(self._is_touched, self._held))

    def _is_touched(self, name: str) -> bool:
        original = self._held[name].fingerprint
        return original is None or original != fingerprint(self._namespace[name], self._namespace)

    def mark_lost(self, names: Iterable[str], stamp: int) -> None:
        self._held.update({name: Held(stamp, lost=True) for name in names})

    def why_missing(self, name: str) -> str:
        held = self._held.get(name)
        if held is None or name in self._namespace:
            return ""
        if held.lost:
            return (
                f"this rank was replaced and lost `{name}`, which the ranks had assigned or "
                f"changed. Assign it again, or send the notebook's with --push {name}"
            )
        return f"it was deleted on this rank; --push {name} sends the notebook's"


class _Reader(pickle.Unpickler):
    def __init__(self, buffers: list[Buffer], resolve: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(buffers[0]), buffers=buffers[1:])
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


def _is_built_on(value: Any, model: Any) -> bool:
    if kinds.is_optimizer(value):
        own = set(map(id, model.parameters()))
        return any(id(p) in own for group in value.param_groups for p in group["params"])
    return kinds.is_model(value) and any(part is model for part in value.modules())


def _update(old: Any, new: Any) -> Any:
    if type(old) is not type(new):
        return new
    if type(old) is list:
        old[:] = new
    else:
        contents, replacement = (old, new) if type(old) is dict else (vars(old), vars(new))
        contents.clear()
        contents.update(replacement)
    return old


def _cannot_share(first: str, second: str) -> str:
    both = ",".join(sorted({first, second}))
    return (
        f"`{second}` shares objects with `{first}` in the notebook, but the ranks have changed or "
        f"replaced their `{first}`. Make `{second}` on the ranks, or replace both with "
        f"--push {both}"
    )
