"""Runs the examples of each page in order, in one process, in a folder with the files of `tests/stand_ins.py`.

A block after `<!-- not run: reason -->` is left out, and one after `<!-- needs: module -->` if that is missing.
Commands after `<!-- own process: reason -->` are run by bash, as are any that are not plain datapipe commands.
"""

import importlib.util
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.stand_ins import write_stand_ins
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|needs|own process): (.*?) -->\n+)?```(bash|python)\n((?s:.*?))```")
# A page that is missed here only takes longer.
USES_TENSORFLOW = re.compile(
    r"tensorflow|keras|datapipe( train|\.(load|stream|distribute|training))|import training"
)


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


@pytest.fixture(scope="module")
def run_page():
    """Runs a folder's `page.py` in a fork of a process that has imported some modules, and gives its exit status."""
    programs = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": programs, "PYTHONPATH": str(ROOT)}
    servers = {}

    def stop(modules):
        with servers.pop(modules) as server:
            os.killpg(server.pid, signal.SIGKILL)

    def run(folder, modules):
        if modules not in servers:
            servers[modules] = subprocess.Popen(
                [sys.executable, "-m", "tests.project.page_server", *modules],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        try:
            print(folder, file=servers[modules].stdin, flush=True)
            return int(servers[modules].stdout.readline())
        except BaseException:  # such as a timeout, after which the server would answer for the wrong page
            stop(modules)
            raise

    yield run
    for modules in list(servers):
        stop(modules)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(steps_of, PAGES)), ids=name_of)
def test_the_examples_run(page, tmp_path, stand_ins, run_page):
    if page != README:  # which must run as pasted, with no file at hand
        for file in stand_ins:
            (tmp_path / file.name).symlink_to(file)
    program = "\n".join(["from tests.project import shell as _shell", *steps_of(page)])
    (tmp_path / "page.py").write_text(program)
    modules = ("apache_beam", "tensorflow", "keras") if USES_TENSORFLOW.search(program) else ("apache_beam",)
    assert run_page(tmp_path, modules) == 0, (tmp_path / "page.log").read_text()[-3000:]


def test_a_page_that_fails_is_told_and_leaves_nothing_for_the_next(tmp_path, run_page):
    (tmp_path / "page.py").write_text("import json\nassert not hasattr(json, 'mark')\njson.mark = 1\n1 / 0")
    for _ in range(2):
        assert run_page(tmp_path, ("json",)) == 1
        assert "ZeroDivisionError" in (tmp_path / "page.log").read_text()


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
