"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
from collections import defaultdict

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "datapipe"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

LIBRARIES = {"h5py", "apache_beam", "tensorflow", "keras", "torch", "jax"}
CORE = {"_core", "errors", "dna", "planning"}
STORED = CORE | {"storage", "format", "dataset", "batching"}
READING = STORED | {"reading", "transforms", "tpu_padding", "tpu"} | LIBRARIES - {"apache_beam"}
ALLOWED = {
    **dict.fromkeys(CORE, CORE | {"tensorflow"}),
    **dict.fromkeys(("storage", "format", "dataset", "batching"), STORED),
    "sources": STORED | {"sources", "h5py"},
    "beam_jobs": STORED | {"sources", "beam_jobs", "apache_beam"},
    "beam_jobs/stages": STORED | {"sources", "beam_jobs"},
    **dict.fromkeys(("reading", "transforms", "tpu_padding", "tpu"), READING),
    "genomics": READING | {"genomics"},
    "training": READING | {"training"},
}


def imports_of(tree):
    """Dotted names as tuples, those given to `require` included."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((*node.module.split("."), alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "require":
            yield tuple(ast.unparse(node.args[0]).strip("'").split("."))


def module_of(path):
    return path.with_suffix("").parts


@pytest.mark.parametrize("part", sorted(ALLOWED))
def test_each_part_imports_only_what_it_may(part):
    files = [path for path in TREES if path.with_suffix("").is_relative_to(part)]
    assert files
    for path in files:
        names = {
            name[1] if name[0] == "datapipe" and name[1:] else name[0] for name in imports_of(TREES[path])
        }
        assert names & {*ALLOWED, *LIBRARIES, "cli"} <= ALLOWED[part], path


def test_no_two_files_or_folders_import_each_other():
    """Among the entries of any folder, directly or through others. A folder's `__init__` may gather its files."""
    graph = defaultdict(set)
    for path, tree in TREES.items():
        module = module_of(path)
        for name in imports_of(tree):
            if name[0] != "datapipe":
                continue
            for depth, (importer, imported) in enumerate(zip(module, name[1:]), 1):
                if importer != imported:
                    graph[module[:depth]].add(name[1 : depth + 1])
                    break
    assert graph
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that names any loop


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_replace", "_asdict", "_exit")


def _is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def test_private_names_stay_in_their_folder():
    defined = defaultdict(set)
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[path.parent].add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[path.parent].add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_self(node.value):
                defined[path.parent].add(node.attr)
    reaching = []
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.Attribute) and not _is_self(node.value):
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom):
                names = [alias.name for alias in node.names]
            foreign = [name for name in names if _is_private(name) and name not in defined[path.parent]]
            reaching += [f"{path}:{node.lineno} {name}" for name in foreign]
    assert not reaching, "\n".join(reaching)
