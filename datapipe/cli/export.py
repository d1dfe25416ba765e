"""Makes a dataset or a trained model usable without datapipe.

--to tfds adds the metadata with which `tfds.builder_from_directory(DIR)` reads the shards in place.
--to savedmodel writes the model of a training run to -o, where `tf.saved_model.load` gives `sample(count, seed)`.
"""

import argparse

from datapipe._core.notices import printable
from datapipe.cli.output import add_json_flag, print_json
from datapipe.cli.run_arguments import add_checkpoint_arguments, open_run
from datapipe.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="a dataset, or for savedmodel a training run")
    parser.add_argument("--to", required=True, choices=["tfds", "savedmodel"])
    parser.add_argument("-o", "--output", metavar="DIR", help="the folder for the SavedModel")
    add_checkpoint_arguments(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    if args.to == "savedmodel":
        _export_model(args)
    elif args.output is not None or args.last or args.no_average:
        raise UsageError(
            "--to tfds writes into the dataset's own folder. Leave out -o, --last and --no-average."
        )
    else:
        _export_dataset(args)


def _export_model(args: argparse.Namespace) -> None:
    if args.output is None:
        raise UsageError("Name a folder for the SavedModel with -o.")
    files = open_run(args.dataset, args).export(args.output)
    if args.json:
        print_json({"files": files})
    else:
        print(
            printable(
                f"Wrote {args.output}. Use it with tf.saved_model.load({args.output!r}).sample(count, seed)."
            )
        )


def _export_dataset(args: argparse.Namespace) -> None:
    from datapipe.format.tfds import export_tfds
    from datapipe.storage import locate

    folder = locate(args.dataset)
    files = export_tfds(folder)
    if args.json:
        print_json({"files": files})
    else:
        use = f"Read the dataset with tfds.builder_from_directory({folder!r})."
        print(printable(f"Wrote {' and '.join(files)}. {use}"))
