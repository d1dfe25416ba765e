"""What a Basenji or Baskerville folder says about its records, in `statistics.json` and `targets.txt`."""

import json
import posixpath
import warnings
from dataclasses import dataclass

from datapipe._core.checks import check_int
from datapipe.errors import DataError
from datapipe.format.targets_table import parse_table, strand_pairs_of
from datapipe.storage import join, store_for

STATISTICS = "statistics.json"
TARGETS = "targets.txt"


@dataclass(frozen=True)
class BasenjiLayout:
    """The shape of every record.

    Attributes:
        length: the bases of `sequence`.
        bins: the rows of `target`, each of which covers `bin` bases.
        one_hot: whether `sequence` is stored as `[length, 4]`, and not as a number for each base.
        tracks: the name of each track. It and `strand_pairs` are None without a usable `targets.txt`.
    """

    length: int
    bin: int
    bins: int
    track_count: int
    one_hot: bool
    tracks: tuple[str, ...] | None = None
    strand_pairs: tuple[int, ...] | None = None

    @property
    def crop(self) -> int:
        """The bases at each end of the sequence that the targets do not cover."""
        return (self.length - self.bins * self.bin) // 2


def read_layout(statistics_path: str) -> BasenjiLayout:
    """Reads a `statistics.json`, and the `targets.txt` beside it if there is one."""
    try:
        statistics = json.loads(store_for(statistics_path).read(statistics_path))
        length = check_int("seq_length", statistics["seq_length"])
        bins = check_int("target_length", statistics["target_length"])
        track_count = check_int("num_targets", statistics["num_targets"])
        covered = length - 2 * statistics.get("crop_bp", 0)
        bin_width = check_int("pool_width", statistics.get("pool_width", covered // bins))
    except KeyError as error:
        raise DataError(
            f"{statistics_path} is not Basenji's statistics.json: it lacks {error}. Use the file that was "
            "written with the records."
        ) from None
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{statistics_path} is not Basenji's statistics.json ({str(error).rstrip('.')}). Copy it again."
        ) from None
    tracks, pairs = _read_tracks(join(posixpath.dirname(statistics_path), TARGETS), track_count)
    # Despite its name, seq_1hot is true where the bases are stored as numbers.
    return BasenjiLayout(length, bin_width, bins, track_count, not statistics.get("seq_1hot"), tracks, pairs)


def _read_tracks(path: str, count: int) -> tuple[tuple[str, ...] | None, tuple[int, ...] | None]:
    """The records can be read without the table, so one that does not fit them gets only a warning."""
    store = store_for(path)
    if not store.stat(path):
        return None, None
    try:
        rows = parse_table(path, enumerate(store.read(path).decode("utf-8-sig", "replace").splitlines(), 1))
        if len(rows) != count:
            raise DataError(
                f"{path} has {len(rows):,} tracks, and the records have {count:,}. Use the table that they "
                "were made from."
            )
        return tuple(row.text("identifier") or row.label for row in rows), strand_pairs_of(rows)
    except DataError as error:
        warnings.warn(f"{error} Until then, the tracks have no names and no strand pairs.", stacklevel=2)
        return None, None
