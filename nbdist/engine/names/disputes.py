"""What the rank keeps against the notebook. Every call that can reach such a thing is told."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from nbdist.engine.names.copies import Copies, Twin
from nbdist.engine.names.holding import used_by
from nbdist.engine.training.state import unwrap
from nbdist.values import kinds
from nbdist.wire import fetching, scopes
from nbdist.wire.codec import Namespace
from nbdist.wire.objects import Form
from nbdist.wire.offers import Path, Watch
from nbdist.wire.twins import reach

_SEARCH = 200_000
_KEPT = "kept the ranks' own `{name}`, not the notebook's newer one: "
_WAYS_OUT = " Use --push {name} to replace it, or %nbdist fetch {name} to replace the notebook's"
_LOAD = "their weights are trained. Start a %%prun cell with `{core}.load_state_dict(...)`."
THE_JOBS = (
    "`{name}` is the job's, which assigned it, and not the notebook's newer one. "
    "--push {name} gives that to this cell and to the job"
)


class Why(enum.Enum):
    ASSIGNED = _KEPT + "the ranks assigned it." + _WAYS_OUT
    CHANGED = _KEPT + "the ranks changed it." + _WAYS_OUT
    FROM_OUT = _KEPT + "the ranks assigned it, and the notebook's came from --out." + _WAYS_OUT
    FROM_OTHERS = (
        "the notebook's edit to `{name}` reached only the ranks that it was fetched from. "
        "--push {name} gives it to all, and %nbdist fetch {name} brings each rank's own here"
    )
    SHARES = _KEPT + "it shares parameters with a model that they keep." + _WAYS_OUT
    BOTH = _KEPT + "the notebook edited what the ranks have worked on." + _WAYS_OUT
    WEIGHTS = _KEPT + _LOAD + _WAYS_OUT
    REPLACED = _KEPT + "the notebook changed an object that the ranks have replaced." + _WAYS_OUT
    TAKEN = (
        "`{name}` is the notebook's, which was changed in place after the ranks assigned their "
        "own. Assign it again on either side, or accept it with --push {name}"
    )
    DOUBT = (
        "kept the ranks' own `{name}`, though the notebook may have assigned it again since, to "
        "the value that it had." + _WAYS_OUT
    )
    MAYBE = (
        "kept the ranks' own `{name}`, though the notebook's code may have reset it since. If it "
        "did, use --push {name}, and if not, %nbdist fetch {name}"
    )
    STRAY = (
        "`{holder}` holds the notebook's `{name}`, which was changed after the ranks assigned "
        "their own. Make `{holder}` again, or accept it with --push {name}"
    )
    OLD_COPY = (
        "`{holder}` holds an older copy of `{name}`, which has not followed the notebook's "
        "changes. Make `{holder}` again on the ranks"
    )


_REFUSALS = (Why.ASSIGNED, Why.CHANGED, Why.SHARES, Why.BOTH, Why.WEIGHTS, Why.REPLACED)


class Disputes:
    def __init__(self, namespace: Namespace, copies: Copies) -> None:
        self.names: dict[str, Why] = {}
        self.twins: dict[Twin, Why] = {}
        self.strays: dict[Twin, str] = {}  # Changed by a name that the rank had assigned.
        self.told: frozenset[str] = frozenset()  # The names that the running call reads.
        self._outdated: dict[str, list[Any]] = {}  # The parts of those that it may assign.
        self._namespace = namespace
        self._copies = copies

    def __bool__(self) -> bool:
        if not (self.twins or self.strays):
            return bool(self.names)
        self.twins = {twin: why for twin, why in self.twins.items() if twin.get() is not None}
        self.strays = {twin: name for twin, name in self.strays.items() if twin.get() is not None}
        return bool(self.names or self.twins or self.strays)

    def refuses(self, name: str, parts: Mapping[Path, Any]) -> bool:
        """Whether this value lacks an edit or an assignment that the notebook surely made."""
        twins = map(self._copies.table.by_id.get, map(id, parts.values()))
        whys = {self.names.get(name), *(self.twins.get(twin) for twin in twins if twin)}
        return not whys.isdisjoint(_REFUSALS)

    def assigned(self, name: str) -> None:
        """The rank's new value settles a dispute, unless it may be made of the old one."""
        if name not in self.told or ":" in name:  # Code that assigns these counts as reading them.
            self.names.pop(name, None)
        self._fall_behind(self._outdated.get(name, ()), name)

    def loaded(self, names: Iterable[str]) -> None:
        """Loading a model's weights settles the disputes on them, as assigning does on a name."""
        for twin in self._weights_of(names):
            del self.twins[twin]

    def _weights_of(self, names: Iterable[str]) -> set[Twin]:
        models: list[Any] = list(filter(kinds.is_model, map(self._namespace.get, names)))
        settled = {id(b): {Why.BOTH, Why.MAYBE} for model in models for b in model.buffers()}
        settled |= {id(weight): {Why.WEIGHTS} for model in models for weight in model.parameters()}
        return {twin for twin, why in self.twins.items() if why in settled.get(twin.id, ())}

    def call_ended(self) -> None:
        self.told, self._outdated = frozenset(), {}

    def outdate(self, replaced: set[str], staying: set[int]) -> None:
        """Other values may hold parts of these, which the rank made and the notebook's displace."""
        for name in replaced:
            self._fall_behind((p for p in self.own_parts(name) if id(p) not in staying), name)

    def _fall_behind(self, parts: Iterable[Any], name: str) -> None:
        self.twins.update({self._copies.add_own(part, name): Why.OLD_COPY for part in parts})

    def own_parts(self, name: str) -> list[Any]:
        """The objects in its value that the rank made. A library's may be shared by all."""
        form, twins = self._copies.outliner.form, self._copies.table.by_id
        return [
            part
            for path, part in fetching.parts(scopes.look_up(name, self._namespace), form).items()
            if id(part) not in twins and "__class__" not in path
            if not path or form(part) is not Form.OPAQUE
        ]

    def notes(self, watch: Watch) -> list[str]:
        if not (self or watch.outdated):
            return []
        missed = {n for n, why in self.names.items() if why is Why.REPLACED} | watch.outdated
        outdated = {name: set(map(id, self.own_parts(name))) for name in missed}
        self._outdated = {name: self.own_parts(name) for name in watch.assigns}
        loading = self._weights_of(watch.loads)
        found: dict[str, str] = {}  # One line for each name.
        todo = sorted(watch.reads - {"get_ipython"})  # For a magic. The shell holds everything.
        words: set[str] = set()
        for name in todo:
            if name in self.names:
                found[name] = _say(self.names[name], name, name)
            inside = reach([scopes.look_up(name, self._namespace)], _SEARCH)
            for source, why in self.names.items():
                if id(self._namespace.get(source)) in inside:
                    found.setdefault(source, _say(why, source, name))
            for source, parts in outdated.items():
                if not parts.isdisjoint(inside):
                    found.setdefault(source, _say(Why.REPLACED, source, name))
            held = set(self._copies.among(inside)) if self.twins or self.strays else ()
            for twin, why in self.twins.items():
                if (twin in held or (inside.skipped and twin.name == name)) and twin not in loading:
                    core = _core(twin.name, self._namespace.get(twin.name))
                    found.setdefault(twin.name, _say(why, twin.name, name, core))
            for twin, source in self.strays.items():
                if twin in held and source != name:
                    found.setdefault(source, _say(Why.STRAY, source, name))
            used = used_by(inside.values(), self._namespace)
            words |= used.words
            more = set(used.reads)
            if scopes.reads_any_name(todo, words):
                more |= {*self.names, *(twin.name for twin in self.twins)}
            more |= {word[1:] for word in words if word[0] == "@"}
            todo += sorted(more.difference(todo, ["get_ipython"]))
        self.told = frozenset(todo)
        return list(found.values())


def _core(name: str, value: Any) -> str:
    """The expression for a model without its wrappers, whose keys have no prefix."""
    if not kinds.is_model(value):
        return "model"
    paths = (path for path, part in value.named_modules(prefix=name) if part is unwrap(value))
    return next(paths, name)


def _say(why: Why, name: str, holder: str, core: str = "") -> str:
    if why is Why.OLD_COPY and holder == name and ":" not in name:
        why = Why.REPLACED
    if ":" in name and why is not Why.OLD_COPY:  # A module's variable has no name to push.
        shown = scopes.shown(name)
        return f"kept the ranks' own `{shown}`: both sides changed it. Assign it in a %%prun cell"
    text = why.value.format(name=scopes.shown(name), holder=scopes.shown(holder), core=core)
    return (
        text
        if holder == name or why in (Why.OLD_COPY, Why.STRAY)
        else f"{text} (`{holder}` holds it)"
    )


def left_behind(
    replaced: set[str], namespace: Namespace, new: Namespace, remade: frozenset[str]
) -> list[str]:
    """Notes on the optimizers and wrappers of models that are about to be replaced."""
    return [
        f"`{name}` on the ranks still holds the parameters of the old `{model}`; make it again"
        for model in replaced
        if kinds.is_model(old := namespace.get(model)) and old is not new[model]
        for name, value in namespace.items()
        if name not in replaced
        and name not in remade
        and value is not old
        and _is_built_on(value, old)
    ]


def _is_built_on(value: Any, model: Any) -> bool:
    if kinds.is_optimizer(value):
        own = set(map(id, model.parameters()))
        return any(id(p) in own for group in value.param_groups for p in group["params"])
    return kinds.is_model(value) and any(part is model for part in value.modules())


def cannot_share(first: str, second: str, others: Iterable[str] = ()) -> str:
    names = ",".join(sorted({first, second, *others}))
    return (
        f"`{second}` shares objects with `{first}` in the notebook, but the ranks have changed or "
        f"replaced their `{first}`. Make `{second}` on the ranks, or replace all with "
        f"--push {names}. That gives them the notebook's state, an optimizer's too"
    )
