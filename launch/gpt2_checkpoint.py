"""Finding a GPT-2 checkpoint in Hugging Face's format, and reading parts of its weights."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

DEFAULT_MODEL = "openai-community/gpt2"
FILES = CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
# Settings that would change the arithmetic, with the values that gpt2_network.py implements.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def locate(model: str, *, download: bool) -> Path:
    """Return the folder `model`, or the one that holds the Hugging Face model of that name."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(model, allow_patterns=[*FILES], local_files_only=not download)
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{model!r} is not a folder, and Hugging Face did not supply it. Name a folder, or a "
            f"model such as {DEFAULT_MODEL}.\n{error}"
        ) from None


class Checkpoint:
    """A model's sizes and tokenizer. Its weights stay in their file until `read` asks for some."""

    def __init__(self, folder: Path) -> None:
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise ValueError(
                f"{folder} lacks {', '.join(missing)}. A model needs {', '.join(FILES)}, which "
                "save_pretrained of a model and of its tokenizer write."
            )
        self._path = folder / WEIGHTS
        self._read_config(folder / CONFIG)
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception as error:  # tokenizers has no class of its own
            raise _damaged(folder / TOKENIZER, error) from None
        # A tokenizer that was saved after training keeps these, and would pad or cut the prompt.
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        try:
            with safe_open(self._path, "numpy") as file:
                self._keys = {key.removeprefix("transformer."): key for key in file.offset_keys()}
        except SafetensorError as error:
            raise _damaged(self._path, error) from None

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> NDArray[np.float32]:
        """Return `part` of a tensor, by default all. `shape` is what the whole should have."""
        # Opened for each read, since the pages that a read touches stay resident until the close.
        with safe_open(self._path, "numpy") as file:
            tensor = file.get_slice(self._keys[name]) if name in self._keys else None
            if tensor is None or tuple(tensor.get_shape()) != shape:
                raise ValueError(
                    f"{self._path} has no {name} of shape {shape}, which {CONFIG} calls for. Take "
                    "both files from one model."
                )
            if tensor.get_dtype() == "BF16":
                import ml_dtypes  # noqa: F401  (teaches NumPy that type; slow, so only on demand)
            return np.asarray(tensor[part or slice(None)], np.float32)

    def _read_config(self, path: Path) -> None:
        try:
            config = ARCHITECTURE | json.loads(path.read_bytes())
        except (TypeError, ValueError) as error:
            raise _damaged(path, error) from None
        for name, value in ARCHITECTURE.items():
            if config[name] != value:
                raise ValueError(
                    f"{path} has {name} {config[name]!r}, but only {value!r} is implemented. Use a "
                    f"model like {DEFAULT_MODEL}."
                )

        def size(name: str) -> int:
            if not isinstance(value := config.get(name), int) or value < 1:
                raise _damaged(path, f"{name} is {value!r}, not a whole number above 0")
            return value

        self.layers, self.heads, self.width = size("n_layer"), size("n_head"), size("n_embd")
        self.positions, self.vocabulary = size("n_positions"), size("vocab_size")
        self.head_width, rest = divmod(self.width, self.heads)
        if rest:
            raise _damaged(path, f"n_head is {self.heads}, which does not divide {self.width}")
        self.neurons = size("n_inner") if config.get("n_inner") else 4 * self.width
        self.epsilon: float = config.get("layer_norm_epsilon", 1e-5)
        if not isinstance(self.epsilon, int | float):
            raise _damaged(path, f"layer_norm_epsilon is {self.epsilon!r}, not a number")
        end = config.get("eos_token_id")
        self.end_tokens = end if isinstance(end, list) else [end]


def _damaged(path: Path, cause: object) -> ValueError:
    return ValueError(f"{path} cannot be read: {cause}. Download or save it again.")
