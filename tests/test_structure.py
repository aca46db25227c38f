"""The source keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import importlib.metadata
import re
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"notebook", "toolkit", "cli", "__main__"},
    {"pool"},
    {"names", "supervisor"},
    {"cluster"},
    {"host"},
    {"engine"},
    {"output"},
    {"wire"},
    {"spmd", "values", "devices"},
    {"errors"},
]
UPWARD = {("nbdist.pool.device_pool", "nbdist.notebook.widget")}  # For pool.widget().


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): ast.parse(path.read_text()) for path in (ROOT / "nbdist").rglob("*.py")}


def imports(node):
    """Also those inside functions, but not those for the type checker alone."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            whole = f"{node.module}.{alias.name}"
            yield whole if whole in MODULES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


EDGES = {
    (name, target)
    for name, tree in MODULES.items()
    for target in imports(tree)
    if target in MODULES and "nbdist" not in (name, target)
}


def depth(module):
    (found,) = (n for n, layer in enumerate(LAYERS) if module.split(".")[1] in layer)
    return found


def test_imports_point_down():
    assert {edge for edge in EDGES if depth(edge[1]) < depth(edge[0])} == UPWARD


def test_imports_make_no_circle():
    for parts in (2, None):  # Among packages, and among modules.
        graph = graphlib.TopologicalSorter()
        for edge in EDGES - UPWARD:
            source, target = (".".join(module.split(".")[:parts]) for module in edge)
            graph.add(source, *{target} - {source})
        graph.prepare()


def test_every_imported_package_is_declared():
    text = (ROOT / "pyproject.toml").read_text().partition("[tool.")[0]
    listed = re.findall(r'"([\w.-]+>=[^"]+)"', text.partition("\ndependencies")[2])
    declared = {canonicalize_name(Requirement(line).name) for line in listed}
    providers = {"zmq": ["pyzmq"], **importlib.metadata.packages_distributions()}  # For 3.10.
    imported = {target.split(".")[0] for tree in MODULES.values() for target in imports(tree)}
    undeclared = {
        package
        for package in imported - {"nbdist", *sys.stdlib_module_names}
        if not any(name.startswith(canonicalize_name(package)) for name in declared)
        if declared.isdisjoint(map(canonicalize_name, providers.get(package, ())))
    }
    assert not undeclared


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_names(tree):
    """The attributes and modules with a leading underscore that it takes from other objects."""
    attributes = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls")
    }
    by_string = {
        str(node.args[1].value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "around")
        if isinstance(node.args[1], ast.Constant)
    }
    modules = {part for target in imports(tree) for part in target.split(".")} - {"_thread"}
    return set(filter(is_private, attributes | by_string | modules))


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def test_the_architecture_page_lists_the_modules_that_use_private_apis():
    ours = {name for tree in MODULES.values() for name in defined_names(tree)}
    ours |= {"_replace", "_asdict", "_fields", "_exit", "_getframe", "_current_frames"}
    using = {name for name, tree in MODULES.items() if private_names(tree) - ours}
    section = (ROOT / "docs/architecture.md").read_text().partition("## Private APIs")[2]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", section.partition("\n## ")[0])
    listed = [name_of(ROOT / "nbdist" / path) for path in paths]
    pairs = {(name, part) for name in using for part in listed if f"{name}.".startswith(f"{part}.")}
    assert using == {name for name, _ in pairs} and set(listed) == {part for _, part in pairs}


def test_above_the_pool_only_a_cell_uses_its_parts():
    above = {name: tree for name, tree in MODULES.items() if name != "nbdist" and not depth(name)}
    using = {name for name in above if private_names(above[name]) & {"_dispatcher", "_cluster"}}
    assert using == {"nbdist.notebook.cell"}


def test_one_module_reads_the_frames_of_other_threads():
    reading = {name for name in MODULES if "_current_frames" in private_names(MODULES[name])}
    assert reading == {"nbdist.engine.frames"}
