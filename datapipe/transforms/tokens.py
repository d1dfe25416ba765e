"""`MaskTokens` and `NextToken`: the labels of masked and of autoregressive language models."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from datapipe._core.arrays import Array, backend_of, numpy_dtype, spread
from datapipe._core.base_ids import MASKED, KmerNumbers, N
from datapipe._core.checks import check_int
from datapipe._core.hashing import draw as draw_numbers
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.transforms.base import (
    LABEL_MASK,
    LABELS,
    Batch,
    BatchFields,
    BuiltIn,
    Draw,
    Setting,
    Transform,
    check_probability,
    entry,
    is_below,
)
from datapipe.transforms.dna import Kmers
from datapipe.transforms.positions import Positions, real_values


class _TokenLabels(BuiltIn):
    """What both transforms know once they are prepared: whether the tokens are bases, or k-mers of them."""

    _adds = (LABELS, LABEL_MASK)
    _kmers: KmerNumbers | None = None

    def _after(self, field: Field, setting: Setting) -> BuiltIn:
        object.__setattr__(self, "_kmers", _kmers_of(field, setting))
        return self

    def _is_known(self, batch: Batch, field: Field, fields: BatchFields) -> Array:
        """False on the tokens that are no labels: padding, an N, and what `Shift` has filled in."""
        tokens = batch[field.name]
        xp, real = backend_of(tokens), spread(real_values(batch, field.name, fields), tokens)
        if field.kind != "dna":
            return real & xp.ones_like(tokens, "bool")
        return real & ~(xp.equal(tokens, N) if self._kmers is None else self._kmers.has_n(tokens))


@dataclass(frozen=True)
class MaskTokens(_TokenLabels):
    """Hides a share of the tokens behind `mask_id`, for a model that learns to restore them.

    The batch gains `labels`, the tokens before any was hidden (int32, or int64 for wider tokens), and
    `label_mask`, which is true where one is. Padding and N are never hidden. A record has the same positions
    hidden in any bucket and in any packed row. With `label="labels"`, the weight is `label_mask`.

    Args:
        probability: that a token is hidden.
        field: a field with a row of integers in each record. By default the length field, or else the first of
            DNA or letters, or else the only such field.
        mask_id: by default the first id that is no token: 6 for DNA, the one after an alphabet's last letter,
            `vocab_size` after `Kmers`, and otherwise the one after the largest in the training split. An
            embedding needs a row for it. Tokens become int32 if their dtype cannot hold it.

    Example:
        batches = datapipe.numpy_batches("reads", batching=Packing(2048, 8), transforms=[MaskTokens(0.15)])
    """

    probability: float = 0.15
    field: str | None = None
    _: KW_ONLY
    mask_id: int | None = None

    def __post_init__(self) -> None:
        check_probability(self.probability)
        if self.mask_id is not None:
            check_int("mask_id", self.mask_id, 0)

    def _prepare(self, setting: Setting) -> BuiltIn:
        field = _token_field(self, self.field, setting)
        mask_id = _first_free_id(field, setting) if self.mask_id is None else self.mask_id
        return replace(self, field=field.name, mask_id=mask_id)._after(field, setting)

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        field, tokens = _tokens(self, self.field, batch, fields)
        xp, at = backend_of(tokens), Positions(batch, field, fields)
        # A position's number takes the place of the epoch, which the record's draw holds already.
        draws = draw_numbers(at.of_record(draw()), at.numbers, 0)
        hidden = is_below(draws, self.probability) & self._is_known(batch, field, fields)
        labels = _as_labels(tokens)
        assert self.mask_id is not None
        if self.mask_id > np.iinfo(numpy_dtype(tokens.dtype)).max:
            tokens = labels
        masked = xp.where(hidden, xp.scalar(self.mask_id, tokens), tokens)
        return batch | {field.name: masked, LABELS: labels, LABEL_MASK: hidden}


@dataclass(frozen=True)
class NextToken(_TokenLabels):
    """Gives each position the following token as its label, for a model that learns to continue a sequence.

    The batch gains `labels` (int32, or int64 for wider tokens) and `label_mask`. A record's last position has no
    label, so a packed record never predicts its neighbour: there, before an N and on padding, `labels` is 0 and
    `label_mask` is false. The tokens stay as they are. With `label="labels"`, the weight is `label_mask`.

    Args:
        field: a field with a row of integers in each record. By default the length field, or else the first of
            DNA or letters, or else the only such field.

    Example:
        batches = datapipe.numpy_batches("reads", batching=Packing(2048, 8), transforms=[NextToken()])
    """

    field: str | None = None

    def _prepare(self, setting: Setting) -> BuiltIn:
        field = _token_field(self, self.field, setting)
        return replace(self, field=field.name)._after(field, setting)

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        field, tokens = _tokens(self, self.field, batch, fields)
        xp, at = backend_of(tokens), Positions(batch, field, fields)
        following = xp.pad(_as_labels(tokens)[:, 1:], [[0, 0], [0, 1]])
        is_known = xp.cast(self._is_known(batch, field, fields), "int32")
        has_next = (at.numbers + 1 < at.lengths) & (xp.pad(is_known[:, 1:], [[0, 0], [0, 1]]) > 0)
        return batch | {LABELS: xp.where(has_next, following, xp.scalar(0, following)), LABEL_MASK: has_next}


def labelled_field(transforms: Sequence[Transform], fields: BatchFields) -> Field | None:
    """The field whose tokens one of these transforms makes `labels` of."""
    for transform in transforms:
        if isinstance(transform, MaskTokens | NextToken):
            return _token_field(transform, transform.field, Setting(fields))
    return None


def _token_field(user: BuiltIn, name: str | None, setting: Setting) -> Field:
    fields, user_name = setting.fields, type(user).__name__
    fields.check_free(user, *user._adds)
    for key in user._adds:
        if any(isinstance(earlier, BuiltIn) and key in earlier._adds for earlier in setting.earlier):
            raise UsageError(f"{user_name} adds {key}, as an earlier transform does. Use one of them.")
    rows = [field for field in fields.read if _is_row_of_tokens(field, fields)]
    if name is not None:
        choices = [field for field in rows if field is fields.array(name)]
    else:
        planned = [field for field in rows if field.name == fields.schema.length_field]
        letters = [field for field in rows if field.kind == "dna" or field.alphabet]
        choices = planned or letters[:1] or rows
    if len(choices) != 1:
        names = ", ".join(field.name for field in rows) or "none"
        raise UsageError(
            f"{user_name} needs one field with a row of integers in each record, and in packed batches a packed "
            f"one. Name it with field=; the batch has {names}."
        )
    return choices[0]


def _is_row_of_tokens(field: Field, fields: BatchFields) -> bool:
    is_row = field.kind != "text" and len(field.shape) == 1 and np.dtype(field.dtype).kind in "iu"
    return is_row and (fields.is_aligned(field) or not fields.packed)


def _kmers_of(field: Field, setting: Setting) -> KmerNumbers | None:
    for earlier in setting.earlier:
        if isinstance(earlier, Kmers) and setting.fields.dna(earlier, earlier.field) is field:
            return KmerNumbers(earlier._encoder.k, earlier._encoder.delimiter)
    return None


def _first_free_id(field: Field, setting: Setting) -> int:
    if kmers := _kmers_of(field, setting):
        return kmers.count
    if field.kind == "dna":
        return MASKED
    if field.alphabet:
        return len(field.alphabet) + 1
    by_id = setting.statistics(field.name, -1, "Pass mask_id= to MaskTokens.")
    return max(int(np.max(found.max)) for of_id in by_id for found in of_id) + 1


def _tokens(user: BuiltIn, name: str | None, batch: Batch, fields: BatchFields) -> tuple[Field, Array]:
    assert name is not None, "_prepare names the field"
    tokens = entry(batch, name, type(user).__name__)
    if len(tokens.shape) != 2 or numpy_dtype(tokens.dtype).kind not in "iu":
        raise UsageError(f"{type(user).__name__} needs {name} as rows of integers. Put it before OneHot.")
    return fields.by_name[name], tokens


def _as_labels(tokens: Array) -> Array:
    fits = np.can_cast(numpy_dtype(tokens.dtype), np.int32)
    return backend_of(tokens).cast(tokens, "int32" if fits else "int64")
