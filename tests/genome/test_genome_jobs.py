"""A genome in the job that every source shares: workers, resuming, object stores and `verify --source`."""

import json
import resource
import shutil

import numpy as np
import pytest

import datapipe
from datapipe.format.windows import WindowShape
from datapipe.sources.genome import source as genome_source
from datapipe.sources.genome.options import GenomeOptions
from datapipe.sources.genome.source import GenomeSource
from datapipe.storage import store_for
from tests.genome.files import (
    random_bases,
    random_coverage,
    write_bed,
    write_bigwig,
    write_fasta,
    write_table,
)
from tests.scale_out.conftest import gcs_server, gs, s3, s3_server  # noqa: F401 (fixtures)
from tests.support import contents

FLAGS = ["--length", 200, "--crop", 20, "--bin", 8, "--holdout", "valid=0.2"]


def test_verify_finds_a_track_that_has_changed(make, cli, genome, tmp_path, monkeypatch):
    shutil.copy(genome.bigwigs[1], tmp_path / "track.bw")
    (tmp_path / "table").mkdir()
    monkeypatch.chdir(tmp_path)
    table = write_table(tmp_path / "table" / "t.txt", [{"file": "track.bw", "sum_stat": "sum"}])
    made = make(genome.fasta, *FLAGS, "--tracks", table)
    monkeypatch.chdir(genome.folder)
    assert cli("verify", made.path, "--source")[0] == 0
    changed = {name: values.copy() for name, values in genome.coverage[1].items()}
    changed["chr1"][170] += 50
    write_bigwig(tmp_path / "track.bw", changed)
    status, printed = cli("verify", made.path, "--source")
    assert status == 1
    assert printed.count("differs") == 1
    assert "genome.fa row 1 differs" in printed


def test_a_job_that_stops_resumes_with_the_same_bytes_unless_a_track_has_changed(
    cli, genome, tmp_path, monkeypatch
):
    monkeypatch.setattr(genome_source, "_MAX_TASK_WINDOWS", 18)
    track = shutil.copy(genome.bigwigs[0], tmp_path / "track.bw")
    read, tasks = GenomeSource.read, []

    def run(output, failing_task=None):
        def logged(source, task, *arguments):
            if task == failing_task:
                raise OSError("the disk is gone")
            tasks.append(task)
            return read(source, task, *arguments)

        tasks.clear()
        monkeypatch.setattr(GenomeSource, "read", logged)
        return cli(
            "genome", genome.fasta, "-o", tmp_path / output, *FLAGS, "--tracks", track, "--workers", 1
        )[0]

    assert (run("whole"), tasks) == (0, [0, 1, 2, 3, 4])
    assert (run("resumed", failing_task=3), run("resumed"), tasks) == (1, 0, [3, 4])
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")
    assert run("changed", failing_task=3) == 1
    shutil.copy(genome.bigwigs[1], track)
    assert (run("changed"), tasks) == (0, [0, 1, 2, 3, 4])


def test_appended_windows_keep_the_datasets_chromosome_splits_and_scaling(make, cli, genome, tmp_path):
    flags = ["--length", 100, "--bin", 10, "--tracks", genome.bigwigs[1], "--intervals"]
    first = write_bed(tmp_path / "a.bed", [["chr1", 100, 200], ["chr2", 100, 200]])
    second = write_bed(tmp_path / "b.bed", [["chr2", 500, 600], ["chr1", 700, 800]])
    made = make(genome.fasta, *flags, first, "--assign", "test=chr2")
    append = ["genome", genome.fasta, "-o", made.path, "--append", *flags, second]
    for other, message in (
        (["--scaling", "borzoi"], "--scaling is exact in the dataset, and borzoi here"),
        (["--assign", "test=chr1"], "The dataset was made with --assign test=chr2"),
    ):
        status, printed = cli(*append, *other)
        assert status == 2
        assert message in printed
    assert cli(*append)[0] == 0
    assert made.records().column("start").tolist() == [100, 700]
    assert made.records("test").column("start").tolist() == [100, 500]
    assert cli("verify", made.path, "--source")[0] == 0


def test_the_json_summary_keeps_the_notes(make, genome):
    made = make(genome.fasta, *FLAGS, "--json")
    assert any(note.startswith("Tiled") for note in json.loads(made.printed)["notices"])


def test_workers_need_to_reach_only_the_bigwig_and_hdf5_tracks(genome, tmp_path):
    tracks = [str(genome.bigwigs[0]), str(write_bed(tmp_path / "peaks.bed", [["chr1", 5, 9]]))]
    source = GenomeSource.open(GenomeOptions(str(genome.fasta), WindowShape(100), tracks))
    assert source.worker_paths == tracks[:1]


@pytest.mark.slow
def test_many_tasks_on_several_workers_keep_the_order_of_the_file_and_give_the_same_bytes(cli, tmp_path):
    random = np.random.default_rng(0)
    fasta = write_fasta(tmp_path / "g.fa.gz", {"a": random_bases(random, 20_000)})
    track = write_bigwig(tmp_path / "t.bw", {"a": random_coverage(random, 20_000)})
    starts, splits = random.integers(0, 12_000, 700), random.choice(["train", "test"], 700)
    bed = write_bed(
        tmp_path / "w.bed", [["a", start, start + 8192, split] for start, split in zip(starts, splits)]
    )
    flags = ["--length", 8192, "--bin", 128, "--tracks", track, "--intervals", bed, "--split-by", "name"]
    for workers in (1, 2):
        assert cli("genome", fasta, "-o", tmp_path / f"on-{workers}", *flags, "--workers", workers)[0] == 0
    assert contents(tmp_path / "on-1") == contents(tmp_path / "on-2")
    stored = datapipe.open_records(tmp_path / "on-2", "test").column("start")
    np.testing.assert_array_equal(stored, starts[splits == "test"])


@pytest.mark.slow
def test_more_tracks_than_files_may_be_open(make, genome, tmp_path):
    for number in range(300):
        shutil.copy(genome.bigwigs[number % 2], tmp_path / f"track-{number}.bw")
    bed = write_bed(tmp_path / "w.bed", [["chr2", 100, 200]])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        made = make(genome.fasta, "--length", 100, "--intervals", bed, "--tracks", tmp_path / "track-*.bw")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    pair = np.stack([np.nan_to_num(coverage["chr2"][100:200]) for coverage in genome.coverage], axis=1)
    np.testing.assert_array_equal(made.records()[0]["targets"], np.tile(pair, 150))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gs", "s3"])
def test_all_files_may_lie_in_an_object_store(make, cli, genome, tmp_path, request, kind):
    url = request.getfixturevalue(kind).url
    folder = tmp_path / "files"
    folder.mkdir()
    write_fasta(folder / "g.fa.gz", genome.chromosomes)
    shutil.copy(genome.bigwigs[0], folder / "a.bw")
    write_bed(folder / "b.bed", [["chr1", 100, 900]])
    write_table(folder / "t.txt", [{"file": name, "sum_stat": "sum"} for name in ("a.bw", "./b.bed")])
    for file in folder.iterdir():
        store_for(url).write(f"{url}/{file.name}", file.read_bytes())
    local = make(folder / "g.fa.gz", *FLAGS, "--tracks", folder / "t.txt").records()
    status, printed = cli("genome", f"{url}/g.fa.gz", "-o", f"{url}/out", *FLAGS, "--tracks", f"{url}/t.txt")
    assert status == 0, printed
    remote = datapipe.open_records(f"{url}/out")
    for name in ("sequence", "targets", "start"):
        np.testing.assert_array_equal(remote.column(name), local.column(name))
