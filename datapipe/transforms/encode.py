"""`OneHot` and `Kmers`: base ids in the forms that models take."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from datapipe._core.arrays import backend_of, is_tensor
from datapipe._core.base_ids import MASKED, KmerNumbers, channel_ids, one_hot_rows
from datapipe.dna import KmerEncoder
from datapipe.errors import DataError, UsageError
from datapipe.transforms.base import BuiltIn, Draw, Setting
from datapipe.transforms.batch_fields import LABELS, Batch, BatchFields
from datapipe.transforms.positions import Positions


@dataclass(frozen=True)
class OneHot(BuiltIn):
    """Replaces base ids `[rows, length]` by one-hot rows `[rows, length, 4]`.

    Padding, and bases that `MaskTokens` has hidden, are all zeros. Put it last among the transforms of DNA.

    Args:
        field: the DNA field. By default the length field if it is DNA, or else the first that is.
        order: the base of each channel. An order that names N, such as ACGTN, gives N a fifth channel.
        dtype: of the result. A narrower one, such as "float16", is quicker to make and to send to a device.
        n_value: what N has in every channel, if it has no channel of its own. 0 and 0.25 are usual.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, transforms=[OneHot(dtype="float16")])
    """

    field: str | None = None
    _: KW_ONLY
    order: str = "ACGT"
    dtype: Any = "float32"
    n_value: float = 0.0

    _expands = True

    def __post_init__(self) -> None:
        channel_ids(self.order)

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        name = fields.base_ids(self, self.field, batch).name
        ids = batch[name]
        if not is_tensor(ids) and ids.max(initial=0) > MASKED:
            raise DataError(f"A transform has put the id {ids.max()} into {name}. Base ids run from 0 to 5.")
        return batch | {name: one_hot_rows(ids, self.order, self.dtype, self.n_value)}


@dataclass(frozen=True)
class Kmers(BuiltIn):
    """Replaces base ids by the int32 tokens of `KmerEncoder(k)`, and the field's length by their number.

    Fields that follow it keep one row for each base. It cannot be used on packed batches.

    Args:
        k: the bases in a token, or a `datapipe.dna.KmerEncoder`.
        field: the DNA field. By default the length field if it is DNA, or else the first that is.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, transforms=[Kmers(6)])
    """

    k: int | KmerEncoder
    field: str | None = None

    @property
    def _encoder(self) -> KmerEncoder:
        return self.k if isinstance(self.k, KmerEncoder) else KmerEncoder(self.k)

    def _prepare(self, setting: Setting) -> BuiltIn:
        if setting.fields.packed:
            raise UsageError("K-mers would join the ends of packed records. Use Buckets with Kmers.")
        if any(isinstance(earlier, BuiltIn) and LABELS in earlier._adds for earlier in setting.earlier):
            raise UsageError("Kmers would leave the labels as bases. Put it before MaskTokens and NextToken.")
        return self

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        field = fields.base_ids(self, self.field, batch)
        encoder, ids = self._encoder, batch[field.name]
        # `PadValues` may have filled the padding with bases.
        ids = ids * backend_of(ids).cast(Positions(batch, field, fields).real, "uint8")
        changed = {field.name: KmerNumbers(encoder.k, encoder.delimiter).tokens(ids)}
        length_key = f"{field.name}_length"
        if length_key in batch:
            changed[length_key] = (batch[length_key] + encoder.k - 1) // encoder.k
        return batch | changed
