"""Files as people save them give the clean result, and wrong ones are refused before any work."""

import gzip
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pyBigWig
import pytest

import datapipe
from datapipe import dna
from datapipe.format.bed import read_bed
from datapipe.sources.genome.fasta import scan_fasta
from datapipe.sources.genome.tracks import Track, tracks_of_files, tracks_of_table
from tests.genome.files import bgzip, fasta_text, write_bed, write_bigwig, write_fasta, write_table
from tests.support import ROOT, write_h5

FASTA_FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "bgzip": lambda text: bgzip(text.encode()),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "untidy": lambda text: (
        "; comment >x\n" + text.replace("AC", "ac").replace("GG\n", "gg \n\n").strip()
    ).encode(),
}


@pytest.mark.parametrize("form", FASTA_FORMS)
def test_every_form_of_fasta_gives_the_same_windows(make, genome, tmp_path, form):
    fasta = tmp_path / "genome.data"
    fasta.write_bytes(FASTA_FORMS[form](fasta_text(genome.chromosomes, width=71)))
    (tmp_path / "genome.data.fai").write_text("chr1\t5\t6\t60\t61\n")  # a stale index does no harm
    records = make(fasta, "--length", 900).records()
    assert len(records) == 14
    for record in records:
        expected = genome.chromosomes[record["chrom"].decode()][record["start"] : record["end"]]
        assert dna.decode(record["sequence"]) == expected


def test_headers_and_runs_of_n_may_straddle_the_blocks_in_which_a_file_is_read(tmp_path):
    block = 4 << 20
    first = "A" * (block - 9)
    second = "C" * (block - 40) + "N" * 60 + "G" * 5 + "N" * 49 + "T"
    (tmp_path / "g.fa").write_text(f">a\n{first}\n>second one\n{second}\n")
    assembly, gaps = scan_fasta(str(tmp_path / "g.fa"), least_gap=50)
    assert (assembly.names, assembly.lengths) == (("a", "second"), (len(first), len(second)))
    assert gaps == [(1, block - 40, block + 20)]


def test_ambiguity_codes_become_n_and_are_counted(make, tmp_path):
    made = make(write_fasta(tmp_path / "g.fa", {"a": "ACRYnXGU"}), "--length", 8)
    assert dna.decode(made.records()[0]["sequence"]) == "ACNNNNGT"
    assert "3 ambiguity codes stored as N" in made.printed


BED = "chr1\t100000\t100200\tfirst peak\nchr2\t0\t7\tb\n"
BED_FORMS = {
    "gzip": gzip.compress(BED.encode()),
    "headers": f'browser position chr1:1-9\ntrack name="my peaks" useScore=1\n# note\n\n{BED}\n'.encode(),
    "headings": f"chrom\tchromStart\tchromEnd\tname\n{BED}".encode(),
    "windows": BED.replace("\n", "\r\n").encode("utf-16"),
    "spaces": b"chr1  100000 100200\n chr2 \t0\t7",
    "from R": b'"chr1"\t1e+05\t100200\n"chr2"\t0.0\t7.0\n',
}


@pytest.mark.parametrize("form", BED_FORMS)
def test_every_form_of_bed_gives_the_same_intervals(tmp_path, form):
    (tmp_path / "a.bed").write_bytes(BED_FORMS[form])
    bed = read_bed(str(tmp_path / "a.bed"))
    assert (bed.chromosomes.words, bed.starts.tolist(), bed.ends.tolist()) == (
        ["chr1", "chr2"],
        [100000, 0],
        [100200, 7],
    )


TABLE_FORMS = {
    "pandas": "\tidentifier\tfile\tsum_stat\tscale\tclip\tdescription\n0\ta\tx.bw\tavg\t0.3\t\tDNASE: T cell\n",
    "named index": "index\tidentifier\tfile\tsum_stat\tscale\tdescription\r\n"
    "5\ta\tx.bw\tmean\t0.3\tDNASE: T cell\r\n\r\n",
    "from R": '"identifier"\t"file"\t"sum_stat"\t"scale"\t"clip"\t"description"\n'
    '"1"\t"a"\t"x.bw"\t"mean"\t0.3\tNA\t"DNASE: T cell"\n',
    "spreadsheet": "\ufeffIdentifier,File,sum_stat,scale,description,\na,./x.bw,Mean,0.3,DNASE: T cell,\n,,,,,\n",
    "by hand": "Identifier\tFile\tSum stat\tScale\tDescription\t\na\tx.bw\tmean\t0.3\tDNASE: T cell\t0\n",
    "a space for a tab": "identifier\tfile\tsum_stat scale\tdescription\na\tx.bw\tmean\t0.3\tDNASE: T cell\n",
    "spaces": "# tracks\nindex  identifier file sum_stat scale description\n0  a  x.bw  mean  0.3  DNASE: T cell\n",
}


@pytest.mark.parametrize("form", TABLE_FORMS)
def test_every_form_of_table_gives_the_same_tracks(tmp_path, form):
    (tmp_path / "x.bw").touch()
    (tmp_path / "t.txt").write_bytes(TABLE_FORMS[form].encode())
    expected = Track("a", str(tmp_path / "x.bw"), 0, "mean", 0.3, description="DNASE: T cell")
    assert tracks_of_table(str(tmp_path / "t.txt"), "/nowhere") == [expected]


def test_tracks_with_one_file_name_are_named_by_their_folders():
    tracks = tracks_of_files(["s3://lab/liver/cov.bw", "s3://lab/lung/cov.bw", "s3://lab/peaks.bed.gz"])
    assert [track.identifier for track in tracks] == ["liver/cov.bw", "lung/cov.bw", "peaks"]


@pytest.mark.parametrize("flag", ["--intervals", "--blacklist", "--unmappable", "--tracks"])
def test_a_bed_file_that_spells_a_chromosome_differently_is_refused_with_both(
    refusal, genome, tmp_path, flag
):
    bed = write_bed(tmp_path / "other.bed", [["chr1", 5, 9], ["MT", 5, 9]])
    tracks = [] if flag == "--tracks" else ["--tracks", genome.bigwigs[0]]
    printed = refusal(genome.fasta, "--length", 100, flag, bed, *tracks, "--skip-bad-records")
    assert f"{bed} has a chromosome MT, which {genome.fasta} spells chrM" in printed


@pytest.mark.parametrize("in_genome", [("1", "10", "MT"), ("chr1", "chr10", "chrM")])
@pytest.mark.parametrize("flag", ["--intervals", "--tracks"])
def test_the_command_for_renaming_chromosomes_works(make, refusal, tmp_path, flag, in_genome):
    elsewhere = ("chr1", "chr10", "chrM") if in_genome[0] == "1" else ("1", "10", "MT")
    fasta = write_fasta(tmp_path / "g.fa.gz", dict.fromkeys(in_genome, "ACGT"))
    if flag == "--tracks":
        old, other = fasta, write_bigwig(tmp_path / "t.bw", dict.fromkeys(elsewhere, np.ones(4)))
    else:
        old = other = write_bed(tmp_path / "w.bed", [["# peaks"], *([name, 0, 4] for name in elsewhere)])
    command = refusal(fasta, "--length", 4, flag, other).partition("as with: ")[2]
    subprocess.run(command.replace("OLD", str(old)), shell=True, check=True, cwd=tmp_path)
    (tmp_path / "NEW").replace(old)
    assert len(make(fasta, "--length", 4, flag, other).records()) == 3


@pytest.mark.parametrize("write", [write_bigwig, write_h5])
@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ({"1": 8017}, "has a chromosome 1, which"),
        ({"NC_001": 8017}, "it has NC_001, and the genome has chr1, chr2, chrM"),
        ({"chr1": 8017, "chr2": 5000}, "chr2 has 5,000 bases in"),
    ],
)
def test_a_track_of_another_genome_is_refused(refusal, genome, tmp_path, write, lengths, message):
    path = tmp_path / ("track.bw" if write is write_bigwig else "track.w5")
    write(path, {name: np.ones(length) for name, length in lengths.items()})
    printed = refusal(genome.fasta, "--length", 100, "--tracks", genome.bigwigs[0], path)
    assert message in printed
    assert str(path) in printed


def test_intervals_that_are_not_on_the_genome_are_refused_or_listed(make, refusal, cli, genome, tmp_path):
    bed = write_bed(tmp_path / "w.bed", [["chrM", 901, 950], ["chr1", 5, 9], ["chrUn_7", 5, 9]])
    flags = ["--length", 10, "--intervals", bed]
    assert "w.bed line 1: chrM:901-950 lies beyond the end of chrM, which has 901" in refusal(
        genome.fasta, *flags
    )
    made = make(genome.fasta, *flags, "--skip-bad-records")
    assert len(made.records()) == 1
    assert "Read 3 records" in made.printed
    assert "the chromosome chrUn_7 is not in" in (made.path / "skipped.jsonl").read_text()
    assert cli("verify", made.path, "--source")[0] == 0


@pytest.mark.parametrize(
    ("flag", "name", "text", "message"),
    [
        ("--intervals", "a.bed", "chr1\t5\t9\nchr1\t9\t5\n", "a.bed line 2: 9 to 5 is not an interval"),
        ("--intervals", "a.bed", "chr1\t1.23E+08\t9\n", "a.bed line 1: the start '1.23E+08' is not a whole"),
        ("--intervals", "a.bed", "chr1\t1 500\t1 900\n", "a.bed line 1: the start '1 500' is not a whole"),
        ("--intervals", "a.bed", "chr1:5-9\n", "a.bed line 1: 'chr1:5-9' is not a line of a BED file"),
        ("--intervals", "a.bed", "chr1 5 9 . 0 . 1 1 1 7\n", "the summit 7 is outside its peak of 4 bases"),
        ("--intervals", "a.bed", "track name=none\n", "a.bed has no intervals"),
        ("--tracks", "a.bed", "chrM\t2000\t2100\n", "different assemblies"),
        ("--tracks", "a.bw", "<html>Not found</html>" * 9, "a.bw is cut short, damaged or not a bigWig"),
        ("--tracks", "a.bed", "chr1\t5\t9\t1\n", "Convert it with bedGraphToBigWig"),
        ("--tracks", "a.bed", "track type=bedGraph\nchr1 5 9 -2e-3\n", "Convert it with bedGraphToBigWig"),
        ("--tracks", "a.bed", "track name=a\nfixedStep chrom=chr1 start=1\n1\n", "with wigToBigWig"),
        ("--intervals", "a.bb", "\x04\x00\x07\x00", "Convert a bigBed file with bigBedToBed"),
        ("--intervals", "a.bed", "chr1\t5\t9\t4\t-\tgene\n", "line 1 seems to be on the minus strand"),
        ("--tracks", "a.bw", "", "a.bw is empty"),
        ("--intervals", "a.bed", "chr1\t5\t9\tg\t0\t-1\n", "line 1 seems to be on the minus strand"),
        ("--intervals", "a.bed", "chr1\t5\t9\t+\nchr1\t5\t9\t-\n", "line 2 seems to be on the minus strand"),
        ("--intervals", "a.bed", "##fileformat=VCFv4.2\nchr1\t5\t77\tA\tC\n", "a.bed is VCF"),
        ("--unmappable", "a.bed", "chrM\t950\t990\n", "seems to be of another assembly"),
        ("--unmappable", "a.bed", "# nothing\n", "a.bed has no intervals"),
        (
            "--tracks",
            "t.txt",
            "file\tsum_stat\tidentifier\tscale\n{track}\tsum\tliver 2\n",
            "'liver 2' holds a space",
        ),
        (
            "--tracks",
            "t.txt",
            "file\tsum_stat\nabsent.bw\tsum\n",
            "t.txt line 2: the file absent.bw does not exist",
        ),
        ("--tracks", "t.txt", "file\tscale\n{track}\t1\n", "has no column sum_stat"),
        ("--tracks", "t.txt", "file\tsum_stat\n{track}\tsum_sqr\n", "Did you mean sum_sqrt?"),
        (
            "--tracks",
            "t.txt",
            "file\tsum_stat\tscale\n{track}\tsum\t0,3\n",
            "the scale '0,3' is not a number",
        ),
        (
            "--tracks",
            "t.txt",
            "\tfile\tsum_stat\tstrand_pair\n4\t{track}\tsum\t5\n",
            "line 2: the strand_pair 5",
        ),
        ("--unmappable", "absent.bed", None, "absent.bed does not exist"),
    ],
)
def test_a_wrong_file_is_named_with_its_line(refusal, genome, tmp_path, flag, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text.format(track=genome.bigwigs[0]))
    assert message in refusal(genome.fasta, "--length", 100, flag, tmp_path / name)


def test_a_bigwig_that_is_cut_short_is_refused(refusal, genome, tmp_path):
    (tmp_path / "cut.bw").write_bytes(genome.bigwigs[0].read_bytes()[:3000])
    assert "cut.bw is cut short" in refusal(genome.fasta, "--length", 100, "--tracks", tmp_path / "cut.bw")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (">a\nACGT\n>a\nAC\n", "two sequences named a"),
        (">a\nACGT\nAC-T\n", "'-' at position 6 of a is not a base"),
        ("chr1\t5\t9\n", "is not FASTA"),
        (">a\nACGT\n", "No window fits"),
    ],
)
def test_a_wrong_genome_is_refused(refusal, tmp_path, text, message):
    (tmp_path / "g.fa").write_text(text)
    assert message in refusal(tmp_path / "g.fa", "--length", 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--length 1000 --crop 10 --bin 32", "Use --length 980 or 1012"),
        ("--length 100 --crop 50", "leaves nothing"),
        ("--length 100 --bin 10 --margin 15", "Use --margin 10 or 20"),
        ("--length 100 --assign test=2", "There it is spelled chr2"),
        ("--length 100 --folds 3 --holdout valid=0.1", "Use one of them"),
        ("--length 100 --split-by name", "Name it with --intervals"),
        ("--length 100 --stride 0", "--stride must be a whole number of at least 1"),
    ],
)
def test_a_wrong_call_is_refused_with_a_way_out(refusal, genome, flags, message):
    assert message in refusal(genome.fasta, *flags.split(), status=2)


def test_a_split_that_would_be_empty_is_refused(refusal, genome):
    assert "test would be empty" in refusal(genome.fasta, "--length", 1000, "--assign", "test=chrM")


def test_a_tracks_kind_comes_from_its_content(make, genome, tmp_path):
    write_bigwig(tmp_path / "bigwig.bed", {"chrM": np.full(901, 2.0)})
    with h5py.File(tmp_path / "hdf5.bw", "w", userblock_size=512) as file:
        file["chrM"] = np.full(901, 3)
    write_bed(
        tmp_path / "peaks.gappedPeak", [["chrM", 0, 400, "p", 1, ".", 0, 0, 0, 1, 400, 0, 8.2, 3.5, 1.0]]
    )
    files = [tmp_path / name for name in ("bigwig.bed", "hdf5.bw", "peaks.gappedPeak")]
    table = write_table(tmp_path / "table.bw", [{"file": file, "sum_stat": "sum"} for file in files])
    for tracks in (files, [table]):
        (record,) = make(genome.fasta, "--length", 900, "--bin", 900, "--tracks", *tracks).records()
        assert record["targets"].tolist() == [[1800, 2700, 400]]


@pytest.mark.parametrize(
    ("cells", "summit"),
    [
        ("7.5 -1 3.2 30", 30),
        ("7.5 -1 3.2 30 2.9 3.1 100 200 8.1 28 90 210 6.0 31", 30),
        ("120 180 0 2 10,20, 0,80,", -1),
        ("0 0 0 1 100 0 8.2 13.5 11.0", -1),
        ("100 200 0 30 55.0", -1),
    ],
    ids=["narrowPeak", "IDR", "BED12", "gappedPeak", "bedMethyl"],
)
@pytest.mark.parametrize("name", ["a.bed", "a.narrowPeak"])
def test_the_columns_and_not_the_name_say_whether_there_is_a_summit(tmp_path, name, cells, summit):
    bed = write_bed(tmp_path / name, [["chr1", 100, 200, "p", 0, ".", *cells.split()]])
    assert read_bed(str(bed), with_summits=True).summits.tolist() == [summit]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("VCF", "chr2\t101\trs1\tACG\tA\t.\t.\t.\n", (100, 0)),
        ("GTF or GFF", '#!build\nchr2\thavana\tgene\t101\t103\t.\t-\t.\tgene_id "a";\n', (100, -1)),
    ],
)
def test_the_command_for_converting_other_formats_of_intervals_works(
    make, refusal, genome, tmp_path, kind, text, expected
):
    (tmp_path / "OLD").write_text(text)
    printed = refusal(genome.fasta, "--length", 3, "--intervals", tmp_path / "OLD")
    assert f"OLD is {kind}, and not BED" in printed
    subprocess.run(printed.partition("as with: ")[2], shell=True, check=True, cwd=tmp_path)
    (record,) = make(genome.fasta, "--length", 3, "--intervals", tmp_path / "NEW").records()
    assert (record["start"], record["strand"]) == expected


def test_a_chromosomes_name_is_never_altered(make, refusal, genome, tmp_path):
    (tmp_path / "g.fa").write_bytes(">é ".encode() + b"from Z\xfcrich\nACGT\n")
    assert make(tmp_path / "g.fa", "--length", 4).records()[0]["chrom"] == "é".encode()
    (tmp_path / "g.fa").write_bytes(b">caf\xe9\nACGT\n")
    assert "is not UTF-8" in refusal(tmp_path / "g.fa", "--length", 4)
    (tmp_path / "a.bed").write_bytes(b"chr1\t0\t4\ncaf\xe9\t0\t4\n")
    assert "line 2: the chromosome" in refusal(
        genome.fasta, "--length", 4, "--unmappable", tmp_path / "a.bed"
    )


def test_a_list_of_regions_may_be_for_a_whole_chromosome_of_which_the_genome_has_a_part(
    make, genome, tmp_path
):
    regions = write_bed(tmp_path / "a.bed", [["chrM", 0, 900], ["chrM", 950, 990], ["chrM", 50_000, 50_100]])
    assert len(make(genome.fasta, "--length", 900, "--unmappable", regions).records()) == 13


@pytest.mark.parametrize("hole", ["missing source", "unwritten", "unwritten with a fill value"])
def test_what_hdf5_would_fill_in_is_not_stored_unasked(make, refusal, genome, tmp_path, hole):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        if hole == "missing source":
            layout = h5py.VirtualLayout((901,), np.float32)
            layout[:] = h5py.VirtualSource("gone.h5", "values", (901,))
            file.create_virtual_dataset("chrM", layout)
        else:
            fill = 0 if hole == "unwritten" else 7
            file.create_dataset("chrM", (901,), "f4", chunks=(100,), fillvalue=fill)[:100] = 1
    flags = [genome.fasta, "--length", 900, "--tracks", tmp_path / "t.h5"]
    assert ("gone.h5, which is missing" if hole == "missing source" else "never written") in refusal(*flags)
    if hole == "unwritten":
        assert make(*flags, "--missing-as-zero").records()[0]["targets"].sum() == 100
    else:
        refusal(*flags, "--missing-as-zero")


def test_an_hdf5_tracks_packed_values_are_unpacked(make, genome, tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["chrM"] = np.resize(np.array([3, -999, 10], np.int16), 901)
        file["chrM"].attrs.update({"scale_factor": 0.5, "_FillValue": -999})
    (record,) = make(genome.fasta, "--length", 900, "--tracks", tmp_path / "t.h5").records()
    assert record["targets"][:3, 0].tolist() == [1.5, 0, 5]


def run_capped(folder, *arguments):
    """`datapipe genome` in a fresh process with 1 GiB of memory."""
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30));"
        "from datapipe.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "genome", "-o", folder / "out", "--workers", 1, *arguments]
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--intervals", "--tracks", None])
def test_a_line_larger_than_memory_is_refused(genome, tmp_path, flag):
    giant = tmp_path / "giant.gz"
    giant.write_bytes(gzip.compress(b"chr1\t1\t2\t" if flag else b">a ") + gzip.compress(b"x" * 2**20) * 4096)
    done = run_capped(tmp_path, "--length", 4, *([genome.fasta, flag, giant] if flag else [giant]))
    assert done.returncode == 1
    assert "longer than the limit of 16,777,216 bytes" in done.stderr


@pytest.mark.slow
def test_a_bigwig_with_too_long_a_chromosome_is_refused_before_the_genome_is_read(tmp_path):
    pytest.importorskip("pybigtools")
    with pyBigWig.open(str(tmp_path / "long.bw"), "w") as file:
        file.addHeader([("chr1", 2**31)], maxZooms=0)
        file.addEntries(["chr1"], [0], ends=[1000], values=[1.0])
    (tmp_path / "g.fa").write_text("no genome")
    done = run_capped(tmp_path, tmp_path / "g.fa", "--length", 4, "--tracks", tmp_path / "long.bw")
    assert "chr1 has 2,147,483,648 bases" in done.stderr


@pytest.mark.slow
def test_an_hdf5_track_may_have_a_filter_of_hdf5plugin(genome, tmp_path):
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file.create_dataset("chrM", data=np.ones(901), chunks=(100,), **hdf5plugin.Zstd())
    command = [
        sys.executable,
        "-m",
        "datapipe",
        "genome",
        genome.fasta,
        "-o",
        tmp_path / "out",
        "--length",
        "900",
    ]
    subprocess.run([*command, "--tracks", tmp_path / "t.h5"], cwd=ROOT, check=True, capture_output=True)
    assert datapipe.open_records(tmp_path / "out")[0]["targets"].sum() == 900
