"""The batches, as each framework wants them."""
