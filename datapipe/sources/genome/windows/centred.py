"""A window on each interval of a BED file, or on its summit."""

from dataclasses import dataclass

import numpy as np

from datapipe.errors import DataError, UsageError
from datapipe.format.schema import check_name
from datapipe.sources.genome.coordinates.assembly import Assembly, list_names
from datapipe.sources.genome.coordinates.bed import Bed
from datapipe.sources.genome.windows.shape import WINDOW, WindowShape
from datapipe.sources.genome.windows.split_scheme import MAX_SPLITS


@dataclass(frozen=True)
class BadInterval:
    """An interval that is not on the genome."""

    row: int
    line: int
    reason: str


def find_bad_intervals(bed: Bed, assembly: Assembly, skip: bool) -> list[BadInterval]:
    """Raises at the first, unless they are to be skipped. A chromosome that is spelled differently always raises."""
    unknown = bed.chromosome_numbers(assembly) < 0
    rows = np.union1d(np.flatnonzero(unknown), bed.past_the_end(assembly)).tolist()
    bad = []
    for row in rows:
        if unknown[row]:
            reason = f"the chromosome {bed.chromosomes[row]} is not in {assembly.path}"
        else:
            reason = (
                f"{bed.describe_past_the_end(row, assembly)}, so the file seems to be of another assembly"
            )
        if not skip:
            raise DataError(
                f"{bed.place(row)}: {reason}. Use the genome that the intervals were made for, or pass "
                f"--skip-bad-records to leave out the {len(rows):,} of {len(bed):,} that are not on this one."
            )
        bad.append(BadInterval(row, int(bed.lines[row]), reason))
    return bad


def centre_windows(bed: Bed, assembly: Assembly, shape: WindowShape) -> np.ndarray:
    """A window for each row, in no split yet. An odd span has its extra base on the right."""
    middles = (bed.ends - bed.starts) // 2
    centres = bed.starts + np.where(bed.summits >= 0, bed.summits, middles)
    windows = np.zeros(len(bed), WINDOW)
    windows["row"] = np.arange(len(bed))
    windows["start"] = centres - shape.span // 2
    windows["chromosome"] = bed.chromosome_numbers(assembly)
    windows["strand"] = bed.strands
    return windows


def split_names_of(bed: Bed) -> list[str]:
    """The names in the fourth column, which must be fit for splits."""
    names = bed.names.words
    if len(names) > MAX_SPLITS:
        raise DataError(
            f"The fourth column of {bed.path} has {len(names):,} different names ({list_names(names)}), above "
            f"the limit of {MAX_SPLITS} splits. Put each line's split there, or use --assign or --holdout."
        )
    for code, name in enumerate(names):
        try:
            check_name("split", name)
        except UsageError as error:
            place = bed.place(int(np.argmax(bed.names.codes == code)))
            raise DataError(
                f"{place}: --split-by name takes the split from the fourth column, and {error}"
            ) from None
    return names
