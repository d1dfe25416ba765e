"""The normalising flow."""
