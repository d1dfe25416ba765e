"""Measurements against peers. See docs/performance.md for the commands and the current figures."""
