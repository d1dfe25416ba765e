import pytest

import datapipe


@pytest.fixture(params=["numpy_batches", "load", "stream"])
def reader(request):
    if request.param != "numpy_batches":
        request.getfixturevalue("tf")
    return getattr(datapipe, request.param)
