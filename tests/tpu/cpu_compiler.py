"""Stands in for libtpu: the compiler's own process, with four CPU devices in place of the chips.

XLA really compiles each program, and reports its memory. This adds the refusal of one that needs more than
STAND_IN_MEMORY bytes. It shows nothing of a TPU's layouts, kernels or compile times.
"""

import os
import sys
import types

# The programs never run, so their machine code need not be optimized, and the quickest way to make it will do.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false"
)

import jax

from datapipe.tpu import compiler_process

compile_for_cpus = compiler_process.compile_program


class OutOfMemory(jax.errors.JaxRuntimeError):
    error_code_string = "RESOURCE_EXHAUSTED"


def topology(*_, **__):
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1", "libtpu would have asked a metadata server"
    return types.SimpleNamespace(devices=jax.devices())


def compile_program(devices, stablehlo, replicas, allow_overflow):
    needed = compile_for_cpus(devices, stablehlo, replicas, allow_overflow=False)
    if needed > int(os.environ["STAND_IN_MEMORY"]) and not allow_overflow:
        raise OutOfMemory("Ran out of memory")
    return needed


if __name__ == "__main__":
    compiler_process.topologies.get_topology_desc = topology
    compiler_process.compile_program = compile_program
    compiler_process.main(*sys.argv[1:])
