"""Transforms of whole batches, for the `transforms` of any reader. All keep shapes static.

Random ones draw for each record from the seed, the epoch and its id. A record thus gets the same treatment on
any host, in any batch, after a resume, and in NumPy as in TensorFlow. Each window of a split record and each
repeat of a weighted one gets a draw of its own.

Any function from a batch's dict to a dict is a transform too; `Seeded` gives it such draws.
"""

from datapipe.transforms.chain import Seeded
from datapipe.transforms.dna import Jitter, Kmers, OneHot, ReverseComplement, Shift
from datapipe.transforms.numbers import Normalize, PadValues
from datapipe.transforms.tokens import MaskTokens, NextToken

__all__ = [
    "Jitter",
    "Kmers",
    "MaskTokens",
    "NextToken",
    "Normalize",
    "OneHot",
    "PadValues",
    "ReverseComplement",
    "Seeded",
    "Shift",
]
