"""The import rules of docs/architecture.md."""

import ast
import importlib
import subprocess
import sys

import pytest

from tests.support import ROOT

HEAVY = {"h5py", "apache_beam", "tensorflow", "keras"}
CORE = {"_core", "errors", "dna", "batching", "planning"}
STORED = CORE | {"storage", "format", "dataset"}
READING = STORED | {"reading", "transforms", "tpu_padding", "tensorflow"}
ALLOWED = {
    **dict.fromkeys(CORE, CORE),
    **dict.fromkeys(("storage", "format", "dataset"), STORED),
    "sources": STORED | {"sources", "h5py"},
    "beam_jobs": STORED | {"sources", "beam_jobs", "apache_beam"},
    **dict.fromkeys(("reading", "transforms", "tpu_padding"), READING),
    "training": READING | {"training", "keras"},
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                first, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield rest[0] if first == "datapipe" and rest else first


@pytest.mark.parametrize("part", sorted(ALLOWED))
def test_each_part_imports_only_what_it_may(part):
    files = [*ROOT.glob(f"datapipe/{part}.py"), *ROOT.glob(f"datapipe/{part}/**/*.py")]
    assert files
    for path in files:
        assert set(imported_by(path)) & {*ALLOWED, *HEAVY, "cli"} <= ALLOWED[part], path


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("import datapipe", {*HEAVY, "numpy"}),
        (
            "for name in cli._COMMANDS:\n with contextlib.suppress(SystemExit): cli.main([name, '--help'])",
            HEAVY,
        ),
        ("cli.main(['inspect', path + '/../reads.h5'])", HEAVY - {"h5py"}),
        ("list(datapipe.numpy_batches(path, batching=8, transforms=[datapipe.transforms.Shift(1)]))", HEAVY),
        pytest.param("datapipe.convert(path + '/../reads.h5', out)", {"tensorflow"}, marks=pytest.mark.slow),
        pytest.param("next(iter(datapipe.load(path, batching=8)))", {"apache_beam"}, marks=pytest.mark.slow),
    ],
)
def test_what_is_not_needed_is_not_imported(reads, tmp_path, program, absent):
    start = "import contextlib, sys, datapipe\nfrom datapipe import cli\npath, out = sys.argv[1:]"
    command = [sys.executable, "-c", f"{start}\n{program}\nprint(*sys.modules)", reads[0], tmp_path]
    modules = subprocess.check_output(command, text=True).splitlines()[-1].split()
    assert "datapipe" in modules
    assert not absent & set(modules)


@pytest.mark.parametrize("name", ["", ".batching", ".beam_jobs", ".dna", ".tpu_padding", ".transforms"])
def test_every_public_name_exists_and_is_documented(tf, name):
    module = importlib.import_module(f"datapipe{name}")
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for public in set(module.__all__) - {"__version__"}:
        assert getattr(module, public).__doc__
        assert public in manual
