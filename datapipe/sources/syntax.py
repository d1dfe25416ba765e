"""The field syntax, `NAME=PATH[,OPTION]...`."""

import re
from dataclasses import dataclass, replace

from datapipe._core.checks import did_you_mean
from datapipe.dna import _channel_ids
from datapipe.errors import UsageError
from datapipe.format.schema import DTYPES, check_name

_FLAGS = ("dna", "trim", "invert")
_VALUES = ("dna", "follows", "bin", "offsets", "column", "axis", "shape", "dtype")
_TOKEN = re.compile(r"\\[\\,@*{]|\{split\}|.", re.DOTALL)


def escape(path: str) -> str:
    return re.sub(r"([\\,@*{])", r"\\\1", path)


def unescape(text: str) -> str:
    return re.sub(r"\\([\\,@*{])", r"\1", text)


def split_at(text: str, separator: str) -> list[str]:
    """Splits where `separator` is not escaped. The parts stay escaped."""
    parts = [""]
    for token in _TOKEN.findall(text):
        if token == separator:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def natural_key(name: str) -> tuple[list[tuple[str, int]], str]:
    """Sorts `2` before `10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,100})", name)], name


@dataclass(frozen=True)
class FieldSpec:
    """One parsed field. `path`, `attribute` and `offsets` are still escaped."""

    name: str
    path: str
    attribute: str | None = None
    dna: bool = False
    order: str | None = None
    trim: bool = False
    invert: bool = False
    follows: str | None = None
    bin: int = 1
    offsets: str | None = None
    column: str | None = None
    axis: int = 0
    shape: tuple[int, ...] | None = None
    dtype: str | None = None

    @property
    def wildcards(self) -> int:
        return len(split_at(self.path, "*")) - 1

    @property
    def place(self) -> str:
        """For messages."""
        attribute = "" if self.attribute is None else f"@{self.attribute}"
        return unescape(f"/{self.path}{attribute}" + (f" column {self.column}" if self.column else ""))

    def in_split(self, split: str) -> "FieldSpec":
        def fill(text: str | None) -> str | None:
            return text and split.join(split_at(text, "{split}"))

        return replace(
            self, path=fill(self.path) or "", attribute=fill(self.attribute), offsets=fill(self.offsets)
        )


def parse_field(text: str) -> FieldSpec:
    if not isinstance(text, str):
        raise UsageError(f"A field is text such as 'y=data/y', not {text!r}.")
    try:
        return _parse(text)
    except UsageError as error:
        raise UsageError(f"In the field {text!r}: {error}") from None


def _parse(text: str) -> FieldSpec:
    head, *options = split_at(text, ",")
    name, equals, location = head.partition("=")
    if not equals or not location:
        raise UsageError("Write NAME=PATH[,OPTION]..., such as y=data/y or s=seqs,dna.")
    check_name("field", name.strip())
    path, *attribute = split_at(location, "@")
    if len(attribute) > 1 or attribute == [""]:
        raise UsageError(r"Write one attribute as PATH@NAME, and an @ that is part of a name as \@.")
    given: dict[str, str] = {}
    for option in options:
        key, equals, value = option.strip().partition("=")
        if key not in _FLAGS + _VALUES:
            raise UsageError(
                f"There is no option {key!r}.{did_you_mean(key, _FLAGS + _VALUES)} The options are "
                rf"{', '.join(dict.fromkeys(_FLAGS + _VALUES))}; a comma in a path is written \,."
            )
        if key in given:
            raise UsageError(f"{key} is given twice.")
        if key not in (_VALUES if value else _FLAGS) or (equals and not value):
            raise UsageError(f"Write {key}=VALUE." if key in _VALUES else f"{key} takes no value.")
        given[key] = value
    spec = FieldSpec(
        name.strip(),
        "/".join(part for part in path.split("/") if part),
        attribute[0] if attribute else None,
        dna="dna" in given,
        order=given.get("dna", "").upper() or None,
        trim="trim" in given,
        invert="invert" in given,
        follows=given.get("follows"),
        bin=_integer("bin", given.get("bin", "1")),
        offsets=given["offsets"].strip("/") if "offsets" in given else None,
        column=unescape(given["column"]) if "column" in given else None,
        axis=_integer("axis", given.get("axis", "0")),
        shape=_shape(given["shape"]) if "shape" in given else None,
        dtype=_dtype(given["dtype"]) if "dtype" in given else None,
    )
    if spec.order:
        _channel_ids(spec.order)
    conflicts = {
        "bin needs follows, and must be at least 1.": spec.bin < 1 or ("bin" in given and not spec.follows),
        "DNA is stored as base ids; leave out dtype and invert.": spec.dna and (spec.dtype or spec.invert),
        "A field that follows another is cut with it; leave out trim.": spec.follows and spec.trim,
        "offsets cannot be used with a wildcard or an attribute.": spec.offsets
        and (spec.wildcards or attribute),
    }
    for message, applies in conflicts.items():
        if applies:
            raise UsageError(message)
    return spec


def _integer(option: str, text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,12}", text):
        raise UsageError(f"{option} takes whole numbers, not {text!r}.")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    shape = () if text == "scalar" else tuple(_integer("shape", size) for size in text.split("x"))
    if any(size < 1 for size in shape[shape[:1] == (-1,) :]):
        raise UsageError("Write a shape as 16x16x1, or as scalar. Only its first size may be -1.")
    return shape


def _dtype(text: str) -> str:
    if text not in DTYPES:
        raise UsageError(f"There is no dtype {text!r}.{did_you_mean(text, DTYPES)} Use {', '.join(DTYPES)}.")
    return text
