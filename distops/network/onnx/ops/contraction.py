"""A sum of products by the local kernels, two factors at a time. CuPy's would flush denormals."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

from distops.arrays import Array, module_of
from distops.kernels.elementwise import elementwise
from distops.kernels.matmul import matrix_multiply
from distops.kernels.reduce import reduce

Labels = Sequence[Hashable]


class _Factor(NamedTuple):
    array: Any
    labels: Labels  # distinct, one for each axis

    def arranged(self, *groups: Labels) -> Any:
        """Return the array with an axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        shape = [prod(self.array.shape[axis] for axis in group) for group in axes]
        return self.array.transpose([axis for group in axes for axis in group]).reshape(shape)


def contract(arrays: Sequence[Array], terms: Sequence[Labels], kept: Labels) -> Any:
    """Return the result's elements, in order and in one dimension."""
    factors = [_factor(array, term) for array, term in zip(arrays, terms, strict=True)]
    lengths = {label: n for x, labels in factors for label, n in zip(labels, x.shape, strict=True)}

    def needed_beyond(*used: int) -> set[Hashable]:
        others = (factor.labels for at, factor in enumerate(factors) if at not in used)
        return set(kept).union(*others)

    def size_of_product(pair: tuple[int, int]) -> int:
        labels = {label for at in pair for label in factors[at].labels}
        return prod(lengths[label] for label in labels & needed_beyond(*pair))

    factors = [_summed(factor, needed_beyond(at)) for at, factor in enumerate(factors)]
    while len(factors) > 1:
        first, second = min(combinations(range(len(factors)), 2), key=size_of_product)
        needed = needed_beyond(first, second)
        factors.append(_product(factors.pop(second), factors.pop(first), needed, lengths))
    return factors[0].arranged([label for label in kept if label in lengths])


def _factor(array: Any, term: Labels) -> _Factor:
    """Drop the axes of length 1, which broadcast, and take the diagonal where a label repeats."""
    labels = [label for label, n in zip(term, array.shape, strict=True) if n != 1]
    array = array.squeeze()
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            array = module_of(array).diagonal(array, 0, first, second)
            del labels[second], labels[first]
            labels.append(label)
    return _Factor(array, labels)


def _summed(factor: _Factor, needed: Collection[Hashable]) -> _Factor:
    axes = tuple(axis for axis, label in enumerate(factor.labels) if label not in needed)
    labels = [label for label in factor.labels if label in needed]
    return _Factor(reduce(factor.array, "sum", axes), labels) if axes else factor


def _product(
    a: _Factor, b: _Factor, needed: Collection[Hashable], lengths: Mapping[Hashable, int]
) -> _Factor:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    product = matrix_multiply(left, right) if inner else elementwise(left, right, "prod")
    labels = [*batch, *rows, *columns]
    return _Factor(product.reshape([lengths[label] for label in labels]), labels)
