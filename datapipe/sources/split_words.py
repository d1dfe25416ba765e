"""The words by which people name splits, in the names of files, groups, datasets and lists."""

import re
from collections.abc import Sequence

TRAINING = ("training", "train", "trn")
HELD_OUT = ("validation", "valid", "val", "dev", "eval", "testing", "test", "tst")
WORDS = TRAINING + HELD_OUT


def finder(words: Sequence[str] = WORDS) -> re.Pattern[str]:
    """`trainxdata`, `xTrain` and `ytest` are a split's, and `values`, `latest` and `interval` are not."""
    begins = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=(?<![A-Za-z])[XYxy]))"
    ends = {word: "" if len(word) > 3 and word != "eval" else "(?![a-z])" for word in words}
    return re.compile(f"{begins}(?:{'|'.join(f'(?i:{re.escape(word)}){end}' for word, end in ends.items())})")


def parent_of(splits: Sequence[str]) -> str:
    """The split from which held-out records are taken."""
    training = [split for split in splits if split.lower() in TRAINING]
    return "train" if "train" in splits else (training or splits)[0]


def parted(names: Sequence[str]) -> tuple[str, str] | None:
    """One name that speaks only of training and one that speaks only of held-out data, if there are both."""
    training, held_out = finder(TRAINING), finder(HELD_OUT)
    first = next((name for name in filter(training.search, names) if not held_out.search(name)), None)
    if first is None:
        return None
    second = next((name for name in filter(held_out.search, names) if not training.search(name)), None)
    return None if second is None else (first, second)
