"""One fetch on a rank: compare with the others, gather what is sharded, and pack what is wanted."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch

from nbdist.engine.fetch.plain import Gathering, Plain
from nbdist.engine.names.namespace import RankNames
from nbdist.spmd.exchange import exchange
from nbdist.spmd.where import get_rank
from nbdist.values import kinds
from nbdist.wire import codec, definitions, fetching, objects, scopes
from nbdist.wire.arrays import out_of_band
from nbdist.wire.fetching import Answer, Part, Summary
from nbdist.wire.objects import Form
from nbdist.wire.offers import Path
from nbdist.wire.outline import digest_of
from nbdist.wire.survey import Hasher, survey

_COLLECTIONS = (list, dict, defaultdict, Counter)


class Sending:
    def __init__(self, names: RankNames, wanted: Sequence[str]) -> None:
        self._names, self._namespace = names, names.namespace
        self._wanted = wanted
        self._values = {name: self._namespace[name] for name in wanted if name in self._namespace}
        self._plain = Plain()
        self._gatherings: dict[str, list[Gathering]] = {}
        self._digests: dict[int, tuple[Any, bytes]] = {}

    def run(self, ranks: Sequence[int], together: bool, token: str) -> Answer:
        """The notebook wants the values of `ranks`. If `together`, every rank is in this call."""
        me = get_rank()
        own = {name: self._summary(name) for name in self._values}
        summaries = dict(enumerate(exchange("fetch", own))) if together else {me: own}
        known = self._names.visible() if len(own) < len(self._wanted) else ()
        if fetching.obstacle(summaries, self._wanted):
            return Answer(own, known=known)
        sent = [name for name in own if me in fetching.senders(summaries, name, ranks)]
        kept = {gathering for name in sent for gathering in self._gatherings[name]}
        with torch.no_grad():
            for gathering in dict.fromkeys(g for name in own for g in self._gatherings[name]):
                gathering.run(gathering in kept)
        form, plain = self._names.copies.outliner.form, self._plain
        parts = {
            name: fetching.parts(value, form, plain.real, plain.shown, enclosed=True)
            for name, value in self._values.items()
            if me in ranks
        }
        buffers = self._pack(sent, parts) if sent else ()
        linked = {name: found for name, found in parts.items() if self._names.is_global(name)}
        worked = self._names.fetched.prepare(token, linked, self._as_fetched, self._digest)
        worked |= {name for name in linked if self._names.is_own(name)}
        names, in_a_job = frozenset(linked), self._names.in_a_job
        disputed = frozenset(n for n in linked if self._names.disputes.refuses(n, linked[n]))
        return Answer(own, buffers, names, worked, in_a_job, known, disputed)

    def _summary(self, name: str) -> Summary:
        value = self._values[name]
        found: dict[Gathering, None] = {}
        classes: set[type] = set()

        def notice(part: Any) -> Any:
            if gathering := self._plain.gatherings.get(id(self._plain.real(part))):
                found[gathering] = None
            if issubclass(type(part), type) and part.__module__ == "__main__":
                # A fingerprint has only the token of such a class, and not its code.
                classes.add(part)
            return [] if kinds.is_tensor(part) or kinds.is_ndarray(part) else None

        try:
            (everything := self._hasher(notice)).digest(value)
            digest = self._hasher(self._judged).digest(value)
            attributes = self._attributes(self._plain.real(value))
            code = survey(list(classes), self._namespace)
        except Exception as error:  # A value's own __reduce__ can raise anything.
            return Summary(problem=codec.why_unsendable(error, {name: value}, self._encoder))
        gatherings = self._gatherings[name] = list(found)
        return Summary(
            digest,
            digest_of([self._digest(tensor) for one in gatherings for tensor in one.local]),
            tuple(one.shape for one in gatherings),
            frozenset().union(*(one.peers for one in gatherings)),
            uses=frozenset(
                filter(self._is_light, everything.reads | code.reads | code.named_classes)
            ),
            attributes=attributes,
        )

    def _attributes(self, model: Any) -> dict[str, bytes]:
        """Replicas are judged by their weights, but a model may also collect results."""
        layers = model.named_modules() if kinds.is_model(model) else ()
        return {
            f"{path}.{key}".lstrip("."): self._hasher(self._judged).digest(item)
            for path, layer in layers
            for key, item in vars(layer).items()
            if not key.startswith("_") and self._may_be_a_result(layer, item)
        }

    def _may_be_a_result(self, layer: Any, item: Any) -> bool:
        """A library's metric has tensors and lists. Its many numbers are settings."""
        if type(item) in (int, float, tuple):
            return scopes.is_users_class(type(self._plain.shown(layer)))
        return type(item) in _COLLECTIONS or kinds.is_tensor(item)

    def _is_light(self, name: str) -> bool:
        value = self._namespace.get(name, self)
        is_code = issubclass(type(value), (type, FunctionType, ModuleType))
        return name not in self._names.initial and (is_code or type(value) in objects.ATOMS)

    def _hasher(self, stand_in: Callable[[Any], Any]) -> Hasher:
        def plainly(part: Any) -> Any:
            if type(part) is dict or type(part) is list:
                return None
            shown = self._plain.shown(part)
            if (other := stand_in(part)) is not None:
                return other
            return None if shown is part else [shown]

        return Hasher(self._namespace, plainly)

    def _judged(self, part: Any) -> Any:
        """What counts of an object when the ranks compare theirs."""
        part = self._plain.real(part)
        if kinds.is_tensor(part):
            gathering = self._plain.gatherings.get(id(part))
            return [gathering.shape if gathering else self._digest(part)]
        if issubclass(type(part), type):  # One that a cell defined is another on each rank.
            return [part.__qualname__]
        if type(part) is OrderedDict and part and all(map(_is_hook, part.items())):
            return [*part.values()]  # Each rank numbers its hooks in its own way.
        weights = kinds.is_module(part) and self._weights(part, set())
        return [type(self._plain.shown(part)), weights] if weights else None

    def _weights(self, module: Any, seen: set[int]) -> list[Any]:
        if module is None or id(module) in seen:
            return []
        seen.add(id(module))
        own = vars(self._plain.shown(module))
        found = [pair for pair in own.get("_parameters", {}).items() if pair[1] is not None]
        inner = (self._weights(child, seen) for child in own.get("_modules", {}).values())
        return [*found, *filter(None, inner)]

    def _digest(self, array: Any) -> bytes:
        array = kinds.local_part(array)
        if id(array) not in self._digests:
            self._digests[id(array)] = array, self._names.copies.digest(array, Form.ARRAY)
        return self._digests[id(array)][1]

    def _as_fetched(self, part: Any, form: Form) -> Any:
        """The contents that the notebook gets, or None if it gets the object as it is."""
        shown = self._plain.shown(part)
        if form not in (Form.KEYED, Form.ITEMS):
            held = objects.attributes(part).values() if form is Form.OPAQUE else ()
            is_plain = shown is part and all(self._plain.real(item) is item for item in held)
            return None if is_plain else {}
        contents = objects.contents(shown)
        items = list(contents.values() if type(contents) is dict else contents)
        real = [item if type(item) in objects.ATOMS else self._plain.real(item) for item in items]
        if shown is part and all(a is b for a, b in zip(items, real, strict=True)):
            return None
        return dict(zip(contents, real, strict=True)) if type(contents) is dict else real

    def _pack(self, sent: list[str], parts: dict[str, dict[Path, Any]]) -> list[Any]:
        values = {name: self._values[name] for name in sent}
        described = {n: {path: self._part(path, p) for path, p in parts[n].items()} for n in sent}
        encoder = self._encoder()
        encoder.dump((values, described))
        return list(map(out_of_band, encoder.buffers()))

    def _part(self, path: Path, value: Any) -> Part:
        twin = self._names.copies.table.by_id.get(id(value))
        numbers = (twin.number, *twin.aliases) if twin else ()
        has_body = isinstance(value, type) and path[-1:] != ("__class__",)
        body = objects.contents(value) if has_body else None
        return Part(definitions.handle_of(value), numbers, body)

    def _encoder(self) -> codec.Encoder:
        return _PlainEncoder(self._namespace, self._plain)


def _is_hook(item: tuple[Any, Any]) -> bool:
    """A rank's numbers for them start at a random one of 62 bits."""
    return type(item[0]) is int and item[0] >= 1 << 32 and callable(item[1])


class _PlainEncoder(codec.Encoder):
    def __init__(self, namespace: codec.Namespace, plain: Plain) -> None:
        self._plain = plain
        super().__init__(namespace)

    def reducer_override(self, value: Any) -> Any:
        if (shown := self._plain.shown(value)) is not value:
            return fetching.same, (shown,)
        return super().reducer_override(value)
