"""Imports the modules that its arguments name, and then runs `page.py` in each folder that its input names.

Each page gets a fork, so it starts with those imports done and leaves nothing behind for the next. That is safe
because nothing but imports runs here: TensorFlow starts its threads with its first op.
A page's output goes to `page.log` in its folder, and its exit status to the output of this process.
"""

import gc
import importlib
import os
import runpy
import sys


def run_page(folder):
    os.chdir(folder)
    with open(os.devnull) as nothing, open("page.log", "w") as log:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv[1:], sys.path[0] = [], folder
    runpy.run_path(os.path.join(folder, "page.py"), run_name="__main__")


def main():
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()  # or each fork's collector would copy all the memory that the imports took
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            run_page(line.removesuffix("\n"))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
