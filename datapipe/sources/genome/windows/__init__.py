"""Where the windows lie, and which split each belongs to."""
