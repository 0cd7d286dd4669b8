"""Train a small network on handwritten digits, with each batch divided among the ranks.

Start it with: distops run -n 2 launch/train_digits.py
Add --device cuda to give each rank a GPU, or --exact for the same weights on any number of ranks.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import Any

import devices
import digits
import numpy as np
from console import is_milestone, parse_arguments, show, show_accuracy, show_agreement, show_data
from digits import Examples, Weights

import distops

MICRO_BATCHES = 12  # which 1, 2, 3, 4 and 6 ranks share evenly
FLAGS: dict[str, dict[str, Any]] = {
    "--device": {"choices": ["cpu", "cuda"], "default": "cpu", "help": "where to train (cpu)"},
    "--exact": {
        "action": "store_true",
        "help": "sum fixed micro-batches exactly, for the same weights on any number of ranks",
    },
    "--exact-order": {
        "action": "store_true",
        "help": "sum in rank order, so that any placement on hosts gives the same weights",
    },
    "--overlap": {
        "action": "store_true",
        "help": "exchange each layer's gradients while the next layer's are computed",
    },
}


class Stopwatch:
    """Adds up the time spent inside its `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._start = perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.seconds += perf_counter() - self._start


class PlainSums:
    """Each rank takes one piece of a batch, so other numbers of ranks round in other places."""

    def __init__(self, comm: distops.Communicator) -> None:
        self.comm = comm

    def differentiate(self, weights: Weights, batch: Examples) -> tuple[float, Iterator[Weights]]:
        return digits.loss_and_backward_pass(weights, batch.piece(self.comm.rank, self.comm.size))

    def add_up(self, gradients: Weights) -> Weights:
        self.comm.allreduce(gradients, "sum", out=gradients)
        return gradients

    def submit(self, gradients: Weights) -> Future[Any]:
        return self.comm.submit(self.comm.allreduce, gradients, "sum", out=gradients)


class ExactSums(PlainSums):
    """A batch has the same micro-batches on any number of ranks, and their gradients one sum."""

    def differentiate(self, weights: Weights, batch: Examples) -> tuple[float, Iterator[Weights]]:
        mine = range(self.comm.rank, MICRO_BATCHES, self.comm.size)
        # A rank that is left over has a piece of no examples, whose gradients are zero.
        pieces = [batch.piece(index, MICRO_BATCHES) for index in mine] or [batch.take(np.arange(0))]
        losses, passes = zip(
            *(digits.loss_and_backward_pass(weights, piece) for piece in pieces), strict=True
        )
        return sum(losses), map(_stacked, zip(*passes, strict=True))

    def add_up(self, gradients: Weights) -> Weights:
        totals: Weights = self.comm.reduce_exact(gradients, dim=0)
        return totals

    def submit(self, gradients: Weights) -> Future[Any]:
        return self.comm.submit(self.comm.reduce_exact, gradients, dim=0)


def compute_then_sum(sums: PlainSums, layers: Iterator[Weights], waiting: Stopwatch) -> Weights:
    """Return the sum of all ranks' gradients."""
    gradients = {name: gradient for layer in layers for name, gradient in layer.items()}
    with waiting:
        return sums.add_up(gradients)


def sum_while_computing(sums: PlainSums, layers: Iterator[Weights], waiting: Stopwatch) -> Weights:
    """Return the same, but send each layer's gradients on their way as soon as they exist."""
    exchanges = []
    for layer in layers:
        with waiting:
            exchanges.append(sums.submit(layer))
    gradients: Weights = {}
    with waiting:
        for exchange in exchanges:
            gradients |= exchange.result()
    return gradients


def train(comm: distops.Communicator, device: devices.Device, args: Namespace) -> bool:
    """Train, test and report. Return whether all ranks end with the same bits."""
    training, test = (Examples(device.put(images), labels) for images, labels in digits.load())
    show_data(comm, training)
    comm.barrier()  # so that a rank that is slow to load does not count as communication
    start, communicating = perf_counter(), Stopwatch()

    weights = _moved(digits.initial_weights(), device.put) if comm.rank == 0 else None
    with communicating:
        weights = comm.broadcast(weights)
    optimizer = digits.Optimizer(weights)
    sums, epochs = (ExactSums if args.exact else PlainSums)(comm), args.epochs
    sum_gradients = sum_while_computing if args.overlap else compute_then_sum

    for epoch in range(1, epochs + 1):
        epoch_loss = 0.0
        for batch in digits.batches(training, epoch):
            loss, layers = sums.differentiate(weights, batch)
            optimizer.step(sum_gradients(sums, layers, communicating), len(batch.labels))
            epoch_loss += loss
        with communicating:
            epoch_loss = comm.allreduce(epoch_loss) / len(training.labels)
        if is_milestone(epoch, epochs):
            show(comm, f"  epoch {epoch:3}/{epochs}  loss {epoch_loss:.4f}")

    predictions = digits.predict(weights, test.piece(comm.rank, comm.size).images)
    with communicating:
        predictions = device.get(comm.allgather(predictions))
    seconds = perf_counter() - start

    show_accuracy(comm, predictions, test)
    share = comm.allreduce(communicating.seconds / seconds, "avg")
    show(comm, f"Time: {seconds:.2f} s, {share:.1%} of it {device.in_collectives}")
    return show_agreement(comm, _moved(weights, device.get))


def _stacked(layers: Sequence[Weights]) -> Weights:
    return {name: np.stack([layer[name] for layer in layers]) for name in layers[0]}


def _moved(weights: Weights, move: devices.Move) -> Weights:
    return {name: move(array) for name, array in weights.items()}


def main() -> int:
    args = parse_arguments(__doc__, FLAGS)
    with distops.init(exact_order=args.exact_order) as comm:
        device = devices.gpu(comm) if args.device == "cuda" else devices.HOST
        return 0 if train(comm, device, args) else 1


if __name__ == "__main__":
    sys.exit(main())
