"""From a TensorFlow or JAX function and the shapes of its batch to a program for the compiler."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from datapipe._core.extras import require
from datapipe.reading.tf_data.tensors import Nest, tf
from datapipe.tpu.batch_arrays import map_arrays
from datapipe.tpu.compiler import Program


def framework_of(function: Callable[..., Any]) -> str | None:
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
    specs = map_arrays(lambda array: tf.TensorSpec(array.shape, array.dtype), batch)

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
    specs = map_arrays(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), batch)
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
