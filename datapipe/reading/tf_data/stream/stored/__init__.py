"""How `stream` reads the datasets that datapipe writes, which have an index."""
