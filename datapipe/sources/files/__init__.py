"""The source made of files in any format that has a reader. Each file adds records."""
