"""The real GPT-2 against transformers. It downloads the model, so only `make test-gpt2` runs it."""

import pytest
from gpt2_checkpoint import DEFAULT_MODEL, Checkpoint, locate
from gpt2_decoder import Decoder
from gpt2_network import Shard

import distops
from benchmarks.gpt2 import with_transformers

TOKENS = 32
PROMPTS = [
    "Hello",
    "The history of parallel computing begins with",
    "def fibonacci(n):\n    if n < 2:",
    "Größe, café, 東京 and 🙂 are",
    " ".join(f"Rank {n} sends {n * n} bytes to rank {n + 1}." for n in range(11)),  # two blocks
]


@pytest.fixture(scope="module")
def folder():
    return locate(DEFAULT_MODEL, download=True)


@pytest.fixture(scope="module")
def expected(folder):
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), with_transformers.load(folder)
    return [with_transformers.generate(model, tokenizer.encode(text), TOKENS) for text in PROMPTS]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_greedy_tokens_are_those_of_transformers(folder, expected, ranks):
    def generate(comm):
        model = Checkpoint(folder)
        decoder = Decoder(comm, Shard(model, comm.rank, comm.size))
        prompts = [model.tokenizer.encode(text).ids for text in PROMPTS]
        return [list(decoder.generate(prompt, TOKENS)) for prompt in prompts]

    assert [len(tokens) for tokens in expected] == [TOKENS] * len(PROMPTS)
    assert distops.spawn(generate, ranks, timeout=600) == [expected] * ranks
