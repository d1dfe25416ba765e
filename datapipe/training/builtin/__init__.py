"""The models of `datapipe train`, with their options, their data and their runs."""
