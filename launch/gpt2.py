"""Continue a text with GPT-2, whose heads, MLP and vocabulary are divided among the ranks.

Start it with: distops run -n 2 launch/gpt2.py "Once upon a time"
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from gpt2_checkpoint import DEFAULT_MODEL, Checkpoint, locate
from gpt2_decoder import Decoder, check_request
from gpt2_network import Shard
from tokenizers.decoders import DecodeStream

import distops


def utf8_text(argument: str) -> str:
    return os.fsencode(argument).decode()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", type=utf8_text, help="the text to continue")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add at most (32)")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a folder, or a name at Hugging Face (%(default)s)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where (cpu)")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens is {args.tokens}, but it must be 1 or more.")
    return args


@contextmanager
def together(comm: distops.Communicator) -> Iterator[None]:
    """Wait for all ranks after the block. If it failed on any, all exit and rank 0 says why."""
    problem = None
    try:
        yield
    except (OSError, ValueError, distops.BackendUnavailable) as error:
        problem = f"gpt2.py on rank {comm.rank}: {error}"
    if problems := [text for text in comm.allgather_object(problem) if text]:
        if comm.rank == 0:
            print(problems[0], file=sys.stderr, flush=True)
        sys.exit(2)


def continue_text(comm: distops.Communicator, args: argparse.Namespace) -> None:
    def show(text: str) -> None:
        if comm.rank == 0:
            print(text, end="", flush=True)

    with together(comm):
        if comm.local_rank == 0:  # one download for each host
            locate(args.model, download=True)
    with together(comm):
        model = Checkpoint(locate(args.model, download=False))
        prompt = model.tokenizer.encode(args.prompt).ids
        check_request(model, prompt, args.tokens)
        shard = Shard(model, comm.rank, comm.size)
    with together(comm):
        decoder = Decoder(comm, shard, args.device)

    show(args.prompt)
    # A token may end inside a character, which the stream holds back until it is whole.
    stream = DecodeStream(skip_special_tokens=True)
    start, count = perf_counter(), 0
    for token in decoder.generate(prompt, args.tokens):
        show(stream.step(model.tokenizer, token) or "")
        count += 1
    rate = count / (perf_counter() - start)
    show("\n")
    if comm.rank == 0:
        print(f"Tokens: {count}, {rate:.1f} a second; ranks: {comm.size}", file=sys.stderr)


def main() -> None:
    args = parse_arguments()
    with distops.init() as comm:
        continue_text(comm, args)


if __name__ == "__main__":
    main()
