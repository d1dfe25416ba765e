"""`dry_run`: whether a step compiles for a TPU and fits into it, for every bucket."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypedDict

from datapipe._core.checks import check_int
from datapipe._core.notices import warn
from datapipe.errors import UsageError
from datapipe.reading.adapters.numpy_batches import NumpyBatches
from datapipe.reading.tf_data.tensors import tf
from datapipe.tpu.batch_arrays import StepInput, step_inputs
from datapipe.tpu.compiler import CHIPS_PER_HOST, Compiler, Program
from datapipe.tpu.lowering import framework_of, lower_jax, lower_tensorflow

_TILE_ROWS = 8
_SEARCH_TOLERANCE = 0.1  # each closer guess costs a compilation
_GIB = 1 << 30


class BucketReport(TypedDict):
    """What `dry_run` finds for one bucket."""

    shape: tuple[int, ...]
    memory_bytes: int | None
    chip_memory_bytes: int
    fits: bool
    compile_seconds: float
    tokens_per_batch: int | None


def dry_run(
    step: Callable[[Any], Any],
    dataset: tf.data.Dataset | tf.distribute.DistributedDataset | NumpyBatches,
    tpu: str = "v5e",
    *,
    replicas: int = 1,
) -> list[BucketReport]:
    """Compiles a step for every bucket with the TPU compiler, on this machine's CPU. It runs nothing.

    It needs the extra `tpu-compiler`, and no TPU or network. If a bucket does not fit, a warning says which, and
    what `tokens_per_batch` would.

    Args:
        step: a TensorFlow or JAX function of one batch, which comes without its text fields. With a label the
            batch is the whole tuple. Bind JAX's parameters with `functools.partial`. A function that is neither
            a `tf.function` nor a `jax.jit` is taken for JAX with `numpy_batches`, and else for TensorFlow.
        dataset: just as `load`, `stream`, `distribute` or `numpy_batches` returned it, or any `tf.data.Dataset`
            of one static shape, such as a folded one.
        tpu: "v4", "v5e", "v5p" or "v6e".
        replicas: how many chips share each of the dataset's batches. The step gets one chip's rows, and is
            compiled for up to four chips. Leave it at 1 for `distribute`, and for a `jax.jit` with shardings.

    Returns:
        For each bucket a dict. `shape` is the rows and padded length that the step gets. `memory_bytes` is
        what one chip needs, of its `chip_memory_bytes`; None if the compiler names no size. `fits` and
        `compile_seconds` follow. For a bucket that does not fit, `tokens_per_batch` is a global value that
        does. It is None for the others, and if no smaller batch was found to fit.

    Example:
        dataset = datapipe.load("reads", batching=buckets)
        assert all(bucket["fits"] for bucket in dry_run(train_step, dataset, "v5e", replicas=4))
    """
    if not callable(step):
        raise UsageError(f"step must be a function of one batch, not a {type(step).__name__}.")
    compiler = Compiler(tpu)
    replicas = check_int("replicas", replicas)
    inputs = [_for_one_replica(batch, replicas) for batch in step_inputs(dataset)]
    framework = framework_of(step) or ("jax" if isinstance(dataset, NumpyBatches) else "tensorflow")
    lower = lower_jax if framework == "jax" else lower_tensorflow

    def program_for(batch: StepInput) -> Program:
        return lower(step, batch.arrays, min(replicas, CHIPS_PER_HOST))

    with compiler:
        reports = [_report(compiler, program_for, batch) for batch in inputs]
    if not all(report["fits"] for report in reports):
        warn(_advice(reports, inputs, tpu))
    return reports


def _for_one_replica(batch: StepInput, replicas: int) -> StepInput:
    if batch.rows % replicas or (replicas > 1 and not batch.has_whole_rows):
        raise UsageError(
            f"A batch of {batch.rows} rows cannot be divided among {replicas} replicas. Fit buckets with "
            f"batch_multiple={replicas}, and fold them into that many pieces if you fold."
        )
    return replace(batch.with_rows(batch.rows // replicas), shares=batch.shares * replicas)


def _report(
    compiler: Compiler, program_for: Callable[[StepInput], Program], batch: StepInput
) -> BucketReport:
    compiled = compiler.compile(program_for(batch))
    tokens = None
    if not compiled.fits and batch.length is not None and batch.has_whole_rows:
        rows = _rows_that_fit(batch.rows, lambda rows: compiler.fits(program_for(batch.with_rows(rows))))
        tokens = rows * batch.shares * batch.length or None
    return BucketReport(
        shape=batch.shape,
        memory_bytes=compiled.memory_bytes,
        chip_memory_bytes=compiler.chip.memory_bytes,
        fits=compiled.fits,
        compile_seconds=compiled.compile_seconds,
        tokens_per_batch=tokens,
    )


def _rows_that_fit(too_many: int, fits: Callable[[int], bool]) -> int:
    """Nearly the most rows that fit, by bisection, or 0. From 8 rows up, only whole tiles are tried."""
    enough_room = 0
    while too_many - enough_room > max(enough_room * _SEARCH_TOLERANCE, 1):
        rows = (enough_room + too_many) // 2
        if too_many > _TILE_ROWS:
            rows = max(rows // _TILE_ROWS, 1) * _TILE_ROWS
        if rows <= enough_room:
            break
        if fits(rows):
            enough_room = rows
        else:
            too_many = rows
    return enough_room


def _advice(reports: list[BucketReport], inputs: list[StepInput], tpu: str) -> str:
    failed = [(report, batch) for report, batch in zip(reports, inputs) if not report["fits"]]
    findings = []
    for report, _ in failed:
        needed = "more" if report["memory_bytes"] is None else f"{report['memory_bytes'] / _GIB:,.2f} GiB"
        findings.append(f"the bucket {' x '.join(map(str, report['shape']))} needs {needed}")
    finding = f"A {tpu} chip has {reports[0]['chip_memory_bytes'] / _GIB:.2f} GiB, and {', '.join(findings)}."
    if not all(batch.length is not None and batch.has_whole_rows for _, batch in failed):
        return f"{finding} Use smaller batches. A dry run of the buckets before folding says how small."
    tokens = min(report["tokens_per_batch"] or 0 for report, _ in failed)
    if not tokens:
        return f"{finding} Not even one row fits. Use a smaller model, a lower max_length or a larger TPU."
    longest = max(batch.length or 1 for batch in inputs)
    if len(inputs) == 1:
        same = "" if longest == 1 else f" (tokens_per_batch={tokens})"
        return f"{finding} A batch size of {tokens // longest} would fit{same}."
    if tokens < longest * inputs[0].shares:
        return f"{finding} tokens_per_batch={tokens} would fit, with a max_length of {tokens // inputs[0].shares}."
    return f"{finding} tokens_per_batch={tokens} would fit."
