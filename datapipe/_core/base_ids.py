"""The ids that stand for bases and k-mers, and the tables that turn them into one another, letters and one-hot rows.

Ids are 0 padding, 1 A, 2 C, 3 G, 4 T and 5 N. `datapipe.dna` is the public face of this module.

K-mers have Tensor2Tensor's numbers. Its vocabulary is padding, an end mark, and then all words of 1 to k letters in
sorted order, which is a depth-first walk of a five-way tree. So a word's number is a sum over its letters: each skips
the subtrees of the smaller letters at its depth, and goes one node down.
"""

import numpy as np

from datapipe._core.arrays import Array, backend_of
from datapipe.errors import UsageError

BASES = "ACGTN"
N = 5
MASKED = 6  # what `transforms.MaskTokens` leaves in a batch; never stored
# Marks for the letters that are stored as N, and counted.
AMBIGUOUS = 6  # an IUPAC code other than N
UNKNOWN = 7  # X
GAP = 8
INVALID = 255
_COMPLEMENT = np.array([0, 4, 3, 2, 1, N], np.uint8)
_LETTERS = "ACGNT"  # in ASCII order, which is the order of the tokens
_RANK_OF_BASE = np.array([0, 0, 1, 2, 4, 3], np.int32)
_RESERVED = 2  # padding and the end mark


def letter_table(last_mark: int) -> bytes:
    """Each letter's id or mark, for `bytes.translate`. Letters with a later mark are INVALID, like all others."""
    codes = {"A": 1, "C": 2, "G": 3, "TU": 4, "N": N, "RYSWKMBDHV": AMBIGUOUS, "X": UNKNOWN, "-.": GAP}
    table = bytearray([INVALID]) * 256
    for letters, code in codes.items():
        if code <= last_mark:
            for letter in letters + letters.lower():
                table[ord(letter)] = code
    return bytes(table)


ID_OF_LETTER = letter_table(AMBIGUOUS)
"""For text that a program gives, which may hold only the IUPAC codes."""


def channel_ids(order: str) -> list[int]:
    """The base id of each channel of a one-hot array."""
    letters = order.upper().replace("U", "T")
    if sorted(letters) not in (sorted("ACGT"), sorted(BASES)):
        raise UsageError(f"{order!r} is not a base order. Name each of A, C, G and T once, such as ACGT.")
    return [BASES.index(letter) + 1 for letter in letters]


def complement(ids: Array) -> Array:
    """The partner of each base. Padding and N stay."""
    xp = backend_of(ids)
    return xp.take(xp.cast(_COMPLEMENT, ids.dtype), ids)


def one_hot_table(order: str, n_value: float) -> np.ndarray:
    """The float32 row of each id that a byte can hold. Padding and ids above N have zeros."""
    channels = channel_ids(order)
    table = np.zeros((256, len(channels)), np.float32)
    if N not in channels:
        table[N] = n_value
    table[channels, range(len(channels))] = 1.0
    return table


class KmerNumbers:
    """The tokens of one `k` and delimiter.

    Attributes:
        count: of all tokens.
        delimiter_id: the delimiter's token, which is sorted in among the words; `count` if there is none.
    """

    def __init__(self, k: int, delimiter: str | None) -> None:
        self._k = k
        self._delimiter = delimiter or ""
        self._subtree_sizes = [(5 ** (k - depth) - 1) // 4 for depth in range(k)]
        self.count = _RESERVED + len(_LETTERS) * self._subtree_sizes[0]
        self.delimiter_id = self.count
        if delimiter is not None:
            smaller_letters = sum(letter < delimiter for letter in _LETTERS)
            self.delimiter_id = _RESERVED + smaller_letters * self._subtree_sizes[0]
            self.count += 1

    def tokens(self, ids: Array) -> Array:
        """Padded base ids `[rows, length]` to padded int32 tokens `[rows, ceil(length / k)]`."""
        xp, k = backend_of(ids), self._k
        ids = xp.pad(xp.cast(ids, "int32"), [[0, 0], [0, -xp.size(ids, 1) % k]])
        tokens = xp.cast(ids[:, ::k] > 0, "int32")
        for depth, size in enumerate(self._subtree_sizes):
            steps = _RANK_OF_BASE * size + 1
            steps[0] = 0
            tokens = tokens + xp.take(steps, ids[:, depth::k])
        return tokens + xp.cast(tokens >= self.delimiter_id, "int32")

    def has_n(self, tokens: Array) -> Array:
        """Whether each token's word has an N."""
        xp = backend_of(tokens)
        is_word = (tokens >= _RESERVED) & ~xp.equal(tokens, self.delimiter_id)
        remaining = (tokens - 1 - xp.cast(tokens > self.delimiter_id, tokens.dtype)) * xp.cast(
            is_word, tokens.dtype
        )
        found = remaining < 0
        for size in self._subtree_sizes:
            unfinished = remaining > 0
            found = found | (unfinished & xp.equal((remaining - 1) // size, _LETTERS.index("N")))
            remaining = (remaining - 1) % size * xp.cast(unfinished, tokens.dtype)
        return found

    def text(self, tokens: np.ndarray) -> str:
        """The letters of a row of valid tokens, without padding and end marks."""
        tokens = tokens[tokens >= _RESERVED].astype(np.int64)
        is_delimiter = tokens == self.delimiter_id
        remaining = np.where(is_delimiter, 0, tokens - 1 - (tokens > self.delimiter_id))
        codes = np.frombuffer(_LETTERS.encode(), np.uint8)
        letters = np.zeros((len(tokens), self._k), np.uint8)
        for depth, size in enumerate(self._subtree_sizes):
            unfinished = remaining > 0
            ranks, remaining[unfinished] = np.divmod(remaining[unfinished] - 1, size)
            letters[unfinished, depth] = codes[ranks]
        letters[is_delimiter, 0] = ord("|")
        return letters[letters != 0].tobytes().decode().replace("|", self._delimiter)
