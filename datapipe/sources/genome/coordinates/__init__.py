"""A genome's chromosomes, and the files that name places on them."""
