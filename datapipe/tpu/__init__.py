"""Compiling for a TPU on a machine that has none. `datapipe.tpu_padding.dry_run` is the public way in."""
