"""What a built-in model must know of a dataset, and the batches in which it reads one."""
