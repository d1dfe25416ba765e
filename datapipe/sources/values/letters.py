"""Letters to ids from 1, a slab at a time: DNA, protein, or any alphabet."""

import functools
import string
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from datapipe._core.base_ids import BASES
from datapipe._core.ragged import Ragged
from datapipe.sources.values.findings import Findings, first_in_each

PROTEIN = "ACDEFGHIKLMNPQRSTVWYX"
_INVALID = 255
_MEND = "Mend the source"


@dataclass(frozen=True)
class _Encoding:
    """A byte's entry in `table` is its id, up to `last_id`.

    The entries above it stand for `substitutes`, in order: kinds of letter that get the last id, and are counted.
    """

    table: bytes
    last_id: int
    substitutes: tuple[str, ...]
    member: str

    @classmethod
    def of(cls, ids: Mapping[str, int], substitutes: Mapping[str, str], member: str) -> "_Encoding":
        table, last_id = bytearray([_INVALID] * 256), max(ids.values())
        for code, letters in enumerate(substitutes.values(), last_id + 1):
            for letter in letters + letters.lower():
                table[ord(letter)] = code
        for letter, code in ids.items():
            table[ord(letter)] = code
        return cls(bytes(table), last_id, tuple(substitutes), member)

    def encode(self, text: Ragged, findings: Findings, remedy: str) -> Ragged:
        ids = np.frombuffer(bytearray(text.values.data).translate(self.table), np.uint8)
        if ids.max(initial=0) > self.last_id:
            reject_letters(text, ids == _INVALID, self.member, findings, remedy)
            for code, what in enumerate(self.substitutes, self.last_id + 1):
                findings.count(what, ids == code, text.offsets)
            np.minimum(ids, np.uint8(self.last_id), out=ids)
        return Ragged(ids, text.offsets)


def _ids_in(alphabet: str) -> dict[str, int]:
    """Case is ignored, unless the alphabet has letters of both."""
    ids = {letter: code for code, letter in enumerate(alphabet, 1)}
    if alphabet.isupper() or alphabet.islower():
        ids |= {letter.swapcase(): code for letter, code in ids.items()}
    return ids


_DNA = _Encoding.of(
    _ids_in(BASES) | {"U": 4, "u": 4},
    {"ambiguity codes stored as N": "RYSWKMBDHV", "X and '.' stored as N": "X.", "gaps stored as N": "-"},
    "a base",
)
_PROTEIN = _Encoding.of(
    _ids_in(PROTEIN),
    {"other letters stored as X": string.ascii_uppercase, "gaps and stops stored as X": "-.*"},
    "an amino acid",
)


def encode_dna(text: Ragged, findings: Findings, remedy: str = _MEND) -> Ragged:
    """Base ids. U is T. Ambiguity codes, X, '.' and gaps are N, so that every position stays where it is."""
    return _DNA.encode(text, findings, remedy)


def encode_protein(text: Ragged, findings: Findings, remedy: str = _MEND) -> Ragged:
    """Ids in `PROTEIN`. Any other letter, a gap and a stop are X."""
    return _PROTEIN.encode(text, findings, remedy)


def encode_letters(text: Ragged, alphabet: str, findings: Findings, remedy: str = _MEND) -> Ragged:
    """Ids in `alphabet`. A record with any other letter is bad."""
    return _encoding_of(alphabet).encode(text, findings, remedy)


@functools.lru_cache(maxsize=16)
def _encoding_of(alphabet: str) -> _Encoding:
    return _Encoding.of(_ids_in(alphabet), {}, f"in the alphabet {alphabet}")


def looks_like_dna(text: Ragged) -> bool:
    """Long enough to be no label, all IUPAC, mostly plain bases, and not just a letter or two that may be codes."""
    letters = text.values.tobytes().upper().replace(b"U", b"T")
    codes = letters.translate(None, b"ACGTN")
    kinds_of_base = sum(base in letters for base in b"ACGT")
    if len(letters) < 8 * len(text) or codes.strip(b"RYSWKMBDHV") or 10 * len(codes) >= len(letters):
        return False
    return kinds_of_base >= 3 or (not codes and len(letters) >= 100 * len(text))


def reject_letters(text: Ragged, wrong: np.ndarray, member: str, findings: Findings, remedy: str) -> None:
    """Rejects each record in which the flat mask `wrong` is set, naming its first such letter."""
    for record, position, at in first_in_each(wrong, text.offsets):
        letter = repr(bytes([text.values[at]])).removeprefix("b")
        findings.reject(record, f"{letter} at position {position} is not {member}", remedy)
