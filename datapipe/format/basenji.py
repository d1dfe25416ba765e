"""What a Basenji or Baskerville folder says about its records, in `statistics.json` and `targets.txt`."""

import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

from datapipe._core.checks import check_int
from datapipe.errors import DataError
from datapipe.format.targets_table import (
    TableRow,
    describe_scaling,
    lookalike_strands,
    parse_table,
    strand_pairs_of,
)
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
        tracks: the name of each track. It, `strand_pairs` and `scaling` are None unless `targets.txt` tells them.
    """

    length: int
    bin: int
    bins: int
    track_count: int
    one_hot: bool
    tracks: tuple[str, ...] | None = None
    strand_pairs: tuple[int, ...] | None = None
    scaling: tuple[str, ...] | None = None

    @property
    def crop(self) -> int:
        """The bases at each end of the sequence that the targets do not cover."""
        return (self.length - self.bins * self.bin) // 2


def read_layout(statistics_path: str) -> BasenjiLayout:
    """Reads a `statistics.json`, and the `targets.txt` beside it if there is one."""
    return with_tracks(read_statistics(statistics_path), join(posixpath.dirname(statistics_path), TARGETS))


def read_statistics(statistics_path: str) -> BasenjiLayout:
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
    # Despite its name, seq_1hot is true where the bases are stored as numbers.
    return BasenjiLayout(length, bin_width, bins, track_count, not statistics.get("seq_1hot"))


def with_tracks(layout: BasenjiLayout, path: str) -> BasenjiLayout:
    """Adds what the table at `path` says, if it exists."""
    store = store_for(path)
    if not store.stat(path):
        return layout
    rows = parse_table(path, enumerate(store.read(path).decode("utf-8-sig", "replace").splitlines(), 1))
    if len(rows) != layout.track_count:
        raise DataError(
            f"{path} has {len(rows):,} tracks, and the records have {layout.track_count:,}. Use the table that "
            "they were made from, or move it away to read the tracks without names and strand pairs."
        )
    names = tuple(row.text("identifier") or row.label for row in rows)
    is_in_doubt = not any(row.text("strand_pair") for row in rows) and lookalike_strands(names)
    pairs = None if is_in_doubt else strand_pairs_of(rows)
    return replace(layout, tracks=names, strand_pairs=pairs, scaling=_scaling_of(rows, layout.bin))


def _scaling_of(rows: Sequence[TableRow], width: int) -> tuple[str, ...] | None:
    """A folder does not say which of Baskerville's two transforms made it, so this is None where they differ."""
    texts = []
    for row in rows:
        scale, clip_soft, clip = (row.number(column) for column in ("scale", "clip_soft", "clip"))
        settings = (row.statistic, 1.0 if scale is None else scale, clip_soft, clip)
        current, old = (describe_scaling(*settings, is_borzoi, width) for is_borzoi in (False, True))
        if not row.statistic or current != old:
            return None
        texts.append(current)
    return tuple(texts)
