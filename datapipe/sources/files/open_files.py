"""From the inputs and fields that a user names to a source."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datapipe._core.terminal import shell_command
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import check_name
from datapipe.sources import paths
from datapipe.sources.autodetect.choice import choose_for_files
from datapipe.sources.autodetect.readings import Reading
from datapipe.sources.file_reader import FileLimits, FileOptions
from datapipe.sources.files.describing import describe_file
from datapipe.sources.files.file_source import FileSource
from datapipe.sources.files.joining import LegendCheck, join_files
from datapipe.sources.files.known_layouts import apply_preset
from datapipe.sources.files.named_inputs import NamedInputs
from datapipe.sources.files.suggestions import offers, that_work
from datapipe.sources.paths import Inputs, as_list
from datapipe.sources.syntax import FieldSpec, parse_field
from datapipe.sources.values.common_field import Mismatch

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

    given, command = NamedInputs(patterns, splits), paths.gen_command(patterns, output)
    reading = None
    if preset:
        chosen, splits = apply_preset(preset, base_order, given.first_files[0], splits)
        specs = [*map(parse_field, chosen), *specs]
    elif not specs:
        reading = _evident_reading(given, command)
        specs, splits = reading.fields, splits or reading.splits
        say(f"Taking {shell_command(reading.flags())}")
        for note in reading.notes():
            say(note)
    options = FileOptions(quality_offset, given.are_marked(specs, splits), LIMITS)
    named = [(path, split) for split in splits or ["train"] for path in given.files_of(split)]
    legends = _legends_of(earlier, specs, options) if earlier else None
    try:
        schema, files = join_files(named, specs, options, say, length_field, legends, progress)
    except Mismatch as error:
        mended = that_work([reading], given) if reading else []
        raise DataError("\n".join([str(error), *offers(mended, command)])) from None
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


def _evident_reading(given: NamedInputs, command: list[str]) -> Reading:
    choice = choose_for_files(given.first_files, given.splits[: 1 if given.has_splits_in_names else None])
    if choice.doubt is None:
        return choice.readings[0]
    lines = offers(that_work(choice.readings, given), command)
    lead = "Run one with your other options, or name" if lines else "Name"
    lines.append(f"{lead} the fields with -f; `datapipe inspect` shows what there is.")
    raise DataError("\n".join([f"{choice.path}: the choice of fields is ambiguous: {choice.doubt}.", *lines]))


def _legends_of(made: Mapping[str, Any], specs: Sequence[FieldSpec], options: FileOptions) -> LegendCheck:
    """A dataset keeps no list of genes, so its first input is asked, if that is still there."""
    legends = LegendCheck()
    for path, split in made.get("inputs", [])[:1]:
        with contextlib.suppress(DataError, OSError):
            legends.add(path, describe_file(path, split, specs, options).info)
    legends.settle()
    return legends
