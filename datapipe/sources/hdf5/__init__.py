"""HDF5 files: records in rows, in groups, in blocks of rows, or one in each file."""
