"""Train on handwritten digits, lose a rank halfway, and finish with the ranks that are left.

Start it with: distops run --keep-going -n 3 launch/survive_digits.py
"""

import os
import signal
import sys

import digits
from console import is_milestone, parse_arguments, show, show_accuracy, show_agreement, show_data

import distops

DOOMED_RANK = 1  # kills itself, as the kernel would a rank that ran out of memory


class Training:
    """Every rank holds the whole state, so any survivor can carry on from it."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs
        self.examples, self.test = digits.load()
        self.optimizer = digits.Optimizer(digits.initial_weights())
        self.steps_per_epoch = len(list(digits.batches(self.examples, 1)))
        self.step = 0

    def catch_up(self, comm: distops.Communicator) -> None:
        """Take the state of the rank that got furthest.

        When a rank dies in a call, some survivors may complete it while others raise. They are
        then a step apart.
        """
        furthest = int(comm.allgather(self.step).argmax())
        state = self.step, self.optimizer.weights, self.optimizer.velocity
        # No `out=`: another loss would leave it half written.
        self.step, self.optimizer.weights, self.optimizer.velocity = comm.broadcast(
            state, root=furthest
        )

    def finish(self, comm: distops.Communicator) -> bool:
        """Take the remaining steps, test and report. Return whether the ranks' bits agree."""
        steps, weights = self.epochs * self.steps_per_epoch, self.optimizer.weights
        while self.step < steps:
            past_epochs, past_batches = divmod(self.step, self.steps_per_epoch)
            epoch = past_epochs + 1
            for batch in list(digits.batches(self.examples, epoch))[past_batches:]:
                if self.step == steps // 2 and comm.world_ranks[comm.rank] == DOOMED_RANK:
                    os.kill(os.getpid(), signal.SIGKILL)
                # Fewer ranks take larger pieces of the same batch, so nothing less is learned.
                piece = batch.piece(comm.rank, comm.size)
                loss, gradients = comm.allreduce(digits.loss_and_gradients(weights, piece))
                self.optimizer.step(gradients, len(batch.labels))
                self.step += 1
            if is_milestone(epoch, self.epochs):
                loss /= len(batch.labels)
                show(comm, f"  epoch {epoch:3}/{self.epochs}  last batch's loss {loss:.4f}")
        show_accuracy(comm, digits.predict(weights, self.test.images), self.test)
        return show_agreement(comm, weights)


def main() -> int:
    training = Training(parse_arguments(__doc__, {}).epochs)
    comm = distops.init()
    show_data(comm, training.examples)
    everyone = set(comm.world_ranks)
    while True:
        try:
            training.catch_up(comm)
            if lost := sorted(everyone.difference(comm.world_ranks)):
                show(comm, f"Lost {lost}; ranks {comm.world_ranks} go on from step {training.step}")
            return 0 if training.finish(comm) else 1
        except distops.PeerLostError:
            comm = comm.shrink()


if __name__ == "__main__":
    sys.exit(main())
