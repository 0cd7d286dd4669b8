"""One rank's part of GPT-2 as a distops Network.

A rank holds some attention heads, some of the MLP's neurons and some of the vocabulary. Each of
those gives a partial sum of the hidden state, so an allreduce follows the embedding, every
attention and every MLP. The logits stay divided.

With T new tokens, a cache of L positions and H heads of width D on this rank:

    inputs   tokens, positions   (T,)
             keys.N, values.N    (H, L, D), the cache of layer N
             mask                (T, L + T), 0 where a token may look and -inf elsewhere
    outputs  logits              (1, this rank's words), for what follows the last token
             new_cache           (layers * 2 * H, T, D), the new tokens' keys and values
"""

from typing import Any

import numpy as np
from gpt2_checkpoint import Checkpoint

import distops

Tensor = Any  # a tensor of the network, or a layer that has one output
ALL = slice(None)


def share(count: int, rank: int, size: int) -> slice:
    """Return a rank's part of `count` things. The parts differ in length by at most one."""
    return slice(count * rank // size, count * (rank + 1) // size)


class Shard:
    """Reads a rank's weights, one tensor at a time, and makes `network` of them."""

    def __init__(self, model: Checkpoint, rank: int, size: int) -> None:
        if size > (most := min(model.heads, model.neurons, model.vocabulary)):
            raise ValueError(
                f"the job has {size} ranks, but the model can be cut into at most {most} parts "
                f"(it has {model.heads} attention heads). Use {most} ranks or fewer."
            )
        self.model = model
        heads = share(model.heads, rank, size)
        self.heads = heads.stop - heads.start
        self.channels = slice(heads.start * model.head_width, heads.stop * model.head_width)
        self.neurons = share(model.neurons, rank, size)
        self.words = share(model.vocabulary, rank, size)
        self.network = distops.Network()
        self._add_model()

    def _add_model(self) -> None:
        net, model = self.network, self.model
        tokens = net.add_input("tokens", "int64", (-1,))
        positions = net.add_input("positions", "int64", (-1,))
        mask = net.add_input("mask", "float32", (-1, -1))
        new = net.add_shape(tokens)
        old = net.add_elementwise(self._cut(net.add_shape(mask), 0, 1, 1), new, "sub")

        # add_constant copies, so the largest tensor goes first, while memory holds nothing else.
        # A word is a column, like the outputs of all other weights: BLAS reads that way faster.
        shape = (model.vocabulary, model.width)
        words = self._constant(model.read("wte.weight", shape, self.words).T)
        x = self._embed(tokens, positions, words)
        new_cache = []
        for layer in range(model.layers):
            attended, keys_and_values = self._attention(x, layer, mask, old, new)
            new_cache.append(keys_and_values)
            x = self._add(x, attended)
            x = self._add(x, self._mlp(x, layer))

        last = net.add_elementwise(new, self._constant([1]), "sub")
        x = self._normalize(net.add_gather(x, last, 0), "ln_f")
        net.mark_output(self._multiply(x, words), "logits")
        net.mark_output(self._join(new_cache, axis=0), "new_cache")

    def _embed(self, tokens: Tensor, positions: Tensor, words: Tensor) -> Tensor:
        net, model = self.network, self.model
        # A gather out of range gives zeros, so only the rank that holds a word adds anything.
        columns = net.add_elementwise(tokens, self._constant([self.words.start]), "sub")
        by_token = net.add_shuffle(net.add_gather(words, columns, 1))
        by_token.first_transpose = (1, 0)
        places = self._weights("wpe.weight", (model.positions, model.width))
        return self._add(self._sum_over_ranks(by_token), net.add_gather(places, positions, 0))

    def _attention(
        self, x: Tensor, layer: int, mask: Tensor, old: Tensor, new: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return what attention adds to `x`, and its keys and values. `old` is L, `new` is T."""
        net, heads, head_width = self.network, self.heads, self.model.head_width
        old_keys = net.add_input(f"keys.{layer}", "float32", (heads, -1, head_width))
        old_values = net.add_input(f"values.{layer}", "float32", (heads, -1, head_width))
        projected = self._project_heads(self._normalize(x, f"h.{layer}.ln_1"), layer)
        queries, keys, values = (self._cut(projected, 0, n * heads, heads) for n in range(3))

        # Joining the new keys to the old would copy the cache, so their scores are joined instead.
        scores = [
            net.add_matrix_multiply(queries, "none", k, "transpose") for k in (old_keys, keys)
        ]
        weights = net.add_softmax(self._add(self._join(scores, axis=2), mask))
        weights.axes = 1 << 2
        mixed = self._add(
            self._multiply(self._cut(weights, 2, 0, old), old_values),
            self._multiply(self._cut(weights, 2, old, new), values),
        )

        by_token = net.add_shuffle(mixed)
        by_token.first_transpose = (1, 0, 2)
        by_token.reshape_dims = (-1, heads * head_width)
        name = f"h.{layer}.attn.c_proj"
        attended = self._project_back(by_token, name, self.model.width, self.channels)
        return attended, self._cut(projected, 0, heads, 2 * heads)

    def _project_heads(self, x: Tensor, layer: int) -> Tensor:
        """Return this rank's queries, keys and values from one product, in shape (3 * H, T, D)."""
        model, name = self.model, f"h.{layer}.attn.c_attn"
        width, start, stop = model.width, self.channels.start, self.channels.stop
        thirds = [slice(n * width + start, n * width + stop) for n in range(3)]
        weights = [model.read(f"{name}.weight", (width, 3 * width), ALL, at) for at in thirds]
        biases = [model.read(f"{name}.bias", (3 * width,), at) for at in thirds]
        scale = model.head_width**-0.5  # of the scores; in the queries' weights it costs no step
        weights[0], biases[0] = weights[0] * scale, biases[0] * scale

        product = self._multiply(x, self._constant(np.hstack(weights)))
        by_head = self.network.add_shuffle(self._add(product, self._constant(np.hstack(biases))))
        by_head.reshape_dims = (-1, 3 * self.heads, model.head_width)
        by_head.second_transpose = (1, 0, 2)
        return by_head

    def _mlp(self, x: Tensor, layer: int) -> Tensor:
        name, width, neurons = f"h.{layer}.mlp", self.model.width, self.model.neurons
        weight = self._weights(f"{name}.c_fc.weight", (width, neurons), ALL, self.neurons)
        bias = self._weights(f"{name}.c_fc.bias", (neurons,), self.neurons)
        x = self._add(self._multiply(self._normalize(x, f"h.{layer}.ln_2"), weight), bias)
        x = self.network.add_activation(x, "gelu_tanh")
        return self._project_back(x, f"{name}.c_proj", neurons, self.neurons)

    def _project_back(self, x: Tensor, name: str, rows: int, own_rows: slice) -> Tensor:
        """Apply a linear layer whose input is divided among the ranks. Its bias counts once."""
        width = self.model.width
        part = self._multiply(x, self._weights(f"{name}.weight", (rows, width), own_rows))
        return self._add(self._sum_over_ranks(part), self._weights(f"{name}.bias", (width,)))

    def _normalize(self, x: Tensor, name: str) -> Tensor:
        shape = (self.model.width,)
        scale, bias = self._weights(f"{name}.weight", shape), self._weights(f"{name}.bias", shape)
        layer = self.network.add_normalization_v2(x, scale, bias, 1 << 1)
        layer.epsilon = self.model.epsilon
        return layer

    def _cut(self, x: Tensor, axis: int, start: int | Tensor, length: int | Tensor) -> Tensor:
        """Slice along one axis, by numbers or by tensors of shape (1,)."""
        layer = self.network.add_slice(x, (0,), (1,), (1,))
        layer.axes = (axis,)
        if isinstance(start, int):
            layer.start = (start,)
        else:
            layer.set_input(1, start)
        if isinstance(length, int):
            layer.shape = (length,)
        else:
            layer.set_input(2, length)
        return layer

    def _join(self, tensors: list[Tensor], axis: int) -> Tensor:
        layer = self.network.add_concatenation(tensors)
        layer.axis = axis
        return layer

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.network.add_dist_collective(x, "all_reduce", "sum", -1, None)

    def _multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return self.network.add_matrix_multiply(a, "none", b, "none")

    def _add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.network.add_elementwise(a, b, "sum")

    def _weights(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        return self._constant(self.model.read(name, shape, *part))

    def _constant(self, values: Any) -> Tensor:
        return self.network.add_constant(np.shape(values), np.asarray(values))
