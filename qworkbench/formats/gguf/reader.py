"""Find a GGUF file and open it. Its blocks become packed layers, on the same kernels as any others."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import list_repo_files
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from qworkbench.core.errors import CheckpointError, QWorkbenchError, first_line, some, warn
from qworkbench.core.files import expanded
from qworkbench.formats.common.assembly import Overflow, assembled, packable_layers, packed_module, placed
from qworkbench.formats.common.provenance import PROVENANCE_FILE
from qworkbench.formats.common.shards import needed_file
from qworkbench.formats.gguf.architectures import ARCHITECTURES, PREDICTING_KEY, config_from
from qworkbench.formats.gguf.generation import generation_from
from qworkbench.formats.gguf.header import Entry
from qworkbench.formats.gguf.layout import CHANGE_ERROR, FileTensor, file_layout, grouped
from qworkbench.formats.gguf.parts import first_part, read_parts, whole_name
from qworkbench.formats.gguf.rope import FACTORS, LONG, SHORT
from qworkbench.formats.gguf.tensors import DTYPES, from_file, read_floats
from qworkbench.formats.gguf.vocabulary import tokenizer_from
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.placement import LoadOptions, arrange, is_streaming
from qworkbench.models.loading.source import Source, in_library
from qworkbench.models.loading.spool import Spool
from qworkbench.models.structure.experts import split_experts, stacks_of


def find_gguf(where: str | PathLike[str]) -> tuple[Source, str] | None:
    """The place and the name of the GGUF file that is meant, if one is.

    That is a file, "owner/repo/file.gguf" on the hub, or the only such file in a place with no other weights.
    Of a model in several parts, it is the first.
    """
    if not isinstance(where, str | PathLike):
        return None
    path, text = expanded(where), os.fspath(where)
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        if path.is_file():
            return Source.at(path.parent), first_part(path.name)
        owner, repo, name = [*text.split("/", 2), "", ""][:3]
        if isinstance(where, str) and name and owner[:1].isalnum() and ".." not in name and not Path(owner).exists():
            return Source.at(f"{owner}/{repo}"), first_part(name)
        if text.count("/") != 1 or not isinstance(where, str) or path.parent.is_dir():  # or a repo's name ends so
            raise CheckpointError(f"There is no file {where}.", "Check the path.")
    source = Source.at(where)
    names = _listing(source)
    found = sorted({first_part(name) for name in names if name.lower().endswith(".gguf") and "mmproj" not in name})
    if not found or any(name.endswith((".safetensors", ".bin")) for name in names):
        return None
    if len(found) > 1:
        raise CheckpointError(
            f"{source.name} holds {len(found)} GGUF files: {some(found, 12)}.", f"Name one, as in {where}/{found[0]}."
        )
    return source, found[0]


def read_gguf(source: Source, name: str, load_options: LoadOptions) -> LoadedModel:
    metadata, entries = read_contents(source, name)
    size = sum(entry.size for entry in entries.values())
    streamed = is_streaming(size, load_options)
    loaded = unplaced_model(source, name, metadata, entries, streamed)
    options = replace(load_options, stream=streamed)
    arrangement = arrange(loaded.model, loaded.stored_dtype, options, in_files=True, packed_bytes=size)
    return replace(loaded, model=placed(loaded.model, arrangement), stored_dtype=arrangement.placement.stored_dtype)


def read_contents(source: Source, name: str) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The keys and the list of tensors, of all its parts."""
    metadata, entries = read_parts(name, partial(needed_file, source))
    if (family := metadata.get("general.architecture")) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise CheckpointError(f"{name} holds a {family}, and GGUF is read for {known}.", "Give another file.")
    return metadata, entries


def unplaced_model(
    source: Source, name: str, metadata: Mapping[str, Any], entries: Mapping[str, Entry], streamed: bool
) -> LoadedModel:
    with explaining(needed_file(source, name)):
        model, stored = _model(metadata, dict(entries), name, streamed)
        tokenizer = tokenizer_from(metadata)
        if len(metadata["tokenizer.ggml.tokens"]) > model.config.vocab_size:
            raise ValueError("it has more tokens than embeddings")
        model.generation_config = generation_from(metadata)
    model.config.bos_token_id, model.config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    # The files beside it are its own only if we saved them together.
    own = source if source.file(PROVENANCE_FILE) else None
    return LoadedModel(model, tokenizer, Path(whole_name(name)).stem, stored, source.folder, source=own)


def skeleton_of(metadata: Mapping[str, Any], entries: dict[str, Entry]) -> PreTrainedModel:
    """Rope's factors become part of its config, and leave `entries`."""
    factors = {key: read_floats(entries.pop(key)).float() for key in (FACTORS, LONG, SHORT) if key in entries}
    config = config_from(metadata, {key: entry.shape for key, entry in entries.items()}, factors)
    with in_library(), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (QWorkbenchError, MemoryError):
        raise
    except Exception as error:  # the values come from the file, and tokenizers raises plain Exceptions
        reason = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(
            f"{path} cannot be read: {reason}.", "Fetch it again, or convert its original."
        ) from error


def _listing(source: Source) -> list[str]:
    if source.folder:
        return sorted(entry.name for entry in source.folder.iterdir() if entry.is_file())
    if "gguf" not in source.location.lower() and source.file("config.json"):
        return []  # an ordinary model, for which the hub need not be asked
    try:
        return list_repo_files(source.repository, revision=source.revision)
    except Exception:  # opening it as an ordinary model says what is wrong
        return []


def _model(
    metadata: Mapping[str, Any], entries: dict[str, Entry], name: str, streamed: bool
) -> tuple[PreTrainedModel, torch.dtype]:
    skeleton = skeleton_of(metadata, entries)
    config, overflow, spool = skeleton.config, Overflow(streamed), Spool(streamed)
    stacks = {f"{path}.{own}": W.shape for path, m in skeleton.named_modules() for own, W in stacks_of(m).items()}
    split_experts(skeleton)
    layers = {f"{layer.name}.weight": layer for layer in packable_layers(skeleton)}
    shapes = {key: tensor.shape for key, tensor in skeleton.state_dict().items()}
    if max(shape.numel() for shape in shapes.values()) > 2 * max(math.prod(e.shape) for e in entries.values()):
        raise ValueError("its header calls for larger tensors than it has")
    layout = file_layout(skeleton, entries)
    _check_layout(layout, entries, config, metadata.get(f"{metadata['general.architecture']}.{PREDICTING_KEY}", 0))

    packed, floats, slack, unpacked = {}, {}, dict[str, float](), []
    parameters = {key for key, _ in skeleton.named_parameters()}
    for pieces in grouped(layout):
        for key, tensor in from_file(pieces, entries):
            if key in layers and isinstance(tensor, QuantizedWeight):
                packed[layers[key]] = packed_module(layers[key], tensor)
                overflow.add(layers[key], packed[layers[key]])
                continue
            values = tensor.dequantize() if isinstance(tensor, QuantizedWeight) else tensor
            floats[key] = spool.add(values.reshape(shapes[key]).contiguous().detach())
            in_blocks = [piece.name for piece in pieces if entries[piece.name].type not in DTYPES]
            slack |= {key: CHANGE_ERROR if pieces[0].change else 0} if key in parameters else {}
            unpacked += in_blocks
    if unpacked := [*dict.fromkeys(unpacked)]:
        warn([f"In {name}, {some(unpacked)} are in blocks that no kernel here reads, so they are held as floats."])
    # Norms are stored in float32, whatever the model was. Take the narrowest dtype that loses nothing.
    lossless = (
        dtype
        for dtype in (torch.bfloat16, torch.float16)
        if all(
            torch.allclose(floats[key].to(dtype).to(floats[key]), floats[key], rtol=0, atol=most)
            for key, most in slack.items()
            if floats[key].dtype != dtype
        )
    )
    stored = config.dtype = next(lossless, torch.float32)
    floats |= {key: torch.zeros((), dtype=stored).expand(shape) for key, shape in stacks.items()}  # stand-ins
    return assembled(skeleton, config, name, packed, floats, stored), stored


def _check_layout(
    layout: Sequence[FileTensor], entries: Mapping[str, Entry], config: PreTrainedConfig, predicting: int
) -> None:
    """Blocks that predict further tokens follow the others, and are passed over."""
    for tensor in layout:
        found, expected = ([size for size in each.shape if size > 1] for each in (entries[tensor.name], tensor))
        if tensor.keys and found != expected:
            raise ValueError(f"the shape of {tensor.name} is not the one that its header calls for")
    known, blocks = {tensor.name for tensor in layout}, config.num_hidden_layers
    known |= {n for n in entries if (at := re.match(r"blk\.(\d+)", n)) and 0 <= int(at[1]) - blocks < predicting}
    if others := [name for name in entries if name not in known]:
        raise ValueError(f"a {config.model_type} has no place for {some(others)}")
