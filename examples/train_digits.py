"""Train a classifier of handwritten digits in half, pipelined over 2 IPUs, with 2 replicas.

Needs scikit-learn, which bundles the 1,797 images of 8 x 8 pixels (from the UCI repository, by E. Alpaydin
and C. Kaynak).
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ipusim
from ipusim.optim import AdamW, Tunable

MICRO_BATCH, ACCUMULATION, REPLICAS = 8, 4, 2
EPOCHS, RATE = 20, 5e-3

NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
    [first] a = Gemm(pixels, w0, b0)
    b = Relu(a)
    [second] c = Gemm(b, w1, b1)
    d = Relu(c)
    [third] logits = Gemm(d, w2, b2)
}
"""


def network(random: np.random.Generator) -> onnx.ModelProto:
    model = onnx.parser.parse_model(NETWORK)
    for layer, (inputs, outputs) in enumerate([(64, 128), (128, 64), (64, 10)]):
        weight = random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        for name, array in ((f"w{layer}", weight), (f"b{layer}", np.zeros(outputs))):
            model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    return model


def main() -> None:
    random = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(pixels / 16, labels, random_state=0, stratify=labels)

    trainer = ipusim.compile(
        network(random),
        dims={"batch": MICRO_BATCH},
        precision="half",
        loss=ipusim.CrossEntropy("logits"),
        optimizer=AdamW(lr=Tunable(RATE)),
        loss_scaling=128,
        ipus=2,
        split=["second"],
        pipeline=True,
        accumulation=ACCUMULATION,
        replicas=REPLICAS,
    )
    per_update = ACCUMULATION * REPLICAS * MICRO_BATCH
    updates = len(train_x) // per_update
    with Progress() as progress:
        task = progress.add_task("training", total=EPOCHS * updates)
        for epoch in range(EPOCHS):
            trainer.set_hyperparameters(lr=RATE * (1 - epoch / EPOCHS))
            order = random.permutation(len(train_x))[: updates * per_update]
            for rows in order.reshape(updates, ACCUMULATION, REPLICAS, MICRO_BATCH):
                loss = trainer.run({"pixels": train_x[rows], "labels": train_y[rows]})["loss"].mean()
                progress.update(task, advance=1, description=f"epoch {epoch + 1}, loss {loss:.3f}")

    with tempfile.TemporaryDirectory() as folder:
        trainer.save(path := Path(folder, "digits.onnx"))
        classifier = ipusim.compile(path, dims={"batch": len(test_x)}, precision="half")
        guesses = classifier.run({"pixels": test_x})["logits"].argmax(axis=1)
    print(f"test accuracy: {(guesses == test_y).mean():.1%} of {len(test_y)} images")
    print(f"one update takes {trainer.profile().seconds * 1e6:.0f} microseconds on 4 simulated IPUs")


if __name__ == "__main__":
    main()
