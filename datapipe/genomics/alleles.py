"""`variants`: the two alleles of each variant in their flanks, cut from the genome when they are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.base_ids import N
from datapipe._core.checks import check_int
from datapipe._core.hashing import derive, digest
from datapipe._core.notices import counted, printable, some, warn
from datapipe._core.ragged import Ragged, bytes_of, copy_runs
from datapipe.dataset.frames import Values, Window
from datapipe.dataset.part import Part, cut, values_of
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.records import Records
from datapipe.dataset.steps import Steps
from datapipe.dna import decode
from datapipe.errors import DataError, UsageError
from datapipe.format.assembly import Assembly, renaming
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.format.vcf import Vcf, read_vcf
from datapipe.format.windows import CHROM
from datapipe.genomics.genome import Path, open_genome
from datapipe.storage import locate

_SITES_AT_ONCE = 1 << 16
_FEWEST_THAT_SHOW_AN_ASSEMBLY = 20
_LINES_IN_WARNING = 10
_SHOWN_BASES = 20


class Variants(Records):
    """A view of alleles. `skipped` has the number of each line that was left out, with the cause."""

    def __init__(self, record_set: RecordSet, skipped: dict[int, str]) -> None:
        super().__init__(record_set)
        self.skipped = skipped


def variants(folder: Path, vcf: Path, length: int = 2114, *, skip_bad_records: bool = False) -> Variants:
    """A view with a record for each alternative allele of a VCF file, in the file's order.

    A record has `ref` and `alt`, which are DNA of `length`, and `chrom`, `position` and `id` as in the file. Both
    alleles begin at index `length // 2`. The left flank is the same in both, and the right one is cut or refilled.
    Beyond a chromosome's ends is N. An ALT of `.` or `*` is no allele, and the `repr` counts those.
    `source(i)` gives a record's `line`, and its alleles as text under `ref` and `alt`.

    Every REF is compared with the genome now. A line that cannot be used raises `DataError`.

    Args:
        folder: a genome that was converted without `--length`. Variants may lie in any of its splits.
        vcf: the file, plain or compressed. It needs no header, index or order, and only five columns.
        length: the bases of each window, as the model takes them. The default is BPNet's.
        skip_bad_records: leave out the lines that cannot be used. The view's `skipped` then gives the cause for each
            line number. A file that seems to be of another assembly is refused even so.

    Example:
        alleles = genomics.variants("genome", "calls.vcf.gz", length=2114)
        effect = lambda batch: model(batch["alt"]) - model(batch["ref"])
        scores = datapipe.predict(effect, alleles, batching=64, transforms=[OneHot("ref"), OneHot("alt")])
    """
    length = check_int("length", length)
    if 2 * length > MAX_RECORD_BYTES:
        raise UsageError(
            f"length={length} is above the limit of {MAX_RECORD_BYTES // 2:,}. Use a smaller one."
        )
    steps = open_genome([folder])
    assembly = steps.layout.assembly(locate(folder))
    calls = read_vcf(locate(vcf))
    numbers = np.array([assembly.numbers.get(name, -1) for name in calls.chromosomes.words], np.int64)
    chromosomes = numbers[calls.chromosomes.codes]
    faults = _off_genome(calls, assembly)
    faults |= _wrong_refs(calls, steps, chromosomes, np.flatnonzero(~np.isin(calls.lines, list(faults))))
    faults = dict(sorted((faults | calls.faults).items()))
    alleles = np.flatnonzero(~np.isin(calls.lines, list(faults))[calls.sites])
    if faults:
        _report(calls.path, faults, skip_bad_records, len(alleles))
    if not len(alleles):
        raise DataError(
            f"{calls.path} has no line with an alternative allele. Check how it was made or filtered."
        )
    notes = [f"{counted(len(faults), 'line')} skipped"] if faults else []
    notes += [f"no record for {counted(calls.placeholders, 'ALT')} of . or *"] if calls.placeholders else []
    part = Alleles(steps, length, replace(calls, faults={}), chromosomes, alleles, ", ".join(notes))
    return Variants(RecordSet((part,)), faults)


def _off_genome(vcf: Vcf, assembly: Assembly) -> dict[int, str]:
    """The cause and a remedy for each line that has no place on the genome."""
    names, codes = vcf.chromosomes.words, vcf.chromosomes.codes
    spellings = {
        name: ours for name in names if name not in assembly.numbers and (ours := assembly.spelling_of(name))
    }
    advice = renaming("the VCF file", "", spellings).rstrip(".")
    declared = {assembly.spelling_of(name): length for name, length in vcf.contig_lengths.items()}
    declared.update(vcf.contig_lengths.items())
    causes, ends = [], []
    for name in names:
        end = assembly.lengths[assembly.numbers[name]] if name in assembly.numbers else 0
        if name in spellings:
            cause = f"the genome spells the chromosome {name} as {spellings[name]}. {advice}"
        elif name not in assembly.numbers:
            cause = (
                f"the chromosome {name[:60]!r} is not in the genome, which has {some(assembly.names, 4)}. Use the "
                "genome that the variants were called on"
            )
        # A genome with less than half of a chromosome is an excerpt, as for a trial.
        elif end != declared.get(name, end) <= 2 * end:
            cause = (
                f"{name} has {declared[name]:,} bases in the file's header and {end:,} in the genome, so the two are "
                "of different assemblies. Use the genome that the variants were called on, or lift them over"
            )
            end = 0
        else:
            cause = (
                f"its REF lies beyond the end of {name}, which has {end:,} bases. Use the genome that the variants "
                "were called on"
            )
        causes.append(cause)
        ends.append(end)
    is_off = vcf.starts + vcf.refs.lengths > np.array(ends, np.int64)[codes]
    return {line: causes[code] for line, code in zip(vcf.lines[is_off].tolist(), codes[is_off].tolist())}


def _wrong_refs(vcf: Vcf, steps: Steps, chromosomes: np.ndarray, sites: np.ndarray) -> dict[int, str]:
    """Likewise for those of these sites whose REF is not the genome's. Raises if they show another assembly."""
    sites = sites[np.lexsort((vcf.starts[sites], chromosomes[sites]))]
    faults, unexplained = {}, []
    for first in range(0, len(sites), _SITES_AT_ONCE):
        chosen = sites[first : first + _SITES_AT_ONCE]
        refs, starts = vcf.refs[chosen], vcf.starts[chosen]
        bases = steps.read(chromosomes[chosen], starts, starts + refs.lengths, ["sequence"])[
            "sequence"
        ].buffer
        differs = np.logical_or.reduceat(bases != refs.values, refs.offsets[:-1])
        for place in np.flatnonzero(differs).tolist():
            site, found = chosen[place], _row(Ragged(bases, refs.offsets), place)
            alleles = range(*vcf.sites.searchsorted([site, site + 1]))
            line = int(vcf.lines[site])
            cause = (
                f"the REF is {_shown(_row(refs, place))}, and the genome has {_shown(found)} at "
                f"{vcf.chromosomes[site]}:{vcf.starts[site] + 1}"
            )
            if any(_row(vcf.alts, allele) == found for allele in alleles):
                faults[line] = (
                    f"{cause}, which is the ALT. If the two are swapped, turn them round, as with bcftools norm "
                    "--check-ref s, and mind the sign of any effect that you compare with"
                )
            elif N in found:
                faults[line] = f"{cause}. If it is hard-masked, convert one that is soft-masked or not masked"
            else:
                faults[line] = (
                    f"{cause}. Use the genome that the variants were called on, and count POS from 1"
                )
                unexplained.append(line)
        # On another assembly, half of all substitutions match with neither allele, and a quarter with REF by chance.
        if len(unexplained) >= max(len(sites) / 4, _FEWEST_THAT_SHOW_AN_ASSEMBLY):
            line = min(unexplained)
            raise DataError(
                f"{vcf.path} seems to be of another assembly: in at least {len(unexplained):,} of {len(sites):,} lines "
                f"neither allele is the genome's, so others may match only by chance. In line {line} {faults[line]}."
            )
    return faults


def _row(column: Ragged, row: int) -> bytes:
    return column.values[column.offsets[row] : column.offsets[row + 1]].tobytes()


def _letters(ids: bytes) -> str:
    return decode(np.frombuffer(ids, np.uint8))


def _shown(ids: bytes) -> str:
    return _letters(ids[:_SHOWN_BASES]) + "..." * (len(ids) > _SHOWN_BASES)


def _report(path: str, faults: dict[int, str], skips: bool, allele_count: int) -> None:
    (line, cause), *others = faults.items()
    if not allele_count:
        raise DataError(printable(f"{path} line {line}: {cause}\nNo line of the file gives a variant."))
    if not skips:
        those = f"it and the {counted(len(others), 'other bad line')}" if others else "the line"
        raise DataError(
            printable(f"{path} line {line}: {cause}\nTo leave out {those}, pass skip_bad_records=True.")
        )
    listed = [
        f"\n  line {line}: {cause}" for line, cause in [(line, cause), *others[: _LINES_IN_WARNING - 1]]
    ]
    warn(
        printable(
            f"Skipped {counted(len(faults), 'line')} of {path}. The view's .skipped lists all.{''.join(listed)}"
        )
    )


class Alleles(Part):
    """A record for each of `alleles`, which are places in `vcf.alts`. `chromosomes` has each site's number."""

    def __init__(
        self, steps: Steps, length: int, vcf: Vcf, chromosomes: np.ndarray, alleles: np.ndarray, note: str
    ) -> None:
        fields = [
            Field("ref", "dna", "uint8", (length,)),
            Field("alt", "dna", "uint8", (length,), follows="ref"),  # so that transforms turn and shift both
            CHROM,
            Field("position", "array", "int64", ()),
            Field("id", "text", "uint8", (None,)),
        ]
        base = steps.records.parts[0]
        super().__init__(Schema.of(fields), base.folder, base.name, base.manifest)
        self._steps, self._length, self._vcf, self._note = steps, length, vcf, note
        self._chromosomes, self._alleles = chromosomes, alleles

    def __str__(self) -> str:
        return f"the variants of {self._vcf.path}"

    def describe(self) -> str:
        return f"{self} on {self.folder}{self._note and f' ({self._note})'}"

    def __len__(self) -> int:
        return len(self._alleles)

    @cached_property
    def fingerprint(self) -> str:
        vcf = self._vcf
        arrays = [self._chromosomes, self._alleles, vcf.starts, vcf.sites, vcf.refs.offsets]
        arrays += [vcf.alts.values, vcf.alts.offsets, vcf.ids.values, vcf.ids.offsets]
        digests = [digest(bytes_of(array).data) for array in arrays]
        return f"{derive(self._steps.records.fingerprint, self._length, *digests):016x}"

    def folders_of(self, name: str) -> list[str]:
        return []

    def source(self, record_id: int) -> dict[str, Any]:
        vcf, allele = self._vcf, self._alleles[record_id]
        site = vcf.sites[allele]
        return {
            "file": vcf.path,
            "row": int(vcf.rows[site]),
            "line": int(vcf.lines[site]),
            "ref": _letters(_row(vcf.refs, site)),
            "alt": _letters(_row(vcf.alts, allele)),
        }

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None = None
    ) -> dict[str, Values]:
        alleles = self._alleles[ids]
        sites = self._vcf.sites[alleles]
        columns = {
            "ref": lambda: self._bases(sites, -(self._length // 2), self._length).reshape(-1, self._length),
            "alt": lambda: self._with_alleles(alleles, sites),
            "chrom": lambda: self._steps.layout.name_column[self._chromosomes[sites]],
            "position": lambda: self._vcf.starts[sites] + 1,
            "id": lambda: self._vcf.ids[sites],
        }
        return cut(self.schema, {name: values_of(columns[name]()) for name in names}, windows)

    def _bases(self, sites: np.ndarray, shifts: np.ndarray | int, sizes: np.ndarray | int) -> np.ndarray:
        """Back to back, the genome from `shifts` bases after each site's start."""
        starts = self._vcf.starts[sites] + shifts
        return self._steps.read(self._chromosomes[sites], starts, starts + sizes, ["sequence"])[
            "sequence"
        ].buffer

    def _with_alleles(self, alleles: np.ndarray, sites: np.ndarray) -> np.ndarray:
        refs, alts, length = self._vcf.refs.offsets, self._vcf.alts.offsets, self._length
        left, right = length // 2, length - length // 2
        ref_sizes = refs[sites + 1] - refs[sites]
        alt_sizes = np.minimum(alts[alleles + 1] - alts[alleles], right)
        rows = np.empty((len(sites), length), np.uint8)
        rows[:, :left] = self._bases(sites, -left, left).reshape(len(sites), left)
        # The right half is read so that what follows REF lands behind the allele, which then covers the rest.
        rows[:, left:] = self._bases(sites, ref_sizes - alt_sizes, right).reshape(len(sites), right)
        middles = np.arange(len(sites)) * length + left
        copy_runs(self._vcf.alts.values, alts[alleles], rows.reshape(-1), middles, alt_sizes)
        return rows
