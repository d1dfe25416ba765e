"""Getting the bytes of chosen records out of the shards, checked against the index."""
