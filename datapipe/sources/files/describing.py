"""Opening every input before a job starts, many at a time."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from datapipe._core.notices import say
from datapipe._core.processes import ProcessPool, core_count
from datapipe.errors import DataError
from datapipe.sources.file_formats import format_of
from datapipe.sources.file_reader import FileInfo, FileOptions
from datapipe.sources.files.source_file import READERS, SourceFile
from datapipe.sources.paths import does_not_exist
from datapipe.sources.source import Stamp, stamp_of
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.watched_file import opening_as
from datapipe.storage import is_remote, store_for

_BATCH_FILES = 16
# h5py lets one thread of a process in at a time, even while it waits for a store. So many files take
# processes: one for so many files, which repays its start.
_REMOTE_FILES_PER_PROCESS, _LOCAL_FILES_PER_PROCESS = 64, 256
_LEAST_REMOTE_PROCESSES = 6
_PROGRESS_SECONDS = 3.0


@dataclass(frozen=True)
class DescribedFile:
    file: SourceFile
    info: FileInfo


def describe_files(
    inputs: Sequence[tuple[str, str]],
    specs: Sequence[FieldSpec],
    options: FileOptions,
) -> Iterator[DescribedFile]:
    """Each `(path, split)`, in order. If it takes long, it says now and then how far it is."""
    done, last_said = 0, time.monotonic()
    for batch in _batches(inputs, specs, options):
        yield from batch
        done += len(batch)
        if done < len(inputs) and time.monotonic() - last_said > _PROGRESS_SECONDS:
            say(f"Checked {done:,} of {len(inputs):,} files.")
            last_said = time.monotonic()


def _batches(
    inputs: Sequence[tuple[str, str]], specs: Sequence[FieldSpec], options: FileOptions
) -> Iterator[list[DescribedFile]]:
    batches = [inputs[start : start + _BATCH_FILES] for start in range(0, len(inputs), _BATCH_FILES)]
    if is_remote(inputs[0][0]):
        processes = min(len(inputs) // _REMOTE_FILES_PER_PROCESS, max(core_count(), _LEAST_REMOTE_PROCESSES))
    else:
        processes = min(len(inputs) // _LOCAL_FILES_PER_PROCESS, core_count())
    if processes < 2:
        for batch in batches:
            yield _describe_batch(batch, specs, options)
        return
    with ProcessPool(processes) as pool:
        waiting: list[Future[list[DescribedFile]]] = []
        for batch in batches:
            waiting.append(pool.submit(_describe_batch, batch, specs, options))
            if len(waiting) > 4 * processes:  # results are held only until they are compared
                yield waiting.pop(0).result()
        for future in waiting:
            yield future.result()


def _describe_batch(
    inputs: Sequence[tuple[str, str]], specs: Sequence[FieldSpec], options: FileOptions
) -> list[DescribedFile]:
    return store_for(inputs[0][0]).map(lambda named: describe_file(*named, specs, options), inputs)


def describe_file(path: str, split: str, specs: Sequence[FieldSpec], options: FileOptions) -> DescribedFile:
    stat = store_for(path).stat(path)
    if stat is None:
        raise does_not_exist(path)
    with opening_as(path, stat):
        file_format = format_of(path)
        info = READERS[file_format].describe(path, [spec.in_split(split) for spec in specs], options)
    stamps: dict[str, Stamp] = {path: [stat.size, stat.version]}
    stamps |= {other: stamp_of(other) for other in sorted(info.linked)}
    count, size, runs = info.count, info.size, None
    if count is not None:
        runs = [(0, count)] if count else []
    if count and options.marked_splits:
        runs = info.marked_runs.get(split)
        if runs is None:
            raise DataError(
                f"{path} lists no split {split} that has these fields. It lists "
                f"{', '.join(info.marked_runs) or 'none'}. Choose from those with --split, or take every "
                "record with --split all."
            )
        if runs and runs[-1][1] > count:
            raise DataError(
                f"{path} lists rows up to {runs[-1][1]:,} for {split}, and has {count:,}. Mend the file."
            )
        size = size * sum(stop - start for start, stop in runs) // count
        count = None  # a count would say that its rows are numbered from 0, without gaps
    file = SourceFile(path, split, count, size, file_format, runs, info.chunk_rows, info.least_rows, stamps)
    return DescribedFile(file, info)
