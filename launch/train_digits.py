"""Train a small network on handwritten digits, with each batch divided among the ranks.

Start it with: distops run -n 2 launch/train_digits.py
"""

import sys
from time import perf_counter

import digits
from console import is_milestone, parse_epochs, show, show_accuracy, show_agreement, show_data

import distops


class Stopwatch:
    """Adds up the time spent inside its `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._start = perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.seconds += perf_counter() - self._start


def train(comm: distops.Communicator, epochs: int) -> bool:
    """Train, test and report. Return whether all ranks end with the same bits."""
    training, test = digits.load()
    show_data(comm, training)
    comm.barrier()  # so that a rank that is slow to load does not count as communication
    start, communicating = perf_counter(), Stopwatch()

    weights = digits.initial_weights() if comm.rank == 0 else None
    with communicating:
        weights = comm.broadcast(weights)
    optimizer = digits.Optimizer(weights)

    for epoch in range(1, epochs + 1):
        epoch_loss = 0.0
        for batch in digits.batches(training, epoch):
            loss, gradients = digits.loss_and_gradients(weights, batch.piece(comm.rank, comm.size))
            with communicating:
                comm.allreduce(gradients, "sum", out=gradients)
            optimizer.step(gradients, len(batch.labels))
            epoch_loss += loss
        with communicating:
            epoch_loss = comm.allreduce(epoch_loss) / len(training.labels)
        if is_milestone(epoch, epochs):
            show(comm, f"  epoch {epoch:3}/{epochs}  loss {epoch_loss:.4f}")

    predictions = digits.predict(weights, test.piece(comm.rank, comm.size).images)
    with communicating:
        predictions = comm.allgather(predictions)
    seconds = perf_counter() - start

    show_accuracy(comm, predictions, test)
    share = comm.allreduce(communicating.seconds / seconds, "avg")
    show(comm, f"Time: {seconds:.2f} s, {share:.1%} of it communicating or waiting for other ranks")
    return show_agreement(comm, weights)


def main() -> int:
    epochs = parse_epochs(__doc__)
    with distops.init() as comm:
        return 0 if train(comm, epochs) else 1


if __name__ == "__main__":
    sys.exit(main())
