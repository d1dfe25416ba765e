"""Runs the examples of each page in order, in one process, in a folder with the files of `tests/stand_ins.py`.

A block after `<!-- not run: reason -->` is left out, and one after `<!-- needs: module -->` if that is missing.
Commands after `<!-- own process: reason -->` are run by bash, as are any that are not plain datapipe commands.
"""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests.stand_ins import write_stand_ins
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|needs|own process): (.*?) -->\n+)?```(bash|python)\n((?s:.*?))```")


def steps_of(page):
    steps = []
    for mark, what, language, code in BLOCK.findall(page.read_text()):
        if mark == "not run" or (mark == "needs" and not importlib.util.find_spec(what)):
            continue
        if language == "python":
            steps.append(code)
        elif mark == "own process":
            steps.append(f"_shell.run_in_bash({code!r})")
        else:
            steps.append(f"_shell.run_commands({code!r})")
    return steps


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(folder)
    return list(folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(steps_of, PAGES)), ids=name_of)
def test_the_examples_run(page, tmp_path, stand_ins):
    if page != README:  # which must run as pasted, with no file at hand
        for file in stand_ins:
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "page.py").write_text(
        "\n".join(["from tests.project import shell as _shell", *steps_of(page)])
    )
    programs = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": programs, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
