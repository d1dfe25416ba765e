"""The ends of a genomics job, on a genome that `datapipe genome` has stored without `--length`."""

from datapipe.genomics.alleles import variants
from datapipe.genomics.background import negatives
from datapipe.genomics.tracks import predict_tracks

__all__ = ["negatives", "predict_tracks", "variants"]
