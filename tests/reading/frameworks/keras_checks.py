"""What must hold on each Keras backend. A process has only one, so this also runs as a program: `FOLDER`."""

import sys

import numpy as np

import datapipe

BUCKETS = datapipe.Buckets([10, 30], [16, 12])


def jet_model(keras):
    """A class for each jet, and a charge for each particle."""
    particles = keras.Input((None, 3), name="particles")
    hidden = keras.layers.Dense(4, "tanh")(keras.layers.Rescaling(0.05)(particles))
    outputs = {
        "label": keras.layers.Dense(3, name="label")(keras.layers.GlobalMaxPooling1D()(hidden)),
        "charge": keras.layers.Dense(4, name="charge")(hidden),
    }
    return keras.Model({"particles": particles}, outputs)


def cross_entropy(logits, labels):
    return np.log(np.exp(logits).sum(axis=-1)) - logits[np.arange(len(labels)), labels]


def check_fit_reads_a_new_epoch_each_time(keras, folder):
    """Keras adds up the weights that it trains on. A transform makes them differ between records and epochs."""

    def add_weight(batch, seeds):
        return batch | {"drawn": (seeds % 100).astype(np.float32)}

    class TotalWeight(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight):
            super().update_state(sample_weight)

    options = {"batching": BUCKETS, "transforms": [datapipe.transforms.Seeded(add_weight)]}
    plain = datapipe.numpy_batches(folder, **options)
    expected = [sum(batch["drawn"] @ batch["row_mask"] for batch in plain.epoch(n)) for n in range(1, 5)]
    model = jet_model(keras)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", {"label": loss, "charge": loss}, weighted_metrics={"label": TotalWeight("total")})
    batches = datapipe.keras_batches(
        folder, label=["label", "charge"], weight="drawn", initial_epoch=1, **options
    )
    totals = model.fit(batches, initial_epoch=1, epochs=3, verbose=0).history["label_total"]
    totals += model.fit(batches, epochs=2, shuffle=False, verbose=0).history["label_total"]
    assert totals == expected and len(set(totals)) == 4, (totals, expected)
    by_step = model.fit(batches, epochs=2 * len(batches), steps_per_epoch=1, verbose=0).history["label_total"]
    later = [sum(batch["drawn"] @ batch["row_mask"] for batch in plain.epoch(n)) for n in (5, 6)]
    assert np.reshape(by_step, (2, -1)).sum(axis=1).tolist() == later, (by_step, later)
    left_early = [
        model.fit(batches, steps_per_epoch=5, verbose=0).history["label_total"][0] for _ in range(3)
    ]
    assert len(set(left_early)) == 3, left_early


def check_evaluate_and_predict_leave_out_filler(keras, folder):
    whole = jet_model(keras)
    model = keras.Model(whole.input, whole.output["label"])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    records = datapipe.open_records(folder, "test")
    logits = datapipe.predict(model.predict_on_batch, records, batching=10)
    batches = datapipe.keras_batches(records, batching=10, label="label", shuffle=False)
    np.testing.assert_allclose(model.predict(batches, verbose=0), logits, atol=1e-5)
    mean = cross_entropy(logits, records.column("label")).mean()
    np.testing.assert_allclose(model.evaluate(batches, verbose=0), mean, rtol=1e-5)


def check_all(keras, folder):
    check_fit_reads_a_new_epoch_each_time(keras, folder)
    check_evaluate_and_predict_leave_out_filler(keras, folder)


if __name__ == "__main__":
    import keras

    check_all(keras, sys.argv[1])
    print(keras.backend.backend())
