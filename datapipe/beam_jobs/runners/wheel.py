"""A wheel of the running datapipe, for remote workers.

It is made from the imported files, so it is the same code however that was installed, and needs neither a
source tree nor a build tool nor the network.
"""

import base64
import hashlib
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import datapipe
from datapipe._version import VERSION
from datapipe.errors import UsageError

_NAME = "datapipe_tfrecord"
_WORKERS_EXTRAS = ("bigwig", "gcp", "aws")


def _pinned(requirements: list[str]) -> Iterator[str]:
    """The requirements of a plain install and of the workers' extras, at the versions that are installed here."""
    for text in requirements:
        requirement = Requirement(text)
        marker = requirement.marker
        is_plain = not marker or marker.evaluate({"extra": ""})
        if marker and not is_plain and not any(marker.evaluate({"extra": name}) for name in _WORKERS_EXTRAS):
            continue
        try:
            # A local build such as 1.0+mkl is on no index.
            yield f"{requirement.name}=={Version(metadata.version(requirement.name)).public}"
        except metadata.PackageNotFoundError:
            if is_plain:
                yield text


def build_wheel(folder: str) -> str:
    """Writes the wheel into a folder, and gives its path."""
    try:
        requirements = metadata.requires(_NAME) or []
    except metadata.PackageNotFoundError:
        raise UsageError(
            "datapipe must be installed to be sent to workers. In its checkout: pip install ."
        ) from None
    package = Path(datapipe.__file__).parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*.py"))
    }
    info = f"{_NAME}-{VERSION}.dist-info"
    heading = ["Metadata-Version: 2.1", "Name: datapipe-tfrecord", f"Version: {VERSION}"]
    needs = [f"Requires-Dist: {requirement}" for requirement in dict.fromkeys(_pinned(requirements))]
    files[f"{info}/METADATA"] = "\n".join([*heading, *needs, ""]).encode()
    files[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: datapipe\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}"
        for name, data in files.items()
    ]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    path = Path(folder, f"{_NAME}-{VERSION}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return str(path)
