"""The source made of HDF5, FASTA and FASTQ files, each of which adds records."""
