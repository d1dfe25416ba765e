"""Records that a program gives as Python values. They are checked, spooled to files, and read from there."""
