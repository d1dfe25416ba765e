"""Windows of a genome with their coverage tracks."""
