"""From the inputs and fields that a user names to a source."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datapipe._core.terminal import shell_command
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import check_name
from datapipe.sources import paths
from datapipe.sources.autodetect.choice import choose_for_files
from datapipe.sources.file_formats import format_of
from datapipe.sources.file_reader import FileLimits, FileOptions
from datapipe.sources.files.describing import describe_file
from datapipe.sources.files.file_source import FileSource
from datapipe.sources.files.joining import LegendCheck, join_files
from datapipe.sources.files.known_layouts import apply_preset
from datapipe.sources.hdf5.marked_splits import split_names_of
from datapipe.sources.paths import Inputs, as_list
from datapipe.sources.syntax import FieldSpec, parse_field

LIMITS = FileLimits()


def open_files(
    inputs: Inputs,
    fields: str | Sequence[str] | None,
    splits: str | Sequence[str] | None,
    say: Callable[[str], None],
    *,
    length_field: str | None = None,
    preset: str | None = None,
    base_order: str | None = None,
    quality_offset: int = 33,
    output: str = "dataset",
    earlier: Mapping[str, Any] | None = None,
    progress: Callable[[str], None] | None = None,
) -> FileSource:
    """Opens every input, and raises for whatever can be known to be wrong.

    Args:
        inputs: paths, URLs or globs, which may hold `{split}`.
        fields: in the field syntax. Without any they are chosen, if the choice is beyond doubt.
        splits: those to read. The default is what the choice finds, or else `train`.
        say: takes each notice.
        length_field: the field that batches are planned by.
        preset: a known layout, whose fields come before `fields`.
        base_order: the channel order of the preset's one-hot DNA.
        quality_offset: the ASCII code of a FASTQ quality of 0.
        output: the folder to name in suggested commands.
        earlier: when appending, the `made` of the dataset. The new files must mean the same as its first.
        progress: takes a line every few seconds while many files are checked.
    """
    patterns, texts, splits = paths.input_patterns(inputs), as_list(fields), as_list(splits)
    specs = [parse_field(text) for text in texts]
    _check_call(patterns, splits, preset, base_order, quality_offset)

    @functools.cache
    def expanded(*filled: str) -> list[str]:
        return paths.expand(filled)

    def files_of(split: str) -> list[str]:
        return expanded(*(pattern.replace("{split}", split) for pattern in patterns))

    first_split = (splits or ["train"])[0]
    in_names = all("{split}" in pattern for pattern in patterns)
    if preset:
        chosen, splits = apply_preset(preset, base_order, files_of(first_split)[0], splits)
        specs = [*map(parse_field, chosen), *specs]
    elif not specs:
        asked = splits[:1] if in_names else splits
        command = paths.gen_command(patterns, output)
        command += [word for split in splits if in_names for word in ("--split", split)]
        reading = choose_for_files(files_of(first_split), asked, command)
        specs, splits = reading.fields, splits or reading.splits
        say(f"Taking {shell_command(reading.flags())}")
        for note in reading.notes():
            say(note)
    are_apart = in_names or any(spec.in_split("") != spec for spec in specs)
    are_marked = bool(splits) and not are_apart and _marks_splits(files_of(first_split)[0], splits)
    if len(splits) > 1 and not are_apart and not are_marked:
        raise UsageError(
            f"The splits {', '.join(splits)} would hold the same records. Write {{split}} in the fields' paths "
            "or in every input's name, or divide the records with --holdout."
        )
    named = [(path, split) for split in splits or ["train"] for path in files_of(split)]
    options = FileOptions(quality_offset, are_marked, LIMITS)
    legends = _legends_of(earlier, specs, options) if earlier else None
    schema, files = join_files(named, specs, options, say, length_field, legends, progress)
    if earlier and legends and legends.unchecked:
        say(
            f"Warning: the dataset's first input cannot be opened, so nothing shows whether the new files have "
            f"the same {' and '.join(legends.unchecked)}. Check that they do."
        )
    return FileSource(schema, files, specs, options)


def _check_call(
    patterns: list[str], splits: list[str], preset: str | None, base_order: str | None, quality_offset: int
) -> None:
    for split in splits:
        check_name("split", split)
    if not patterns or len(set(splits)) < len(splits):
        raise UsageError("Name at least one input file, and each split only once.")
    if base_order and not preset:
        raise UsageError(f"--base-order belongs to --preset. In a field, write dna={base_order}.")
    if quality_offset not in (33, 64):
        raise UsageError(f"--quality-offset is 33 or 64, not {quality_offset!r}.")


def _marks_splits(path: str, splits: list[str]) -> bool:
    """Whether a file lists the records of one of these splits."""
    return format_of(path) == "HDF5" and not set(split_names_of(path)).isdisjoint(splits)


def _legends_of(made: Mapping[str, Any], specs: Sequence[FieldSpec], options: FileOptions) -> LegendCheck:
    """A dataset keeps no list of genes, so its first input is asked, if that is still there."""
    legends = LegendCheck()
    for path, split in made.get("inputs", [])[:1]:
        with contextlib.suppress(DataError, OSError):
            legends.add(path, describe_file(path, split, specs, options).info)
    legends.settle()
    return legends
