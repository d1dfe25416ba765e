"""`genomics.variants`, against plain edits of strings."""

import gzip
import pickle

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError, UsageError, dna, genomics
from datapipe.transforms import ReverseComplement
from tests.genome.files import bases_at, bgzip, random_bases, write_fasta

HEADER = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
SMALL = {"chr1": "ACGTacgtAARNNCCGGTT", "chr2": "GGGCCC"}


def vcf_text(rows):
    return "".join("\t".join(map(str, [*row, ".", "PASS", "."])) + "\n" for row in rows)


def write_vcf(folder, rows, header=HEADER):
    (folder / "calls.vcf").write_text(header + vcf_text(rows))
    return folder / "calls.vcf"


def edited(bases, position, ref, alt, length):
    """The windows of both alleles."""
    start = position - 1
    changed = bases[:start] + alt + bases[start + len(ref) :]
    return tuple(
        bases_at(text, start - length // 2, start - length // 2 + length) for text in (bases, changed)
    )


def windows_of(view):
    return list(zip(dna.decode(view.column("ref")), dna.decode(view.column("alt"))))


@pytest.fixture
def small(convert, tmp_path):
    return convert(write_fasta(tmp_path / "small.fa", SMALL))


def test_random_alleles_equal_string_edits_at_ends_in_gaps_and_across_splits(genome, convert, tmp_path):
    random = np.random.default_rng(0)
    folder = convert(genome.fasta, "--holdout", "valid=0.3", "--tracks", genome.bigwigs[0], "--bin", 8)
    rows = []
    for name, bases in genome.chromosomes.items():
        for start in (0, 1, len(bases) - 2, len(bases) - 1, *random.integers(len(bases), size=60)):
            sizes = random.choice([1, 1, 2, 9, 300], 1 + random.integers(1, 4))
            alts = [random_bases(random, size) for size in sizes[1:]]
            rows.append((name, start + 1, f"v{len(rows)}", bases[start : start + sizes[0]], ",".join(alts)))
    rows = [rows[place] for place in random.permutation(len(rows))]
    alleles = [(*row[:4], alt) for row in rows for alt in row[4].split(",")]
    for length in (1, 2, 101, 400):
        view = genomics.variants(folder, write_vcf(tmp_path, rows), length=length)
        expected = [
            edited(genome.chromosomes[name], at, ref, alt, length) for name, at, _, ref, alt in alleles
        ]
        assert windows_of(view) == expected
    assert view.schema.names == ["ref", "alt", "chrom", "position", "id"]
    assert list(zip(*map(view.column, ("chrom", "position", "id")))) == [allele[:3] for allele in alleles]
    for index, allele in enumerate(alleles):
        row = [row[2] for row in rows].index(allele[2])
        place = {"file": str(tmp_path / "calls.vcf"), "row": row, "line": row + 3}
        assert view.source(index) == place | {"ref": allele[3], "alt": allele[4]}


def test_variants_are_a_view_like_any_other(small, tmp_path):
    rows = [("chr1", 4, "a", "T", "TCC,G"), ("chr2", 2, "b", "GGC", "G")]
    view = genomics.variants(small, write_vcf(tmp_path, rows), length=6)
    expected = [("ACGTAC", "ACGTCC"), ("ACGTAC", "ACGGAC"), ("NNGGGC", "NNGGCC")]
    assert windows_of(pickle.loads(pickle.dumps(view)).select([2, 0])) == [expected[2], expected[0]]
    datapipe.write(view, tmp_path / "stored", workers=1)
    assert windows_of(datapipe.open_records(tmp_path / "stored")) == expected

    turn = [ReverseComplement(probability=1)]
    turned = datapipe.predict(lambda batch: batch["alt"], view, batching=2, transforms=turn)
    assert dna.decode(turned) == ["GGACGT", "GTCCGT", "GGCCNN"]
    datapipe.predict(lambda batch: batch["ref"], view, batching=2, out=tmp_path / "scores.h5")
    with h5py.File(tmp_path / "scores.h5") as file:
        assert (file["position"][:].tolist(), file["source_row"][:].tolist()) == ([4, 4, 2], [0, 0, 1])
    rows[0] = ("chr1", 4, "a", "T", "TCC,A")
    assert genomics.variants(small, write_vcf(tmp_path, rows), length=6).fingerprint != view.fingerprint


def test_files_as_people_have_them_give_the_same_records(small, tmp_path):
    rows = [("chr1", 5, "soft", "A", "g,T"), ("chr1", 10, "code", "ARN", "A"), ("chr1", 12, ".", "n", "A")]
    text = vcf_text(rows)
    forms = {
        "bgzip": bgzip((HEADER + text).encode(), 30),
        "gzip without a header": gzip.compress(text.encode()),
        "five columns": text.replace("\t.\tPASS\t.", "").strip().encode(),
        "spaces": (HEADER + text).replace("\t", "  ").encode(),
        "a spreadsheet": (HEADER + text).replace("g,T", '"g,T"').replace("\n", "\r\n").encode("utf-16"),
        "R": (HEADER.replace("#C", "C") + text.replace("\t10\t", "\t1e+01\t")).encode(),
        "joined files": "".join(HEADER + vcf_text([row]) for row in rows).encode(),
    }
    for form, data in forms.items():
        (tmp_path / "calls").write_bytes(data)
        view = genomics.variants(small, tmp_path / "calls", length=4)
        assert windows_of(view) == [("GTAC", "GTGC"), ("GTAC", "GTTC"), ("TAAN", "TAAN"), ("ANNN", "ANAN")], (
            form
        )
        assert view.column("id").tolist() == ["soft", "soft", "code", "."]


def test_a_dot_and_a_star_are_no_alleles_and_are_counted(small, tmp_path):
    rows = [("chr1", 1, "none", "A", "."), ("chr1", 2, "both", "C", "*,T"), ("chr1", 3, "star", "G", "*")]
    view = genomics.variants(small, write_vcf(tmp_path, rows), length=2)
    assert windows_of(view) == [("AC", "AT")] and view.source(0)["row"] == 1
    assert "no record for 3 ALTs of . or *" in repr(view)


def test_a_bad_line_stops_with_its_cause_or_is_skipped_and_listed(small, tmp_path):
    good = ("chr2", 1, "good", "G", "A")
    causes = {
        ("chr1", 2, ".", "G", "T"): "the REF is G, and the genome has C at chr1:2. Use the genome",
        ("chr1", 2, ".", "CGA", "C"): "the REF is CGA, and the genome has CGT",
        ("chr1", 2, ".", "G", "T,C"): "which is the ALT",
        ("chr1", 12, ".", "A", "C"): "the genome has N .* hard-masked",
        ("chr2", 6, ".", "CN", "C"): "beyond the end of chr2, which has 6 bases",
        ("1", 1, ".", "A", "C"): "spells the chromosome 1 as chr1. .* sed",
        ("chr9", 1, ".", "A", "C"): "'chr9' is not in the genome",
        ("chr1", 1, ".", "A", "C,<DEL>"): "'<DEL>' is a symbolic allele",
        ("chr1", 1, ".", "A", "A]chr2:3]"): "symbolic allele",
        ("chr1", 1, ".", "A", "A."): "symbolic allele",
        ("chr1", 1, ".", "-", "C"): "the REF '-' has no bases",
        ("chr1", 1, ".", "A", "C/G"): "not made of A, C, G, T and N",
        ("chr1", 0, ".", "N", "C"): "the POS '0' is not a position",
        ("chr1", "1.2E+07", ".", "A", "C"): "not a position",
        ("\x1b[2J",): "is not a line of a VCF file",
    }
    for row, cause in causes.items():
        with pytest.raises(DataError, match=f"(?s)calls.vcf line 4: .*{cause}.*skip_bad_records=True"):
            genomics.variants(small, write_vcf(tmp_path, [good, row, good]), length=4)
    with pytest.warns(UserWarning, match=f"(?s)Skipped {len(causes)} lines .* line 3: the REF is G"):
        view = genomics.variants(small, write_vcf(tmp_path, [*causes, good]), 4, skip_bad_records=True)
    assert windows_of(view) == [("NNGG", "NNAG")] and f"{len(causes)} lines skipped" in repr(view)
    assert list(view.skipped) == list(range(3, 3 + len(causes)))


def test_another_assembly_is_refused_even_if_bad_lines_are_skipped(genome, convert, tmp_path):
    folder, bases = convert(genome.fasta), genome.chromosomes["chr2"]
    shifted = [("chr2", at + 7, ".", bases[at], "A" if bases[at] != "A" else "C") for at in range(100)]
    with pytest.raises(DataError, match="seems to be of another assembly"):
        genomics.variants(folder, write_vcf(tmp_path, shifted), 10, skip_bad_records=True)

    by_chance, header = [("chr2", 1, ".", bases[0], "N")], "##contig=<ID=chr2,assembly=x,length={}>\n"
    with pytest.raises(DataError, match="5,100 bases in the file's header and 5,003 in the genome"):
        genomics.variants(
            folder, write_vcf(tmp_path, by_chance, header.format(5100)), 10, skip_bad_records=True
        )
    for length in (5003, 1_000_000):  # the genome may be the start of the chromosome
        assert len(genomics.variants(folder, write_vcf(tmp_path, by_chance, header.format(length)), 10)) == 1


def test_files_and_datasets_of_another_kind_are_refused(small, convert, tmp_path):
    causes = {
        bgzip(b"BCF\2\2\0\0\0"): "bcftools view",
        HEADER.encode(): "no line with an alternative allele",
        b"#CHROM\tPOS\tREF\tALT\tID\n": "put the columns in that order",
        b"chr1\t1\t.\tA\tC\t.\nchr1\t2\t.\tC\tCA": "line 2: .* may be cut short",
    }
    for data, cause in causes.items():
        (tmp_path / "calls").write_bytes(data)
        with pytest.raises(DataError, match=cause):
            genomics.variants(small, tmp_path / "calls", length=4)
    with pytest.raises(UsageError, match="leave out --length"):
        genomics.variants(convert(tmp_path / "small.fa", "--length", 4, name="cut"), tmp_path / "calls", 4)


def test_public_eqtls_are_right_on_hg38_and_their_swapped_copy_is_refused(shared, convert):
    fasta, vcf = shared("genome/hg38_1m.fa.gz"), shared("genome/eqtl.vcf")
    bases = "".join(gzip.decompress(fasta.read_bytes()).decode().splitlines()[1:]).upper()
    rows = [line.split() for line in vcf.read_text().splitlines()[1:]]
    folder = convert(fasta)
    view = genomics.variants(folder, vcf, length=2114)
    assert len(rows) == 8
    assert windows_of(view) == [edited(bases, int(row[1]), row[3], row[4], 2114) for row in rows]
    with pytest.raises(DataError, match=r"line 2: the REF is A, and the genome has G .* swapped"):
        genomics.variants(folder, shared("genome/eqtl_flip.vcf"))
