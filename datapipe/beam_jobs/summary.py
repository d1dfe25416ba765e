"""What a finished job tells its user."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from datapipe.beam_jobs.job.state import RecordCounts, Seal
from datapipe.format.manifest import MANIFEST, Manifest, Split
from datapipe.sources.wording import counted
from datapipe.storage import join


def summarize(
    output: str, seal: Seal, asked_shards: int | None, say: Callable[[str], None]
) -> dict[str, Any]:
    """Prints the summary through `say`, and returns it as `datapipe.convert` does."""
    manifest = Manifest.decode(seal.manifest.encode(), join(output, MANIFEST))
    counts = seal.counts or RecordCounts(**manifest.counts)
    verb = "added" if seal.kept else "written"
    read = counted(counts.read, "record")
    say(f"Read {read}: {counts.written:,} {verb} to {output}, {counts.skipped:,} skipped.")
    for name, split in manifest.splits.items():
        say(f"  {name}: {_describe(split, set(seal.kept), asked_shards)}")
    for field in manifest.schema:
        changes = [f"{count:,} {kind}" for kind, count in counts.changes.get(field.name, {}).items()]
        say(f"  {field.name}: {'; '.join([field.describe(), *changes])}")
    listed = manifest.parts[-1].skipped
    if listed:
        say(f"The skipped records and their reasons are listed in {join(output, listed.name)}.")
    for note in seal.notes:
        say(note)
    splits = {
        name: {"records": split.records, "shards": len(split.shards), "bytes": split.size}
        for name, split in manifest.splits.items()
    }
    return {"path": output, "splits": splits, **asdict(counts), "notes": seal.notes}


def _describe(split: Split, kept: set[str], asked_shards: int | None) -> str:
    shards = counted(len(split.shards), "shard")
    text = f"{counted(split.records, 'record')}, {split.size / 1e6:,.1f} MB in {shards}"
    new_shards = [shard for shard in split.shards if shard.name not in kept]
    if kept and not new_shards:
        text += "; unchanged"
    elif kept:
        text += f"; {counted(sum(shard.records for shard in new_shards), 'new record')}"
    if asked_shards and 0 < len(new_shards) < asked_shards:
        text += " (fewer shards than asked for, so that none is empty)"
    return text
