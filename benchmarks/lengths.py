"""Records with two lengths: what buckets pad, how full packed rows are, and how long a large fit takes."""

import argparse
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import datapipe


def _stored(folder, lengths):
    """Records with these lengths, `[2, records]`, in the fields `a` and `b`."""
    with h5py.File(folder / "lengths.h5", "w") as file:
        for name, values in zip("ab", lengths):
            file[name] = np.ones(values.sum(), np.uint8)
            file[f"{name}_offsets"] = np.concatenate([[0], np.cumsum(values)])
    fields = [f"{name}={name},offsets={name}_offsets" for name in "ab"]
    datapipe.convert(folder / "lengths.h5", folder / "records", fields=fields, overwrite=True, quiet=True)
    return datapipe.open_records(folder / "records")


def _real_shares(records, batching):
    """Of all positions that the reader gives, those of filler rows included."""
    batches = list(datapipe.numpy_batches(records, batching=batching))
    return [records.lengths_of(name).sum() / sum(batch[name].size for batch in batches) for name in "ab"]


def _utterances(path):
    """Frames of 10 ms, and letters. A line has two utterances, each as an id, its seconds and its transcript."""
    lines = [line.split("\t") for line in path.read_text().splitlines()]
    by_id = {
        line[at]: (round(float(line[at + 1]) * 100), len(line[at + 2])) for line in lines for at in (0, 3)
    }
    return np.array(list(by_id.values())).T


def _pairs(random, count):
    source = random.lognormal(3, 0.6, count).clip(2, 200)
    return np.rint([source, (source * random.lognormal(0, 0.2, count)).clip(1, 250)]).astype(int)


def _molecules(random, count):
    """Atoms, and bonds in both directions: those of a tree, and up to three rings."""
    atoms = random.normal(18, 3, count).clip(3, 29).astype(int)
    return np.array([atoms, 2 * (atoms - 1 + random.integers(0, 4, count))])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lengths", description=__doc__)
    parser.add_argument("--utterances", type=Path, help="F5-TTS's list of LibriSpeech pairs")
    parser.add_argument("--records", type=int, default=10_000_000, help="of the fit that is timed")
    args, random = parser.parse_args(), np.random.default_rng(0)
    print("| Records | Batching | Real, first field | Real, second field |\n|---|---|--:|--:|")

    def report(name, words, records, batching):
        print(f"| {name} | {words} |", *(f"{share:.1%} |" for share in _real_shares(records, batching)))

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if args.utterances:
            records = _stored(folder, _utterances(args.utterances))
            report("utterances", "8 shapes, by the first", records, datapipe.Buckets.fit(records, by="a"))
            for shapes in (8, 30):
                report("utterances", f"{shapes} shapes", records, datapipe.Buckets.fit(records, shapes))
        for name, lengths, row in (("pairs", _pairs, (256, 256)), ("molecules", _molecules, (512, 1024))):
            records = _stored(folder, lengths(random, 30_000))
            report(name, f"packed into {row}", records, datapipe.Packing(dict(zip("ab", row)), 1))
        records = _stored(folder, _pairs(random, args.records))
        for shapes in (8, 30):
            start = time.process_time()
            datapipe.Buckets.fit(records, shapes)
            print(
                f"\nFitting {shapes} shapes to {len(records):,} pairs: {time.process_time() - start:.1f} CPU s"
            )


if __name__ == "__main__":
    main()
