"""The one type that a field must have in all the files or blocks that are joined."""

from collections.abc import Sequence
from dataclasses import replace

from datapipe.errors import DataError
from datapipe.format.schema import Field
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.reshaping import pad_for
from datapipe.sources.wording import field_flags


class Mismatch(DataError):
    """Files or blocks differ. They agree once `field` gives way to `mended`, which may be nothing."""

    def __init__(self, message: str, field: str = "", mended: Sequence[FieldSpec] = ()) -> None:
        super().__init__(message)
        self.field, self.mended = field, mended

    def mend(self, specs: Sequence[FieldSpec]) -> list[FieldSpec]:
        return [new for spec in specs for new in (self.mended if spec.name == self.field else [spec])]


def common_field(spec: FieldSpec, found: Sequence[tuple[str, Field]]) -> Field:
    """Given the field's type in each of several places, which messages name.

    The first axis may differ where a record is a dataset or a block's row, and the length then varies.
    """
    places, fields = [place for place, _ in found], [field for _, field in found]
    may_vary = spec.wildcards or spec.rows or spec.whole
    if may_vary and len({field.shape[:1] for field in fields}) > 1:
        fields = [
            replace(field, shape=(None, *field.shape[1:])) if field.shape else field for field in fields
        ]
    first = fields[0]
    for place, field in zip(places, fields):
        if field.enum != first.enum:
            differing = set(field.enum or ()) ^ set(first.enum or ())
            name, code = min(differing, key=lambda member: (member[1], member[0]))
            raise DataError(
                f"The codes of {spec.name} mean different things in {places[0]} and {place}: only one has "
                f"{name}={code}. Save both with the same categories, leave the field out, or convert the files "
                "apart."
            )
        if field != first:
            pad = None if spec.has_letters else pad_for([field.shape for field in fields])
            raise Mismatch(
                f"{spec.name} is {first.describe()} in {places[0]} but {field.describe()} in {place}. "
                f"{_remedy(spec, fields)}, or convert them apart.",
                spec.name,
                [replace(spec, pad=pad, as_typed=None) if pad else spec],
            )
    return first


def _remedy(spec: FieldSpec, fields: list[Field]) -> str:
    shapes = [field.shape for field in fields]
    if len(set(shapes)) == 1:
        return "Make them agree with dtype"
    sizes = pad_for(shapes)
    if sizes is None:
        return "Make them agree with shape"
    if spec.has_letters:
        return f"Let the length vary, with {field_flags(replace(spec, rows=True).render())}"
    remedy = f"Pad them to one size, with {field_flags(replace(spec, pad=sizes).render())}"
    if not (spec.wildcards or spec.rows or spec.whole):
        remedy += " (if each file is one record, add whole to every field instead)"
    return remedy
