"""Files as people save them give the clean result, and wrong ones are refused before any work."""

import gzip
import subprocess

import numpy as np
import pytest

from datapipe import dna
from datapipe.sources.genome.coordinates.bed import read_bed
from datapipe.sources.genome.coordinates.fasta import scan_fasta
from datapipe.sources.genome.tracks.track_list import Track, tracks_of_files, tracks_of_table
from tests.genome.files import bgzip, fasta_text, write_bed, write_bigwig, write_fasta
from tests.support import write_h5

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
    assembly, contigs = scan_fasta(str(tmp_path / "g.fa"), least_gap=50)
    assert (assembly.names, assembly.lengths) == (("a", "second"), (len(first), len(second)))
    assert contigs == [(0, 0, len(first)), (1, 0, block - 40), (1, block + 20, len(second))]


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


def test_tracks_that_look_like_strands_and_are_not_paired_get_a_warning(make, genome, tmp_path):
    for name in ("rna.fwd.bw", "rna.rev.bw"):
        (tmp_path / name).symlink_to(genome.bigwigs[len(list(tmp_path.iterdir()))])
    made = make(genome.fasta, "--length", 900, "--bin", 100, "--tracks", tmp_path / "rna.*.bw")
    assert "rna.fwd and rna.rev look like two strands" in made.printed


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
        ("--tracks", "a.bedGraph", "chr1\t5\t9\t1\n", "Convert it with bedGraphToBigWig"),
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
