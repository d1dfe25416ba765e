"""Converts HDF5, FASTA or FASTQ files into shuffled TFRecord shards, an index and a manifest.

A FIELD is NAME=PATH[,OPTION]... Without -f the fields and splits are chosen, and the choice is printed.

  y=data/y                    one record per row        x={split}_in              for each --split
  s=seqs,dna                  text, as base ids         s=data/X,dna=CATG[,trim]  one-hot in this order
  y=data/y,follows=s[,bin=N]  aligned with s            x=states,axis=-1          records along another axis
  signal=read_*/Raw/Signal    one record per group      id=read_*/Raw@read_id     an attribute
  v=data,offsets=indptr       values and offsets        v=table,column=score      a column of a table
  x=data,shape=16x16x1        reshaped                  x=data,dtype=float16      converted, if it fits

Any further options go to Beam. Exit status: 0, 1 for a problem with the data, 2 for a wrong call.
"""

import argparse
import contextlib
import json
import signal
from types import FrameType

from datapipe._core.checks import did_you_mean


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files or globs: local, gs:// or s3://")
    add("-o", "--output", required=True, metavar="DIR", help="the dataset's folder")
    add("-f", "--field", action="append", dest="fields", metavar="FIELD", help="a field to store")
    add("--split", action="append", dest="splits", metavar="NAME", help="replaces {split} (default: train)")
    add(
        "--holdout", action="append", metavar="NAME=SHARE", help="move a seeded share of train to a new split"
    )
    add("--group-by", metavar="FIELD", help="keep records with equal values of FIELD in one split")
    add("--preset", metavar="NAME", help="gene-expression: <split>_in, <split>_out and <split>_na")
    add("--base-order", metavar="ORDER", help="the one-hot channel order for --preset, such as ACGT")
    add("--length-field", metavar="FIELD", help="the field by whose length batches are planned")
    add("--num-shards", type=int, metavar="N", help="per split (default: about 128 MiB each)")
    add("--seed", type=int, default=0, metavar="N", help="of the shuffle and the holdout (default: 0)")
    add("--no-shuffle", action="store_true", help="store the records in source order")
    add("--skip-bad-records", action="store_true", help="list bad records in skipped.jsonl and go on")
    add("--overwrite", action="store_true", help="replace the dataset in DIR, once the new one is whole")
    add("--runner", default="local", metavar="NAME", help="local (default), dask, dataflow or a Beam runner")
    add("--workers", type=int, metavar="N", help="processes (default: one per core)")
    add("--scratch", metavar="DIR", help="where the shuffle's temporary files go")
    add("--quiet", action="store_true", help="print only errors")
    add("--json", action="store_true", help="print only the summary, as JSON")


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    args, others = parser.parse_known_intermixed_args(argv)
    args.beam_options, args.own_flags = others, list(parser._option_string_actions)
    return args


def _interrupt(_signal: int, _frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def run(args: argparse.Namespace) -> None:
    from datapipe.beam_jobs.convert import convert
    from datapipe.beam_jobs.runners.beam_options import UnknownOption, without_connectors

    keywords = vars(args)
    as_json, own_flags = keywords.pop("json"), keywords.pop("own_flags")
    before = signal.signal(signal.SIGTERM, _interrupt)  # so that a scheduler's stop also cancels a remote job
    try:
        with without_connectors() if args.runner == "local" else contextlib.nullcontext():
            summary = convert(**keywords | {"quiet": args.quiet or as_json})
    except UnknownOption as error:
        if hint := did_you_mean(error.word, own_flags):
            raise UnknownOption(error.word, hint) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    if as_json:
        print(json.dumps(summary, indent=2))
