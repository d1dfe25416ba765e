"""Makes a dataset of a genome, with the coverage of each track in bins.

  datapipe genome hg38.fa.gz -o DIR --bin 32 --tracks targets.txt --folds 8
  datapipe genome hg38.fa.gz -o DIR --length 131072 --crop 8192 --bin 128 --tracks targets.txt --folds 8
  datapipe genome hg38.fa.gz -o DIR --length 2114 --crop 557 --tracks atac.bw --intervals peaks.narrowPeak

Without --length the genome is stored once, and records.windows cuts any windows from it when reading.
Windows have the fields sequence, targets [(length - 2 crop) / bin, tracks], and chrom, start and end of the
targets' span; with --intervals also strand. Files are local, gs:// or s3://. Any further options go to Beam.
"""

import argparse
import os
from typing import TYPE_CHECKING

from datapipe._core.checks import check_int
from datapipe.cli.running import add_running_arguments, parse, run_conversion
from datapipe.errors import UsageError

if TYPE_CHECKING:
    from datapipe.sources.genome.options import GenomeOptions

__all__ = ["add_arguments", "parse", "run"]

_AS_A_TRACK = "give its BED file as one more track, by which you can select windows or mask the loss"
_OF_WINDOWS = {
    **{name: f"pass {name}= to records.windows" for name in ("crop", "margin", "stride", "intervals")},
    "ignore_strand": "give records.windows a BED file without strands",
    "split_by": "divide the genome with --assign, --holdout or --folds",
    **dict.fromkeys(("blacklist", "unmappable"), _AS_A_TRACK),
    **dict.fromkeys(("unmappable_share", "unmappable_clip"), "use the targets as they are"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fasta", metavar="FASTA", help="the genome: plain, bgzip or gzip")

    add = parser.add_argument_group("windows").add_argument
    add("--length", type=int, metavar="N", help="store windows of so many bases, and not the whole genome")
    add("--crop", type=int, default=0, metavar="N", help="bases at each end without targets (default: 0)")
    add("--margin", type=int, default=0, metavar="N", help="bases to store extra at each end, for Jitter")
    add("--intervals", metavar="BED", help="centre a window on each interval, or on its summit")
    add("--ignore-strand", action="store_true", help="store intervals of the minus strand forward, too")
    add("--stride", type=int, metavar="N", help="tile the genome at this step (default: length - 2 crop)")

    add = parser.add_argument_group("targets").add_argument
    add(
        "--tracks",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="Baskerville's table, or bigWig, BED or HDF5 files",
    )
    add("--bin", type=int, default=1, metavar="N", help="the bases of a bin (default: 1)")
    add(
        "--scaling",
        choices=["exact", "baskerville", "borzoi"],
        help="Baskerville's formulas unrounded (default), or its current or old values bit for bit",
    )
    add(
        "--dtype",
        choices=["float32", "float16"],
        help="of the targets (default: float32 with --scaling exact)",
    )
    add(
        "--missing-as-zero",
        action="store_true",
        help="keep the windows on a chromosome that a track lacks, with zeros in that track",
    )
    add("--blacklist", metavar="BED", help="limit the tracks to their baseline in these regions")
    add("--unmappable", metavar="BED", help="leave out windows that lie mostly in these regions")
    add(
        "--unmappable-share",
        type=float,
        default=0.5,
        metavar="SHARE",
        help="of such a window's bins (default: 0.5)",
    )
    add(
        "--unmappable-clip",
        type=float,
        metavar="Q",
        help="limit unmappable bins to this quantile of their window",
    )
    add("--decimals", type=int, metavar="N", help="round the targets, which then compress better")

    add = parser.add_argument_group("splits").add_argument
    add("--assign", action="append", metavar="NAME=CHROM,...", help="these chromosomes form that split")
    add(
        "--holdout",
        action="append",
        metavar="NAME=SHARE",
        help="a seeded share of the genome forms that split",
    )
    add("--folds", type=int, metavar="K", help="K equal splits, fold0 and so on")
    add("--split-by", choices=["name"], help="the fourth column of --intervals names the split")

    add_running_arguments(parser)
    parser.add_argument(
        "--no-compress", action="store_true", help="turn off --compress, which is the default"
    )


def run(args: argparse.Namespace) -> None:
    from datapipe.beam_jobs.planner import dataset_in
    from datapipe.sources.genome.series import GenomeSeries
    from datapipe.sources.genome.source import GenomeSource
    from datapipe.storage import locate

    if args.length is None:
        _refuse_flags_of_windows(args)
    options, kind = _options_of(args), GenomeSeries if args.length is None else GenomeSource

    def open_source() -> GenomeSource:
        folder = locate(args.output)
        return kind.open(options, folder if args.append and dataset_in(folder) else None)

    run_conversion(args, open_source)


def _refuse_flags_of_windows(args: argparse.Namespace) -> None:
    for name, other_way in _OF_WINDOWS.items():
        if getattr(args, name) != args.parser.get_default(name):
            raise UsageError(
                f"--{name.replace('_', '-')} concerns windows, and without --length none are stored. Add --length, or "
                f"leave it out and {other_way}."
            )


def _options_of(args: argparse.Namespace) -> "GenomeOptions":
    from datapipe.format.windows import WindowShape
    from datapipe.sources.genome.options import GenomeOptions
    from datapipe.sources.genome.splits import SplitScheme
    from datapipe.sources.splits.options import parse_assignments, parse_shares
    from datapipe.storage import locate

    def locate_if_given(path: str | None) -> str | None:
        return None if path is None else locate(path)

    splits = SplitScheme(
        assign=parse_assignments(args.assign),
        holdout=parse_shares(args.holdout),
        folds=args.folds,
        by_name=args.split_by is not None,
        seed=args.seed,
    )
    length = check_int("--bin", args.bin) if args.length is None else args.length
    return GenomeOptions(
        fasta=locate(args.fasta),
        shape=WindowShape(length=length, crop=args.crop, bin=args.bin, margin=args.margin),
        tracks=[locate(path) for path in args.tracks or []],
        directory=os.getcwd() if len(args.tracks or []) == 1 else "",
        intervals=locate_if_given(args.intervals),
        stride=args.stride,
        splits=splits,
        stranded=bool(args.intervals) and not args.ignore_strand,
        scaling=args.scaling,
        dtype=args.dtype,
        missing_as_zero=args.missing_as_zero,
        blacklist=locate_if_given(args.blacklist),
        unmappable=locate_if_given(args.unmappable),
        unmappable_share=args.unmappable_share,
        unmappable_clip=args.unmappable_clip,
        decimals=args.decimals,
        skip_bad_records=args.skip_bad_records,
        compress=not args.no_compress,
    )
