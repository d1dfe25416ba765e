import importlib.util
from pathlib import Path

import pytest

from datapipe.tpu import compiler as compiler_module
from tests.support import ROOT


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def stand_in(monkeypatch):
    """XLA for CPUs in place of libtpu, with the memory of a v5e."""
    monkeypatch.setattr(compiler_module, "_SCRIPT", Path(__file__).with_name("cpu_compiler.py"))
    monkeypatch.setattr(compiler_module, "check_installed", lambda: None)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("STAND_IN_MEMORY", str(compiler_module.CHIPS["v5e"].memory_bytes))
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)  # the stand-in checks that datapipe sets it


@pytest.fixture
def libtpu():
    if importlib.util.find_spec("libtpu") is None:
        pytest.skip("the real TPU compiler is not installed: pip install '.[tpu-compiler]'")


@pytest.fixture(params=["stand_in", "libtpu"])
def compiler(request):
    """Runs a test with each."""
    request.getfixturevalue(request.param)
    return request.param
