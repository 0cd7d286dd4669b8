"""Importing is linear in the model. Calls are counted, so load does not matter."""

import cProfile

import numpy as np
import pytest
from support.onnx_models import parse

from distops import Network


def names(letter, n, kind=""):
    return ", ".join(f"{kind} {letter}{at}" for at in range(n))


def chain(node, n, opset=18, order=1):
    nodes = [f"x{at + 1} = {node.replace('$', f'x{at}')}" for at in range(n)][::order]
    return parse(f"(float[N,2] x0) => (x{n}) {{ {' '.join(nodes)} }}", opset, always=True)


BRANCH = "If(always) <then_branch = a () => (p) { p = Neg($) }, else_branch = b () => (q) {} >"
MODELS = {
    "a chain": lambda n: chain("Transpose($)", n),
    "backwards": lambda n: chain("Neg($)", n, order=-1),
    "old nodes": lambda n: chain("Softmax <axis = 0> ($)", n, opset=11),
    "expanded nodes": lambda n: chain("ReduceL1($)", n),
    "branches": lambda n: chain(BRANCH, n),
    "inputs": lambda n: parse(
        f"({names('x', n, 'float[1]')}) => (y) {{ y = Sum({names('x', n)}) }}"
    ),
    "outputs": lambda n: parse(
        f"(float[{n}] x) => ({names('y', n)}) {{ {names('y', n)} = Split(x) }}", 13
    ),
    "parts": lambda n: parse(
        f"""(float[{n}] x) => (y) {{
        {names("y", n)} = Split(x, ones) y = Concat <axis = 0> ({names("y", n)}) }}""",
        ones=np.ones(n, int),
    ),
}


def calls(model):
    with cProfile.Profile() as profile:
        Network.from_onnx(model)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("kind", MODELS)
def test_calls_grow_as_the_model_does(kind):
    _, few, many = (calls(MODELS[kind](n)) for n in (2, 80, 320))  # the first fills the caches
    assert many < 4.2 * few
