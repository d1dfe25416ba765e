"""Dividing the records of any source among splits: by share, by group, or by the value of a field."""
