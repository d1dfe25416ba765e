"""Cutting files into tasks of about equal size. Its memory grows with the files, and not with their rows."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from datapipe._core.ragged import round_up
from datapipe.sources.files.source_file import SourceFile


@dataclass
class _TaskSeries:
    """One task of whole files, or with `rows` the tasks of one large file, which have so many rows each."""

    first_task: int
    file_numbers: list[int]
    rows: int | None = None


class FileTasks:
    """The tasks of some files, in the files' order."""

    def __init__(self, files: Sequence[SourceFile], task_bytes: int) -> None:
        self._files = files
        self._series: list[_TaskSeries] = []
        self.count = 0
        room = 0  # in the last task, for more whole files
        for number, file in enumerate(files):
            if file.runs == []:
                continue
            if file.runs and file.weight > task_bytes:
                first, end = file.runs[0][0], file.runs[-1][1]
                rows = max(task_bytes * (end - first) // file.weight, file.least_rows)
                rows = round_up(rows, file.chunk_rows)
                self._series.append(_TaskSeries(self.count, [number], rows))
                self.count += (end - 1) // rows - first // rows + 1
                room = 0
            elif self._series and 0 < file.weight <= room:
                self._series[-1].file_numbers.append(number)
                room -= file.weight
            else:
                self._series.append(_TaskSeries(self.count, [number]))
                self.count += 1
                room = task_bytes - file.weight

    def spans(self, task: int) -> Iterator[tuple[int, list[range] | None]]:
        """The number of each of a task's files, and the rows to read of it. None is all."""
        place = bisect.bisect_right(self._series, task, key=lambda series: series.first_task)
        series = self._series[place - 1]
        for number in series.file_numbers:
            runs = self._files[number].runs
            if runs is None:
                yield number, None
            elif series.rows is None:
                yield number, [range(start, stop) for start, stop in runs]
            else:
                low = (runs[0][0] // series.rows + task - series.first_task) * series.rows
                inside = (range(max(start, low), min(stop, low + series.rows)) for start, stop in runs)
                yield number, [rows for rows in inside if rows]
