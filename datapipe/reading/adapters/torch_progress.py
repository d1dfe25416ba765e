"""How far a training loop has come through the batches that DataLoader's workers send it.

Workers read ahead, and a loader tells its dataset nothing. So each batch carries a ticket with its step, and reports
to its dataset in the main process twice: when it is unpickled there, and when the loop looks into it. Arriving is
not enough, because the loader holds back a batch that has overtaken an earlier one.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from datapipe.reading.adapters.torch_tensors import as_tensors, for_sending, pinned


class Ticket(NamedTuple):
    """Which step a batch is, and of which `for` loop.

    Attributes:
        key: that of the `Progress` to report to.
        pass_id: the same for all workers of one loop.
        first_step: the step at which that loop began.
    """

    key: int
    pass_id: int
    first_step: int
    step: int


class Progress:
    """The step that one dataset's loop needs next. Each `set_epoch` starts a new one.

    Attributes:
        key: by which tickets find it. Batches that were read for an earlier one find nothing.
        has_arrivals: whether any worker's batch has arrived.
    """

    def __init__(self, key: int, first_step: int) -> None:
        self.key = key
        self.next_step = first_step
        self.has_arrivals = False
        self._first_step = first_step
        self._pass_id: int | None = None
        self._is_pinning = False
        self._held_back: set[int] = set()
        _by_key[key] = self

    def note_arrival(self, ticket: Ticket) -> None:
        self.has_arrivals = True
        if ticket.pass_id != self._pass_id:
            self.next_step = self._first_step = ticket.first_step
            self._pass_id, self._held_back, self._is_pinning = ticket.pass_id, set(), False
        if self._is_pinning:
            return
        # The loop is waiting, so it has had every batch up to the first that is missing.
        while self.next_step in self._held_back:
            self.next_step += 1
        self._held_back = {step for step in self._held_back if step > self.next_step}
        if ticket.step == self.next_step:
            self.next_step += 1
        else:
            self._held_back.add(ticket.step)

    def note_pinning(self) -> None:
        """With `pin_memory`, a thread receives batches ahead of the loop, so their arrival shows nothing."""
        if not self._is_pinning:
            self._is_pinning, self.next_step = True, self._first_step

    def note_use(self, ticket: Ticket) -> None:
        if ticket.pass_id == self._pass_id:
            self.next_step = max(self.next_step, ticket.step + 1)


_by_key: weakref.WeakValueDictionary[int, Progress] = weakref.WeakValueDictionary()


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of dict or list that first reports the batch as used."""

    def report_and_call(batch: "_Tracked", *arguments: Any) -> Any:
        if batch.progress is not None and batch.ticket is not None:
            batch.progress.note_use(batch.ticket)
        return method(batch, *arguments)

    return report_and_call


class _Tracked:
    """Libraries rebuild a batch as `type(batch)(...)`. Such a copy has no ticket, and reports nothing."""

    ticket: Ticket | None = None
    progress: Progress | None = None
    is_in_worker = False

    def _plain(self) -> Any:
        """As a dict or list, without a report."""
        raise NotImplementedError

    def _with_content(self, content: Any) -> "_Tracked":
        copy = _tracked(content)
        copy.__dict__.update(self.__dict__)
        return copy

    def __copy__(self) -> "_Tracked":
        return self._with_content(self._plain())

    def pin_memory(self) -> "_Tracked":
        """DataLoader calls this if it was made with `pin_memory=True`."""
        if self.progress is not None:
            self.progress.note_pinning()
        return self._with_content(pinned(self._plain()))

    def __reduce__(self) -> tuple[Any, ...]:
        plain = self._plain()
        if self.is_in_worker:
            return _arrive, (for_sending(plain), self.ticket)
        return type(plain), (plain,)


class _TrackedDict(_Tracked, dict):
    __getitem__ = _reporting(dict.__getitem__)
    __iter__ = _reporting(dict.__iter__)
    get = _reporting(dict.get)
    pop = _reporting(dict.pop)
    items = _reporting(dict.items)
    values = _reporting(dict.values)

    def _plain(self) -> dict[str, Any]:
        return dict(dict.items(self))


class _TrackedList(_Tracked, list):
    """`[features, label, weight]`. A loader makes a list of any tuple."""

    __getitem__ = _reporting(list.__getitem__)
    __iter__ = _reporting(list.__iter__)

    def _plain(self) -> list[Any]:
        return list.copy(self)


def _tracked(batch: Any) -> _Tracked:
    return _TrackedDict(batch) if isinstance(batch, dict) else _TrackedList(batch)


def with_ticket(batch: Any, ticket: Ticket) -> Any:
    """In a worker: the batch as a dict or list that will report to the progress that the ticket names."""
    result = _tracked(batch)
    result.ticket, result.is_in_worker = ticket, True
    return result


def _arrive(batch: Any, ticket: Ticket) -> Any:
    result = _tracked(as_tensors(batch))
    result.ticket, result.progress = ticket, _by_key.get(ticket.key)
    if result.progress is not None:
        result.progress.note_arrival(ticket)
    return result
