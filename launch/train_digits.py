"""Train a small network on handwritten digits, with each batch divided among the ranks.

Start it with: distops run -n 2 launch/train_digits.py
"""

import argparse
import hashlib
import sys
from time import perf_counter

import digits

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

    def show(text: str) -> None:
        if comm.rank == 0:
            print(text, flush=True)

    training, test = digits.load()
    show(f"Data: {digits.CREDIT}")
    show(f"Training on {len(training.labels)} images; ranks: {comm.size} ({comm.transport})")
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
        if epoch == 1 or epoch == epochs or epoch % max(1, epochs // 10) == 0:
            show(f"  epoch {epoch:3}/{epochs}  loss {epoch_loss:.4f}")

    predictions = digits.predict(weights, test.piece(comm.rank, comm.size).images)
    with communicating:
        predictions = comm.allgather(predictions)
    seconds = perf_counter() - start

    correct, total = int((predictions == test.labels).sum()), len(test.labels)
    show(f"Test accuracy: {correct / total:.1%} ({correct} of {total} unseen images)")
    share = comm.allreduce(communicating.seconds / seconds, "avg")
    show(f"Time: {seconds:.2f} s, {share:.1%} of it communicating or waiting for other ranks")

    digests = comm.allgather_object(digest(weights))
    for rank, theirs in enumerate(digests):
        show(f"  rank {rank} weights: sha256 {theirs}")
    same = len(set(digests)) == 1
    show("All ranks hold the same bits." if same else "The ranks hold DIFFERENT weights.")
    return same


def digest(weights: digits.Weights) -> str:
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100, help="passes over the data (100)")
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error(f"--epochs is {epochs}, but it must be 1 or more.")
    with distops.init() as comm:
        return 0 if train(comm, epochs) else 1


if __name__ == "__main__":
    sys.exit(main())
