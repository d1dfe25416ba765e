"""That the benchmark runs. Its contestants check that they read everything; no timing is asserted."""

import shutil

from benchmarks.fetching.__main__ import main


def test_every_part_prints_its_table(tf, tmp_path, capsys):
    main(["--quick", "--workloads", "reads", "--folder", str(tmp_path)])
    text = capsys.readouterr().out
    assert "| reads, cold |" in text or "cold disk is skipped" in text
    assert ("| reads, S3 |" if shutil.which("minio") else "S3 is skipped") in text
    assert ("| 20 tiny files, S3 |" if shutil.which("minio") else "S3 is skipped") in text
    assert "| TFRecordDataset of ZLIB shards |" in text
    assert "| split, an epoch |" in text
