"""Which records form which step. Needs only the lengths, and only NumPy."""
