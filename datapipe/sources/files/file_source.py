"""The source made of HDF5, FASTA and FASTQ files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from datapipe.format.schema import Schema
from datapipe.sources import paths
from datapipe.sources.catalog import Catalog, catalog_of
from datapipe.sources.reading import read_slabs
from datapipe.sources.slab import Slab
from datapipe.sources.source import Input, Source


@dataclass(frozen=True)
class FileSource(Source):
    kind: ClassVar[str] = "files"
    schema: Schema
    inputs: Sequence[Input]
    catalog: Catalog

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        return cls(catalog.schema, [Input(f.path, f.split, f.count, f.size) for f in catalog.files], catalog)

    @property
    def task_count(self) -> int:
        return len(self.catalog.tasks)

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        for span in self.catalog.tasks[task]:
            yield from read_slabs(self.catalog, span, skip_bad_records)

    def to_json(self) -> dict[str, Any]:
        return self.catalog.to_json()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls.of(Catalog.from_json(dict(data)))

    def options(self) -> dict[str, Any]:
        return {"fields": self.catalog.fields, "inputs": [[file.path, file.split] for file in self.inputs]}

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> Source:
        inputs = [(paths.expand([path])[0], split) for path, split in options["inputs"]]
        return cls.of(catalog_of(inputs, options["fields"], lambda _: None, None))

    def only(self, names: Collection[str]) -> Source:
        return self.of(self.catalog.only(*names)) if len(names) == 1 else self
