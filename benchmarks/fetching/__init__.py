"""Reading where the page cache does not help: `python -m benchmarks.fetching`."""
