"""`dry_run`: whether a TensorFlow or JAX step compiles for a TPU and fits into it, for every bucket."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.extras import require
from datapipe._core.notices import warn
from datapipe.errors import UsageError
from datapipe.reading.readers import NumpyBatches, batches_behind
from datapipe.reading.tf.shapes import bucket_shapes_of
from datapipe.reading.tf.tensors import Nest, tf
from datapipe.tpu.compiler import CHIPS_PER_HOST, Compiler, Program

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
    inputs = [_for_one_replica(batch, replicas) for batch in _step_inputs(dataset)]
    framework = _framework_of(step) or ("jax" if isinstance(dataset, NumpyBatches) else "tensorflow")
    lower = lower_jax if framework == "jax" else lower_tensorflow

    def program_for(batch: StepInput) -> Program:
        return lower(step, batch.arrays, min(replicas, CHIPS_PER_HOST))

    with compiler:
        reports = [_report(compiler, program_for, batch) for batch in inputs]
    if not all(report["fits"] for report in reports):
        warn(_advice(reports, inputs, tpu))
    return reports


@dataclass(frozen=True)
class ArrayType:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class StepInput:
    """One bucket's batch, as one chip gets it.

    Attributes:
        arrays: `ArrayType`s in dicts and tuples.
        length: the padded length of a row, or None if the batch is not known to be one of a bucket.
        shares: how many such batches make one global batch.
    """

    arrays: Nest
    rows: int
    length: int | None = None
    shares: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows,) if self.length in (None, 1) else (self.rows, self.length)

    @property
    def has_whole_rows(self) -> bool:
        """A folded batch has not."""
        return any(array.shape[:1] == (self.rows,) for array in _leaves(self.arrays))

    def with_rows(self, rows: int) -> StepInput:
        def resized(array: ArrayType) -> ArrayType:
            has_rows = array.shape[:1] == (self.rows,)
            return replace(array, shape=(rows, *array.shape[1:])) if has_rows else array

        return replace(self, arrays=_map_arrays(resized, self.arrays), rows=rows)


def _map_arrays(function: Callable[[Any], Any], nest: Nest) -> Nest:
    """Text is left out of dicts, since it never reaches a TPU."""
    if isinstance(nest, Mapping):
        return {key: _map_arrays(function, item) for key, item in nest.items() if not _is_text(item)}
    if isinstance(nest, tuple | list):
        return tuple(_map_arrays(function, item) for item in nest)
    return function(nest)


def _leaves(nest: Nest) -> list[ArrayType]:
    leaves: list[ArrayType] = []
    _map_arrays(leaves.append, nest)
    return leaves


def _is_text(item: object) -> bool:
    dtype = getattr(item, "dtype", None)
    return getattr(dtype, "name", dtype) in ("string", "object")


def _type_of(array: np.ndarray | tf.TensorSpec) -> ArrayType:
    if _is_text(array):
        raise UsageError("The batch has text outside its features, and a TPU takes none. Use another label.")
    if getattr(array.shape, "rank", 0) is None or None in tuple(array.shape):
        raise UsageError(
            f"A TPU needs static shapes, and the batch has an array of shape {array.shape}. Pass the dataset "
            "just as load, stream or distribute gave it, and give further steps as transforms that keep shapes "
            "static."
        )
    return ArrayType(tuple(array.shape), array.dtype.name)


def _step_inputs(dataset: object) -> list[StepInput]:
    """One for each bucket, after the transforms."""
    if isinstance(dataset, NumpyBatches):
        return _numpy_inputs(dataset)
    buckets = bucket_shapes_of(dataset)
    if buckets is not None:
        return [StepInput(_map_arrays(_type_of, b.specs), b.rows, b.length, b.shares) for b in buckets]
    if not hasattr(dataset, "element_spec") or not isinstance(dataset, tf.data.Dataset):
        raise UsageError(
            "dataset must come from load, stream, distribute or numpy_batches, or be a tf.data.Dataset of one "
            f"static shape. It is a {type(dataset).__name__}."
        )
    arrays = _map_arrays(_type_of, dataset.element_spec)
    return [StepInput(arrays, rows=max((array.shape or (1,))[0] for array in _leaves(arrays)))]


def _numpy_inputs(dataset: NumpyBatches) -> list[StepInput]:
    """The transforms run on a batch of filler rows, such as any host may get."""
    batches = batches_behind(dataset)
    inputs = []
    for spec, postprocess in zip(batches.specs, batches.postprocessors):
        for bucket, (rows, length) in enumerate(zip(spec.rows, spec.lengths)):
            filler = {
                key: np.full(shape, b"", object) if dtype == "string" else np.zeros(shape, dtype)
                for key, (shape, dtype) in spec.arrays(bucket).items()
            }
            filler["record_id"] -= 1
            arrays = _map_arrays(lambda array: _type_of(np.asarray(array)), postprocess(filler, 0))
            inputs.append(StepInput(arrays, rows, length, spec.options.host_count))
    return inputs


def _framework_of(function: Callable[..., Any]) -> str | None:
    """Whose function it is: "tensorflow" for a `tf.function`, "jax" for a `jax.jit`, None for a plain one."""
    if isinstance(function, functools.partial):
        function = function.func
    if hasattr(function, "get_concrete_function"):
        return "tensorflow"
    jax = sys.modules.get("jax")
    return "jax" if jax is not None and isinstance(function, jax.stages.Wrapped) else None


def lower_tensorflow(function: Callable[..., Any], batch: Nest, replicas: int = 1) -> Program:
    """`batch` has anything with a shape and a dtype. Variables become arguments of the program too.

    The ordinary build of TensorFlow has no TPU kernels, so each op is lowered as it is for XLA on a CPU.
    """
    specs = _map_arrays(lambda array: tf.TensorSpec(array.shape, array.dtype), batch)

    # TensorFlow takes specs in place of tensors only as plain arguments, not in nests.
    def flat_function(*tensors: tf.Tensor) -> Nest:
        return function(tf.nest.pack_sequence_as(specs, list(tensors)))

    compiled = tf.function(flat_function, jit_compile=True)
    compiler_ir = compiled.experimental_get_compiler_ir(*tf.nest.flatten(specs))
    text = compiler_ir(stage="stablehlo", platform_name="CPU")
    # An updated variable leaves through a copy, for which StableHLO has no op. Converting to its own type does.
    return Program(text.replace(" = mhlo.copy %", " = stablehlo.convert %"), replicas)


def lower_jax(function: Callable[..., Any], batch: Nest, replicas: int = 1) -> Program:
    """The batch is the last argument.

    What a `functools.partial` binds stays an argument, as it is in a training loop. Closed over, it would be a
    constant in the program, and could not be donated.
    """
    jax = require("jax", "tpu-compiler")
    specs = _map_arrays(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), batch)
    bound: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        bound, keywords = function.args, function.keywords
        function = function.func
    if isinstance(function, jax.stages.Wrapped):
        traced = function.trace(*bound, specs, **keywords)
    else:
        traced = jax.jit(functools.partial(function, **keywords)).trace(*bound, specs)
    return Program(traced.lower(lowering_platforms=("tpu",)).as_text(), replicas)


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
