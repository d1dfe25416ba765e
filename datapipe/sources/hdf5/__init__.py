"""HDF5 files as records. `reader` is the way in; `survey`, `candidates` and `choice` find fields unasked."""
