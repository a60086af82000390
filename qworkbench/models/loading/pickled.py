"""Read `pytorch_model.bin` with torch's weights-only loader, which builds tensors and plain containers and no more."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from qworkbench.core.errors import ModelError, first_line
from qworkbench.models.loading.spool import Spool


def pickled_tensors(path: Path, model: str, spool: Spool) -> dict[str, Tensor]:
    """They are copies, so nothing goes on depending on the file."""
    again = "Fetch the model again."
    try:
        # Files from before torch 1.6 are no archives, and have to be read whole.
        held = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path.name} of {model} is damaged or holds more than tensors. It is not read: a pickle can run code.",
            "Fetch it again, or ask its authors for safetensors.",
        ) from error
    except (RuntimeError, EOFError, OSError, ValueError) as error:
        raise ModelError(f"{path.name} of {model} is damaged: {first_line(error).split('. ')[0]}.", again) from error
    if not isinstance(held, dict) or not all(isinstance(k, str) and isinstance(t, Tensor) for k, t in held.items()):
        raise ModelError(f"{path.name} of {model} does not hold named tensors.", "Save the model's state_dict there.")
    copies: dict[object, Tensor] = {}  # tied weights stay one tensor
    tensors = {}
    for name in list(held):
        tensor = held.pop(name).detach()
        if (place := (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())) not in copies:
            copies[place] = spool.add(tensor.clone(memory_format=torch.contiguous_format))
        tensors[name] = copies[place]
    return tensors
