import shutil
import subprocess
import sys

import pytest

from tests.environments import clean_environment
from tests.support import ROOT


@pytest.mark.slow
def test_an_installed_copy_does_the_main_job_without_any_framework(tmp_path, reads):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    def python(program):
        return run(programs / "python", "-c", f"import datapipe; {program}")

    source = tmp_path / "source"
    shutil.copytree(ROOT / "datapipe", source / "datapipe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", source)
    (wheel,) = tmp_path.glob("datapipe_tfrecord-*.whl")
    programs = clean_environment(tmp_path / "environment", wheel)

    assert list(tmp_path.glob("environment/lib/*/site-packages/datapipe/py.typed"))
    demo = run(programs / "datapipe", "demo")
    assert ("5,000 records" in demo.stdout, "bigquery" in demo.stderr.lower()) == (True, False)
    converted = run(programs / "datapipe-gen", reads[0].with_name("reads.h5"), "-o", "out", "--workers", "2")
    assert "600 written" in converted.stdout, converted.stderr
    manual = python("help(datapipe)")
    assert "make_input_fn(" in manual.stdout, manual.stderr
    assert "pip install '.[tf]'" in python("datapipe.load('out', batching=8)").stderr
    assert "pip install '.[torch]'" in python("datapipe.torch_batches('out', batching=8)").stderr
    assert "pip install '.[aws]'" in run(programs / "datapipe", "verify", "s3://bucket/dataset").stderr
