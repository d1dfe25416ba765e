"""Stored records by id."""
