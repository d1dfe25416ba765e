"""What the features of other people's Examples mean."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from datapipe.errors import UsageError
from datapipe.format.genomes import BasenjiLayout
from datapipe.format.schema import Field


@dataclass(frozen=True)
class Feature:
    """One feature of TFRecords that datapipe did not write, for `stream(..., schema=...)`.

    Whether it is stored as raw bytes or as a list of numbers is read off the first record.

    Args:
        dtype: NumPy's name for the values, or "string" for text.
        shape: of one record's value as stored; the first axis may be None.
        dna: gives base ids. True for text. An order such as "ACGT" for one-hots `[length, 4]`, or for a number
            per base, where 4 is N.
        follows: the feature that this one is aligned with. It is cut and reversed with that one.
        bin: how many of that feature's positions each row of this one covers.
        max_length: the static length of a variable-length feature that batches are not planned by.
        strand_pairs: for each channel of the last axis, the channel that holds the other strand. A reverse
            complement swaps them.

    Example:
        schema = {
            "sequence": datapipe.Feature("uint8", [1024], dna="ACGT"),
            "target": datapipe.Feature("float16", [32, 2], follows="sequence", bin=32, strand_pairs=[1, 0]),
        }
    """

    dtype: str
    shape: Sequence[int | None] = ()
    _: KW_ONLY
    dna: bool | str = False
    follows: str | None = None
    bin: int = 1
    max_length: int | None = None
    strand_pairs: Sequence[int] | None = None


def field_of(name: str, feature: Feature) -> Field:
    """What the feature is once it is decoded."""
    if not isinstance(feature, Feature):
        raise UsageError(f"The schema has {feature!r} for {name}. Give a datapipe.Feature.")
    is_text = feature.dtype == "string"
    if feature.dna and (feature.dna is True) != is_text:
        raise UsageError(f'For {name}, give dna=True with dtype "string", or an order such as dna="ACGT".')
    kind, dtype, shape = "array", feature.dtype, tuple(feature.shape)
    if is_text:
        kind, dtype, shape = "text", "uint8", (None,)
    if feature.dna:
        kind, dtype, shape = "dna", "uint8", shape[:1]
    pairs = None if feature.strand_pairs is None else tuple(map(int, feature.strand_pairs))
    return Field(name, kind, dtype, shape, follows=feature.follows, bin=feature.bin, strand_pairs=pairs)


def basenji_features(layout: BasenjiLayout) -> dict[str, Feature]:
    """Targets cover the middle of the sequence evenly, so they are reversed with it."""
    sequence_shape = (layout.length, 4) if layout.one_hot else (layout.length,)
    target = Feature(
        "float16",
        (layout.bins, layout.track_count),
        follows="sequence",
        bin=layout.bin,
        strand_pairs=layout.strand_pairs,
    )
    return {"sequence": Feature("uint8", sequence_shape, dna="ACGT"), "target": target}
