"""What `datapipe inspect` reports of a source file: what it holds, and the command that converts it."""

from dataclasses import replace
from typing import Any

from datapipe._core.notices import shell_command
from datapipe.errors import DataError, UsageError
from datapipe.sources import paths
from datapipe.sources.autodetect.choice import Choice, Reading, choose
from datapipe.sources.autodetect.contents import Entry
from datapipe.sources.fastx import fastx_reader
from datapipe.sources.file_formats import format_of
from datapipe.sources.files.named_inputs import NamedInputs
from datapipe.sources.files.suggestions import that_work, tried
from datapipe.sources.hdf5.types import name_of_type

_MOST_NOTES = 20


def inspect_source(pattern: str) -> dict[str, Any]:
    """Of a file, or the first that a glob matches.

    `ambiguous` says why `command` is doubtful, if it is. `readings` has it and the other plausible ones.
    """
    given, command = NamedInputs([pattern], []), paths.gen_command([pattern], "dataset")
    path = given.first_files[0]
    file_format, choice = format_of(path), choose(path, [], len(given.first_files) > 1)
    readings, doubt = _tried(choice, given)
    if file_format == "FASTQ" and fastx_reader.may_be_phred64(path):
        doubt, usual = "its qualities look like Phred+64, as Illumina wrote them before 2011", readings[0]
        readings = [
            replace(usual, result=f"Phred+{n}", options=["--quality-offset", n]) for n in ("64", "33")
        ]
    if not readings:
        doubt = doubt or "it has no records"
    notes = [*choice.remarks[:_MOST_NOTES], *(readings[0].notes() if readings else ())]
    commands = [shell_command([*command, *reading.flags()]) for reading in readings]
    return {
        "path": path,
        "format": file_format,
        "entries": [_entry(entry) for entry in choice.entries],
        "ambiguous": doubt,
        "notes": list(dict.fromkeys(notes)),
        "readings": [{"gives": reading.result, "command": line} for reading, line in zip(readings, commands)],
        "command": commands[0] if commands else shell_command([*command, "-f", "NAME=PATH"]),
    }


def _tried(choice: Choice, given: NamedInputs) -> tuple[list[Reading], str | None]:
    """The readings with what they give, and the doubt. An evident reading that fails is kept, with the cause."""
    if choice.doubt:
        return that_work(choice.readings, given), choice.doubt
    try:
        return [tried(reading, given) for reading in choice.readings], None
    except (DataError, UsageError) as error:
        return choice.readings, str(error).removeprefix(f"{choice.path}: ").rstrip(".")


def _entry(entry: Entry) -> dict[str, Any]:
    return {
        "path": entry.pattern,
        "attribute": entry.attribute is not None,
        "type": name_of_type(entry.dtype),
        "shape": list(entry.shape),
        "members": entry.members,
        "storage": entry.storage,
    }
