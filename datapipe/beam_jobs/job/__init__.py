"""One job in an output folder: its working files, its lock, its progress and its failures."""
