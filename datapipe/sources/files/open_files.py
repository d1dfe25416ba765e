"""From the inputs and fields that a user names to a source."""

from collections.abc import Callable, Sequence

from datapipe.sources.catalog import make_catalog
from datapipe.sources.files.file_source import FileSource
from datapipe.sources.paths import Inputs
from datapipe.sources.source import Source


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
) -> Source:
    """Opens every input and raises for whatever can be known to be wrong. Notices go to `say`."""
    return FileSource.of(
        make_catalog(
            inputs, fields, splits, say, length_field=length_field, preset=preset, base_order=base_order
        )
    )
