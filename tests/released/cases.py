"""The pinned conversions and readings, and how each is reduced to a hash. They use public names alone."""

import hashlib
import re

import numpy as np

import datapipe
from datapipe import Buckets, Packing
from datapipe.transforms import Kmers, OneHot, PadValues, ReverseComplement, Shift

READ_FIELDS = [
    "x=x,dna",
    "y=y",
    "per_base=per_base,follows=x",
    "binned=binned,follows=x,bin=4",
    "own=own",
    "name=name",
]
WINDOW_FIELDS = [
    "x={split}/x,dna=ACGT",
    "targets={split}/targets,dtype=float16,follows=x,bin=8",
    "label={split}/label",
]
CONVERSIONS = {
    "reads": ("reads-*.h5", {"fields": READ_FIELDS, "num_shards": 5}),
    "unshuffled": ("reads-1.h5", {"fields": READ_FIELDS, "shuffle": False, "length_field": "own"}),
    "holdout": ("reads-*.h5", {"fields": READ_FIELDS, "holdout": {"valid": 0.1, "test": 0.2}, "seed": 7}),
    "grouped": ("reads-1.h5", {"fields": READ_FIELDS, "holdout": {"valid": 0.3}, "group_by": "y"}),
    "windows": ("windows.h5", {"fields": WINDOW_FIELDS, "splits": ["train", "test"], "num_shards": 3}),
    "automatic": ("windows.h5", {}),
    "groups": ("groups.h5", {"fields": ["signal=read_*/signal", "id=read_*@id"]}),
    "offsets": ("sparse.h5", {"fields": ["values=data,offsets=indptr,dtype=float32"]}),
    "skipping": ("bad.h5", {"fields": ["x=x,dna", "y=y"], "skip_bad_records": True}),
    "fasta": ("contigs.fa", {"holdout": {"valid": 0.25}}),
    "fastq": ("reads.fq.gz", {"num_shards": 2}),
    "signals": ("signals.h5", {"fields": ["signal=signal"], "num_shards": 2}),
}

BUCKETS = Buckets([24, 64, 200], [32, 16, 8])
PACKING = Packing(256, 4, gap=3)
AUGMENTED = [ReverseComplement(), Shift(3), OneHot()]
STRANDED = [ReverseComplement(strand_pairs={"targets": [1, 0, 2]}), Shift(2), OneHot(order="CATG")]
SECOND_HOST = {"host_index": 1, "host_count": 2}
SIGNAL_BUCKETS = Buckets([5000, 9000], [6, 2])


def _cut(too_long):
    return Buckets([24, 48], [16, 8], too_long=too_long)


# Random transforms and shuffle_window are not pinned together with too_long="split", nor is shuffle_window with
# drop_remainder: the first release gave wrong results there.
READINGS = {
    "buckets": ("reads", {"batching": BUCKETS, "epochs": 2, "seed": 3}),
    "one shape": ("reads", {"batching": 50, "fields": ["x", "own"]}),
    "in order": ("reads", {"batching": BUCKETS, "shuffle": False}),
    "resumed on a host": ("reads", {"batching": BUCKETS, "epochs": 2, "start_step": 31, **SECOND_HOST}),
    "no remainder": ("reads", {"batching": BUCKETS, "epochs": 2, "drop_remainder": True}),
    "packing": ("reads", {"batching": PACKING, "epochs": 2}),
    "packing in order": ("reads", {"batching": PACKING, "shuffle": False, **SECOND_HOST}),
    "packing, no remainder": ("reads", {"batching": PACKING, "epochs": 2, "drop_remainder": True}),
    "packing crops": ("reads", {"batching": Packing(64, 8, too_long="crop"), "epochs": 2}),
    "packing windows": ("reads", {"batching": Packing(64, 8, too_long="split")}),
    "drop": ("reads", {"batching": _cut("drop")}),
    "truncate": ("reads", {"batching": _cut("truncate")}),
    "crop": ("reads", {"batching": _cut("crop"), "epochs": 2, "transforms": AUGMENTED}),
    "split": ("reads", {"batching": _cut("split"), "epochs": 2}),
    "window": ("reads", {"batching": BUCKETS, "epochs": 2, "shuffle_window": 2}),
    "window in order": ("reads", {"batching": BUCKETS, "shuffle": False, "shuffle_window": 1}),
    "window, packed": ("reads", {"batching": PACKING, "shuffle_window": 1, **SECOND_HOST}),
    "window of blocks": ("signals", {"batching": SIGNAL_BUCKETS, "epochs": 2, "shuffle_window": 2}),
    "augmented": ("reads", {"batching": BUCKETS, "epochs": 2, "seed": 5, "transforms": AUGMENTED}),
    "augmented, packed": ("reads", {"batching": PACKING, "transforms": AUGMENTED, **SECOND_HOST}),
    "k-mers": ("reads", {"batching": BUCKETS, "transforms": [Kmers(3), PadValues({"per_base": -1, "y": 9})]}),
    "label": ("reads", {"batching": BUCKETS, "label": "y"}),
    "label by position": ("reads", {"batching": PACKING, "label": "per_base", "fields": ["x"]}),
    "fixed size": ("windows", {"batching": 16, "epochs": 2, "transforms": STRANDED}),
}
# TensorFlow takes a second to build each pipeline, so its readers get one case of each kind.
LOADED = ["resumed on a host", "crop", "window, packed", "augmented, packed", "k-mers", "label", "fixed size"]
STREAMED = ["resumed on a host", "crop", "split", "window", "augmented, packed", "label", "fixed size"]


def convert(name, folder):
    source, options = CONVERSIONS[name]
    datapipe.convert(folder / source, folder / name, quiet=True, **options)


def file_hashes(name, folder):
    """Of each file of a dataset, less what depends on the folder's name and on the release's number."""
    hashes = {}
    for path in sorted((folder / name).iterdir()):
        data = path.read_bytes()
        if path.suffix in (".json", ".jsonl"):
            data = data.replace(bytes(folder), b"")
            data = re.sub(rb'"datapipe": ".*"|"checksum": \d+', b"", data)
            data = re.sub(rb'(\.jsonl?"),\s+"size": \d+,\s+"crc32c": \d+', rb"\1", data)
        hashes[path.name] = hashlib.sha256(data).hexdigest()[:16]
    return hashes


def _arrays(batch):
    if isinstance(batch, tuple):
        features, label, weight = batch
        batch = features | {"(label)": label, "(weight)": weight}
    return sorted((key, np.asarray(value)) for key, value in batch.items())


def batches_hash(reader, name, folder):
    dataset, options = READINGS[name]
    digest = hashlib.sha256()
    for batch in reader(folder / dataset, **options):
        for key, array in _arrays(batch):
            digest.update(f"{key} {array.dtype} {array.shape}".encode())
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()[:16]


def fitted_buckets(folder):
    lengths = datapipe.open_records(folder / "signals").lengths
    choices = [
        Buckets.fit(lengths),
        Buckets.fit(lengths, 3, 1 << 18, 8, 128),
        Buckets.fit(lengths, 4, max_length=4096, too_long="split"),
        Buckets.fit(lengths, 4, max_length=20000, too_long="crop"),
        Buckets.geometric(9000, step=1.5, batch_multiple=2),
    ]
    return [f"{list(b.lengths)} {list(b.batch_sizes)} {b.max_length}" for b in choices]
