"""launch/gpt2.py on a small random model. real_gpt2.py tests it on the real one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpt2_checkpoint import Checkpoint
from gpt2_decoder import BLOCK, Decoder, check_request
from gpt2_network import Shard
from support import gpu, small_gpt2
from support.small_gpt2 import POSITIONS, VOCABULARY, WEIGHTS

JOB = Path(__file__).parents[2] / "launch" / "gpt2.py"
TEXT = np.random.default_rng(1).permutation(VOCABULARY)[:POSITIONS].tolist()
PROMPT = "Größe: 5 €"


def make_decoder(comm, tmp_path, **config):
    model = Checkpoint(small_gpt2.save(tmp_path / str(comm.rank), **config))
    return Decoder(comm, Shard(model, comm.rank, comm.size))


def run_job(*arguments, **variables):
    command = [sys.executable, "-m", "distops", "run", "-n", "2", JOB, *arguments]
    env = os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, timeout=120)


@pytest.mark.ranks(1, 3)
def test_logits_and_tokens_are_those_of_numpy(comm, tmp_path):
    decoder = make_decoder(comm, tmp_path)
    expected = small_gpt2.logits(TEXT)
    start = 0
    for stop in 1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 3, POSITIONS - 1, POSITIONS:
        logits = comm.allgather(decoder.forward(TEXT[start:stop], start), axis=1)
        np.testing.assert_allclose(logits[0], expected[stop - 1], atol=2e-4)
        start = stop

    # Each text finds the cache full of the one before. The first fills every position.
    for prompt in TEXT[5:], TEXT[9 : 7 + BLOCK], TEXT[3:4]:
        assert list(decoder.generate(prompt, 5)) == small_gpt2.greedy(prompt, 5)

    tokens = small_gpt2.greedy(TEXT[:4], 5)
    for end in tokens[2], [VOCABULARY, tokens[2]]:
        ending = make_decoder(comm, tmp_path, eos_token_id=end)
        assert list(ending.generate(TEXT[:4], 5)) == tokens[: tokens.index(tokens[2]) + 1]


def check_job(folder, count, *flags, **variables):
    tokenizer = small_gpt2.tokenizer()
    text = tokenizer.decode(small_gpt2.greedy(tokenizer.encode(PROMPT).ids, count))
    done = run_job(
        PROMPT, "--model", small_gpt2.save(folder), f"--tokens={count}", *flags, **variables
    )
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.decode() == PROMPT + text.rstrip("\N{REPLACEMENT CHARACTER}") + "\n"
    return text


def test_the_job_prints_whole_characters(tmp_path):
    text = check_job(tmp_path, 40)
    assert any("\x80" <= letter != "\N{REPLACEMENT CHARACTER}" for letter in text)


def test_the_job_runs_on_gpus(cupy, tmp_path):
    check_job(tmp_path, 6, "--device=cuda", **gpu.environment())


def test_a_problem_is_said_once(tmp_path):
    done = run_job("", "--model", small_gpt2.save(tmp_path))
    assert done.returncode == 2
    assert done.stderr.count(b"the prompt is empty") == 1
    assert b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        (TEXT[2:], 3, "has 138 tokens and 3 more are asked for, but the model holds 140"),
        ([VOCABULARY], 1, "has token 257, but the model knows 257"),
    ],
)
def test_a_request_past_the_model_is_refused(tmp_path, prompt, count, message):
    with pytest.raises(ValueError, match=message):
        check_request(Checkpoint(small_gpt2.save(tmp_path)), prompt, count)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"n_head": 1}, "has 2 ranks, but the model can be cut into at most 1"),
        ({"model_type": "llama"}, "model_type 'llama', but only 'gpt2'"),
        ({"n_head": 4}, "n_head is 4, which does not divide 35"),
        ({"n_head": "5"}, "n_head is '5', not a whole number"),
        ({"layer_norm_epsilon": None}, "layer_norm_epsilon is None, not a number"),
        ({"n_layer": 3}, r"has no h\.2\.ln_1\.weight"),
        ({"n_inner": 46}, r"has no h\.0\.mlp\.c_fc\.weight of shape \(35, 46\)"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        Shard(Checkpoint(small_gpt2.save(tmp_path, **config)), 0, 2)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    path = small_gpt2.save(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        Checkpoint(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match=f"lacks {name}. "):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_it_reads_what_save_pretrained_writes(tmp_path, dtype):
    import ml_dtypes  # noqa: F401  (slow, and every rank imports this file)

    saved = WEIGHTS["wte.weight"].astype(dtype)
    model = Checkpoint(small_gpt2.save(tmp_path, {"transformer.wte.weight": saved}))
    part = model.read("wte.weight", saved.shape, slice(3, 9), slice(2, 4))
    np.testing.assert_array_equal(part, saved[3:9, 2:4].astype(np.float32), strict=True)


def test_a_tokenizer_saved_after_training_neither_pads_nor_cuts_the_prompt(tmp_path):
    tokenizer = small_gpt2.tokenizer()
    expected = tokenizer.encode(PROMPT).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=32)
    tokenizer.save(str(small_gpt2.save(tmp_path) / "tokenizer.json"))
    assert Checkpoint(tmp_path).tokenizer.encode(PROMPT).ids == expected
