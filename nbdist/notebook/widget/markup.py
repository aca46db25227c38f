"""The widget's HTML. Only `tag` makes elements, and it escapes whatever `tag` did not make."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from html import escape

from nbdist.notebook.widget import wording
from nbdist.notebook.widget.monitor import HISTORY_SECONDS, RankView, Trace
from nbdist.values.durations import in_words

_STACK_FRAMES = 12
_VARIABLES = 6
# A shape for each state, so that none is told by its colour alone.
_ICONS = {
    "starting": "M6 1.5A4.5 4.5 0 1 1 1.5 6",
    "running": "M3 1.8L10 6L3 10.2Z M4.5 4.5V7.5L7 6Z",
    "waiting": "M3.5 2V10M8.5 2V10",
    "paused": "M1.5 2V10M4.5 2V10M7.5 3L11 6L7.5 9Z",
    "failed": "M6 1.5V7M6 10.3V10.4",
    "dead": "M2 2L10 10M10 2L2 10",
    "stopped": "M2 2H10V10H2Z",
    "detached": "M0 5H4V7H0ZM8 5H12V7H8Z",
}
_RING = "M6 1.5A4.5 4.5 0 1 1 5.99 1.5"


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, classes: str, *children: str, **attributes: str) -> Html:
    if classes:
        attributes["class"] = " ".join(f"nb-{word}" for word in classes.split())
    written = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{written}>{inside}</{name}>")


def table(rows: Sequence[Sequence[str]]) -> Html:
    heading, *body = rows
    return tag(
        "table",
        "",
        tag("thead", "", tag("tr", "", *(tag("th", "", cell) for cell in heading))),
        tag("tbody", "", *(tag("tr", "", *(tag("td", "", c) for c in row)) for row in body)),
    )


def title(name: str, remark: str) -> Html:
    return tag("div", "title", tag("b", "", name), " ", tag("span", "muted", remark))


def host_heading(host: str, has_gpus: bool) -> Html:
    names = tag("span", "doing", "State"), tag("span", "", "GPU" if has_gpus else "CPU")
    return tag("div", "grid heads", tag("b", "", host), *names, tag("span", "", "Memory"))


def row(view: RankView) -> Html:
    full = wording.percent_if_nearly_full(view)
    use = wording.measure(view.reading.utilization, "%")
    memory = tag(
        "span", "", wording.memory(view), tag("span", "tag full", f"{full}% full") if full else ""
    )
    return tag(
        "div",
        f"grid row {'straggler' if view.straggler else view.state}",
        tag("div", "number", str(view.rank)),
        tag(
            "div",
            "stack device",
            tag("span", "", wording.device_name(view.device)),
            tag("small", "fine", wording.heat(view)),
        ),
        _doing(view),
        tag("div", "gauge use", sparkline(view.use, 100), tag("span", "", use)),
        tag(
            "div",
            "gauge memory full" if full else "gauge memory",
            sparkline(view.memory, _memory_scale(view)),
            tag("div", "stack", memory, tag("small", "fine", wording.allocation(view))),
        ),
    )


def details(view: RankView) -> Html:
    """What an open row shows. Closed rows have it too, as a busy kernel hears of no click."""
    frames = view.stack[-_STACK_FRAMES:]
    stack = [tag("pre", "", tag("span", "muted", wording.place(f)), "\n  ", f.text) for f in frames]
    output = wording.last_lines(view.last_output)
    variables = [
        [x.label.replace("`", ""), x.kind, x.contents, x.device, wording.size(x.size)]
        for x in (view.holders or ())[:_VARIABLES]
    ]
    listed = table([["name", "type", "holds", "device", "size"], *variables])
    unlisted = "No answer yet." if view.holders is None else "No tensors, arrays or models."
    facts = [view.device.name, wording.heat(view)]
    if view.device.is_gpu:
        own = f"pid {view.pid} holds {wording.size(view.reading.process_memory)}"
        facts += [own, wording.allocation(view)]
    return tag(
        "div",
        "inside",
        _section("Stack", *stack or [tag("small", "", "No code is running.")]),
        _section("Last output", tag("pre", "", output) if output else tag("small", "", "None.")),
        _section(
            "Largest variables", listed if variables else tag("small", "", unlisted), wide=True
        ),
        tag("small", "wide", " · ".join(facts)),
    )


def sparkline(trace: Trace, scale: float) -> Html:
    """The last minute, from zero up to `scale` or the peak. A missing reading leaves a gap."""
    top = max(scale, *(value or 0 for _, value in trace), 1)
    curve = area = ""
    for known, run in itertools.groupby(trace, lambda sample: sample[1] is not None):
        if known:
            points = [(HISTORY_SECONDS - age, 96 - 90 * (value or 0) / top) for age, value in run]
            line = "L".join(f"{x:.1f} {y:.0f}" for x, y in points)
            curve += f"M{line}"
            area += f"M{points[0][0]:.1f} 100L{line}V100Z"
    paths = tag("path", "area", d=area), tag("path", "curve", d=curve)
    return tag(
        "svg", "spark", *paths, viewBox=f"0 0 {HISTORY_SECONDS} 100", preserveAspectRatio="none"
    )


def _memory_scale(view: RankView) -> float:
    # Against the whole host's memory, one process would be a flat line.
    if view.device.is_gpu and view.reading.memory_total:
        return view.reading.memory_total
    return 1.5 * max((value or 0 for _, value in view.memory), default=0)


def _doing(view: RankView) -> Html:
    icon = tag("svg", "", tag("path", "", d=_ICONS.get(view.state, _RING)), viewBox="0 0 12 12")
    marks = [_mark(name) for name in ("straggler", "replaced") if getattr(view, name)]
    parts = [tag("span", "", tag("span", f"state {view.state}", icon, wording.state(view)), *marks)]
    if view.line:
        since = f"line {view.line.line} for {in_words(view.line_seconds)} "
        parts.append(tag("small", "line", since, tag("code", "", view.line.text)))
    elif view.silent:
        parts.append(tag("small", "line", f"no answer for {in_words(view.line_seconds)}"))
    return tag("div", "stack doing", *parts)


def _mark(name: str) -> Html:
    return tag("span", f"tag {name}", name)


def _section(heading: str, *children: str, wide: bool = False) -> Html:
    return tag("div", "wide" if wide else "", tag("div", "heading", heading), *children)
