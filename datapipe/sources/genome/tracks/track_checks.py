"""Opening every track before the job, to see that it is of the genome's assembly."""

from collections.abc import Callable, Sequence

import numpy as np

from datapipe.errors import DataError
from datapipe.sources.genome.coordinates.assembly import Assembly, list_names
from datapipe.sources.genome.coordinates.bed import read_bed
from datapipe.sources.genome.coordinates.fasta import Locus
from datapipe.sources.genome.tracks.coverage import open_bigwig, open_hdf5_track
from datapipe.sources.genome.tracks.track_list import Track
from datapipe.sources.wording import counted
from datapipe.storage import store_for

_STRAND_ENDINGS = (("+", "-"), ("fwd", "rev"), ("forward", "reverse"), ("plus", "minus"), ("pos", "neg"))


class TrackChromosomes:
    """Which chromosomes the tracks have. A BED track does not say, since it lists only those with intervals."""

    def __init__(self, tracks: Sequence[Track], assembly: Assembly) -> None:
        self._assembly = assembly
        self._files_by_chromosomes: dict[bytes, list[str]] = {}
        distinct = list({track.file: track for track in tracks}.values())
        if distinct:
            for track, listed in zip(distinct, store_for(distinct[0].file).map(self._check, distinct)):
                if listed is not None:
                    self._files_by_chromosomes.setdefault(listed, []).append(track.file)

    def _check(self, track: Track) -> bytes | None:
        """Gives a packed bit for each chromosome of the genome: whether the track lists it."""
        assembly = self._assembly
        if track.format == "BED":
            _check_bed(track.file, assembly)
            return None
        opener = open_bigwig if track.format == "bigWig" else open_hdf5_track
        with opener(track.file, assembly) as coverage:
            lengths = coverage.lengths
            assembly.check_names(track.file, lengths)
            assembly.check_lengths(track.file, lengths)
            listed = np.array([name in lengths for name in assembly.names])
            # A bigWig's index lies behind its values, so one read shows whether the file is cut short.
            coverage.read(Locus(int(listed.argmax()), 0, 1), np.empty(1))
        return np.packbits(listed).tobytes()

    def _unpack(self, listed: bytes) -> np.ndarray:
        return np.unpackbits(np.frombuffer(listed, np.uint8), count=len(self._assembly.names)).astype(bool)

    def in_any_track(self) -> np.ndarray:
        """A bool for each chromosome. All are true if no track lists its chromosomes."""
        found = np.full(len(self._assembly.names), not self._files_by_chromosomes)
        for listed in self._files_by_chromosomes:
            found |= self._unpack(listed)
        return found

    def warn_of_missing(self, window_chromosomes: np.ndarray, say: Callable[[str], None]) -> None:
        """Says where windows get zeros because a track lacks their chromosome."""
        windows = np.bincount(window_chromosomes, minlength=len(self._assembly.names))
        lacked = np.zeros(len(windows), bool)
        files = []
        for listed, listing_files in self._files_by_chromosomes.items():
            missing = ~self._unpack(listed) & (windows > 0)
            if missing.any():
                lacked |= missing
                files += listing_files
        if files:
            names = list_names(self._assembly.names[number] for number in np.flatnonzero(lacked))
            say(
                f"Warning: a track lacks the chromosome of {counted(windows[lacked].sum(), 'window')}, and gives "
                f"zeros there. The chromosomes: {names}. The tracks: {list_names(files)}."
            )


def _check_bed(path: str, assembly: Assembly) -> None:
    bed = read_bed(path)
    beyond = bed.past_the_end(assembly)
    if len(beyond):
        raise DataError(
            f"{bed.place(beyond[0])}: {bed.describe_past_the_end(beyond[0], assembly)}, so the two are of "
            "different assemblies. Use the genome that the track was made from, or remove such lines."
        )


def warn_of_unpaired_strands(tracks: Sequence[Track], say: Callable[[str], None]) -> None:
    """Names are no proof, so tracks are never paired by them."""
    unpaired = {
        track.identifier.lower(): track.identifier
        for channel, track in enumerate(tracks)
        if track.strand_pair == channel
    }
    for lower_name, name in unpaired.items():
        for forward, reverse in _STRAND_ENDINGS:
            partner = unpaired.get(lower_name.removesuffix(forward) + reverse)
            if lower_name.endswith(forward) and partner:
                say(
                    f"Warning: {name} and {partner} look like two strands, and are not paired, so "
                    "ReverseComplement will not swap them. Pair them in a table's strand_pair column."
                )
                return
