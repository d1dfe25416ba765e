"""`PadValues`: padding other than zero."""

from collections.abc import Mapping
from dataclasses import dataclass

from datapipe.transforms.base import BuiltIn, Draw
from datapipe.transforms.batch_fields import Batch, BatchFields
from datapipe.transforms.masks import fill_padding


@dataclass(frozen=True)
class PadValues(BuiltIn):
    """Pads with other values than 0. Filler rows get them too.

    Args:
        values: the value for each field, which its dtype must be able to hold. After `MaskTokens` or `NextToken`,
            `labels` gets its value wherever `label_mask` is false.

    Example:
        transforms = [NextToken(), PadValues({"labels": -100})]  # what PyTorch's cross entropy ignores
    """

    values: Mapping[str, float]

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        changed = {}
        for name, value in self.values.items():
            is_made = name in batch and name not in fields.by_name
            if not is_made:
                fields.array(name, batch)
            changed[name] = fill_padding(batch, name, fields, batch[name], value)
        return batch | changed
