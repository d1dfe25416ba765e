"""Choosing the devices to train on."""

import glob
import json
import os

import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe._core.notices import warn
from datapipe.errors import UsageError


def make_strategy(
    replicas: int | None = None, *, tpu: str | None = None, central_variables: bool = False
) -> tf.distribute.Strategy:
    """The strategy for this process. Call it before any other TensorFlow op.

    If the environment variable `TF_CONFIG` describes a cluster, every GPU of every worker is a replica, or
    each worker's CPU if it has none.

    Args:
        replicas: This many GPUs or, on a machine with none, logical CPU devices. By default one device. On
            a TPU or a cluster the hardware sets the number, and this is only checked.
        tpu: The name or address of a TPU; "local" on a TPU VM.
        central_variables: Keep one copy of the variables, on the CPU, in place of one on each replica.

    Example:
        strategy = make_strategy(replicas=2)
        with strategy.scope():
            gan = MyGAN()
        trainer = Trainer(gan, strategy=strategy)
    """
    if replicas is not None:
        check_int("replicas", replicas)
    clustered = _cluster_size() > 1
    if tpu is None and not clustered:
        devices = _local_devices(replicas or 1)
        if central_variables:
            return tf.distribute.experimental.CentralStorageStrategy(devices, parameter_device="/cpu:0")
        if len(devices) == 1:
            return tf.distribute.get_strategy()
        # Logical CPUs share their memory, so a plain sum does. TensorFlow's default, collective ops, also
        # fails once a process has made two strategies.
        summing = tf.distribute.ReductionToOneDevice() if "cpu" in devices[0] else None
        return tf.distribute.MirroredStrategy(devices, summing)
    if central_variables:
        raise UsageError(
            "Variables can be kept on one device only within one machine. Leave that option out."
        )
    strategy = _workers() if tpu is None else _tpu(tpu)
    if replicas not in (None, strategy.num_replicas_in_sync):
        hardware = "cluster" if tpu is None else "TPU"
        raise UsageError(
            f"The {hardware} has {strategy.num_replicas_in_sync} replicas, not {replicas}. Leave the number out."
        )
    return strategy


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this process is the one that writes the run's files."""
    return not has_workers(strategy) or strategy.extended.should_checkpoint


def has_workers(strategy: tf.distribute.Strategy) -> bool:
    """Whether other processes take part in each step."""
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def gather_from_workers(strategy: tf.distribute.Strategy, number: float) -> list[float]:
    """Each worker's number. All workers must call it at the same point."""
    if not has_workers(strategy):
        return [number]
    copies = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant([number], tf.float64)
    )
    devices_per_worker = len(strategy.extended.worker_devices)
    return strategy.gather(copies, axis=0).numpy()[::devices_per_worker].tolist()


def device_type(strategy: tf.distribute.Strategy) -> str:
    """What the replicas run on: "CPU", "GPU" or "TPU"."""
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return "TPU"
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
    return tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    """Words such as "the CPU" or "4 GPUs"."""
    kind, replicas = device_type(strategy), strategy.num_replicas_in_sync
    if replicas == 1:
        return "the CPU" if kind == "CPU" else f"one {kind}"
    if has_workers(strategy):
        return f"{replicas} {kind}s of a cluster"
    return {"CPU": f"{replicas} logical CPUs", "GPU": f"{replicas} GPUs", "TPU": f"{replicas} TPU cores"}[
        kind
    ]


def warn_of_cpu_fallback(strategy: tf.distribute.Strategy) -> None:
    """Warns if training is about to run on CPUs where the user is likely to expect an accelerator."""
    if device_type(strategy) != "CPU":
        return
    if glob.glob("/dev/accel[0-9]*") or os.environ.get("TPU_ACCELERATOR_TYPE"):
        warn(
            "This looks like a TPU VM, but training runs on CPUs. Install the tpu extra and pass --tpu local."
        )
    elif glob.glob("/dev/nvidia[0-9]*") or (strategy.num_replicas_in_sync > 1 and not has_workers(strategy)):
        warn(
            f"TensorFlow finds no GPU, so training falls back to {describe_devices(strategy)}. On a machine "
            "with GPUs, install the gpu extra, and check the driver and CUDA_VISIBLE_DEVICES."
        )


def _cluster_size() -> int:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return sum(len(tasks) for tasks in cluster.values())
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(
            f"TF_CONFIG does not describe a cluster ({error}). Correct it or unset it."
        ) from error


def _local_devices(count: int) -> list[str]:
    gpus = tf.config.list_physical_devices("GPU")
    if gpus and count > len(gpus):
        raise UsageError(f"{count} replicas need {count} GPUs, and there are {len(gpus)}. Ask for fewer.")
    if not gpus and count > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        if len(tf.config.get_logical_device_configuration(cpu) or []) < count:
            try:
                tf.config.set_logical_device_configuration(
                    cpu, [tf.config.LogicalDeviceConfiguration()] * count
                )
            except RuntimeError as error:
                raise UsageError(
                    f"TensorFlow has already started with fewer than {count} logical CPUs. Ask for the "
                    "replicas before any other TensorFlow op."
                ) from error
    kind = "gpu" if gpus else "cpu"
    return [f"/{kind}:{number}" for number in range(count)]


def _workers() -> tf.distribute.Strategy:
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot join the cluster in TF_CONFIG: {error}. Check its task, and join before any other op."
        ) from error


def _tpu(name: str) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver.connect(name)
        strategy = tf.distribute.TPUStrategy(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(
            f"Cannot use the TPU {name!r}: {reason} Check its name, and that TensorFlow is a TPU build."
        ) from error
    return strategy
