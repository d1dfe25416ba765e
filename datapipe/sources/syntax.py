"""The field syntax, `NAME=PATH[,OPTION]...`. A path may have wildcards, `{split}` and backslash escapes."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from datapipe._core.base_ids import channel_ids
from datapipe._core.checks import did_you_mean
from datapipe._core.notices import shell_command
from datapipe.errors import UsageError
from datapipe.format.schema import DTYPES, check_name

_TOKEN = re.compile(r"\\[\\,@*{]|\{split\}|\*\*|\[:, ?[0-9]+\]|.", re.DOTALL)
ANY_DEPTH = "**"
Key = tuple[str, ...]
"""What each wildcard of a pattern stands for."""
_FLAGS = ("dna", "protein", "trim", "invert", "rows", "whole", "fill", "physical", "raw")
_VALUES = (
    *("dna", "alphabet", "follows", "bin", "crop", "offsets", "lengths", "column"),
    *("axis", "shape", "pad", "bits", "dtype"),
)
_OPTIONS = tuple(dict.fromkeys(_FLAGS + _VALUES))
_LENGTHS = re.compile(r"(.*?)(?:\[:, ?([0-9]{1,9})\])?", re.DOTALL)


def escape(name: str) -> str:
    return re.sub(r"([\\,@*{])", r"\\\1", name)


def unescape(text: str) -> str:
    return re.sub(r"\\([\\,@*{])", r"\1", text)


def split_at(text: str, *separators: str) -> list[str]:
    """Splits where a separator is not escaped. The parts stay escaped."""
    parts = [""]
    for token in _TOKEN.findall(text):
        if token in separators:
            parts.append("")
        else:
            parts[-1] += token
    return parts


@functools.lru_cache(maxsize=1024)
def literals(pattern: str) -> tuple[str, ...]:
    """What stands around the wildcards."""
    return tuple(map(unescape, split_at(pattern, "*", ANY_DEPTH)))


def count_wildcards(pattern: str) -> int:
    return len(literals(pattern)) - 1


def fill(pattern: str, key: Key) -> str:
    """The real path for a key. A pattern with fewer wildcards uses the key's first parts."""
    first, *rest = literals(pattern)
    return first + "".join(text + literal for text, literal in zip(key, rest))


def stem(pattern: str) -> str:
    """The pattern up to the end of its last part with a wildcard."""
    parts = pattern.split("/")
    last = max(number for number, part in enumerate(parts) if count_wildcards(part))
    return "/".join(parts[: last + 1])


def expression_of(pattern: str) -> re.Pattern[str]:
    """Matches real paths, with a group for each wildcard."""
    return re.compile("([^/]*)".join(map(re.escape, literals(pattern))))


def natural_key(name: str) -> tuple[list[tuple[str, int]], str]:
    """Sorts `2` before `10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,100})", name)], name


@dataclass(frozen=True)
class FieldSpec:
    """One field as a user asks for it. docs/converting.md explains each option.

    `path`, `attribute`, `offsets` and `lengths` are patterns, and so still escaped. `order` is the value of
    `dna=`, `lengths_column` the N of `lengths=PATH[:,N]`, and `as_typed` the text that was parsed, if any.
    """

    name: str
    path: str
    attribute: str | None = None
    column: str | None = None
    rows: bool = False
    whole: bool = False
    axis: int = 0
    offsets: str | None = None
    lengths: str | None = None
    lengths_column: int | None = None
    fill: bool = False
    bits: int | None = None
    physical: bool = False
    raw: bool = False
    shape: tuple[int, ...] | None = None
    dna: bool = False
    order: str | None = None
    protein: bool = False
    alphabet: str | None = None
    trim: bool = False
    dtype: str | None = None
    invert: bool = False
    pad: tuple[int, ...] | None = None
    follows: str | None = None
    bin: int = 1
    crop: int = 0
    as_typed: str | None = field(default=None, compare=False)

    @property
    def wildcards(self) -> int:
        return count_wildcards(self.path)

    @property
    def cut_by(self) -> str | None:
        """The dataset that cuts the values into records, if one does."""
        return self.offsets or self.lengths

    @property
    def has_letters(self) -> bool:
        """Whether it is stored as the ids of letters."""
        return self.dna or self.protein or self.alphabet is not None

    @property
    def shape_field(self) -> str:
        """The name of the field that `pad` adds."""
        return f"{self.name}_shape"

    @property
    def place(self) -> str:
        """For messages."""
        attribute = "" if self.attribute is None else f"@{self.attribute}"
        column = f" column {self.column}" if self.column else ""
        return unescape(f"/{self.path}{attribute}") + column

    def in_split(self, split: str) -> "FieldSpec":
        return self.with_paths(lambda pattern: split.join(split_at(pattern, "{split}")))

    def with_paths(self, change: Callable[[str], str]) -> "FieldSpec":
        """With each of its patterns changed."""
        return replace(
            self,
            path=change(self.path),
            attribute=self.attribute and change(self.attribute),
            offsets=self.offsets and change(self.offsets),
            lengths=self.lengths and change(self.lengths),
        )

    def with_option(self, option: str) -> "FieldSpec":
        """With one more option, such as `raw` or `bits=4`."""
        return parse_field(f"{self},{option}")

    def render(self) -> str:
        """Text that parses to this field."""
        lengths_column = "" if self.lengths_column is None else f"[:,{self.lengths_column}]"
        options: dict[str, str | int | None] = {
            "column": self.column and escape(self.column),
            "rows": self.rows,
            "whole": self.whole,
            "offsets": self.offsets,
            "lengths": self.lengths and self.lengths + lengths_column,
            "axis": self.axis,
            "fill": self.fill,
            "bits": self.bits,
            "physical": self.physical,
            "raw": self.raw,
            "shape": None if self.shape is None else render_shape(self.shape),
            "dna": self.order or self.dna,
            "protein": self.protein,
            "alphabet": self.alphabet and escape(self.alphabet),
            "trim": self.trim,
            "dtype": self.dtype,
            "invert": self.invert,
            "pad": render_shape(self.pad) if self.pad else None,
            "follows": self.follows,
            "bin": self.bin if self.bin > 1 else None,
            "crop": self.crop,
        }
        attribute = "" if self.attribute is None else f"@{self.attribute}"
        given = [key if value is True else f"{key}={value}" for key, value in options.items() if value]
        return ",".join([f"{self.name}={self.path}{attribute}", *given])

    def __str__(self) -> str:
        return self.as_typed or self.render()


def field_flags(*fields: str) -> str:
    """The `-f` of each field, quoted for a shell."""
    return shell_command(word for text in fields for word in ("-f", text))


def render_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def parse_field(text: str) -> FieldSpec:
    if not isinstance(text, str):
        raise UsageError(f"A field is text such as 'y=data/y', not {text!r}.")
    try:
        spec = _parse(text)
        _check_combination(spec)
    except UsageError as error:
        raise UsageError(f"In the field {text!r}: {error}") from None
    return spec


def _parse(text: str) -> FieldSpec:
    head, *options = split_at(text, ",")
    name, equals, location = head.partition("=")
    if not equals or not location:
        raise UsageError("Write NAME=PATH[,OPTION]..., such as y=data/y or s=seqs,dna.")
    check_name("field", name.strip())
    path, *attribute = split_at(location, "@")
    if len(attribute) > 1 or attribute == [""]:
        raise UsageError(r"Write one attribute as PATH@NAME, and an @ that is part of a name as \@.")
    given = _options(options)
    if "follows" not in given and given.keys() & {"bin", "crop"}:
        raise UsageError("bin and crop need follows.")
    lengths = _LENGTHS.fullmatch(given.get("lengths", ""))
    assert lengths
    return FieldSpec(
        name=name.strip(),
        path="/".join(part for part in path.split("/") if part),
        attribute=attribute[0] if attribute else None,
        column=unescape(given["column"]) if "column" in given else None,
        rows="rows" in given,
        whole="whole" in given,
        axis=_integer("axis", given.get("axis", "0")),
        offsets=given["offsets"].strip("/") if "offsets" in given else None,
        lengths=lengths[1].strip("/") or None,
        lengths_column=None if lengths[2] is None else int(lengths[2]),
        fill="fill" in given,
        bits=_integer("bits", given["bits"], minimum=1) if "bits" in given else None,
        physical="physical" in given,
        raw="raw" in given,
        shape=_shape(given["shape"]) if "shape" in given else None,
        dna="dna" in given,
        order=given.get("dna", "").upper() or None,
        protein="protein" in given,
        alphabet=unescape(given["alphabet"]) if "alphabet" in given else None,
        trim="trim" in given,
        dtype=_dtype(given["dtype"]) if "dtype" in given else None,
        invert="invert" in given,
        pad=_pad(given["pad"]) if "pad" in given else None,
        follows=given.get("follows"),
        bin=_integer("bin", given.get("bin", "1"), minimum=1),
        crop=_integer("crop", given.get("crop", "0"), minimum=0),
        as_typed=text,
    )


def _options(options: list[str]) -> dict[str, str]:
    """Each option's value, which is empty for a flag."""
    given: dict[str, str] = {}
    for option in options:
        key, equals, value = option.strip().partition("=")
        if key not in _OPTIONS:
            raise UsageError(
                f"There is no option {key!r}.{did_you_mean(key, _OPTIONS)} The options are "
                rf"{', '.join(_OPTIONS)}; a comma in a path is written \,."
            )
        if key in given:
            raise UsageError(f"{key} is given twice.")
        if equals and key not in _VALUES:
            raise UsageError(f"{key} takes no value.")
        if not value and (equals or key not in _FLAGS):
            raise UsageError(f"Write {key}=VALUE.")
        given[key] = value
    return given


def _check_combination(spec: FieldSpec) -> None:
    if spec.order:
        channel_ids(spec.order)
    if spec.alphabet is not None:
        _check_alphabet(spec.alphabet)
    if sum([spec.dna, spec.protein, spec.alphabet is not None]) > 1:
        raise UsageError("Give only one of dna, protein and alphabet.")
    if spec.has_letters and (spec.dtype or spec.invert or spec.physical):
        raise UsageError("Letters are stored as ids; leave out dtype, invert and physical.")
    if spec.has_letters and spec.pad:
        raise UsageError("Letters keep their length, and are padded in batches; leave out pad.")
    if spec.raw and spec.physical:
        raise UsageError("Give only one of raw and physical.")
    if spec.bits and spec.physical:
        raise UsageError("Bits have no physical values; leave out physical.")
    if spec.follows and spec.trim:
        raise UsageError("A field that follows another is cut with it; leave out trim.")
    if spec.offsets and spec.lengths:
        raise UsageError("Give only one of offsets and lengths.")
    if spec.cut_by and (spec.attribute or spec.whole or (spec.wildcards and not spec.rows)):
        raise UsageError(
            "offsets and lengths cut a dataset's rows. They cannot be used with an attribute or whole, and "
            "with a wildcard they need rows."
        )
    if spec.whole and (spec.rows or spec.wildcards):
        raise UsageError("whole makes one record of a file; leave out rows and wildcards.")


def _check_alphabet(alphabet: str) -> None:
    if not (alphabet.isascii() and alphabet.isprintable() and 0 < len(set(alphabet)) == len(alphabet)):
        raise UsageError(f"{alphabet!r} is not an alphabet. Give printable ASCII letters, each once.")


def _integer(option: str, text: str, minimum: int | None = None) -> int:
    if not re.fullmatch(r"-?[0-9]{1,12}", text):
        raise UsageError(f"{option} takes whole numbers, not {text!r}.")
    if minimum is not None and int(text) < minimum:
        raise UsageError(f"{option} must be at least {minimum}, not {text}.")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    if text == "scalar":
        return ()
    shape = tuple(_integer("shape", size) for size in text.split("x"))
    stated = shape[1:] if shape[0] == -1 else shape
    if any(size < 1 for size in stated):
        raise UsageError("Write a shape as 16x16x1, or as scalar. Only its first size may be -1.")
    return shape


def _pad(text: str) -> tuple[int, ...]:
    return tuple(_integer("pad", size, minimum=1) for size in text.split("x"))


def _dtype(text: str) -> str:
    if text not in DTYPES:
        raise UsageError(f"There is no dtype {text!r}.{did_you_mean(text, DTYPES)} Use {', '.join(DTYPES)}.")
    return text
