import pytest
from IPython.core.inputtransformer2 import TransformerManager

from nbdist.names.reads import analyse


def usage(cell):
    return analyse(TransformerManager().transform_cell(cell))


@pytest.mark.parametrize(
    ("cell", "reads"),
    [
        ("a = 1; a + b", "b"),
        ("a = a + 1", "a"),
        ("a += b", "ab"),
        ("a.x = b", "ab"),
        ("[a * i for i in b]", "ab"),
        ("f'{a:{b}}'", "ab"),
        ("def f(x=a):\n    return x + b", "ab"),
        ("class C(a):\n    def m(self): return b", "ab"),
        ("import a.b as c\nc", ""),
        ("for i in a:\n    i", "a"),
        ("if a:\n    b = 1\nelse:\n    b = 2\nb", "a"),
        ("with a as b:\n    b", "a"),
        ("(b := a) + b", "a"),
        ("match a:\n    case [b, *c]: b + c", "a"),
        ("await a", "a"),
        ("!ls c {a} $b", "ab"),
        ("%time a(b)", "ab"),
    ],
)
def test_names_read_before_they_are_assigned(cell, reads):
    assert usage(cell).reads - {"get_ipython", "__name__"} == set(reads)


@pytest.mark.parametrize(
    "cell",
    [
        "if c:\n    a = 1\na",
        "for _ in c:\n    a = 1\na",
        "try:\n    a = c\nexcept c:\n    pass\na",
        "def f(): return a\na = 1",
        "%timeit -n 1 c(a)",
    ],
)
def test_names_that_may_or_may_not_be_needed(cell):
    assert "a" in usage(cell).may_read - usage(cell).reads


def test_only_unconditional_assignments_are_sure():
    found = usage("a = 1\nif c:\n    b = 1\ndef f():\n    global g\n    g = 1")
    assert (found.sure_writes, found.writes) == ({"a", "f"}, {"a", "b", "f", "g"})
