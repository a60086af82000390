"""Read images, and turn a chat that has some into a model's inputs."""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qworkbench.core.errors import ModelError, TextError, first_line
from qworkbench.core.files import MEGABYTE, expanded, read_bytes
from qworkbench.core.record import stored
from qworkbench.data.conversations import Chat, Message
from qworkbench.hardware.memory_maps import raw
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel

# Pillow knows others, and hands some of them to outside programs.
FORMATS = {"PNG": (".png",), "JPEG": (".jpg", ".jpeg"), "WEBP": (".webp",), "GIF": (".gif",), "BMP": (".bmp",)}
SUFFIXES = tuple(suffix for suffixes in FORMATS.values() for suffix in suffixes)
LARGEST_FILE = 64 * MEGABYTE


@stored("Image")
@dataclass(frozen=True)
class Image:
    """The bytes of an image's file, so that a saved study does not depend on it."""

    name: str
    digest: str
    data: np.ndarray = field(compare=False, repr=False)

    @classmethod
    def of(cls, given: Any, name: str = "the image") -> "Image":
        """From a path, a file's bytes or a PIL image."""
        if isinstance(given, Image):
            return given
        if isinstance(given, str | PathLike):
            if not (path := expanded(given)).is_file():
                raise TextError(f"There is no image {given}.", "Give the path of a file. Addresses are not fetched.")
            given, name = read_bytes(path, LARGEST_FILE), path.name
        elif hasattr(given, "getbands"):
            _in_rgb(given).save(file := io.BytesIO(), "PNG", compress_level=1)
            given = file.getvalue()
        if not isinstance(given, bytes):
            raise TextError(f"A {type(given).__name__} is not an image.", "Give a path, its bytes or a PIL image.")
        image = cls(name, hashlib.sha256(given).hexdigest(), np.frombuffer(given, np.uint8))
        image.open()
        return image

    def open(self) -> Any:
        """As a PIL image, upright and in RGB."""
        try:
            from PIL import Image as pillow
        except ImportError as error:
            raise TextError("Images are read with Pillow.", "Run `pip install pillow`.") from error
        try:
            return _in_rgb(pillow.open(io.BytesIO(self.data.tobytes()), formats=[*FORMATS]))
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            reason = "it is of no known kind" if isinstance(error, pillow.UnidentifiedImageError) else first_line(error)
            raise TextError(f"{self.name} cannot be read: {reason}.", f"Give one of {', '.join(FORMATS)}.") from error


def _in_rgb(image: Any) -> Any:
    """What is transparent becomes white, as in transformers' processors."""
    from PIL import Image as pillow
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image).convert("RGBA")
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert("RGB")


def listed(given: Any) -> list[Any]:
    """The items of a list or the image files of a folder. Anything else is one item."""
    if isinstance(given, str | PathLike) and (folder := expanded(given)).is_dir():
        return sorted(path for path in folder.rglob("*") if _is_image_file(path, folder))
    return [*given] if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def _is_image_file(path: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return path.suffix.lower() in SUFFIXES and path.is_file() and not hidden


def with_images(chat: Chat, given: Any) -> Chat:
    """They join the last message."""
    if given is None:
        return chat
    if not (images := tuple(map(Image.of, listed(given)))):
        raise TextError(f"There is no image in {given}.", "Give an image's path, or leave it out.")
    return Chat([*chat[:-1], {**chat[-1], "images": images}], chat.template_kwargs)


def images_in(messages: Iterable[Message]) -> list[Image]:
    return [image for message in messages for image in message.get("images") or () if isinstance(image, Image)]


def image_prompt(loaded: LoadedModel, chat: Chat) -> ImageWindow:
    """What the model's processor makes of a chat that it is to answer."""
    processor, messages = loaded.processor, []
    for message in chat:
        parts = [{"type": "image", "image": image.open()} for image in images_in([message])]
        rest = {key: value for key, value in message.items() if key != "images"}
        messages.append({**rest, "content": [*parts, {"type": "text", "text": str(message["content"])}]})
    own = {} if processor.chat_template else {"chat_template": loaded.tokenizer.chat_template}
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    try:
        inputs = dict(processor.apply_chat_template(messages, **options, **own, **chat.template_kwargs))
    except Exception as error:  # a template is a program, and raises what it likes
        raise ModelError(
            f"The processor of {loaded.name} refuses this chat: {first_line(error)}.",
            "Check that its chat template has a place for images, and that the text has none of its image tokens.",
        ) from error
    ids = inputs.pop("input_ids")
    inputs = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and name != "attention_mask"}
    types = {name: inputs.pop(name) for name in list(inputs) if inputs[name].shape == ids.shape and "token" in name}
    inputs = {name: value.bool() if name.endswith("_mask") else value for name, value in inputs.items()}
    return ImageWindow(tuple(ids[0].tolist()), inputs, types, _digest([inputs[name] for name in sorted(inputs)]))


def _digest(tensors: Sequence[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tensor.shape).encode())
        digest.update(raw(tensor))
    return digest.hexdigest()
