"""Reading the tensors that a model keeps in other files, and no file that is not its own."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from onnx import TensorProto
from onnx.checker import ValidationError
from onnx.external_data_helper import load_external_data_for_tensor

from distops.network.onnx.refusal import shortened


def load_external_data(tensors: Iterable[TensorProto], model_path: str) -> None:
    folder = Path(model_path).parent.resolve()
    homes = _homes(folder)

    @cache
    def locate(location: str) -> Path:
        if Path(location).is_absolute() or Path(os.path.normpath(location)).is_relative_to(".."):
            raise ValueError("Its path leaves that folder.")
        file = (folder / location).resolve()
        if not any(map(file.is_relative_to, homes)):
            raise ValueError(f"A link leads out of that folder, to {file}.")
        return file

    for tensor in tensors:
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        entries = [entry for entry in tensor.external_data if entry.key == "location"]
        location = entries[-1].value if entries else ""
        try:
            file = locate(location)
            # onnx follows no link, and checks the kind and size of the file that it opens.
            for entry in entries:
                entry.value = file.name
            load_external_data_for_tensor(tensor, str(file.parent))
        except (ValidationError, ValueError, OSError, RuntimeError) as error:
            raise ValueError(
                f"the external data of {model_path} is missing or truncated, or is not its own: "
                f"{shortened(repr(location))}. Copy the whole file into the model's folder. "
                f"{shortened(str(error), 400)}"
            ) from None


def _homes(folder: Path) -> list[Path]:
    """Return where a model's data may lie: its folder, and in Hugging Face's cache the blobs.

    There CACHE/models--NAME/snapshots/COMMIT/FILE is a link into CACHE/models--NAME/blobs, whose
    entries may be links into CACHE/blobs.
    """
    for parent in folder.parents:
        repository = parent.parent
        if parent.name == "snapshots" and repository.name.startswith("models--"):
            return [folder, repository / "blobs", repository.parent / "blobs"]
    return [folder]
