"""Scripts for working on datapipe. They are not installed."""
