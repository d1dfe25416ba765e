"""`stream`: reading whole shards with TensorFlow ops alone."""
