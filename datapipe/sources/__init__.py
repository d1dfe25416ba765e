"""Reading source files: the field syntax, HDF5 layouts, FASTA and FASTQ, and inspection."""
