"""`datapipe.convert` and `datapipe.write`: from files or from Python values to a dataset."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from datapipe._core.notices import say, shell_command
from datapipe.beam_jobs.conversion import Conversion
from datapipe.beam_jobs.job import RunOptions, WriteOptions, explained
from datapipe.beam_jobs.planner import other_kind
from datapipe.dataset.records import Records
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import Manifest
from datapipe.format.schema import Field, Schema, check_name
from datapipe.format.series import Layout, read_layout
from datapipe.sources.basenji import BasenjiSource, basenji_folder_among
from datapipe.sources.files.opening import open_files
from datapipe.sources.files.series import FileSeries
from datapipe.sources.files.source import FileSource
from datapipe.sources.paths import Inputs, as_list, input_patterns
from datapipe.sources.python.forms import (
    PythonRecords,
    check_form,
    feed,
    has_overlaps,
    has_repeats,
    schema_of_view,
)
from datapipe.sources.python.series import SeriesTables
from datapipe.sources.python.spool import SpooledSource, SpoolWriter, schema_of_spools
from datapipe.sources.series import GROUP, ONE_GENOME
from datapipe.sources.source import Source
from datapipe.sources.splits.options import Assignments, Shares
from datapipe.sources.syntax import parse_field


def convert(
    inputs: Inputs,
    output: str | os.PathLike[str],
    fields: Sequence[str] | None = None,
    *,
    splits: Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    num_shards: int | None = None,
    workers: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    no_shuffle: bool = False,
    overwrite: bool = False,
    append: bool = False,
    compress: bool = False,
    skip_bad_records: bool = False,
    length_field: str | None = None,
    holdout: Shares | None = None,
    group_by: str | None = None,
    assign: Assignments | None = None,
    split_by: str | None = None,
    preset: str | None = None,
    base_order: str | None = None,
    quality_offset: int | None = None,
    series: bool = False,
    runner: str = "local",
    beam_options: Sequence[str] = (),
    scratch: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Converts HDF5, FASTA or FASTQ files into a dataset. The keywords are the flags of `datapipe-gen`.

    It works in a plain script, in a notebook, and in any thread for as long as the main thread runs. The same
    inputs and settings give the same bytes on every runner.

    Args:
        inputs: files or globs, local or on `gs://` or `s3://`. `{split}` in a name stands for each split.
        output: the dataset's folder.
        fields: what to store, each as `NAME=PATH[,OPTION]...`, such as `"s=reads/sequence,dna"`. By default
            the fields and splits are chosen and the choice is printed; with `append` they are the dataset's.
        splits: the names that replace `{split}` in inputs and fields. The default is the splits that the
            files list, or else `train` alone.
        split: the same as `splits`, spelt like the flag.
        num_shards: files for each split. By default each has about 128 MiB.
        workers: local processes, or the most Dataflow machines. By default one process for each core.
        seed: of the shuffle and the holdout.
        shuffle: whether the records are stored in a seeded random order. Their ids follow the source anyway.
        no_shuffle: the same as `shuffle=False`, spelt like the flag.
        overwrite: replaces the dataset in `output`, once the new one is whole.
        append: adds the inputs to the dataset in `output`. Its records keep their ids, splits and bytes.
        compress: stores each field that gains by it as a zlib stream inside its record.
        skip_bad_records: lists bad records in `skipped.jsonl` and goes on, instead of stopping at the first.
        length_field: the field by whose length batches are planned. By default the first of variable length.
        holdout: the share of the training records to move to each new split, such as `{"valid": 0.05}`.
        group_by: a field whose equal values stay in one split, for `holdout` and `assign`.
        assign: the values of `group_by` that form each split, such as `{"test": ["chr8", "chr9"]}`.
        split_by: a field whose value names each record's split.
        preset: a known layout, in place of `fields`: `"gene-expression"`.
        base_order: the order of the one-hot channels for `preset`, such as `"ACGT"`.
        quality_offset: what FASTQ's quality characters are counted from: 33, or 64 in old files. By default
            33, and a file that looks like 64 stops the job.
        series: whether the rows are steps, from which `Records.windows` cuts windows. Each file, or each match of
            a wildcard, is then a series. `holdout` takes the last steps of each, or with `group_by="series"` whole
            series. With `append` it is as in the dataset.
        runner: `"local"`, `"dask"`, `"dataflow"` or the name of a Beam runner.
        beam_options: flags for Beam, such as `["--project=mine", "--region=us-central1"]`.
        scratch: a folder for the shuffle's files, which are as large as the dataset.
        quiet: prints neither progress nor the summary.

    Returns:
        `path`; `splits`, with the `records`, `shards` and `bytes` of each, and of series also the `steps`; this
        call's counts `read`, `written` and `skipped`; `changes`, which counts by field the values that were changed
        on purpose; `notices`, what was said of the inputs; and `notes`, the summary's further sentences.
        After a Dataflow dry run, only `path`.

    Raises:
        UsageError: for a wrong call.
        DataError: for a problem with the data.
        DatapipeError: if the job failed otherwise. The same call then resumes it.

    Example:
        summary = datapipe.convert("reads.h5", "reads", ["s=sequence,dna", "y=label"], holdout={"valid": 0.1})
        print(summary["splits"]["valid"]["records"])
    """
    keywords = dict(locals())
    options, running = WriteOptions.among(keywords), RunOptions.among(keywords)
    conversion = Conversion(output, options, running)

    def open_source() -> Source:
        patterns, named_splits = input_patterns(inputs), as_list(splits) + as_list(split)
        base, named_fields = conversion.base(), fields
        are_steps, layout = _as_series(series, base, conversion.output, options)
        if not are_steps and (folder := basenji_folder_among(patterns, has_fields=bool(fields or preset))):
            return BasenjiSource.open(folder, named_splits)
        earlier = base.source_options("series" if are_steps else "files") if base else []
        if earlier and not fields and not preset:
            named_fields = list(earlier[0]["fields"])
            flags = shell_command(word for field in named_fields for word in ("-f", field))
            say(f"Taking the dataset's fields: {flags}")
        if earlier and not named_splits:
            named_splits = _splits_to_repeat(earlier[0], as_list(patterns) + as_list(named_fields))

        def open_rows(texts: Sequence[str] | None) -> FileSource:
            return open_files(
                patterns,
                texts,
                named_splits,
                length_field=None if are_steps else length_field,
                preset=preset,
                base_order=base_order,
                quality_offset=quality_offset,
                output=os.fspath(output),
                earlier=earlier,
                are_steps=are_steps,
            )

        if not are_steps:
            return open_rows(named_fields)
        specs = [parse_field(text) for text in as_list(named_fields)]
        leader = length_field or (base.schema.length_field if base else None)
        return FileSeries.open(
            specs, open_rows, options.split_options.of_series(options.seed, base), leader, layout
        )

    return conversion.run(open_source)


def _as_series(
    asked: bool, base: Manifest | None, folder: str, options: WriteOptions
) -> tuple[bool, Layout | None]:
    """Whether the rows are steps, and the layout of the dataset `base` that they join."""
    if base and asked and not base.is_series:
        raise UsageError(other_kind(folder, base))
    with explained():
        layout = read_layout(folder, base) if base and base.is_series else None
    if layout and layout.is_genome:
        raise UsageError(f"{folder} holds a whole genome. {ONE_GENOME}")
    if layout and not asked:
        say("As in the dataset, the rows are the steps of series.")
    if (asked or layout) and options.skip_bad_records:
        raise UsageError(
            "No step of a series can be skipped, since all later ones would move. Leave out --skip-bad-records, and "
            "mark missing values with NaN."
        )
    return bool(asked or layout), layout


def _splits_to_repeat(first: dict[str, Any], inputs_and_fields: list[str]) -> list[str]:
    """The splits of the dataset's first files, which had these options, if the new files are read by split too."""
    if first.get("marked_splits") or any("{split}" in text for text in inputs_and_fields):
        return list(dict.fromkeys(split for _path, split in first["inputs"]))
    return []


def write(
    records: PythonRecords,
    output: str | os.PathLike[str],
    split: str = "train",
    dna: str | Sequence[str] = (),
    *,
    fields: Sequence[Field] = (),
    series: bool = False,
    num_shards: int | None = None,
    workers: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    overwrite: bool = False,
    append: bool = False,
    compress: bool = False,
    skip_bad_records: bool = False,
    length_field: str | None = None,
    holdout: Shares | None = None,
    group_by: str | None = None,
    assign: Assignments | None = None,
    split_by: str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Writes records from Python as a dataset, with the shuffle and the atomic commit of `convert`.

    A value is a number, a `datetime64`, an array, a list of numbers, `str` or `bytes`. The first record
    settles the fields and their dtypes, and a later value must convert to its field's dtype exactly. A field whose
    first axis differs between records has a variable length; all other axes must agree. Ids follow the order of
    the records.

    Args:
        records: an iterable with a dict for each record, which is read once and in bounded memory; a dict
            with an array `[records, ...]` or a list for each field; a DataFrame, an Arrow table or a Zarr group,
            or an iterable of these; or records or a view, whose schema is kept. Of a view with weights, one
            epoch is written.
        output: the dataset's folder: local, `gs://` or `s3://`.
        split: the split that the records go to. To add another to the dataset, pass `append`.
        dna: the fields that are DNA, given as text or as base ids from 1 to 5.
        fields: a `Field` for each that is not to be inferred, as for one that follows another or has an alphabet.
        series: whether the rows are steps, from which `Records.windows` cuts windows. `records` is then one table, such
            as `{"x": steps}`; or for several series, a list of tables or a dict of them by name. `holdout` takes the
            last steps of each, or with `group_by="series"` whole series. With `append` it is as in the dataset.
        num_shards: files for each split. By default each has about 128 MiB.
        workers: processes for the shuffle. By default one for each core.
        seed: of the shuffle and the holdout.
        shuffle: whether the records are stored in a seeded random order.
        overwrite: replaces the dataset in `output`, once the new one is whole.
        append: adds the records to the dataset in `output`, whose fields they must have.
        compress: stores each field that gains by it as a zlib stream inside its record.
        skip_bad_records: lists bad records in `skipped.jsonl` and goes on, instead of stopping at the first.
        length_field: the field by whose length batches are planned. It has a variable length even if all
            records agree. By default the first of variable length.
        holdout: the share of the records to move to each new split, such as `{"valid": 0.05}`.
        group_by: a field whose equal values stay in one split, for `holdout` and `assign`.
        assign: the values of `group_by` that form each split, such as `{"test": ["chr8", "chr9"]}`.
        split_by: a field whose value names each record's split.
        scratch: a folder for the temporary files, which are twice as large as the records.
        quiet: prints neither progress nor the summary.

    Returns:
        The summary that `convert` returns.

    Raises:
        UsageError: for a wrong call.
        DataError: for a bad record, with its number and its field. The folder is then left as it was.

    Example:
        reads = ({"sequence": "ACGT" * n, "label": n % 2} for n in range(1, 101))
        datapipe.write(reads, "made", dna=["sequence"], holdout={"valid": 0.1})
    """
    check_name("split", split)
    keywords = dict(locals())
    options, running = WriteOptions.among(keywords), RunOptions.among(keywords)
    check_form(records)
    if options.split_options.holdout and not group_by and has_repeats(records):
        raise UsageError(
            "This view repeats records, so a holdout would put copies of one record into different splits. Weigh "
            "only the training records, and write the others with split= and append=True."
        )
    if options.split_options.holdout and group_by != GROUP and has_overlaps(records):
        raise UsageError(
            "These windows overlap, so a holdout would put the same steps into different splits. Hold out the last "
            'steps when you write the series, and write the windows of each split; or pass group_by="series".'
        )
    conversion = Conversion(output, options, running)

    def spool(folder: str) -> SpooledSource:
        base = conversion.base()
        are_steps, layout = _as_series(series, base, conversion.output, options)
        declared = _declared_fields(records, fields, base)
        if are_steps:
            tables = SeriesTables(records, as_list(dna), declared, length_field, layout)
            return tables.spool(folder, split, options.split_options.of_series(options.seed, base), explained)
        writer = SpoolWriter(
            folder,
            split,
            as_list(dna),
            declared,
            skip_bad_records=skip_bad_records,
            length_field=length_field,
            writing=explained,
        )
        feed(writer, records, options.seed)
        spools = writer.finish()
        if not spools:
            raise DataError("There are no records to write. If they come from a generator, was it used up?")
        if isinstance(declared, Schema):
            schema = Schema(declared.fields, length_field or declared.length_field)
        else:
            schema = schema_of_spools(spools, length_field)
        return SpooledSource.of(folder, spools, split, schema)

    return conversion.run_once(spool)


def _declared_fields(
    records: PythonRecords, fields: Sequence[Field], base: Manifest | None
) -> Schema | list[Field]:
    """The user's own, within the schema of the records themselves or of the dataset that they join."""
    if not isinstance(fields, Iterable) or not all(isinstance(field, Field) for field in fields):
        raise UsageError(
            f'fields is a list of Field objects, as in [Field("x", "array", "float32", (None,))], not {fields!r}.'
        )
    if isinstance(records, Records):
        schema = schema_of_view(records)
    elif base is None:
        return list(fields)
    else:
        schema = base.schema
    changed = {schema[field.name].name: field for field in fields}
    return Schema(tuple(changed.get(field.name, field) for field in schema), schema.length_field)
