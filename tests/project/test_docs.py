"""Runs the examples of each page in order, in an empty folder with links to the public test files.

A block after `<!-- not run: reason -->` is left out, and one after `<!-- needs: module -->` if that is missing.
"""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|needs): (.*?) -->\n+)?```(bash|python)\n((?s:.*?))```")


def steps_of(page):
    return [
        code if language == "python" else f"subprocess.run(['bash', '-ec', {code!r}], check=True)"
        for mark, what, language, code in BLOCK.findall(page.read_text())
        if not mark or (mark == "needs" and importlib.util.find_spec(what))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(steps_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, shared):
    for file in shared("README.md").parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "page.py").write_text("\n".join(["import subprocess", *steps_of(page)]))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = [sys.executable, "page.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
