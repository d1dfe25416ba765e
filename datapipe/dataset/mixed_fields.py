"""Which fields the parts of a mixture have in common, and which parts can share a batch."""

import itertools
from collections.abc import Sequence

from datapipe.dataset.stored_split import StoredSplit
from datapipe.errors import UsageError
from datapipe.format.genomes import genome_settings
from datapipe.format.schema import Field, Schema


def why_not_joinable(parts: Sequence[StoredSplit], name: str) -> str | None:
    """Why one model input cannot take this field from all the parts, or None if it can. Sizes may differ."""
    having = [part for part in parts if name in part.schema]
    for part in parts:
        if name not in part.schema:
            return f"{having[0]} has a field {name}, and {part} has none"
    first = parts[0].schema[name]
    for part in parts[1:]:
        field = part.schema[name]
        other_classes = first.enum and field.enum and set(first.enum) != set(field.enum)
        if _meaning(field) != _meaning(first) or other_classes:
            return f"{name} is {first.describe()} in {parts[0]}, but {field.describe()} in {part}"
    # Each kind of part is compared with each other one: two may have the same tracks, and the first have others.
    kinds = {(part.schema[name], _scaling_option(part)): part for part in parts}
    for one, other in itertools.combinations(kinds.values(), 2):
        if reason := _why_tracks_disagree(one, other, name):
            return reason
    return None if first.follows is None else why_not_joinable(parts, first.follows)


def _why_tracks_disagree(one: StoredSplit, other: StoredSplit, name: str) -> str | None:
    """Parts with the same tracks train one head, so each channel must hold the same track in the same units."""
    ours, theirs = one.schema[name], other.schema[name]
    if not ours.tracks or not theirs.tracks or sorted(ours.tracks) != sorted(theirs.tracks):
        return None
    for channel, (track, their_track) in enumerate(zip(ours.tracks, theirs.tracks)):
        if track != their_track:
            return f"channel {channel} of {name} is the track {track} in {one}, but {their_track} in {other}"
    if ours.scaling and theirs.scaling:
        scalings = list(zip(ours.tracks, ours.scaling, theirs.scaling))
    else:
        scalings = [(ours.tracks[0], _scaling_option(one), _scaling_option(other))]
    for track, scaling, their_scaling in scalings:
        if scaling and their_scaling and scaling != their_scaling:
            return f"the track {track} of {name} is scaled as {scaling!r} in {one}, but as {their_scaling!r} in {other}"
    return None


def _scaling_option(part: StoredSplit) -> str:
    """All that a dataset of format 2 says of its scaling. "exact" has the formulas of "baskerville"."""
    settings = genome_settings(part.manifest)
    return settings[0]["scaling"].replace("exact", "baskerville") if settings else ""


def _meaning(field: Field) -> tuple[object, ...]:
    return (
        field.kind,
        field.dtype,
        field.variable,
        len(field.shape),
        field.follows,
        field.alphabet,
        field.sizes,
    )


def common_schema(parts: Sequence[StoredSplit]) -> Schema:
    """The fields that can be read from all the parts, as the first part has them."""
    first = parts[0].schema
    if len(parts) == 1:
        return first
    for part in parts[1:]:
        if part.schema.length_field != first.length_field:
            raise UsageError(
                f"These fields cannot be joined: the length field of {parts[0]} is {first.length_field}, and "
                f"that of {part} is {part.schema.length_field}. Convert both with the same field names and kinds."
            )
    reasons = {name: why_not_joinable(parts, name) for name in first.names}
    fields = tuple(field for field in first if reasons[field.name] is None)
    essential = first.length_field or first.names[0]
    if not fields or (first.length_field and reasons[first.length_field]):
        raise UsageError(
            f"These fields cannot be joined: {reasons[essential]}. Convert both with the same field names, "
            "dtypes and options."
        )
    return Schema(fields, first.length_field)


def check_joinable(parts: Sequence[StoredSplit], names: Sequence[str]) -> None:
    """Raises unless each of these fields, which some part has, can be read from them all."""
    for name in names:
        reason = why_not_joinable(parts, name)
        if reason:
            raise UsageError(
                f"These fields cannot be joined: {reason}. Read only fields that all parts have alike, as with "
                f"fields={common_schema(parts).names}, or convert the parts with the same fields."
            )


def fields_without_strand(parts: Sequence[StoredSplit]) -> tuple[str, ...] | None:
    """The fields to read by default, if only some parts of a genome's windows have `strand`, as tiled ones do not."""
    if len({"strand" in part.schema for part in parts}) == 1:
        return None
    if not all(genome_settings(part.manifest) for part in parts if "strand" in part.schema):
        return None
    return tuple(dict.fromkeys(name for part in parts for name in part.schema.names if name != "strand"))


def batch_layout(part: StoredSplit, names: Sequence[str]) -> tuple[object, ...]:
    """Rows of two parts can share a batch if this is equal: their arrays, tracks and transforms are then alike."""
    fields = [part.schema[name] for name in names]
    return tuple(
        (field.shape, field.bin, field.crop, field.margin, field.strand_pairs, field.tracks)
        for field in fields
    )
