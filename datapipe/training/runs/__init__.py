"""The runs of the built-in models: their options, their training, and what a trained one can do."""
