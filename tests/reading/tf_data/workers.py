"""Programs that the tests of distribution start as processes: `python -m tests.reading.tf_data.workers NAME ...`."""

import json
import sys

import tensorflow as tf

import datapipe

BUCKETS = datapipe.Buckets([24, 64, 200], [24, 12, 4])


def consume(strategy, path, **options):
    """For every step: each local replica's shape and ids, and the masked sum and count of labels over all."""

    def masked(batch):
        mask = tf.cast(batch["row_mask"], tf.int64)
        return tf.stack([tf.reduce_sum((batch["y"] + 1) * mask), tf.reduce_sum(mask)])

    step = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(masked, (batch,)), axis=None))
    steps = []
    for batch in datapipe.distribute(strategy, path, batching=BUCKETS, fields=["x", "y"], **options):
        local = strategy.experimental_local_results(batch)
        shapes, ids = (
            [part["x"].shape.as_list() for part in local],
            [part["record_id"].numpy().tolist() for part in local],
        )
        steps.append({"shapes": shapes, "ids": ids, "sums": step(batch).numpy().tolist()})
    return steps


def multi_worker(path, start_step):
    print(
        json.dumps(
            consume(tf.distribute.MultiWorkerMirroredStrategy(), path, epochs=2, start_step=int(start_step))
        )
    )


def data_service(dispatcher):
    config = tf.data.experimental.service.WorkerConfig(dispatcher, worker_address="localhost:%port%")
    tf.data.experimental.service.WorkerServer(config).join()


def server(address):
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
    tf.distribute.Server({"worker": [address]}, job_name="worker", config=config).join()


def remote_client(path, address):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": [address]}))
    devices = [f"/job:worker/replica:0/task:0/device:CPU:{number}" for number in range(2)]
    print(
        json.dumps(
            consume(tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice()), path)
        )
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
