"""The sizes of a window's parts.

| margin | crop |       target span       | crop | margin |     the stored sequence
         |             length                    |
       | margin |       target span       | margin |            the stored targets, in bins
                start                     end
"""

from dataclasses import dataclass

import numpy as np

from datapipe._core.checks import check_int
from datapipe.errors import UsageError

WINDOW = np.dtype(
    [("row", "<i8"), ("start", "<i8"), ("chromosome", "<i4"), ("split", "<i2"), ("strand", "<i2")]
)
"""One window: its row in the source, the start of its target span, its chromosome and split by number, and its
strand as 1, -1 or 0 for none."""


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
