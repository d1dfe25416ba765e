"""Batches from a dataset: planned (`numpy_batches`, `load`) or streamed, and for estimators and strategies."""
