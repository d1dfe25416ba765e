"""From the inputs and the fields or the preset that a user names to a source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from datapipe._core.notices import notify, shell_command
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import check_name
from datapipe.sources import paths
from datapipe.sources.fields import Mismatch
from datapipe.sources.file_reader import PACKING, FileLimits, FileOptions, Legend, Reading
from datapipe.sources.files.joining import Joined, OwnSplits, check_names, describe_file, join_files
from datapipe.sources.files.series import with_rows
from datapipe.sources.files.source import FileSource, as_converted
from datapipe.sources.files.suggestions import NamedInputs, choose_for_files, offers, that_work, tree
from datapipe.sources.hdf5.access import find, open_hdf5
from datapipe.sources.hdf5.meaning import with_carried_packing
from datapipe.sources.paths import Inputs, as_list
from datapipe.sources.syntax import parse_field

PRESETS = ("gene-expression",)
LIMITS = FileLimits()


def open_files(
    inputs: Inputs,
    fields: str | Sequence[str] | None,
    splits: str | Sequence[str] | None,
    *,
    length_field: str | None = None,
    preset: str | None = None,
    base_order: str | None = None,
    quality_offset: int | None = None,
    output: str = "dataset",
    earlier: Sequence[Mapping[str, Any]] = (),
    are_steps: bool = False,
) -> FileSource:
    """Opens every input, and raises for whatever can be known to be wrong.

    Args:
        inputs: paths, URLs or globs, which may hold `{split}`.
        fields: in the field syntax. Without any they are chosen, if the choice is beyond doubt.
        splits: those to read. The default is what the files list or the choice finds, or else `train`.
        length_field: the field that batches are planned by.
        preset: a known layout, whose fields come before `fields`.
        base_order: the channel order of the preset's one-hot DNA.
        quality_offset: the ASCII code of a FASTQ quality of 0. By default 33, with a stop where it may be 64.
        output: the folder to name in suggested commands.
        earlier: when appending, the `made` of each part of the dataset. The new files must mean the same.
        are_steps: whether the rows are the steps of series. A wildcard then stands for rows, too.
    """
    patterns, texts, splits = paths.input_patterns(inputs), as_list(fields), as_list(splits)
    specs = [parse_field(text) for text in texts]
    _check_call(patterns, splits, preset, base_order, quality_offset)

    given, command = NamedInputs(patterns, splits), paths.gen_command(patterns, output)
    follows_phred64 = any(made.get("quality_offset") == 64 for made in earlier)
    options = FileOptions(quality_offset, limits=LIMITS, follows_phred64=follows_phred64, are_steps=are_steps)
    reading = None
    if preset:
        chosen, splits = _apply_preset(preset, base_order, given.first_files[0], splits)
        specs = [*map(parse_field, chosen), *specs]
    elif not specs:
        reading = _evident_reading(given, options, command)
        specs, splits = reading.fields, splits or reading.splits
        notify(f"Taking {shell_command(reading.flags())}")
        for note in reading.notes():
            notify(note)
    specs, splits = with_carried_packing(specs), splits or given.listed_splits(specs)
    if not splits:
        check_names(given.first_files)
    options = replace(options, marked_splits=given.are_marked(specs, splits))
    named = [(path, split) for split in splits or ["train"] for path in given.files_of(split)]
    if are_steps:
        specs = with_rows(specs, *named[0])
    legends, lost = _legends_of(earlier)
    try:
        joined = join_files(
            named,
            specs,
            options,
            own_splits=OwnSplits(options.marked_splits, bool(splits)),
            length_field=length_field,
            of_dataset=legends,
        )
    except Mismatch as error:
        mended = that_work([reading], given) if reading else []
        raise DataError("\n".join([str(error), *offers(mended, command)])) from None
    if lost:
        _check_needs_no_legends(joined, lost)
    for notice in joined.notices:
        notify(notice)
    return FileSource(joined.schema, joined.files, joined.specs, options, joined.legends)


def _check_call(
    patterns: list[str],
    splits: list[str],
    preset: str | None,
    base_order: str | None,
    quality_offset: int | None,
) -> None:
    for split in splits:
        check_name("split", split)
    if not patterns or len(set(splits)) < len(splits):
        raise UsageError("Name at least one input file, and each split only once.")
    if base_order and not preset:
        raise UsageError(f"--base-order belongs to --preset. In a field, write dna={base_order}.")
    if quality_offset not in (None, 33, 64):
        raise UsageError(f"--quality-offset is 33 or 64, not {quality_offset!r}.")


def _evident_reading(given: NamedInputs, options: FileOptions, command: list[str]) -> Reading:
    splits = given.splits[:1] if given.has_splits_in_names else given.splits
    choice = choose_for_files(given.first_files, splits, options)
    if choice.doubt is None:
        return choice.readings[0]
    lines = offers(that_work(choice.readings, given), command)
    lead = "Run one with your other options, or name" if lines else "Name"
    lines.append(f"{lead} the fields with -f; `datapipe inspect` shows more.")
    cause = f"{choice.path}: the choice of fields is ambiguous: {choice.doubt}."
    raise DataError("\n".join([cause, *tree(choice), *lines]))


def _legends_of(earlier: Sequence[Mapping[str, Any]]) -> tuple[list[Legend], Mapping[str, Any] | None]:
    """A dataset's legends. Formats 1 and 2 kept none, so the first input is asked; if it is gone, its `made`."""
    kept = [entry for made in earlier for entry in made.get("legends", ())]
    legends = [Legend(field, topic, tuple(entries)) for field, topic, entries in kept]
    made = next((made for made in earlier if "inputs" in made), None)
    if made is None or "legends" in made:
        return legends, None
    specs, options = as_converted(made)
    path, split = made["inputs"][0]
    try:
        described = describe_file(path, split, specs, options)
    except (DataError, OSError):
        return legends, made
    return [legend.brief() for _, legend in described.info.legends] + legends, None


def _check_needs_no_legends(joined: Joined, made: Mapping[str, Any]) -> None:
    topics = {legend.topic for legend in joined.legends if legend.entries}
    raw = {spec.name for spec in as_converted(made)[0] if spec.raw}
    if any(spec.physical and spec.name in raw for spec in joined.specs):
        topics.add(PACKING)
    if topics:
        raise DataError(
            f"The dataset's first input, {made['inputs'][0][0]}, cannot be opened, so nothing shows whether the "
            f"new files have the same {' and '.join(sorted(topics))}. Restore it, or convert all inputs anew."
        )


def _apply_preset(
    name: str, base_order: str | None, path: str, splits: list[str]
) -> tuple[list[str], list[str]]:
    """The fields and splits of Tensor2Tensor's and early Basenji's `<split>_in`, `_out` and `_na`."""
    if name not in PRESETS:
        raise UsageError(f"There is no preset {name!r}. The presets are: {', '.join(PRESETS)}.")
    if not base_order:
        raise UsageError(
            "The file does not say which channel is which base: Basenji wrote ACGT, and Tensor2Tensor reads "
            "ACTG. Add --base-order ACGT or --base-order ACTG."
        )
    with open_hdf5(path) as file:
        splits = (
            splits or [split for split in ("train", "valid", "test") if f"{split}_in" in file] or ["train"]
        )
        sequence, targets = (find(file, path, f"{splits[0]}_{part}").shape for part in ("in", "out"))
        masked = any(f"{split}_na" in file for split in splits)
    if len(sequence) != 3 or len(targets) != 3 or not targets[1] or sequence[1] % targets[1]:
        raise DataError(
            f"{path}: {splits[0]}_in is {list(sequence)} and {splits[0]}_out is {list(targets)}, not [n, L, 4] "
            "and [n, T, P] with L a multiple of T. Name the fields with -f."
        )
    aligned = f"follows=sequence,bin={sequence[1] // targets[1]}"
    fields = [f"sequence={{split}}_in,dna={base_order}", f"targets={{split}}_out,{aligned}"]
    if masked:
        fields.append(f"mask={{split}}_na,{aligned},invert")
    return fields, splits
