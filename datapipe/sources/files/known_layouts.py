"""Known layouts, as the fields that convert them."""

from datapipe.errors import DataError, UsageError
from datapipe.sources.hdf5.access import find, open_hdf5

PRESETS = ("gene-expression",)


def apply_preset(
    name: str, base_order: str | None, path: str, splits: list[str]
) -> tuple[list[str], list[str]]:
    """The fields and splits of Tensor2Tensor's and early Basenji's `<split>_in`, `_out` and `_na`."""
    if name not in PRESETS:
        raise UsageError(f"There is no preset {name!r}. The presets are: {', '.join(PRESETS)}.")
    if not base_order:
        raise UsageError(
            "The file does not say which channel is which base: Basenji wrote ACGT, and Tensor2Tensor reads "
            "ACTG. Add --base-order ACGT or --base-order ACTG."
        )
    with open_hdf5(path) as file:
        splits = (
            splits or [split for split in ("train", "valid", "test") if f"{split}_in" in file] or ["train"]
        )
        sequence, targets = (find(file, path, f"{splits[0]}_{part}").shape for part in ("in", "out"))
        masked = any(f"{split}_na" in file for split in splits)
    if len(sequence) != 3 or len(targets) != 3 or not targets[1] or sequence[1] % targets[1]:
        raise DataError(
            f"{path}: {splits[0]}_in is {list(sequence)} and {splits[0]}_out is {list(targets)}, not [n, L, 4] "
            "and [n, T, P] with L a multiple of T. Name the fields with -f."
        )
    aligned = f"follows=sequence,bin={sequence[1] // targets[1]}"
    fields = [f"sequence={{split}}_in,dna={base_order}", f"targets={{split}}_out,{aligned}"]
    return fields + [f"mask={{split}}_na,{aligned},invert"] * masked, splits
