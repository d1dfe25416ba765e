"""Runs a page's shell examples. Importing TensorFlow takes seconds, so plain commands share one process."""

import re
import shlex
import subprocess

from datapipe.cli import main, main_gen

COMMANDS = {"datapipe": main, "datapipe-gen": main_gen}


def run_in_bash(script):
    subprocess.run(["bash", "-ec", script], check=True)


def run_commands(script):
    unquoted = re.sub(r"'[^']*'|#.*", "", script)
    if re.search(r"[|<>$;&*`]", unquoted):
        run_in_bash(script)
        return
    lines = [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]
    commands = [words for words in lines if words]
    if any(words[0] not in COMMANDS for words in commands):
        run_in_bash(script)
        return
    for program, *arguments in commands:
        assert COMMANDS[program](arguments) == 0, shlex.join([program, *arguments])
