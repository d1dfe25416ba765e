import bz2
import contextlib
import gzip
import io
import lzma
import struct
import zlib

import numpy as np
import pytest
from xopen import xopen

from datapipe import DataError, dna, open_records
from datapipe.sources.fastx.parsers import parse_fasta, parse_fastq
from datapipe.sources.file_reader import FileLimits
from datapipe.sources.files import opening
from datapipe.storage.streams import text_blocks
from tests.sources.direct import read
from tests.support import column

FASTA = b">one first\nACGTAC\nGT\n>two\n>three > 3\nNNAC\n"
FASTQ = b"@one first\nACGTACGT\n+\n@III+II!\n@two\n\n+\n\n@three > 3\nNNAC\n+three > 3\n+@@~\n"
WRAPPED = b"@one first\nACGT\nACGT\n+\n@III\n+II!\n@two\n+\n@three > 3\nNN\nAC\n+\n+@\n@~\n"


def zstd(text):
    packed = io.BytesIO()
    with xopen(packed, "wb", format="zst", threads=0) as file:
        file.write(text)
    return packed.getvalue()


def bgzip_block(text):
    packer = zlib.compressobj(wbits=-15)
    body = packer.compress(text) + packer.flush()
    head = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0" + struct.pack("<H", len(body) + 25)
    return head + body + struct.pack("<II", zlib.crc32(text), len(text))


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
    "zstd in two frames": lambda text: zstd(text[:9]) + zstd(text[9:]),
    "bgzip": lambda text: bgzip_block(text[:9]) + bgzip_block(text[9:]) + bgzip_block(b""),
}


def parsed(path, is_fasta, block_bytes=1 << 20):
    """Each record's line, name, sequence and qualities."""
    blocks = text_blocks(str(path), block_bytes)
    found = []
    for part in (
        parse_fasta(blocks, 1 << 20, str(path)) if is_fasta else parse_fastq(blocks, 1 << 20, str(path))
    ):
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
    records = read(saved(tmp_path, SAVINGS[saving](text)))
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
        (zstd(FASTA * 9)[:-4], "cut short or damaged"),
        (bz2.compress(FASTA * 9)[:-4], "cut short or damaged"),
        (lzma.compress(FASTA * 9)[:-4], "cut short or damaged"),
        (bgzip_block(FASTA), "lacks the end-of-file block of bgzip"),
        (b"@r1\nAC\n+r1\nII\n@r2\nAC\n+r9\nII\n", "line 7: .*r9.* does not belong to the read .*r2"),
        (b">p\nMKVLEEFPQILDERSTWYMKVLE*>q two\nMKV\n", "'>' at position 24 .* put a line end before it.$"),
        (b">a\nACGTACGTACGTACGTACGT>b\nACGT\n", "'>' at position 20"),
        (b">p\n#note\nMKVLEEFPQILDERSTWY\n", "'#' at position 0 is not an amino acid"),
        (b">r\n40 40 38 9 12\n", "digits, which are no sequence"),
        (b">r\nGGGAAACCC\n(((...)))\n", "may be comments or structures"),
        (b">P1;CRAB\nALPHA CRYSTALLIN\nMDITIHNPL*\n", "is PIR"),
        (b">p\nGAGAGSGAGAGSGAGAGSGAGVGY\n", "(?s)may be protein, or DNA.*sequence,protein.*sequence,dna"),
        (b"\x93NUMPY\x01\0", r"\.npy.*docs/writing\.md"),
        (b"PK\x03\x04" + bytes(26) + b"x.npy", r"\.npz.*docs/writing\.md"),
        (b"PAR1\x15\x04", r"Parquet.*docs/writing\.md"),
        (b"\x8bPOD\r\n\x1a\n", r"POD5.*docs/writing\.md"),
        (gzip.compress(b"\x89HDF\r\n\x1a\n", mtime=0), "compressed HDF5: unpack it"),
        (b"ACGT\n", "is not HDF5, FASTA or FASTQ"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(saved(tmp_path, text))


@pytest.mark.parametrize("qualities", [b"III\n", b"\n", b""])
def test_a_read_with_too_few_qualities_can_be_skipped_alone(tmp_path, qualities):
    text = b"@a\nACGTACG\n+\n" + qualities + b"@b\nAC\n+\nII\n@c\nG\n+\nI\n"
    assert column(read(saved(tmp_path, text), skip_bad_records=True), "name") == [b"b", b"c"]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 100])
def test_fasta_gives_the_same_records_wherever_its_blocks_end(tmp_path, size):
    path = saved(tmp_path, ";x\n>a 1\r\nAC\u00a0G\n ;note >z\nT\n\n  >b\n>c\nN>\nAA\n>d".encode())
    parts = list(parse_fasta(text_blocks(str(path), size), 100, str(path)))
    found = [record for part in parts for record in zip(part.names, part.sequences, part.lines)]
    assert found == [(b"a 1", b"ACGT", 2), (b"b", b"", 7), (b"c", b"N>AA", 8), (b"d", b"", 11)]


def test_masks_dots_and_gaps_are_n_and_are_counted(tmp_path):
    records = read(saved(tmp_path, b">a\nAC--GTXx.RACGTACGTACGT\n"))
    assert dna.decode(records[0]["sequence"]) == "ACNNGTNNNNACGTACGTACGT"
    counts = {what: count for (_, what), count in records.changes.items()}
    assert counts == {"gaps and '.' stored as N": 3, "X stored as N": 2, "ambiguity codes stored as N": 1}


def test_gaps_do_not_make_a_protein_alignment_dna(tmp_path):
    row = b"-" * 60 + b"VCGNWLRHEYDYRCGMQMRC"
    assert read(saved(tmp_path, b">a\n" + row))[0]["sequence"] == row


def fastq_of(qualities):
    return b"@r\n%s\n+\n%s\n" % (b"A" * len(qualities), qualities)


@pytest.mark.parametrize(
    ("qualities", "stops"),
    [
        (b"cbbhBB", True),
        (bytes(range(64, 127)), True),
        (b"IIFF#:", False),
        (b"~~~~~~oZ", False),
        (b"KKKAF", False),
    ],
)
def test_qualities_that_look_like_phred64_stop_until_the_offset_is_given(tmp_path, cli, qualities, stops):
    path = saved(tmp_path, fastq_of(qualities))
    assert cli("inspect", path)[1].rstrip().endswith("--quality-offset 64") == stops
    with pytest.raises(DataError, match="--quality-offset 64") if stops else contextlib.nullcontext():
        assert read(path)[0]["quality"].tolist() == [code - 33 for code in qualities]
    assert read(path, quality_offset=33)[0]["quality"].tolist() == [code - 33 for code in qualities]
    assert len(read(path, "s=sequence")) == 1


@pytest.mark.parametrize("start", [b"B" * 50, b"II#I5" * 10], ids=["bad first reads", "joined files"])
def test_phred64_is_noticed_beyond_the_first_reads(tmp_path, monkeypatch, start):
    monkeypatch.setattr(opening, "LIMITS", FileLimits(slab_bytes=50_000))
    path = saved(tmp_path, fastq_of(start) * 1500 + fastq_of(b"hhfcB" * 10) * 1500)
    with pytest.raises(DataError, match=r"from line \d+ on: .*Phred\+64"):
        read(path, skip_bad_records=True)


def test_the_quality_offset_is_applied_and_checked(tmp_path):
    assert read(saved(tmp_path, fastq_of(b"cbb")), quality_offset=64)[0]["quality"].tolist() == [35, 34, 34]
    with pytest.raises(DataError, match="pass --quality-offset 33"):
        read(saved(tmp_path, fastq_of(b"I#I")), quality_offset=64)


def test_an_append_to_old_reads_never_guesses_their_offset(tmp_path, cli):
    for name, qualities in (("old", b"hhB"), ("poor", b"FDB"), ("new", b"I#5")):
        (tmp_path / name).write_bytes(fastq_of(qualities))
    out = ["-o", tmp_path / "out", "--workers", "1"]
    assert cli("gen", tmp_path / "old", *out, "--quality-offset", "64")[0] == 0
    assert cli("gen", tmp_path / "new", *out, "--append")[0] == 0
    status, text = cli("gen", tmp_path / "poor", *out, "--append")
    assert (status, "--quality-offset 64 or --quality-offset 33" in text) == (1, True)
    assert cli("gen", tmp_path / "poor", *out, "--append", "--quality-offset", "64")[0] == 0
    stored = column(open_records(tmp_path / "out"), "quality")
    assert [scores.tolist() for scores in stored] == [[40, 40, 2], [40, 2, 20], [6, 4, 2]]
    assert cli("verify", tmp_path / "out", "--source")[0] == 0


def test_a_record_above_the_limit_can_be_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "LIMITS", FileLimits(slab_bytes=50, record_bytes=300))
    path = saved(tmp_path, b">a\nAC\n>long\n" + b"ACGTACGT\n" * 100 + b">c\nGT\n>bad\nAJ\n")
    records = read(path, skip_bad_records=True)
    assert column(records, "name") == [b"a", b"c"]
    assert [(bad.row, bad.line) for bad in records.skipped] == [(1, 3), (3, 106)]


def test_a_compressed_file_without_records_is_noted(tmp_path):
    (tmp_path / "a.fq.gz").write_bytes(gzip.compress(b""))
    (tmp_path / "b.fq.gz").write_bytes(gzip.compress(FASTQ))
    records = read(tmp_path / "*.gz")
    assert (len(records), "a.fq.gz has no records" in records.said) == (3, True)


def test_proteins_are_stored_as_text(tmp_path):
    assert read(saved(tmp_path, b">p\nMKVHRSWDYA\n"))[0]["sequence"] == b"MKVHRSWDYA"
    assert list(read(saved(tmp_path, b">p\nMKV\nLE*\n"), "protein=sequence")) == [{"protein": b"MKVLE*"}]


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
