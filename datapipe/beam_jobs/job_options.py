"""The settings that decide a dataset's bytes."""

from typing import Any

from datapipe._core.checks import check_int
from datapipe._version import VERSION
from datapipe.errors import UsageError
from datapipe.format.manifest import MAX_SHARDS


def writing_settings(num_shards: int | None, seed: int, shuffle: bool) -> dict[str, Any]:
    """What any job needs. `made` is what the manifest will say of it."""
    if num_shards is not None and (num_shards := check_int("num_shards", num_shards)) > MAX_SHARDS:
        raise UsageError(f"A split has at most {MAX_SHARDS:,} shards, not {num_shards:,}.")
    chosen = {"num_shards": num_shards, "seed": check_int("seed", seed, 0), "shuffle": bool(shuffle)}
    return {**chosen, "splits": [], "made": {"datapipe": VERSION, **chosen}}
