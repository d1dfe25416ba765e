"""From a set of records to padded batches."""
