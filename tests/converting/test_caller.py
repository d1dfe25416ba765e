"""A conversion is a guest in its caller's program."""

import subprocess
import sys

import pytest

from tests.converting.jobs import values_in
from tests.support import write_h5

PROGRAM = """
import logging, sys, threading, warnings
import datapipe

source, out = sys.argv[1:]
convert = datapipe.convert
root = logging.getLogger()
state = lambda: (root.handlers[:], root.level, root.manager.disable, warnings.filters[:], warnings.showwarning)
before = state()

def records():
    logging.getLogger("mine").warning("my own log")
    warnings.warn("my own warning")
    yield {"y": 1}

threads = [threading.Thread(target=lambda n=n: convert(source, f"{out}/{n}", ["y=y"], quiet=True)) for n in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
datapipe.write(records(), f"{out}/written", quiet=True)
assert state() == before, (before, state())
assert None not in sys.modules.values()
convert(source, f"{out}/pool", ["y=y"], workers=2, quiet=True)
"""


@pytest.mark.slow
def test_threads_and_scripts_without_a_main_guard_keep_their_logging_and_warnings(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", write_h5(tmp_path / "a.h5", {"y": [1, 2]}), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    log, warning, _source_line = done.stderr.splitlines()
    assert (log, "my own warning" in warning) == ("my own log", True)
    for name in ("0", "1", "2", "3", "pool"):
        assert values_in(tmp_path / name) == [1, 2]
