"""A tiny language model, its data, and what a run leaves to be compared."""

import os
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

WORDS, STEPS, BATCH = 64, 4, 2


def model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return LlamaForCausalLM(config)


def texts():
    rows = torch.randint(WORDS, (4 * STEPS * BATCH, 8), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def keep(**tensors):
    """Write a file for this rank, with the bytes of each tensor on a line."""
    lines = [f"{name} {x.detach().numpy().tobytes().hex()}\n" for name, x in tensors.items()]
    Path(f"rank{os.environ['RANK']}.txt").write_text("".join(lines))
