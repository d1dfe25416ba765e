"""The process that holds libtpu. `compiler.py` runs this file as a script, and nothing imports it.

Every call into JAX's private API is here, which is why the extra `tpu-compiler` bounds JAX's version.
It reads one JSON request from each line of its input, and answers each with one line.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np
from jax._src.compiler import backend_compile_and_load
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.errors import JaxRuntimeError
from jax.experimental import topologies
from jax.extend.backend import get_compile_options


def compile_program(devices: list[Any], stablehlo: str, replicas: int, allow_overflow: bool) -> int:
    """The bytes that the program needs on one chip: arguments, results, all between, and its code."""
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(stablehlo)
        attributes = module.operation.attributes
        partitions = 1
        if "mhlo.num_partitions" in attributes:
            partitions = mlir.ir.IntegerAttr(attributes["mhlo.num_partitions"]).value
        if replicas * partitions > len(devices):
            raise ValueError(f"it spans {replicas * partitions} chips, and a dry run has {len(devices)}")
        used = devices[: replicas * partitions]
        options = get_compile_options(
            num_replicas=replicas,
            num_partitions=partitions,
            device_assignment=np.array(used).reshape(replicas, partitions),
            env_options_overrides={"xla_tpu_no_crash_on_oom": True} if allow_overflow else None,
        )
        program = backend_compile_and_load(
            used[0].client, module, xla_client.DeviceList(tuple(used)), options, []
        )
    sizes = program.get_compiled_memory_stats()
    fresh_results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return (
        sizes.argument_size_in_bytes
        + fresh_results
        + sizes.temp_size_in_bytes
        + sizes.generated_code_size_in_bytes
    )


def main(topology: str, chip_config: str) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever libtpu prints must not pass for an answer
    devices = topologies.get_topology_desc(topology, "tpu", chip_config_name=chip_config).devices
    for line in sys.stdin:
        began = time.perf_counter()
        answer: dict[str, Any]
        try:
            answer = {"memory_bytes": compile_program(devices, **json.loads(line))}
        except JaxRuntimeError as error:
            answer = {"error": str(error), "code": error.error_code_string}
        except (mlir.ir.MLIRError, ValueError) as error:
            answer = {"error": str(error)}
        answer["seconds"] = time.perf_counter() - began
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
