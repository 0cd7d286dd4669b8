"""What the training jobs take from the command line, and what they print."""

import argparse
import hashlib
from collections.abc import Iterable
from typing import Any

import digits

import distops


def parse_arguments(description: str, flags: dict[str, dict[str, Any]]) -> argparse.Namespace:
    """Read --epochs, and the job's own flags, which `flags` maps to their argparse settings."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--epochs", type=int, default=100, help="passes over the data (100)")
    for flag, settings in flags.items():
        parser.add_argument(flag, **settings)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs is {args.epochs}, but it must be 1 or more.")
    return args


def is_milestone(epoch: int, epochs: int) -> bool:
    return epoch in (1, epochs) or epoch % max(1, epochs // 10) == 0


def show(comm: distops.Communicator, text: str) -> None:
    if comm.rank == 0:
        print(text, flush=True)


def show_data(comm: distops.Communicator, training: digits.Examples) -> None:
    show(comm, f"Data: {digits.CREDIT}")
    show(comm, f"Training on {len(training.labels)} images; ranks: {comm.size} ({comm.transport})")


def show_accuracy(
    comm: distops.Communicator, predictions: digits.Array, test: digits.Examples
) -> None:
    show(comm, describe_accuracy(predictions, test))


def show_agreement(comm: distops.Communicator, weights: digits.Weights) -> bool:
    """Compare the ranks' weights, and return whether they are the same bits. All ranks call it."""
    digests = comm.allgather_object(digest(weights))
    show(comm, describe_agreement(comm.world_ranks, digests))
    return len(set(digests)) == 1


def digest(weights: digits.Weights) -> str:
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()


def describe_accuracy(predictions: digits.Array, test: digits.Examples) -> str:
    correct, total = int((predictions == test.labels).sum()), len(test.labels)
    return f"Test accuracy: {correct / total:.1%} ({correct} of {total} unseen images)"


def describe_agreement(ranks: Iterable[int], digests: list[str]) -> str:
    pairs = zip(ranks, digests, strict=True)
    lines = "".join(f"  rank {rank} weights: sha256 {theirs}\n" for rank, theirs in pairs)
    if len(set(digests)) == 1:
        return lines + "All ranks hold the same bits."
    return lines + "The ranks hold DIFFERENT weights."
