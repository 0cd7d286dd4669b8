"""Handwritten digits and a small network that learns them. Nothing here knows about ranks.

The weights and images may be CuPy arrays, since NumPy's functions hand those over to CuPy.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from
the UCI Machine Learning Repository, in the copy that scikit-learn ships.
"""

from collections.abc import Iterator
from importlib.metadata import distribution
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = dict[str, Array]

CREDIT = "handwritten digits by E. Alpaydin and C. Kaynak (UCI), from scikit-learn"
WIDTHS = (64, 128, 64, 10)  # from an image's pixels to a score for each digit
LAYERS = range(len(WIDTHS) - 1)
BATCH = 128
LEARNING_RATE = 0.1
MOMENTUM = 0.9


class Examples(NamedTuple):
    images: Array
    labels: Array

    def take(self, rows: Array) -> "Examples":
        return Examples(self.images[rows], self.labels[rows])

    def piece(self, index: int, pieces: int) -> "Examples":
        return self.take(np.array_split(np.arange(len(self.labels)), pieces)[index])


def read() -> tuple[Array, Array]:
    """Return what scikit-learn's `load_digits` does. Importing that takes longer than training."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), int, delimiter=",")
    return table[:, :-1], table[:, -1]


def load() -> tuple[Examples, Examples]:
    """Return four fifths of the examples to train on, and a fifth to test on."""
    pixels, labels = read()
    examples = Examples((pixels / 16).astype(np.float32), labels)
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    return examples.take(train), examples.take(test)


def batches(examples: Examples, epoch: int) -> Iterator[Examples]:
    """Yield batches of nearly equal size, in an order that depends on `epoch` alone."""
    order = np.random.default_rng(epoch).permutation(len(examples.labels))
    return map(examples.take, np.array_split(order, len(order) // BATCH))


def initial_weights() -> Weights:
    rng = np.random.default_rng(0)
    weights: Weights = {}
    for layer in LAYERS:
        inputs, outputs = WIDTHS[layer : layer + 2]
        matrix = rng.normal(scale=np.sqrt(2 / inputs), size=(inputs, outputs))
        weights[f"matrix{layer}"] = matrix.astype(np.float32)
        weights[f"bias{layer}"] = np.zeros(outputs, np.float32)
    return weights


def predict(weights: Weights, images: Array) -> Array:
    digits: Array = _activations(weights, images)[-1].argmax(axis=1)
    return digits


def loss_and_gradients(weights: Weights, examples: Examples) -> tuple[float, Weights]:
    """Return sums over the examples, not means, so that pieces of any sizes add up to a batch."""
    loss, layers = loss_and_backward_pass(weights, examples)
    return loss, {name: gradient for layer in layers for name, gradient in layer.items()}


def loss_and_backward_pass(weights: Weights, examples: Examples) -> tuple[float, Iterator[Weights]]:
    """Return the same, but compute the gradients a layer at a time, as they are asked for."""
    *inputs, scores = _activations(weights, examples.images)
    scores -= scores.max(axis=1, keepdims=True)
    log_probabilities = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    truth = np.arange(len(scores)), examples.labels
    error = np.exp(log_probabilities)
    error[truth] -= 1
    return float(-log_probabilities[truth].sum()), _backward(weights, inputs, error)


class Optimizer:
    """Gradient descent with momentum, which changes `weights` in place."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.velocity = {name: np.zeros_like(array) for name, array in weights.items()}

    def step(self, gradients: Weights, examples: int) -> None:
        """Take one step, given gradients that are summed over so many examples."""
        for name, velocity in self.velocity.items():
            velocity *= MOMENTUM
            velocity += gradients[name] / examples
            self.weights[name] -= LEARNING_RATE * velocity


def _activations(weights: Weights, images: Array) -> list[Array]:
    """Return each layer's input, and then the scores."""
    activations = [images]
    for layer in LAYERS:
        x = activations[-1] @ weights[f"matrix{layer}"] + weights[f"bias{layer}"]
        activations.append(x if layer == LAYERS[-1] else np.maximum(x, 0))
    return activations


def _backward(weights: Weights, inputs: list[Array], error: Array) -> Iterator[Weights]:
    for layer in reversed(LAYERS):
        yield {f"matrix{layer}": inputs[layer].T @ error, f"bias{layer}": error.sum(axis=0)}
        if layer:
            error = (error @ weights[f"matrix{layer}"].T) * (inputs[layer] > 0)
