"""Importing the TFRecords of a Basenji or Baskerville folder, without TensorFlow."""
