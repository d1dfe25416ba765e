"""The real TPU compiler, which libtpu holds and which runs on a CPU.

It runs in a process of its own. libtpu reads its settings from the environment, once, so only there can we be
sure that it asks no metadata server, and the caller's JAX and environment stay as they are.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from datapipe._core.checks import did_you_mean
from datapipe._core.extras import MissingExtraError
from datapipe.errors import DatapipeError, UsageError

CHIPS_PER_HOST = 4

_SCRIPT = Path(__file__).with_name("compiler_process.py")
_GIB = 1 << 30
_SHOWN_CHARACTERS = 2000  # of the compiler's own messages, which may quote a whole program


@dataclass(frozen=True)
class Chip:
    """One generation of TPU.

    Attributes:
        memory_bytes: the high-bandwidth memory that the compiler lets a program use.
        topology: libtpu's name for one host with four such chips.
        config: libtpu's name for how a chip's cores are used. "megacore" joins both into one device.
    """

    memory_bytes: int
    topology: str
    config: str = "default"


CHIPS = {
    "v4": Chip(int(30.75 * _GIB), "v4:2x2x1", "megacore"),
    "v5e": Chip(int(15.75 * _GIB), "v5e:2x2"),
    "v5p": Chip(int(95.74 * _GIB), "v5p:2x2x1", "megacore"),
    "v6e": Chip(int(31.25 * _GIB), "v6e:2x2"),
}


def chip_named(tpu: str) -> Chip:
    if not isinstance(tpu, str) or tpu not in CHIPS:
        raise UsageError(
            f"There is no TPU {tpu!r}.{did_you_mean(str(tpu), CHIPS)} The TPUs are {', '.join(CHIPS)}."
        )
    return CHIPS[tpu]


def check_installed() -> None:
    """Raises unless the compiler is there. It does not import libtpu."""
    for module in ("libtpu", "jax"):
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"A dry run needs {module}, which is not installed. libtpu exists only for Linux on x86-64. In a "
                "checkout of datapipe, run: pip install '.[tpu-compiler]' (from a wheel or a git URL: "
                "pip install 'datapipe-tfrecord[tpu-compiler] @ URL')."
            )


class Program(NamedTuple):
    """StableHLO as text, and the number of chips that each run a copy of it."""

    stablehlo: str
    replicas: int = 1


class Compiled(NamedTuple):
    """`memory_bytes` is what one chip needs. It is None if the compiler gives no size for too large a program."""

    memory_bytes: int | None
    fits: bool
    compile_seconds: float


class _Answer(NamedTuple):
    seconds: float
    memory_bytes: int | None = None
    error: str | None = None
    code: str | None = None

    @property
    def out_of_memory(self) -> bool:
        return self.code == "RESOURCE_EXHAUSTED"


class Compiler:
    """Compiles programs for one kind of TPU, within a `with` block."""

    def __init__(self, tpu: str) -> None:
        self.tpu = tpu
        self.chip = chip_named(tpu)
        check_installed()

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="datapipe-tpu-")
        self._log = Path(self._folder.name, "compiler.log")
        environment = os.environ | {
            "TPU_SKIP_MDS_QUERY": "1",
            "JAX_PLATFORMS": "cpu",
            # What libtpu would have asked the metadata server. The topology decides what is compiled for.
            "TPU_ACCELERATOR_TYPE": "v5litepod-4",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_LOG_DIR": self._folder.name,
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, self.chip.topology, self.chip.config],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):  # a request that it never read
            self._process.communicate()
        self._folder.cleanup()

    def fits(self, program: Program) -> bool:
        """Compiles only once, also if the program is too large."""
        return not self._ask_strictly(program).out_of_memory

    def compile(self, program: Program) -> Compiled:
        answer = self._ask_strictly(program)
        if not answer.out_of_memory:
            return Compiled(answer.memory_bytes, True, answer.seconds)
        # The refusal has the size only in its prose. Told to go on regardless, the compiler reports it as usual.
        regardless = self._ask(program, allow_overflow=True)
        return Compiled(regardless.memory_bytes, False, max(answer.seconds, regardless.seconds))

    def _ask_strictly(self, program: Program) -> _Answer:
        answer = self._ask(program, allow_overflow=False)
        if answer.error and not answer.out_of_memory:
            raise DatapipeError(
                f"The compiler for {self.tpu} refuses the step: {answer.error[:_SHOWN_CHARACTERS]}"
            )
        return answer

    def _ask(self, program: Program, allow_overflow: bool) -> _Answer:
        assert self._process.stdin and self._process.stdout
        request = {**program._asdict(), "allow_overflow": allow_overflow}
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
        except BrokenPipeError:
            line = ""
        if not line:
            status = self._process.wait()
            last_words = self._log.read_text(errors="replace")[-_SHOWN_CHARACTERS:]
            raise DatapipeError(
                f"The TPU compiler ended with status {status}. Check that this machine has memory to spare, and "
                f"the versions of the extra tpu-compiler. It said:\n{last_words}"
            )
        return _Answer(**json.loads(line))
