"""The readers that give a `tf.data.Dataset`."""
