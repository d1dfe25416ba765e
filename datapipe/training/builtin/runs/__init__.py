"""The folder of a built-in model's run, and what can be done with the trained model."""
