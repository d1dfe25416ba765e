"""Where records come from: files, genomes, Basenji folders and Python values, and their division into splits."""
