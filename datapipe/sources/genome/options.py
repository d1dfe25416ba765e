"""What `datapipe genome` was asked to make. A window has these parts:

| margin | crop |       target span       | crop | margin |     the stored sequence
         |             length                    |
       | margin |       target span       | margin |            the stored targets, in bins
                start                     end
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.sources.genome.binning import SCALINGS
from datapipe.sources.genome.splits import SplitScheme

WINDOW = np.dtype(
    [("row", "<i8"), ("start", "<i8"), ("chromosome", "<i4"), ("split", "<i2"), ("strand", "<i2")]
)
"""One window: its row in the source, the start of its target span, its chromosome and split by number, and its
strand as 1, -1 or 0 for none."""
# How windows were made where a manifest lacks these options.
_AS_IN_FORMAT_2 = {"stranded": False, "dtype": "float16", "missing_as_zero": True, "pairs_are_settled": True}


@dataclass(frozen=True)
class WindowShape:
    """All sizes are in bases."""

    length: int
    crop: int = 0
    bin: int = 1
    margin: int = 0

    def __post_init__(self) -> None:
        check_int("--length", self.length)
        check_int("--bin", self.bin)
        check_int("--crop", self.crop, minimum=0)
        check_int("--margin", self.margin, minimum=0)
        if self.span < 1:
            raise UsageError(
                f"--crop {self.crop} at each end leaves nothing of --length {self.length}. Use a smaller crop "
                "or a greater length."
            )
        if self.span % self.bin:
            lengths = [span + 2 * self.crop for span in self._nearest_multiples(self.span)]
            raise UsageError(
                f"--length {self.length} less twice --crop {self.crop} is {self.span:,} bases, which bins of "
                f"{self.bin} do not divide. Use --length {' or '.join(map(str, lengths))}, or another --bin."
            )
        if self.margin % self.bin:
            margins = " or ".join(map(str, self._nearest_multiples(self.margin)))
            raise UsageError(
                f"--margin {self.margin} is not a whole number of bins of {self.bin}, and targets shift by whole "
                f"bins. Use --margin {margins}."
            )

    def _nearest_multiples(self, size: int) -> list[int]:
        below = size - size % self.bin
        return [multiple for multiple in (below, below + self.bin) if multiple]

    @property
    def span(self) -> int:
        """The bases that the targets cover, without the margins."""
        return self.length - 2 * self.crop

    @property
    def stored_span(self) -> int:
        return self.span + 2 * self.margin

    @property
    def stored_length(self) -> int:
        return self.length + 2 * self.margin

    @property
    def stored_bins(self) -> int:
        return self.stored_span // self.bin

    @property
    def middle_bins(self) -> slice:
        """The stored bins that are not margin."""
        return slice(self.margin // self.bin, (self.margin + self.span) // self.bin)

    def record_bytes(self, track_count: int, dtype: str) -> int:
        """Of the sequence and the targets, uncompressed."""
        return self.stored_length + np.dtype(dtype).itemsize * self.stored_bins * track_count


@dataclass(frozen=True)
class GenomeOptions:
    """Paths are absolute, or whole URLs.

    Attributes:
        tracks: one table, or files and globs of tracks.
        directory: the working directory, to which the files of a table may be relative.
        stride: between tiled windows. None is the target span, so that the targets meet.
        stranded: whether a window on the minus strand is stored as that strand, with the field `strand`.
        scaling, dtype: of the targets. None is the default: see `scaling_name` and `dtype_name`.
        missing_as_zero: whether a track gives zeros on a chromosome that it lacks.
        pairs_are_settled: whether tracks that look like two strands are known to be none, unless a table pairs them.
        unmappable_share: a window is left out if at least this share of its bins is unmappable.
        unmappable_clip: the quantile of a window's values to which its unmappable bins are limited.
        decimals: to which the targets are rounded.
        compress: whether the sequence and the targets are stored as zlib streams.
    """

    fasta: str
    shape: WindowShape
    tracks: Sequence[str] = ()
    directory: str = ""
    intervals: str | None = None
    stride: int | None = None
    splits: SplitScheme = field(default_factory=SplitScheme)
    stranded: bool = False
    scaling: str | None = None
    dtype: str | None = None
    missing_as_zero: bool = False
    pairs_are_settled: bool = False
    blacklist: str | None = None
    unmappable: str | None = None
    unmappable_share: float = 0.5
    unmappable_clip: float | None = None
    decimals: int | None = None
    skip_bad_records: bool = False
    compress: bool = True

    def __post_init__(self) -> None:
        if self.scaling_name not in SCALINGS:
            raise UsageError(f"There is no scaling {self.scaling!r}. Use {' or '.join(SCALINGS)}.")
        if self.stride is not None:
            check_int("--stride", self.stride)
        if self.decimals is not None:
            check_int("--decimals", self.decimals, minimum=0)
        if self.intervals and self.stride:
            raise UsageError(
                "--intervals places the windows, and --stride tiles the genome. Use one of them."
            )
        if self.splits.by_name and not self.intervals:
            raise UsageError("--split-by name takes the splits from a BED file. Name it with --intervals.")
        if not 0 < self.unmappable_share <= 1:
            raise UsageError(
                f"--unmappable-share must be above 0 and at most 1, not {self.unmappable_share}."
            )
        if self.unmappable_clip is not None and not 0 <= self.unmappable_clip <= 1:
            raise UsageError(f"--unmappable-clip is a quantile from 0 to 1, not {self.unmappable_clip}.")
        if self.unmappable_clip is not None and not self.unmappable:
            raise UsageError("--unmappable-clip needs the regions. Name them with --unmappable.")
        changes_targets = {
            "--blacklist": self.blacklist,
            "--unmappable-clip": self.unmappable_clip,
            "--decimals": self.decimals,
        }
        for flag, value in changes_targets.items():
            if value is not None and not self.tracks:
                raise UsageError(f"{flag} changes the values of tracks, and there are none. Add --tracks.")

    @property
    def scaling_name(self) -> str:
        return self.scaling or "exact"

    @property
    def dtype_name(self) -> str:
        """The other scalings round to float16 anyway."""
        return self.dtype or ("float32" if self.scaling_name == "exact" else "float16")

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"scaling": self.scaling_name, "dtype": self.dtype_name}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "GenomeOptions":
        """Keys that are no options are passed over."""
        data = {**_AS_IN_FORMAT_2, **data}
        values = {option.name: data[option.name] for option in fields(cls)}
        values["shape"], values["splits"] = WindowShape(**data["shape"]), SplitScheme(**data["splits"])
        return cls(**values)
