"""Train a small NumPy network whose batch normalization runs on bnserve, restart the server, and
classify from the statistics that it stored.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import bnserve
import bnserve_server

WIDTHS = (64, 128, 64, 10)
EPOCHS, BATCH, RATE = 20, 64, 0.2


@contextlib.contextmanager
def layers_on_a_server(store: Path) -> Iterator[list[bnserve.Session]]:
    with bnserve_server.serve(store) as server, bnserve.connect(server.address) as client:
        print(f"Serving on {server.address}")
        yield [client.session("digits", f"bn{i}", channels=n) for i, n in enumerate(WIDTHS[1:-1])]


def train(
    weights: list[np.ndarray], layers: list[bnserve.Session], images: np.ndarray, labels: np.ndarray
) -> None:
    """Plain SGD. Scale and bias stay here while they learn, and go to the server at the end."""
    scales, biases = ([fill(width) for width in WIDTHS[1:-1]] for fill in (np.ones, np.zeros))
    rng = np.random.default_rng(1)
    for _ in track(range(EPOCHS), "Training"):
        for rows in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            inputs, results = [images[rows]], []
            for weight, bn, scale, bias in zip(weights, layers, scales, biases, strict=False):
                results.append(
                    bn.forward(inputs[-1] @ weight, training=True, scale=scale, bias=bias)
                )
                inputs.append(np.maximum(results[-1].y, 0))

            logits = inputs[-1] @ weights[-1]
            odds = np.exp(logits - logits.max(1, keepdims=True))
            dy = (odds / odds.sum(1, keepdims=True) - np.eye(10)[labels[rows]]) / len(rows)
            for i in reversed(range(len(weights))):
                dweight, dy = inputs[i].T @ dy, dy @ weights[i].T
                weights[i] -= RATE * dweight
                if i:
                    gradients = layers[i - 1].backward(results[i - 1], dy * (inputs[i] > 0))
                    scales[i - 1] -= RATE * gradients.dscale
                    biases[i - 1] -= RATE * gradients.dbias
                    dy = gradients.dx
    for bn, scale, bias in zip(layers, scales, biases, strict=True):
        bn.set(scale=scale, bias=bias)


def classify(weights: list[np.ndarray], layers: list[bnserve.Session], x: np.ndarray) -> np.ndarray:
    for weight, bn in zip(weights, layers, strict=False):
        x = np.maximum(bn.forward(x @ weight).y, 0)
    return (x @ weights[-1]).argmax(1)


def main() -> None:
    digits = load_digits()
    images, held_out, labels, answers = train_test_split(digits.data, digits.target, random_state=0)
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, (2 / n) ** 0.5, (n, m)) for n, m in itertools.pairwise(WIDTHS)]

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "digits.sqlite"
        print("Starting a server. The first start compiles the kernels, which takes up to 30 s.")
        with layers_on_a_server(store) as layers:
            train(weights, layers, images, labels)
        print("Restarting it on the same store.")
        with layers_on_a_server(store) as layers:
            print(f"It remembers {layers[0].state().batches} batches.")
            accuracy = (classify(weights, layers, held_out) == answers).mean()
    print(f"Accuracy on {len(answers)} held-out digits after the restart: {accuracy:.1%}")


if __name__ == "__main__":
    main()
