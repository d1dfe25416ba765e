"""Going through millions of records a few at a time, so that temporary arrays stay in the processor's cache."""

_SLICE_RECORDS = 1 << 16


def cache_slices(count: int) -> list[slice]:
    """Slices that together cover `range(count)`."""
    return [slice(start, min(start + _SLICE_RECORDS, count)) for start in range(0, count, _SLICE_RECORDS)]
