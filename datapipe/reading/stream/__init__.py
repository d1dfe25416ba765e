"""`stream`: batches from TensorFlow ops alone, for workers that run no Python.

Anything that `tf.data` does for each record is slow, so an epoch is read in *rounds*: runs of many thousands of
records of one file. A round's records are cut and packed into *items*, the future rows. These join the items
that are held over, and are dealt into the batches that are due. Only then is each batch decoded.
"""
