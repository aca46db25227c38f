"""The manual's Python examples run, page by page, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_LIBRARIES = {"existing-code"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.integration] * (page.stem in NEEDS_LIBRARIES))
        for page in filter(examples, PAGES)
    ],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_examples_run(page, new_kernel):
    kernel = new_kernel(CUDA_VISIBLE_DEVICES="")
    for example in examples(page):
        kernel.run(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links]
    assert [t for t in targets if not t[0].exists() or (t[1] and t[1] not in anchors(t[0]))] == []
