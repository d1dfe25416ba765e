"""FASTA and FASTQ files."""
