"""How `stream` reads TFRecords that others wrote, which have no index."""
