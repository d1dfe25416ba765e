"""What a run shows on the terminal: a bar, or a line now and then when the output is a file."""

import datetime
import time
from collections.abc import Iterator, Mapping
from typing import Any

import rich.console
import rich.progress

_SECONDS_BETWEEN_LINES = 15


class ProgressBar:
    """Counts steps and the time spent waiting for batches. Use it as a context manager.

    The first step is left out of the rates, as it is mostly compilation.

    Attributes:
        validation_loss: The latest one, which is shown beside the losses.
    """

    def __init__(self, done: int, total: int, visible: bool) -> None:
        self._done, self._total = done, total
        self._console = rich.console.Console(stderr=True, quiet=not visible, highlight=False)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=total, completed=done)
        self._first = done + 1
        self._start = self._last_line = time.monotonic()
        self._waited = 0.0
        self.validation_loss: float | None = None

    def __enter__(self) -> "ProgressBar":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def next_batch(self, batches: Iterator[Any]) -> Any:
        before = time.monotonic()
        batch = next(batches)
        self._waited += time.monotonic() - before
        return batch

    def advance(self) -> None:
        self._done += 1
        if self._done == self._first and self._done < self._total:
            self._start, self._waited = time.monotonic(), 0.0

    def rates(self) -> dict[str, float]:
        """Steps per second, and the share of the time that went on waiting for input."""
        seconds = time.monotonic() - self._start
        return {
            "steps_per_second": max(self._done - self._first, 1) / seconds,
            "input_wait": self._waited / seconds,
        }

    def show(self, losses: Mapping[str, float], final: bool = False) -> None:
        """Updates the bar. A file gets a line only now and then, and for the `final` step."""
        rates = self.rates()
        seconds_left = 0 if final else round((self._total - self._done) / rates["steps_per_second"])
        words = [
            f"step {self._done:,}/{self._total:,}",
            f"{datetime.timedelta(seconds=seconds_left)} left",
            f"{rates['steps_per_second']:.1f}/s",
            f"input wait {rates['input_wait']:.0%}",
        ]
        words += [f"{name} {value:.4g}" for name, value in losses.items()]
        if self.validation_loss is not None:
            words.append(f"validation {self.validation_loss:.4g}")
        line = "  ".join(words)
        self._bar.update(self._task, completed=self._done, description=line)
        due = final or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if due and not self._console.is_terminal:
            self._console.print(line, soft_wrap=True, markup=False)
            self._last_line = time.monotonic()
