"""Each loop over a `tf.data.Dataset` goes on after the last, as `reading.loops` has it, in TensorFlow's ops alone."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from datapipe._core.checks import check_int
from datapipe.reading.options import ReadOptions
from datapipe.reading.tf.tensors import checked, no_autograph, tf

_ENDLESS_EPOCHS = 2**31
# Where an epoch's steps are not known, nobody can tell how far a loop without end has come.
_EPOCHS_OF_UNKNOWN_LOOP = 2**16
_TICKS_AT_ONCE = 256
_steps_ahead = contextvars.ContextVar("steps_ahead", default=0)


@contextlib.contextmanager
def taken_ahead_by(steps: int) -> Iterator[None]:
    """The datasets that are made in this block go to someone who takes so many batches ahead of the loop."""
    token = _steps_ahead.set(steps)
    try:
        yield
    finally:
        _steps_ahead.reset(token)


def looping(
    read: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.data.Dataset],
    options: ReadOptions,
    steps_per_epoch: int | None,
) -> tf.data.Dataset:
    """The dataset that users get, with the attributes `steps_per_epoch` and `set_epoch`.

    Args:
        read: gives the batches from a first epoch up to a stop epoch, less so many of the first.
    """
    first, skipped = (
        divmod(options.start_step, steps_per_epoch) if steps_per_epoch else (0, options.start_step)
    )
    loops = _DatasetLoops(read, options, steps_per_epoch)
    dataset = loops.dataset([first, options.epochs or _ENDLESS_EPOCHS, skipped])
    if steps_per_epoch is not None:
        count = tf.data.INFINITE_CARDINALITY if loops.length is None else loops.length
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    settings = tf.data.Options()
    settings.experimental_optimization.inject_prefetch = False  # or a look at one batch would take several
    dataset = dataset.with_options(settings)
    dataset.steps_per_epoch, dataset.set_epoch = steps_per_epoch, loops.set_epoch
    return dataset


class _DatasetLoops:
    """Keeps the next loop's first epoch, stop epoch and skipped steps.

    They are in a table, because a strategy would mirror a variable, and a GPU would claim it.
    """

    def __init__(
        self, read: Callable[..., tf.data.Dataset], options: ReadOptions, steps_per_epoch: int | None
    ) -> None:
        self._read = read
        self._options = options
        self._per_epoch = steps_per_epoch
        steps = options.steps(steps_per_epoch) if steps_per_epoch else None
        self.length = None if steps is None else len(steps)
        self._look = 1 + _steps_ahead.get()
        if self.length == 1 and options.host_count == 1:
            self._look = 0  # Keras knows the length, and asks for no second batch

    def dataset(self, place: list[int]) -> tf.data.Dataset:
        # An estimator, which builds graphs, makes a new dataset for each loop.
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return self._read(*(tf.constant(value, tf.int64) for value in place))
        with tf.init_scope():
            self._table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0, checkpoint=False)
            self._store(place)
        return tf.data.Dataset.range(1).flat_map(no_autograph(lambda _: self._loop()))

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop begin with that epoch."""
        self._go_to(check_int("The epoch", epoch, 0))

    def _store(self, place: list[int | tf.Tensor]) -> None:
        values = tf.stack([tf.convert_to_tensor(value, tf.int64) for value in place])
        self._table.insert(tf.range(3, dtype=tf.int64), values)

    def _go_to(self, epoch: int | tf.Tensor) -> None:
        self._store([epoch, epoch + (self._options.epochs or _ENDLESS_EPOCHS), 0])

    def _loop(self) -> tf.data.Dataset:
        # Not tf.unstack: tf.data's optimizer crashes on a `skip` whose count is the second output of an op.
        first, stop, skipped = (self._table.lookup(tf.constant(key, tf.int64)) for key in range(3))
        if self.length is not None and self._options.start_step:
            first = checked(
                first,
                tf.equal((stop - first) * self._per_epoch - skipped, self.length),
                [
                    "With start_step, len() is that of the first loop, and a second is longer. Pass epochs=None."
                ],
            )
        batches = self._read(first, stop, skipped)
        if not self._options.shuffle:
            return batches
        look = self._look if self.length is None else min(self._look, self.length)
        is_by_epoch = self._options.epochs is None and self._per_epoch is not None

        def count(epoch: tf.Tensor) -> tf.data.Dataset:
            """Moves the next loop on, and gives the ticks until that is due again."""
            if not is_by_epoch:
                self._go_to(stop if self._options.epochs else epoch + _EPOCHS_OF_UNKNOWN_LOOP)
                return _ticks(-1)
            self._go_to(epoch + 1)
            return _ticks(self._per_epoch - skipped * tf.cast(tf.equal(epoch, first), tf.int64))

        # A tick is taken before each batch, and after the last. That calls no function for each, as a map would.
        counting = tf.data.Dataset.range(first, stop + 1).flat_map(no_autograph(count))
        return tf.data.Dataset.choose_from_datasets([batches], _ticks(look).concatenate(counting))


def _ticks(count: int | tf.Tensor) -> tf.data.Dataset:
    """So many zeros, or with -1 no end of them."""
    return tf.data.Dataset.from_tensor_slices(tf.zeros([_TICKS_AT_ONCE], tf.int64)).repeat().take(count)
