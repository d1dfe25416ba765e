"""The real `TPUStrategy` on a machine without a TPU. It makes variables and datasets, and traces, but runs no step."""

import types

import tensorflow as tf


class _Core(str):
    """The name of a logical CPU, which the strategy takes for that of a TPU core."""

    def __contains__(self, part):
        return part == "device:TPU:" or super().__contains__(part)


class _Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    def get_tpu_system_metadata(self):
        names = [_Core(f"/job:localhost/replica:0/task:0/device:CPU:{number}") for number in range(2)]
        devices = [types.SimpleNamespace(name=name) for name in names]
        return tf.tpu.experimental.TPUSystemMetadata(
            num_cores=2, num_hosts=1, num_of_cores_per_host=2, topology=None, devices=devices
        )


def fake_tpu_strategy():
    """Of two cores. It needs the two logical CPUs of the fixture `tf`."""
    return tf.distribute.TPUStrategy(_Resolver(tf.train.ClusterSpec({})))
