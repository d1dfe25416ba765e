import shutil
import subprocess
import sys

import pytest

from tests.environments import clean_environment
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job_without_tensorflow(tmp_path, origin, reads):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    source = tmp_path / "source"
    shutil.copytree(ROOT / "datapipe", source / "datapipe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", source)
        (package,) = tmp_path.glob("datapipe_tfrecord-*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy"],
        ):
            run("git", "-C", source, *words).check_returncode()
        package = f"git+file://{source}"
    programs = clean_environment(tmp_path / "environment", package)
    assert list(tmp_path.glob("environment/lib/*/site-packages/datapipe/py.typed"))
    assert "5,000 records" in run(programs / "datapipe", "demo").stdout
    converted = run(programs / "datapipe-gen", reads[0].with_name("reads.h5"), "-o", "out", "--workers", "2")
    assert "600 written" in converted.stdout, converted.stderr
    assert "pip install '.[tf]'" in run(programs / "python", "-c", "import datapipe; datapipe.load").stderr
    assert "pip install '.[aws]'" in run(programs / "datapipe", "verify", "s3://bucket/dataset").stderr
