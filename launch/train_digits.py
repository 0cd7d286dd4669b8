"""Train a small network on handwritten digits, with each batch divided among the ranks.

Start it with: distops run -n 2 launch/train_digits.py
Add --device cuda to give each rank a GPU.
"""

import sys
from time import perf_counter
from typing import Any

import devices
import digits
from console import is_milestone, parse_arguments, show, show_accuracy, show_agreement, show_data
from digits import Examples, Weights

import distops

FLAGS: dict[str, dict[str, Any]] = {
    "--device": {"choices": ["cpu", "cuda"], "default": "cpu", "help": "where to train (cpu)"},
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


def compute_then_sum(
    comm: distops.Communicator, weights: Weights, piece: Examples, communicating: Stopwatch
) -> tuple[float, Weights]:
    """Return this rank's loss, and the sum of all ranks' gradients."""
    loss, gradients = digits.loss_and_gradients(weights, piece)
    with communicating:
        comm.allreduce(gradients, "sum", out=gradients)
    return loss, gradients


def sum_while_computing(
    comm: distops.Communicator, weights: Weights, piece: Examples, communicating: Stopwatch
) -> tuple[float, Weights]:
    """Return the same, but send each layer's gradients on their way as soon as they exist."""
    loss, layers = digits.loss_and_backward_pass(weights, piece)
    exchanges = []
    for layer in layers:
        with communicating:
            exchanges.append(comm.submit(comm.allreduce, layer, "sum", out=layer))
    gradients: Weights = {}
    with communicating:
        for exchange in exchanges:
            gradients |= exchange.result()
    return loss, gradients


def train(comm: distops.Communicator, device: devices.Device, epochs: int, overlap: bool) -> bool:
    """Train, test and report. Return whether all ranks end with the same bits."""
    training, test = (Examples(device.put(images), labels) for images, labels in digits.load())
    show_data(comm, training)
    comm.barrier()  # so that a rank that is slow to load does not count as communication
    start, communicating = perf_counter(), Stopwatch()

    weights = _moved(digits.initial_weights(), device.put) if comm.rank == 0 else None
    with communicating:
        weights = comm.broadcast(weights)
    optimizer = digits.Optimizer(weights)
    sum_gradients = sum_while_computing if overlap else compute_then_sum

    for epoch in range(1, epochs + 1):
        epoch_loss = 0.0
        for batch in digits.batches(training, epoch):
            piece = batch.piece(comm.rank, comm.size)
            loss, gradients = sum_gradients(comm, weights, piece, communicating)
            optimizer.step(gradients, len(batch.labels))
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


def _moved(weights: Weights, move: devices.Move) -> Weights:
    return {name: move(array) for name, array in weights.items()}


def main() -> int:
    args = parse_arguments(__doc__, FLAGS)
    with distops.init(exact_order=args.exact_order) as comm:
        device = devices.gpu(comm) if args.device == "cuda" else devices.HOST
        return 0 if train(comm, device, args.epochs, args.overlap) else 1


if __name__ == "__main__":
    sys.exit(main())
