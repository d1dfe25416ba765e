"""The source that reads spools."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, Self

from datapipe.errors import DataError
from datapipe.format.schema import Field, Schema
from datapipe.sources.python.spool import ORIGIN, Spool, read_spool
from datapipe.sources.slab import Slab
from datapipe.sources.source import SLAB_BYTES, Input, Source
from datapipe.storage import join


@dataclass(frozen=True)
class SpooledSource(Source):
    """Records from Python. They count as the rows of one input.

    Attributes:
        folder: of the spools.
        spools: the name and the first row of each.
    """

    kind: ClassVar[str] = "python"
    schema: Schema
    inputs: Sequence[Input]
    folder: str
    spools: list[tuple[str, int]]

    @classmethod
    def of(cls, folder: str, spools: Sequence[Spool], split: str, schema: Schema) -> Self:
        counts = [spool.count for spool in spools]
        whole = Input(ORIGIN, split, sum(counts), sum(spool.size for spool in spools))
        first_rows = accumulate(counts, initial=0)
        return cls(schema, [whole], folder, [(spool.name, row) for spool, row in zip(spools, first_rows)])

    @property
    def content(self) -> list[object]:
        """JSON that is the same whenever the same records are spooled."""
        checksums = [name.partition("-")[0] for name, _ in self.spools]
        return [self.schema.to_json(), self.inputs[0].split, checksums]

    @cached_property
    def _spools_in_task(self) -> int:
        return max(self.task_bytes // SLAB_BYTES, 1)

    @property
    def task_count(self) -> int:
        return -(-len(self.spools) // self._spools_in_task)

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        """Bad records were dealt with when the spools were written."""
        first = task * self._spools_in_task
        for name, first_row in self.spools[first : first + self._spools_in_task]:
            yield read_spool(join(self.folder, name), self.schema, self.inputs[0].split, first_row)

    def to_json(self) -> dict[str, Any]:
        whole = self.inputs[0]
        return {
            "schema": self.schema.to_json(),
            "input": [whole.split, whole.count, whole.size],
            "folder": self.folder,
            "spools": self.spools,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        spools = [(name, row) for name, row in data["spools"]]
        return cls(Schema.from_json(data["schema"]), [Input(ORIGIN, *data["input"])], data["folder"], spools)


def schema_of_spools(spools: Sequence[Spool], length_field: str | None = None) -> Schema:
    """The schema that holds the records of all spools, which different workers may have checked."""
    described = [spool.fields for spool in spools if spool.fields]
    if not described:
        cause = "Every record was skipped as bad" if spools else "There are no records to write"
        raise DataError(f"{cause}. Check what gives the records.")
    names = list(described[0])
    for fields in described:
        if fields.keys() != set(names):
            raise DataError(
                f"Some records have the fields {', '.join(names)}, and others {', '.join(fields)}. "
                "Give every record the same fields."
            )
    return Schema.of([_merged(name, [fields[name] for fields in described]) for name in names], length_field)


def _merged(name: str, found: list[Field | None]) -> Field:
    distinct = list(dict.fromkeys(found))
    known = [field for field in distinct if field is not None]
    if not known:
        return Field(name, "array", "float64", (None,))  # as NumPy takes an empty list
    if len(distinct) == 1:
        return known[0]
    variable = [replace(field, shape=(None, *field.shape[1:])) for field in known]
    for field, as_variable in zip(known, variable):
        if as_variable != variable[0] or not field.shape:
            other = next((other.describe() for other in known if other != field), "an empty list")
            raise DataError(
                f"{name} is {field.describe()} in some records, and {other} in others. Give all records one "
                "dtype and shape, as with np.asarray(x, dtype): only the first axis may vary."
            )
    return variable[0]
