"""Converting, as ratios to peers that run in the same invocation. Each is timed as a whole process."""

import shutil
from collections import defaultdict
from statistics import median

from benchmarks.processes import ROOT, ratio, run
from benchmarks.workloads import source_file

PEERS = ("floor", "slabs", "tfds_beam")
# TFDS's shuffle is held in memory and takes minutes, so it gets part of the reads and is compared by rate.
_TFDS_RECORDS = 200_000


def convert(workload, source, out, checkout=ROOT):
    """Gives the seconds."""
    fields = [f"--field={field}" for field in workload.fields]
    return run("-m", "datapipe", "gen", source, "-o", out, *fields, checkout=checkout)[0]


def _one_turn(workload, records, folder, peers, other_checkout):
    """The records per second of every contestant."""
    source, out = source_file(workload, records, folder), folder / "converted"
    shutil.rmtree(out, ignore_errors=True)
    rates = {"datapipe": records / convert(workload, source, out)}
    size = sum(shard.stat().st_size for shard in out.glob("*.tfrecord"))
    shutil.rmtree(out)
    if other_checkout:
        source = source_file(workload, records, folder)
        rates[other_checkout.name] = records / convert(workload, source, out, other_checkout)
        shutil.rmtree(out)
    for peer in peers:
        if peer == "tfds_beam" and workload.name != "reads":
            continue
        count = min(records, _TFDS_RECORDS) if peer == "tfds_beam" else records
        arguments = [peer, source_file(workload, count, folder), out]
        if peer == "floor":
            arguments.append(size)
        rates[peer] = count / run("-m", "benchmarks.peers.converters", *arguments)[0]
        shutil.rmtree(out)
    return rates


def measure(workloads, folder, share, turns, peers, other_checkout):
    if set(peers) - {"floor"}:
        run("-c", "import tensorflow, tensorflow_datasets.public_api")  # compiles them
    print("| workload | datapipe-gen, records/s | peer | records/s | times its speed | times its time |")
    print("|---|--:|---|--:|---|---|")
    for workload in workloads:
        rates = defaultdict(list)
        for _ in range(turns):
            turn = _one_turn(workload, int(workload.records * share), folder, peers, other_checkout)
            for name, rate in turn.items():
                rates[name].append(rate)
        ours = rates.pop("datapipe")
        for name, theirs in rates.items():
            cells = [
                workload.name,
                f"{median(ours):,.0f}",
                name,
                f"{median(theirs):,.0f}",
                ratio(ours, theirs),
                ratio(theirs, ours),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
