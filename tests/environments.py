"""Clean Python environments, made without the network from the packages that are installed here."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def _closure(requirements, found):
    for requirement in requirements:
        distribution = metadata.distribution(requirement.name)
        for extra in ("", *requirement.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                _closure(_needs(distribution, extra), found)
    return found


def _needs(distribution, extra):
    requirements = map(Requirement, distribution.requires or ())
    return [need for need in requirements if not need.marker or need.marker.evaluate({"extra": extra})]


def clean_environment(folder, package, also=()):
    """Installs `package` beside nothing but datapipe's declared requirements and `also`. Gives the bin folder."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    needs = [
        *_needs(metadata.distribution("datapipe-tfrecord"), ""),
        *map(Requirement, ("setuptools", *also)),
    ]
    for distribution in _closure(needs, {}).values():
        for file in distribution.files:
            if file.parts[0] != ".." and not (link := site / file).is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.locate())
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-index", "--no-build-isolation", package], check=True)
    return folder / "bin"
