import bz2
import contextlib
import gzip
import lzma

import numpy as np
import pytest

from datapipe import DataError, dna
from datapipe.sources.fastx.fasta_parser import parse_fasta
from datapipe.sources.fastx.fastq_parser import parse_fastq
from datapipe.sources.text import text_blocks
from tests.support import column, convert

FASTA = b">one first\nACGTAC\nGT\n>two\n>three > 3\nNNAC\n"
FASTQ = b"@one first\nACGTACGT\n+\n@III+II!\n@two\n\n+\n\n@three > 3\nNNAC\n+three > 3\n+@@~\n"
WRAPPED = b"@one first\nACGT\nACGT\n+\n@III\n+II!\n@two\n+\n@three > 3\nNN\nAC\n+\n+@\n@~\n"

SAVINGS = {
    "plain": lambda text: text,
    "windows": lambda text: text.replace(b"\n", b"\r\n"),
    "old mac": lambda text: text.replace(b"\n", b"\r"),
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "utf-16": lambda text: text.decode().encode("utf-16"),
    "blank lines": lambda text: b"\n \n" + text.replace(b"\n", b"\n\n"),
    "stray spaces": lambda text: b" " + text.replace(b"\n", b" \t\n ").replace(b"CGT", b"C GT"),
    "no last line end": lambda text: text[:-1],
    "lower-case rna": lambda text: text.replace(b"ACGT", b"acgu"),
    "comment": lambda text: b"; made by hand\n" + text,
    "gzip in two members": lambda text: gzip.compress(text[:9]) + gzip.compress(text[9:]),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


def parsed(path, is_fasta, block_bytes=1 << 20):
    """Each record's line, name, sequence and qualities."""
    blocks = text_blocks(str(path), block_bytes)
    found = []
    for part in parse_fasta(blocks, 1 << 20) if is_fasta else parse_fastq(blocks, 1 << 20, str(path)):
        qualities = [b""] * len(part.names) if is_fasta else part.qualities
        found += zip(part.lines, part.names, part.sequences, qualities, strict=True)
    return found


def saved(tmp_path, text):
    path = tmp_path / "odd [name] é.txt"
    path.write_bytes(text)
    return path


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("text", [FASTA, FASTQ, WRAPPED], ids=["fasta", "fastq", "wrapped"])
def test_however_a_file_was_saved_it_gives_the_same_records(tmp_path, text, saving):
    records = convert(saved(tmp_path, SAVINGS[saving](text)))
    assert [dna.decode(ids) for ids in column(records, "sequence")] == ["ACGTACGT", "", "NNAC"]
    assert column(records, "name") == [b"one first", b"two", b"three > 3"]
    if text is not FASTA:
        assert [(scores + 33).tobytes() for scores in column(records, "quality")] == [
            b"@III+II!",
            b"",
            b"+@@~",
        ]


@pytest.mark.parametrize("saving", ["plain", "windows", "blank lines", "stray spaces", "byte-order mark"])
@pytest.mark.parametrize("text", [FASTA, FASTQ, WRAPPED], ids=["fasta", "fastq", "wrapped"])
def test_where_blocks_end_makes_no_difference(tmp_path, text, saving):
    path = saved(tmp_path, SAVINGS[saving](text) * 3)
    expected = parsed(path, text is FASTA)
    assert len(expected) == 9
    for size in range(1, 70):
        assert parsed(path, text is FASTA, size) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b">a\nACGT\n\n>b\nACEG\n", r"row 1 \(the record at line 4\): 'E' at position 2 is not a base"),
        (b"@a\nACGT\n+\nIII\n@b\nAC\n+\nII\n", "3 qualities for 4 bases"),
        (b"@a\nACGT\n+\nIIIII\n", "5 qualities for 4 bases"),
        (b"@a\nAC\n+\nII\n@b\nAC\n", "cut short in the record at line 5"),
        (b"@a\nAC\nII\n@b\nAC\n+\nII\n", "line 1: this FASTQ record has no '\\+' line"),
        (gzip.compress(FASTA * 9, mtime=0)[:-12], "cut short or damaged"),
        (b"ACGT\n", "is not HDF5, FASTA or FASTQ"),
        (b"", "is empty"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        convert(saved(tmp_path, text))


@pytest.mark.parametrize("qualities", [b"III\n", b"\n", b""])
def test_a_read_with_too_few_qualities_can_be_skipped_alone(tmp_path, qualities):
    text = b"@a\nACGTACG\n+\n" + qualities + b"@b\nAC\n+\nII\n@c\nG\n+\nI\n"
    assert column(convert(saved(tmp_path, text), skip_bad_records=True), "name") == [b"b", b"c"]


def test_proteins_are_stored_as_text(tmp_path):
    assert convert(saved(tmp_path, b">p\nMKVHRSWDYA\n"))[0]["sequence"] == b"MKVHRSWDYA"
    assert list(convert(saved(tmp_path, b">p\nMKV\nLE*\n"), "protein=sequence")) == [{"protein": b"MKVLE*"}]


@pytest.mark.parametrize("text", [FASTA, FASTQ, WRAPPED], ids=["fasta", "fastq", "wrapped"])
def test_fuzzed_files_parse_or_raise_our_error(tmp_path, text):
    random, sound = np.random.default_rng(0), 0
    for _ in range(400):
        data = bytearray(text)
        for _ in range(random.integers(1, 4)):
            at = random.integers(len(data))
            data[at : at + random.integers(3)] = bytes(
                random.choice(list(b">@+\n\r A\0\xff"), random.integers(3)).tolist()
            )
        with contextlib.suppress(DataError):
            sound += bool(parsed(saved(tmp_path, data), text is FASTA))
    assert sound > 100
