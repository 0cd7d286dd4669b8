"""Train on handwritten digits with PyTorch's DistributedDataParallel, over distops or Gloo.

Start it with: torchrun --nproc-per-node 2 launch/ddp_digits.py
Add --backend gloo to compare. On 2 ranks the weights are the same bits.
"""

import sys
from itertools import pairwise
from time import perf_counter
from typing import Any

import digits
import torch
import torch.distributed as dist
from console import describe_accuracy, describe_agreement, digest, is_milestone, parse_arguments

FLAGS: dict[str, dict[str, Any]] = {
    "--backend": {
        "choices": ["distops", "gloo"],
        "default": "distops",
        "help": "what sums the gradients (distops)",
    },
}


class Learner:
    """One rank's copy of the network. Nothing here depends on the backend."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        torch.manual_seed(0)
        layers = []
        for inputs, outputs in pairwise(digits.WIDTHS):
            layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
        self.network = torch.nn.Sequential(*layers[:-1])
        self._parallel = torch.nn.parallel.DistributedDataParallel(
            self.network, process_group=group, gradient_as_bucket_view=True
        )
        self._optimizer = torch.optim.SGD(
            self.network.parameters(), lr=digits.LEARNING_RATE, momentum=digits.MOMENTUM
        )
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)

    def step(self, batch: digits.Examples) -> float:
        """Learn from `batch`, and return the summed loss of this rank's piece of it."""
        images, labels = map(torch.from_numpy, batch.piece(self._rank, self._size))
        self._optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self._parallel(images), labels, reduction="sum")
        # DDP averages over the ranks. This makes it the batch's mean, even with unequal pieces.
        (loss * self._size / len(batch.labels)).backward()
        self._optimizer.step()
        return float(loss.detach())

    def digest(self) -> str:
        return digest({name: each.numpy() for name, each in self.network.state_dict().items()})


def show(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(epochs: int) -> bool:
    """Train, test and report. Return whether all ranks end with the same bits."""
    training, test = digits.load()
    size, images = dist.get_world_size(), len(training.labels)
    show(f"Data: {digits.CREDIT}")
    show(f"Training on {images} images; ranks: {size} ({dist.get_backend()})")
    learner = Learner()
    start = perf_counter()
    for epoch in range(1, epochs + 1):
        loss = torch.tensor(sum(map(learner.step, digits.batches(training, epoch))))
        dist.all_reduce(loss)
        if is_milestone(epoch, epochs):
            show(f"  epoch {epoch:3}/{epochs}  loss {loss / images:.4f}")
    show(f"Time: {perf_counter() - start:.2f} s")

    predictions = learner.network(torch.from_numpy(test.images)).argmax(dim=1)
    show(describe_accuracy(predictions.numpy(), test))
    digests = [""] * size
    dist.all_gather_object(digests, learner.digest())
    show(describe_agreement(range(size), digests))
    return len(set(digests)) == 1


def main() -> int:
    args = parse_arguments(__doc__, FLAGS)
    dist.init_process_group(args.backend)
    agree = train(args.epochs)
    dist.destroy_process_group()
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
