"""Greedy decoding by transformers: the rival of launch/gpt2.py, and the oracle of its tokens.

PyTorch is imported late, so that it adds nothing to the memory of the other contestants.
"""

from pathlib import Path
from typing import Any


def load(folder: Path, attention: str = "sdpa") -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, attn_implementation=attention)
    return model.eval()


def generate(model: Any, prompt: list[int], count: int) -> list[int]:
    import torch

    with torch.inference_mode():
        tokens = torch.tensor([prompt])
        text = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=model.config.eos_token_id,
        )
    return list(text[0, len(prompt) :].tolist())


def plain_loop(model: Any, prompt: list[int], count: int) -> list[int]:
    """The same without the bookkeeping of `generate`. It goes on past the end-of-text token."""
    import torch

    made = []
    with torch.inference_mode():
        tokens, cache = torch.tensor([prompt]), None
        for _ in range(count):
            output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.cache
            made.append(int(tokens))
    return made
