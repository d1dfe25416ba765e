"""Tensor2Tensor's numbers for k-mers, by arithmetic instead of a vocabulary of 5**k words.

Its vocabulary is padding, an end mark, and then all words of 1 to k letters in sorted order. Sorted, the words
are a depth-first walk of a five-way tree. So a word's number is a sum over its letters: each skips the subtrees
of the smaller letters at its depth, and goes one node down.
"""

import numpy as np

from datapipe._core.arrays import Array, backend_of

_LETTERS = "ACGNT"  # in ASCII order, which is the order of the tokens
_RANK_OF_BASE = np.array([0, 0, 1, 2, 4, 3], np.int32)
_RESERVED = 2  # padding and the end mark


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
