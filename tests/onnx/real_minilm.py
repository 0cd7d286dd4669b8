"""A published model of opset 11 against onnxruntime. Only `make test-minilm` downloads it."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from support.onnx_models import assert_close, reference
from tokenizers import Tokenizer

from distops import Network

NAME = "Xenova/all-MiniLM-L6-v2"
BATCHES = [
    ["Hello"],
    ["Every rank gets the same bits.", "Größe, café and 東京", "A short one"],
    [" ".join(f"Rank {n} sends {n * n} bytes." for n in range(40)), "Mostly padding"],
]


@pytest.fixture(scope="module")
def path():
    return hf_hub_download(NAME, "onnx/model.onnx")


@pytest.fixture(scope="module")
def engine(path):
    return Network.from_onnx(path).build()


@pytest.mark.parametrize("texts", BATCHES)
def test_hidden_states_are_those_of_onnxruntime(path, engine, texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    encoded = tokenizer.encode_batch(texts)
    inputs = {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }
    outputs, expected = engine.run(inputs), reference(onnx.load(path), inputs)
    for name, y in expected.items():
        print(f"{name} {y.shape}: off by {abs(outputs[name] - y).max():.1e} of {abs(y).max():.1f}")
    assert_close(outputs, expected, rtol=0, atol=1e-4)
