import numpy as np

from datapipe.sources.files.opening import open_files
from datapipe.sources.slab import Tally


def first_slab(path, *fields, **options):
    return next(open_files(path, fields, None, **options).read(0))


def test_changing_fields_keeps_the_length_field_for_as_long_as_it_can_be_one(write):
    runs = [np.ones(2), np.ones(3)]
    slab = first_slab(write({"a": runs, "b": runs, "y": [1, 2]}), "a=a", "b=b", "y=y", length_field="b")
    assert slab.with_field("z", [3, 4]).without("y").schema.length_field == "b"
    assert slab.without("b").schema.length_field == "a"


def test_nan_and_infinity_are_counted_with_their_first_row(write):
    runs = [np.ones(2), np.ones(0), np.array([np.inf, np.nan, np.nan])]
    source = write({"v": runs, "h": np.array([1, -np.inf, 2], "f2"), "fine": np.ones(3)})
    tally = Tally.of(first_slab(source, "v=v", "h=h", "fine=fine"))
    found = {name: (n.nan, n.infinite, n.row) for name, n in (tally + tally).non_finite.items()}
    assert found == {"v": (4, 2, 2), "h": (0, 2, 1)}
