"""From a source and the options to the plan that a job's workers follow."""

from dataclasses import replace

from datapipe._version import VERSION
from datapipe.beam_jobs import appending
from datapipe.beam_jobs.job.job_plan import DividedSource, JobPlan
from datapipe.beam_jobs.job.staging import Say
from datapipe.beam_jobs.job_options import WriteOptions
from datapipe.beam_jobs.known_inputs import marks_of, refuse_known_inputs
from datapipe.beam_jobs.stages.compression_trial import compressed_where_it_gains
from datapipe.format.framing import crc32c
from datapipe.format.manifest import Manifest
from datapipe.format.parts import NextPart
from datapipe.sources.registry import made_by
from datapipe.sources.source import Source
from datapipe.sources.splits.earlier import OWED, EarlierDataset
from datapipe.sources.splits.planner import plan_splits
from datapipe.sources.splits.rule import SplitRule
from datapipe.sources.splits.split_options import SplitOptions


def plan_for_slabs(options: WriteOptions) -> JobPlan:
    """For the slabs of a user's pipeline."""
    made: dict[str, object] = {
        "datapipe": VERSION,
        "num_shards": options.num_shards,
        "seed": options.seed,
        "shuffle": options.shuffle,
    }
    return JobPlan(replace(options, overwrite=False), made)  # which is no reason to discard finished work


def plan_job(source: Source, options: WriteOptions, split_options: SplitOptions, say: Say) -> JobPlan:
    """For a new dataset, from a prepared source."""
    is_undecided = options.compress and not any(field.compressed for field in source.schema)
    schema = compressed_where_it_gains(source) if is_undecided else source.schema
    rule = plan_splits(source, split_options, options.seed, say)
    plan = _plan_for_source(source, made_by(source) | marks_of(source), options, split_options, rule)
    return replace(plan, schema=schema)


def plan_addition(
    folder: str, base: Manifest, source: Source, options: WriteOptions, split_options: SplitOptions, say: Say
) -> JobPlan:
    """For adding a prepared source to the dataset in `folder`."""
    appending.check_addition(folder, base, source, options.compress)
    of_source = made_by(source) | marks_of(source)
    refuse_known_inputs(folder, base, source, of_source)
    earlier, next_part = EarlierDataset(folder, base), NextPart.after(base)
    split_options = earlier.keep_division(source, split_options, say)
    rule = plan_splits(source, split_options, options.seed, say, earlier)
    plan = _plan_for_source(source, of_source, options, split_options, rule)
    return replace(plan, schema=base.schema, next_part=next_part, base_checksum=crc32c(base.encode()))


def _plan_for_source(
    source: Source,
    of_source: dict[str, object],
    options: WriteOptions,
    split_options: SplitOptions,
    rule: SplitRule,
) -> JobPlan:
    plan = plan_for_slabs(options)
    made = plan.made | of_source | split_options.made() | {OWED: dict(rule.owed)}
    return replace(plan, made=made, divided=DividedSource(source, rule))
