"""Greedy decoding on a sharded GPT-2, with a cache of keys and values."""

from collections.abc import Iterator, Sequence
from typing import Any

import devices
import numpy as np
from gpt2_checkpoint import Checkpoint
from gpt2_network import Shard

import distops

# An engine prepares its steps again when a shape changes, so it is shown the cache in whole blocks
# of this many positions. A prompt goes in a block at a time too, which bounds its scores' memory.
BLOCK = 64


def check_request(model: Checkpoint, prompt: Sequence[int], count: int) -> None:
    """Raise ValueError unless the model can add `count` tokens to `prompt`."""
    if not prompt:
        raise ValueError("the prompt is empty. Give some text to continue.")
    if len(prompt) + count > model.positions:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens and {count} more are asked for, but the model "
            f"holds {model.positions} in all. Shorten the prompt, or ask for fewer."
        )
    if max(prompt) >= model.vocabulary:
        raise ValueError(
            f"the prompt has token {max(prompt)}, but the model knows {model.vocabulary} tokens. "
            "Use the model's own tokenizer."
        )


class Decoder:
    """A rank's engine and cache, for one text at a time. All ranks make the same calls."""

    def __init__(self, comm: distops.Communicator, shard: Shard, device: str = "cpu") -> None:
        arrays = devices.use_gpu(comm) if device == "cuda" else np
        self._comm = comm
        self._model = model = shard.model
        self._engine = shard.network.build(comm, device=device)
        shape = (model.layers * 2 * shard.heads, model.positions, model.head_width)
        self._cache = arrays.zeros(shape, "float32")
        names = [f"{kind}.{n}" for n in range(model.layers) for kind in ("keys", "values")]
        self._caches = {
            name: self._cache[n * shard.heads : (n + 1) * shard.heads]
            for n, name in enumerate(names)
        }

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Yield the `count` likeliest tokens in turn, or those up to the end-of-text token."""
        check_request(self._model, prompt, count)
        tokens, length = prompt, 0
        for _ in range(count):
            for start in range(0, len(tokens), BLOCK):
                logits = self.forward(tokens[start : start + BLOCK], length + start)
            # Each rank offers its best word, so the logits themselves never travel.
            token = int(self._comm.reduce_extreme(logits, 1, "argmax")[0])
            yield token
            if token in self._model.end_tokens:
                return
            tokens, length = [token], length + len(tokens)

    def forward(self, tokens: Sequence[int], start: int) -> Any:
        """Put `tokens` after the first `start` in the cache, and return this rank's logits."""
        stop = start + len(tokens)
        shown = min((start // BLOCK + 1) * BLOCK, self._model.positions)
        visible = np.zeros((len(tokens), shown + len(tokens)), bool)
        visible[:, :start] = True
        visible[:, shown:] = np.tri(len(tokens), dtype=bool)
        inputs = {
            "tokens": np.array(tokens, np.int64),
            "positions": np.arange(start, stop),
            "mask": np.where(visible, np.float32(0), np.float32(-np.inf)),
            **{name: cache[:, :shown] for name, cache in self._caches.items()},
        }
        return self._engine.run(inputs, out={"new_cache": self._cache[:, start:stop]})["logits"]
