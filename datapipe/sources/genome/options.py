"""What `datapipe genome` was asked to make."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.format.windows import WindowShape
from datapipe.sources.genome.binning import SCALINGS
from datapipe.sources.genome.splits import SplitScheme

# How windows were made where a manifest lacks these options.
_AS_IN_FORMAT_2 = {"stranded": False, "dtype": "float16", "missing_as_zero": True, "pairs_are_settled": True}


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
