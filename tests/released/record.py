"""Lists a release's names and flags. With that release installed: `python -m tests.released.record FILE.json`."""

import json
import sys
import tempfile
from pathlib import Path

from tests.released import surface

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        names = surface.python_names(Path(temporary))
    listed = {
        "names": {name: None if words is None else " | ".join(words) for name, words in names.items()},
        "flags": {command: " ".join(flags) for command, flags in surface.flags().items()},
    }
    Path(sys.argv[1]).write_text(json.dumps(listed, indent=1) + "\n")
