"""HTML for reports. It sets no colours, so it suits every theme. All text stays text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape


def _with_code(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))


# The class keeps MathJax from reading dollar signs.
def paragraph(text: str) -> str:
    return f'<p class="tex2jax_ignore" style="margin:4px 0;max-width:760px">{_with_code(text)}</p>'


def footnote(text: str) -> str:
    return f'<p class="tex2jax_ignore" style="margin:0;opacity:.7">{escape(text)}</p>'


def table(rows: Sequence[Sequence[str]], *, left: Sequence[int] = ()) -> str:
    """The first row is the heading. Columns are set right, except those in `left`."""

    def line(tag: str, row: Sequence[str]) -> str:
        cells = ""
        for column, text in enumerate(row):
            align = "left;white-space:pre" if column in left else "right;white-space:nowrap"
            style = f"padding:2px 10px;text-align:{align}"
            cells += f'<{tag} style="{style}">{_with_code(text)}</{tag}>'
        return f"<tr>{cells}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return (
        '<table class="tex2jax_ignore" style="margin:8px 0;table-layout:auto">'
        f"<thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"
    )
