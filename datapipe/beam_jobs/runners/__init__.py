"""Running the conversion graph: here, on worker processes, or on a cluster."""
