"""Applies the notebook's change to a twin, keeping what the rank has changed in it."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbdist.engine.names.copies import UNPICKLABLE, Copies, Twin, by_key, inside_of
from nbdist.engine.training.state import unwrap
from nbdist.values import kinds
from nbdist.wire import objects
from nbdist.wire.codec import main_namespace
from nbdist.wire.objects import GONE, REQUIRES_GRAD, Form
from nbdist.wire.outline import digest_of
from nbdist.wire.sharing import Change
from nbdist.wire.survey import fingerprint
from nbdist.wire.twins import NEAR, reach


class Verdict(enum.Enum):
    OVERWRITE = enum.auto()
    MERGE = enum.auto()  # Only some keys.
    SET = enum.auto()  # The same for an opaque object.
    KEEP = enum.auto()
    AGREE = enum.auto()  # The notebook has loaded the weights that the rank trained.
    MARK = enum.auto()  # It has them too, and has frozen one or set an attribute on it.
    FREEZE = enum.auto()  # It has only frozen or unfrozen one, of which the rank's is newer.


@dataclass
class Merge:
    twin: Twin
    change: Change
    verdict: Verdict
    keys: frozenset[Any] = frozenset()
    clash: bool = False  # The rank goes on with something other than the notebook wrote.


def decide(
    copies: Copies, twin: Twin, change: Change, in_trained: Callable[[], bool], new: dict[int, int]
) -> Merge:
    """No tensor of a model that the rank has trained is overwritten or dropped.

    `new` has the numbers of the objects that came with the change, by id.
    """
    if twin.form is Form.ARRAY and (twin.is_disguised or in_trained()):
        return _keep_tensor(copies, twin, change)
    merge = _decide(copies, twin, change, new)
    if merge.verdict in (Verdict.OVERWRITE, Verdict.MERGE):
        dropped = _dropped(merge)
        if copies.is_trained(dropped) or (any(map(kinds.is_tensor, dropped)) and in_trained()):
            return Merge(twin, change, Verdict.KEEP, clash=True)
    return merge


def is_guess(copies: Copies, merge: Merge) -> bool:
    """Whether the notebook's object is as it was, and its code only may have written to it."""
    twin, written = merge.twin, _written(merge.twin, merge.change)
    if not written or any(written.values()) or twin.is_disguised:
        return False
    outline = _outline(copies, twin, merge.change.body)
    return (outline if twin.form is Form.ARRAY else digest_of(outline)) == twin.digest


def _written(twin: Twin, change: Change) -> dict[Any, bool]:
    """The keys that the notebook's code has written since, and whether it surely did."""
    return {key: sure for key, (when, sure) in change.written.items() if when > twin.version}


def _decide(copies: Copies, twin: Twin, change: Change, new: dict[int, int]) -> Merge:
    written = _written(twin, change)
    may_set = twin.form is Form.OPAQUE and change.number not in twin.behind
    if may_set and (merge := _set(copies, twin, change, new)):
        return merge
    if not copies.is_work(twin):
        return Merge(twin, change, Verdict.OVERWRITE)
    target = twin.get()
    if change.number in twin.behind and not written.get(...):
        return Merge(twin, change, Verdict.KEEP, clash=True)
    if kinds.is_parameter(target):
        return _keep_tensor(copies, twin, change)
    if written.get(...) or not (twin.is_disguised or copies.differs(twin)):
        return Merge(twin, change, Verdict.OVERWRITE)
    base, ours = twin.base, by_key(copies.outline(target, twin.form), twin)
    theirs = by_key(_outline(copies, twin, change.body), twin)
    if base is None or ours is None or theirs is None or ... in written:
        return Merge(twin, change, Verdict.KEEP, clash=True)
    different = _differing(base, theirs) - _sent_again(twin, base, change.body, new)
    sure = {key for key, surely in written.items() if surely or key in different}
    notebooks = different | written.keys()
    # An item of a list may have moved, unless it was assigned by its index.
    if type(target) is list and not (notebooks <= sure & ours.keys() & theirs.keys()):
        return Merge(twin, change, Verdict.KEEP, clash=True)
    clashing = (notebooks & _differing(base, ours)) - sure
    return Merge(twin, change, Verdict.MERGE, frozenset(notebooks - clashing), bool(clashing))


def _set(copies: Copies, twin: Twin, change: Change, new: dict[int, int]) -> Merge | None:
    """None unless the notebook has only assigned numbers and strings in an opaque object."""
    body, written = change.body, _written(twin, change)
    base, ours, theirs = twin.settings, objects.settings_of(twin.get()), objects.settings_of(body)
    places = {place for place in theirs if place[1] in written}
    if not places or written.keys() - {key for _, key in places} or twin.is_disguised:
        return None
    if any(not written[key] for _, key in places & _differing(base, ours)):
        return None
    for place in places:
        objects.put_setting(body, place, base.get(place, GONE))
    is_all = copies.digest_among(body, new) == twin.digest
    for place in places:
        objects.put_setting(body, place, theirs[place])
    return Merge(twin, change, Verdict.SET, frozenset(places)) if is_all else None


def _sent_again(twin: Twin, base: dict[Any, Any], body: Any, new: dict[int, int]) -> set[Any]:
    """The keys under which the notebook has the same object still, which the rank has let go."""
    own = {alias: child.number for child in twin.children for alias in child.aliases}
    numbers = {key: new[id(item)] for key, item in _items(body).items() if id(item) in new}
    return {key for key, n in numbers.items() if base.get(key) in ((..., n), (..., own.get(n, n)))}


def _keep_tensor(copies: Copies, twin: Twin, change: Change) -> Merge:
    pair = (twin.get(), change.body)
    if merge := _freeze(copies, twin, change):
        return merge
    on_host = (array.detach().cpu() if kinds.is_tensor(array) else array for array in pair)
    if len({copies.digest(array, Form.ARRAY) for array in on_host}) > 1:
        return Merge(twin, change, Verdict.KEEP, clash=True)
    if len({copies.digest(_marks(array), Form.KEYED) for array in pair}) == 1:
        return Merge(twin, change, Verdict.AGREE)
    if twin.is_disguised or copies.differs(twin):  # Either side may have frozen it.
        return Merge(twin, change, Verdict.KEEP, clash=True)
    return Merge(twin, change, Verdict.MARK)


def _freeze(copies: Copies, twin: Twin, change: Change) -> Merge | None:
    """None unless the notebook has set `requires_grad`, and left the numbers as they were."""
    body, target = change.body, twin.get()
    if twin.is_disguised or not (kinds.is_parameter(body) and body.is_floating_point()):
        return None
    wanted, written = body.requires_grad, _written(twin, change)
    flipped, same = (
        copies.digest(body.requires_grad_(on), Form.ARRAY) for on in (not wanted, wanted)
    )
    if flipped == twin.digest:
        return Merge(twin, change, Verdict.FREEZE)
    if same != twin.digest or written.keys() != {REQUIRES_GRAD}:
        return None
    if written[REQUIRES_GRAD] or target.requires_grad == wanted:
        return Merge(twin, change, Verdict.FREEZE)
    return Merge(twin, change, Verdict.KEEP, clash=True)


def _marks(array: Any) -> dict[str, Any]:
    """What a tensor has beside its numbers."""
    return {**vars(array), "requires_grad": array.requires_grad} if kinds.is_tensor(array) else {}


def _outline(copies: Copies, twin: Twin, body: Any) -> Any:
    whole = twin.form in (Form.ARRAY, Form.OPAQUE)
    if type(twin.get()) is set:
        return copies.outline(set(body), twin.form)
    return copies.outline(body, twin.form if whole else Form.KEYED)


def _items(contents: Any) -> dict[Any, Any]:
    return contents if type(contents) is dict else dict(enumerate(contents))


def _differing(first: dict[Any, Any], second: dict[Any, Any]) -> set[Any]:
    both = first.keys() & second.keys()
    return (first.keys() ^ second.keys()) | {
        key for key in both if digest_of(first[key]) != digest_of(second[key])
    }


def _dropped(merge: Merge) -> list[Any]:
    """What the twin holds now, and would no longer."""
    twin, body = merge.twin, merge.change.body
    if merge.verdict is Verdict.MERGE:
        now, new = _items(objects.contents(twin.get())), _items(body)
        return [now[key] for key in merge.keys & now.keys() if now[key] is not new.get(key)]
    staying = set(map(id, inside_of(body, twin.form)))
    gone = [item for item in inside_of(twin.get(), twin.form) if id(item) not in staying]
    if twin.form is Form.OPAQUE and kinds.is_model(body):  # An RNN lists its weights once more.
        own = set(map(id, body.parameters()))
        return [item for item in gone if type(item) is not list or set(map(id, item)) - own]
    return gone


def apply(copies: Copies, merge: Merge) -> bool:
    """False for an object that cannot be changed in place."""
    twin, body = merge.twin, merge.change.body
    twin.version, target = merge.change.version, twin.get()
    if merge.verdict is Verdict.KEEP or target is None:
        return True
    if merge.change.number in twin.behind:
        twin.behind = frozenset([twin.number, *twin.aliases]) - {merge.change.number}
    if merge.verdict is Verdict.AGREE:
        twin.worked = True
        return True
    if merge.verdict is Verdict.FREEZE:
        target.requires_grad_(body.requires_grad)
        twin.digest = copies.digest(body, Form.ARRAY)
        return True
    if merge.verdict is Verdict.MARK:
        vars(target.requires_grad_(body.requires_grad)).update(vars(body))
        return True
    if merge.verdict is Verdict.SET:
        twin.settings, twin.digest = objects.settings_of(body), copies.digest(body, twin.form)
        for place in filter(merge.keys.__contains__, twin.settings):
            objects.put_setting(target, place, twin.settings[place])
        return True
    if merge.verdict is Verdict.MERGE:
        outline = _outline(copies, twin, body)
        base, theirs, body = dict(twin.base or {}), by_key(outline, twin) or {}, _items(body)
        for key in [*(key for key in body if key in merge.keys), *(merge.keys - body.keys())]:
            objects.put(target, key, body.get(key, GONE))
            objects.put(base, key, theirs.get(key, GONE))
        copies.rebase(twin, base if merge.clash else outline)
        if twin.is_disguised:
            twin.digest = copies.digest(target, twin.form)
        return True
    with contextlib.suppress(Exception):  # Then it does not match, below.
        objects.overwrite(target, twin.form, body)
        if twin.form is not Form.OPAQUE:
            return True
    return twin.form is Form.OPAQUE and _are_alike(copies, target, body)


def _are_alike(copies: Copies, target: Any, body: Any) -> bool:
    """Outlines stop at a link back to the target, and fingerprints see through copied parts."""
    if id(body) in reach([target], NEAR):  # A singleton, or its constructor has tied a part to it.
        return body is target
    first, second = (copies.outline(value, Form.OPAQUE) for value in (target, body))
    if first == second != UNPICKLABLE:
        return True
    found = fingerprint(target, main_namespace())
    return found is not None and found == fingerprint(body, main_namespace())


def adapt_again(merge: Merge) -> None:
    """An edit to TrainingArguments brings the notebook's devices along, as their arrival did."""
    target = merge.twin.get()
    hook: Any = getattr(type(target), "__setstate__", None)
    if objects.is_ours(hook) and merge.verdict is not Verdict.KEEP:
        hook(target, dict(vars(target)))


def relink(copies: Copies, old: Twin, new: Any) -> list[Twin]:
    """Make the notebook's objects that held `old` hold `new`, and return them."""
    was = old.get()
    parents = [
        parent
        for parent in dict.fromkeys(copies.table.by_number.values())
        if old in parent.children and parent.form is not Form.ARRAY and parent.get() is not None
    ]
    for parent in parents:
        holder, unchanged = parent.get(), not copies.differs(parent)
        is_opaque = parent.form is Form.OPAQUE
        found = objects.attributes(holder) if is_opaque else objects.contents(holder)
        if type(found) is dict:
            for key in [key for key, item in found.items() if item is was]:
                objects.put(holder, key, new)
        else:
            objects.overwrite(holder, parent.form, [new if i is was else i for i in found])
        parent.is_changed |= not unchanged
    return parents


def follow_mode(value: Any, merges: list[Merge]) -> None:
    """The notebook's `model.eval()` is for the wrappers that the rank has put around it too."""
    if not kinds.is_model(value) or (core := unwrap(value)) is value:
        return
    if any(m.twin.get() is core and "training" in m.change.written for m in merges):
        for wrapper in itertools.takewhile(lambda part: part is not core, value.modules()):
            wrapper.training = core.training
