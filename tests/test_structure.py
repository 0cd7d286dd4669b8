"""Rules of the package's layout that the linters cannot state."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import distops

PACKAGE = Path(distops.__file__).parent
COMM = PACKAGE / "comm"


def nodes(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def is_selfs(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def test_nothing_outside_comm_uses_the_communicators_private_names():
    names = {*dir(distops.Communicator)}
    names |= {it.attr for it in nodes(COMM / "communicator.py", ast.Attribute) if is_selfs(it)}
    private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    assert {"_transport", "_gpus", "_drop"} <= private  # the core's, a field and a method
    uses = []
    for path in sorted({*PACKAGE.rglob("*.py")} - {*COMM.rglob("*.py")}):
        attributes = nodes(path, ast.Attribute)
        # A file may have a class of its own with such a name, but not then use it on a `comm`.
        own = {it.attr for it in attributes if is_selfs(it)}
        own |= {it.name for it in nodes(path, ast.FunctionDef)}
        uses += [
            f"{path}:{it.lineno}: {ast.unparse(it)}"
            for it in attributes
            if it.attr in private and (it.attr not in own or "comm" in ast.unparse(it.value))
        ]
    assert not uses


def test_comm_has_no_import_circle_even_inside_functions_or_for_types():
    graph = {}
    for path in COMM.glob("*.py"):
        imported = graph[f"distops.comm.{path.stem}"] = set()
        for node in nodes(path, ast.Import, ast.ImportFrom):
            names = [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path}:{node.lineno} is a relative import"
                names = [node.module, *(f"{node.module}.{name}" for name in names)]
            imported.update(names)
    assert "distops.comm.objects" in graph["distops.comm.communicator"]
    TopologicalSorter(graph).prepare()  # its CycleError names the circle
