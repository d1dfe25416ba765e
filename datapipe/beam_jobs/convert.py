"""`datapipe.convert`: from HDF5, FASTA or FASTQ files to a dataset."""

import os
from collections.abc import Sequence
from typing import Any

from datapipe._core.terminal import shell_command
from datapipe.beam_jobs.appending import splits_to_repeat
from datapipe.beam_jobs.conversion import Conversion
from datapipe.beam_jobs.job.failures import explained
from datapipe.beam_jobs.job_options import RunOptions, WriteOptions
from datapipe.sources.basenji import BasenjiSource, basenji_folder_among
from datapipe.sources.files.open_files import open_files
from datapipe.sources.paths import Inputs, as_list, input_patterns
from datapipe.sources.splits.split_options import Assignments, Shares, SplitOptions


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
        runner: `"local"`, `"dask"`, `"dataflow"` or the name of a Beam runner.
        beam_options: flags for Beam, such as `["--project=mine", "--region=us-central1"]`.
        scratch: a folder for the shuffle's files, which are as large as the dataset.
        quiet: prints neither progress nor the summary.

    Returns:
        `path`; `splits`, with the `records`, `shards` and `bytes` of each; this call's counts `read`, `written`
        and `skipped`; `changes`, which counts by field the values that were changed on purpose; `notices`, what
        was said of the inputs; and `notes`, the summary's further sentences.
        After a Dataflow dry run, only `path`.

    Raises:
        UsageError: for a wrong call.
        DataError: for a problem with the data.
        DatapipeError: if the job failed otherwise. The same call then resumes it.

    Example:
        summary = datapipe.convert("reads.h5", "reads", ["s=sequence,dna", "y=label"], holdout={"valid": 0.1})
        print(summary["splits"]["valid"]["records"])
    """
    options = WriteOptions(
        num_shards=num_shards,
        seed=seed,
        shuffle=shuffle and not no_shuffle,
        skip_bad_records=skip_bad_records,
        compress=compress,
        append=append,
        overwrite=overwrite,
    )
    split_options = SplitOptions.parse(holdout, group_by, assign, split_by)
    running = RunOptions(runner, workers, as_list(beam_options), scratch=scratch, quiet=quiet)
    conversion = Conversion(output, options, running)
    named_splits = as_list(splits) + as_list(split)
    inputs = input_patterns(inputs)
    if folder := basenji_folder_among(inputs, has_fields=bool(fields or preset)):
        return conversion.run(BasenjiSource.open(folder, named_splits, conversion.notice), split_options)
    base = conversion.base()
    if base and not fields and not preset:
        fields = base.made.get("fields")
        if fields:
            flags = shell_command(word for field in fields for word in ("-f", field))
            conversion.say(f"Taking the dataset's fields: {flags}")
    if base and not named_splits:
        named_splits = splits_to_repeat(base, as_list(inputs) + as_list(fields))
    with explained():
        source = open_files(
            inputs,
            fields,
            named_splits,
            conversion.notice,
            length_field=length_field,
            preset=preset,
            base_order=base_order,
            quality_offset=quality_offset,
            output=os.fspath(output),
            earlier=[part.made for part in base.parts] if base else [],
            progress=conversion.say,
        )
    return conversion.run(source, split_options)
