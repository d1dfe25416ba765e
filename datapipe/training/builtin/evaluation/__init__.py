"""Whether a model has learnt: its metrics on a split, and its samples beside the real records."""
