"""Converts HDF5, FASTA or FASTQ files into shuffled TFRecord shards, an index and a manifest.

A FIELD is NAME=PATH[,OPTION]... Without -f the fields and splits are chosen, and the choice is printed.

What the records are
  y=data/y                    one record per row        x={split}_in              for each --split
  signal=read_*/Raw/Signal    one record per group      x=**/image                groups at any depth
  x=data/block*,rows          each row of each match    x=image,whole             one record per file
  v=data,offsets=indptr       values and offsets        v=data,lengths=sizes      values and lengths
  x=states,axis=-1            records along that axis   v=table,column=score      a column of a table
  id=read_*/Raw@read_id       an attribute
What the values are
  s=seqs,dna                  text, as base ids         s=data/X,dna=CATG[,trim]  one-hot in this order
  p=seqs,protein              amino acids, as ids       t=seqs,alphabet=LETTERS   any letters, as ids
  x=data,shape=16x16x1        reshaped                  x=image,pad=256x256       padded; adds x_shape
  x=data,dtype=float16        converted, if it fits     x=t2m,raw                 without its scale_factor
  x=packed,bits=4             unpacked bits             x=data,fill               with unwritten parts
  y=data/y,follows=s[,bin=N][,crop=N]                   aligned with s

With --series, windows of any length are cut when reading. --holdout then takes the last steps of each series, or with
--group-by series whole ones.

Any further options go to Beam. Exit status: 0, 1 for a problem with the data, 2 for a wrong call.
"""

import argparse

from datapipe.cli import running
from datapipe.cli.output import print_json

__all__ = ["add_arguments", "parse", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files or globs: local, gs:// or s3://")
    add("-f", "--field", action="append", dest="fields", metavar="FIELD", help="a field to store")
    add(
        "--split",
        action="append",
        dest="splits",
        metavar="NAME",
        help="replaces {split} (default: those that the file lists, or train)",
    )
    add(
        "--holdout", action="append", metavar="NAME=SHARE", help="move a seeded share of train to a new split"
    )
    add("--group-by", metavar="FIELD", help="keep records with equal values of FIELD in one split")
    add("--assign", action="append", metavar="NAME=VALUE,...", help="these values of --group-by form a split")
    add("--split-by", metavar="FIELD", help="the value of FIELD names each record's split")
    add(
        "--series",
        action="store_true",
        help="the rows are steps; each file, or match of a wildcard, is a series",
    )
    add("--preset", metavar="NAME", help="gene-expression: <split>_in, <split>_out and <split>_na")
    add("--base-order", metavar="ORDER", help="the one-hot channel order for --preset, such as ACGT")
    add("--quality-offset", type=int, choices=(33, 64), help="of FASTQ; needed if it looks like 64")
    add("--length-field", metavar="FIELD", help="the field by whose length batches are planned")
    running.add_running_arguments(parser)


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Joins each of Beam's flags to its value, which argparse would take for an input in newer Pythons."""
    args = running.parse(parser, argv)
    beam_flags = {word for word in args.beam_options if word.startswith("--") and "=" not in word}
    after_first_input = argv.index(args.inputs[0]) + 1
    words = argv[:after_first_input]
    for word in argv[after_first_input:]:
        if words[-1] in beam_flags and not word.startswith("-"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return running.parse(parser, words)


def run(args: argparse.Namespace) -> None:
    from datapipe.beam_jobs.api import convert

    with running.as_command(args.parser):
        summary = convert(**running.keywords_of(args))
    if args.json:
        print_json(summary)
