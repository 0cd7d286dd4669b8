"""The onnx package's own cases for each operator: each passes, or is refused for a known reason."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as onnx_cases
from support.onnx_models import assert_close

from distops import Network
from distops.dtypes import ARITHMETIC

# The modules that generate the cases. Importing all of onnx's would take minutes.
CORE = """reducesum reduceprod reducemax reducemin reducemean argmax argmin add sub mul div pow max
    min sum and_ or_ xor equal greater less matmul gemm exp log sqrt reciprocal abs neg erf not_
    floor ceil sin cos relu sigmoid tanh gelu softmax layernormalization reshape transpose concat
    slice split gather squeeze unsqueeze expand where shape constant identity topk cast"""
OTHERS = """constantofshape rangeop trilu cumsum greater_or_equal less_or_equal isnan isinf mod
    flatten tile castlike gathernd gatherelements scatternd dropout logsoftmax log1p clip pad size
    einsum round sign softplus tan sinh cosh asin acos atan asinh acosh atanh"""
DEFINED_BY_FUNCTIONS = """rmsnormalization rotaryembedding reducel2 leakyrelu hardswish swish elu
    selu celu softsign expm1 groupnormalization meanvariancenormalization reduce_log_sum
    reduce_log_sum_exp reducesumsquare negativeloglikelihoodloss hannwindow hammingwindow
    blackmanwindow pack unpack"""
MODULES = f"{CORE} {OTHERS} {DEFINED_BY_FUNCTIONS}".split()

# By module. No case of any other may be refused.
REFUSALS = {
    "scatternd": "only 'none' is supported",
    "pad": "only 'constant' is supported",
    "dropout": "training_mode is not a constant false",
}


@pytest.fixture(scope="module")
def cases():
    """Those on tensors of our dtypes, and the rest, each by module."""
    ours, foreign = {}, {}
    for module in MODULES:
        first = len(onnx_cases._NodeTestCases)
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(f"{onnx_cases.__name__}.{module}")
        # An expanded case has the operator's definition in its place, so it tests other ones.
        made = [case for case in onnx_cases._NodeTestCases[first:] if "_expanded" not in case.name]
        ours[module] = [case for case in made if has_our_types(case.model.graph)]
        foreign[module] = [case for case in made if not has_our_types(case.model.graph)]
    return ours, foreign


def has_our_types(graph):
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    return all(t and onnx.helper.tensor_dtype_to_np_dtype(t).name in ARITHMETIC for t in types)


def by_name(values, arrays):
    return {
        value.name: onnx.numpy_helper.to_array(x)
        if isinstance(x, onnx.TensorProto)
        else np.array(x)
        for value, x in zip(values, arrays, strict=True)
    }


def check(cases, refusal, device, to_host):
    passed = 0
    for case in cases:
        print(case.name)
        try:
            network = Network.from_onnx(case.model)
        except ValueError as error:
            assert refusal and re.search(refusal, str(error)), error
            continue
        ((inputs, outputs),) = case.data_sets
        results = network.build(device=device).run(by_name(case.model.graph.input, inputs))
        results = {name: to_host(result) for name, result in results.items()}
        assert_close(results, by_name(case.model.graph.output, outputs), case.rtol, case.atol)
        passed += 1
    assert passed


@pytest.mark.parametrize("module", MODULES)
def test_on_the_cpu(cases, module):
    check(cases[0][module], REFUSALS.get(module), "cpu", np.asarray)


# The operators with ops of their own here. The layers behind the rest have their own GPU tests.
@pytest.mark.parametrize(
    "module",
    """reducesum argmax argmin slice split gather squeeze unsqueeze expand shape constantofshape
    rangeop trilu cumsum mod flatten tile gathernd gatherelements scatternd log1p pad
    einsum reducel2 celu""".split(),  # noqa: SIM905
)
def test_on_a_gpu(cases, module, cupy):
    check(cases[0][module][:8], REFUSALS.get(module), "cuda", cupy.asnumpy)


def test_other_types_are_refused(cases):
    foreign = [case for made in cases[1].values() for case in made]
    assert foreign
    for case in foreign:
        with pytest.raises(ValueError, match=r"element type \w+ is not supported|only tensors"):
            Network.from_onnx(case.model)
