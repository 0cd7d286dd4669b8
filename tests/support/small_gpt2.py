"""A small random GPT-2 in Hugging Face's format, and its forward pass in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Nothing divides by 2 or 3, and the positions end inside the cache's third block.
HEADS, WIDTH, NEURONS, LAYERS, POSITIONS, VOCABULARY, EPSILON = 5, 35, 47, 2, 140, 257, 1e-3
CONFIG = {
    "n_head": HEADS,
    "n_embd": WIDTH,
    "n_inner": NEURONS,
    "n_layer": LAYERS,
    "n_positions": POSITIONS,
    "vocab_size": VOCABULARY,
    "layer_norm_epsilon": EPSILON,
}


def _random_weights():
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    block = {
        "ln_1": (WIDTH,),
        "ln_2": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "mlp.c_fc": (WIDTH, NEURONS),
        "mlp.c_proj": (NEURONS, WIDTH),
    }
    parts = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    for name, shape in (parts | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, 1 if "ln_" in name and "weight" in name else 0.3, shape).astype("f4")
        for name, shape in shapes.items()
    }


WEIGHTS = _random_weights()


def tokenizer():
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(["<|endoftext|>"])
    return made


def save(folder, weights=WEIGHTS, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(weights, folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def logits(tokens):
    """Return the logits after each token, in float64, with no cache and no shards."""
    w = {name: array.astype(np.float64) for name, array in WEIGHTS.items()}

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    count = len(tokens)
    x = w["wte.weight"][tokens] + w["wpe.weight"][:count]
    for n in range(LAYERS):
        qkv = linear(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn")
        q, k, v = qkv.reshape(count, 3, HEADS, -1).transpose(1, 2, 0, 3)
        shares = np.exp(q @ k.mT / np.sqrt(WIDTH // HEADS)) * np.tri(count)
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        x = x + linear(np.hstack(list(mixed)), f"h.{n}.attn.c_proj")
        y = linear(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + linear(y, f"h.{n}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def greedy(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits(text)[-1].argmax()))
    return text[len(prompt) :]
