"""Choosing the fields and splits of a file when the user names none, and reporting on a file."""
