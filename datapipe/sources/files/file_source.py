"""The source made of HDF5, FASTA and FASTQ files."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from datapipe._core.typed_json import NOT_STORED
from datapipe.format.schema import Schema
from datapipe.sources import paths
from datapipe.sources.file_reader import FileOptions, Legend
from datapipe.sources.files.joining import join_files
from datapipe.sources.files.slab_maker import make_slab
from datapipe.sources.files.source_file import READERS, SourceFile
from datapipe.sources.files.tasks import FileTasks
from datapipe.sources.slab import Slab
from datapipe.sources.source import Source, check_unchanged
from datapipe.sources.syntax import FieldSpec, parse_field


@dataclass(frozen=True)
class FileSource(Source):
    """Files whose records follow each other. `open_files` makes one.

    Attributes:
        specs: the fields as the user asked for them. The schema has one more for each that has `pad`.
        file_options: what holds for all files.
        legends: what the fields' numbers stand for. The manifest keeps them, to check appended files by.
    """

    kind: ClassVar[str] = "files"
    schema: Schema
    inputs: Sequence[SourceFile]
    specs: Sequence[FieldSpec]
    file_options: FileOptions
    legends: Sequence[Legend] = dataclasses.field(default=(), metadata=NOT_STORED)

    @property
    def task_bytes(self) -> int:
        return self.file_options.limits.task_bytes or super().task_bytes

    @cached_property
    def _tasks(self) -> FileTasks:
        return FileTasks(self.inputs, self.task_bytes)

    @property
    def task_count(self) -> int:
        return self._tasks.count

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        for number, runs in self._tasks.spans(task):
            file = self.inputs[number]
            specs = [spec.in_split(file.split) for spec in self.specs]
            check_unchanged(file.stamps)
            for records in READERS[file.format].read(file.path, specs, self.schema, runs, self.file_options):
                yield make_slab(records, specs, self.schema, file, number, skip_bad_records)
            check_unchanged(file.stamps)

    def options(self) -> dict[str, Any]:
        return {
            "fields": [str(spec) for spec in self.specs],
            "inputs": [[file.path, file.split] for file in self.inputs],
            "quality_offset": self.file_options.quality_offset or 33,
            "marked_splits": self.file_options.marked_splits,
            "legends": [[legend.field, legend.topic, list(legend.entries)] for legend in self.legends],
        }

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> Source:
        specs, file_options = as_converted(options)
        inputs = [(paths.expand([path])[0], split) for path, split in options["inputs"]]
        joined = join_files(inputs, specs, file_options)
        return cls(joined.schema, joined.files, specs, file_options)

    def only(self, names: Collection[str]) -> Source:
        """Fields with wildcards stay, since together they decide what the records are."""
        needed = {
            spec.name
            for spec in self.specs
            if spec.name in names or spec.wildcards or (spec.pad and spec.shape_field in names)
        }
        needed |= {self.schema[name].follows or name for name in needed}
        specs = [spec for spec in self.specs if spec.name in needed]
        needed |= {spec.shape_field for spec in specs if spec.pad}
        return replace(self, schema=Schema.of([f for f in self.schema if f.name in needed]), specs=specs)


def as_converted(made: Mapping[str, Any]) -> tuple[list[FieldSpec], FileOptions]:
    """The fields and options that read a dataset's inputs as they were read then, with nothing left to decide."""
    specs = [parse_field(text) for text in made["fields"]]
    settled = [replace(spec, fill=True, raw=not spec.physical) for spec in specs]
    return settled, FileOptions(made.get("quality_offset", 33), made.get("marked_splits", False))
