"""Merge a LoRA adapter into a copy of its base, a layer at a time. peft does the arithmetic."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.errors import ModelError, QWorkbenchError, first_line, some
from qworkbench.core.files import read_json
from qworkbench.hardware.devices import is_out_of_memory
from qworkbench.hardware.memory_maps import in_memory, mapped_tensors
from qworkbench.models.loaded import shared_copy
from qworkbench.models.loading.file_checks import ADAPTER_CONFIG, WEIGHT_FILES, check_settings, check_weights
from qworkbench.models.loading.pickled import pickled_tensors
from qworkbench.models.loading.source import Source
from qworkbench.models.loading.spool import Spool

_BY_HAND = "Merge it with peft's `merge_and_unload()`, and give the result."
_NAME_THE_BASE = "Say where the model that it was trained on is, with base= (--base)."
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Adapter:
    """An adapter's own files, and those of the model that it was trained on."""

    source: Source
    base: Source

    @classmethod
    def at(cls, source: Source) -> "Adapter | None":
        """None for a whole model, even if an adapter's files were left beside its weights."""
        if (path := source.file(ADAPTER_CONFIG)) is None:
            return None
        if source.file("config.json") and {*WEIGHT_FILES} & {*source.listing()[0]}:
            return None
        check_settings(path, source.name)
        settings = read_json(path)
        if (kind := settings.get("peft_type")) != "LORA":
            raise ModelError(f"{source.name} is an adapter of the kind {kind}, and only LoRA is read.", _BY_HAND)
        for key in ("megatron_config", "layer_replication"):  # the first has peft import any module that it names
            if settings.get(key):
                raise ModelError(f"The adapter {source.name} has a {key}, which is not read.", _BY_HAND)
        if not (named := source.base or settings.get("base_model_name_or_path")):
            raise ModelError(f"The adapter {source.name} does not name its base.", _NAME_THE_BASE)
        try:
            base = replace(Source.at(named, source.trust_remote_code), text_only=source.text_only)
            if settings.get("revision") and not (source.base or base.folder or base.revision):
                base = replace(base, location=f"{base.location}@{settings['revision']}")
            base.config  # noqa: B018  (so that an error says which of the two is at fault)
        except ModelError as error:
            remedy = error.remedy if source.base else f"{error.remedy} {_NAME_THE_BASE}"
            raise ModelError(f"The base of the adapter {source.name} cannot be read. {error.cause}", remedy) from error
        return cls(source, base)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Its own if it has one, since training may have added tokens or a template."""
        return (self.source if any(map(self.source.file, _TOKENIZER_FILES)) else self.base).tokenizer()

    @property
    def adapts_experts(self) -> bool:
        return any(".experts." in name for name in self._shapes)

    def merged_into(self, model: PreTrainedModel, spool: Spool) -> PreTrainedModel:
        """`model` is the base, newly read, and is used up."""
        with _explaining(self.source.name), torch.random.fork_rng(devices=[]):
            from peft import LoraConfig, PeftModel

            self._make_room(model)
            folder = str(self._weights.parent)
            config = replace(LoraConfig.from_pretrained(folder), inference_mode=True)
            adapted = PeftModel(model, config)
            report = adapted.load_adapter(folder, "default", torch_device="cpu")
            if wrong := [*report.unexpected_keys, *report.missing_keys]:
                lack = "it has no place for" if report.unexpected_keys else "the adapter lacks"
                raise ModelError(
                    f"The adapter {self.source.name} does not fit {self.base.name}: {lack} {some(wrong, 2)}.",
                    _NAME_THE_BASE,
                )
            return _merge(model, spool)

    @cached_property
    def _weights(self) -> Path:
        if (path := self.source.file("adapter_model.safetensors") or self.source.file("adapter_model.bin")) is None:
            raise ModelError(f"{self.source.name} has no adapter_model.safetensors.", "Fetch the adapter again.")
        with self.source.explaining():
            check_weights(path, self.source.name, pickles=True)
        return path

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        path, name = self._weights, self.source.name
        tensors = pickled_tensors(path, name, Spool(False)) if path.suffix == ".bin" else mapped_tensors(path)
        return {key.replace(".base_layer", ""): tensor.shape for key, tensor in tensors.items()}

    def _make_room(self, model: PreTrainedModel) -> None:
        """An adapter may bring biases and embeddings of its own, and more tokens. A view of a file would lose them."""
        path = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        if shape := self._shapes.get(f"base_model.model.{path}.weight"):
            model.resize_token_embeddings(shape[0], mean_resizing=False)
        tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        for parameter in model.parameters():
            if parameter.dim() == 1 or parameter in tables:
                parameter.data = in_memory(parameter.data)


def is_adapted(model: nn.Module) -> bool:
    return any("peft_config" in vars(module) or hasattr(module, "base_layer") for module in model.modules())


def merged_copy(model: Any) -> PreTrainedModel:
    """Of a `PeftModel`, or of a transformers model with adapters in it. Its active adapters are merged."""
    name = f"This {type(model).__name__}"
    if any(getattr(config, "is_prompt_learning", False) for config in getattr(model, "peft_config", {}).values()):
        raise ModelError(f"{name} has learnt a prompt, which cannot be merged into weights.", "Give its base model.")
    with _explaining(name):
        return _merge(shared_copy(model.get_base_model() if hasattr(model, "get_base_model") else model), Spool(False))


@torch.no_grad()
def _merge(model: PreTrainedModel, spool: Spool) -> PreTrainedModel:
    """peft merges in place, so each layer is first given weights of its own."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    def unwrap(parent: nn.Module) -> None:
        for name, module in list(parent.named_children()):
            if not isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                unwrap(module)
                continue
            for part in module.modules():
                for key, old in list(part.named_parameters(recurse=False)):
                    setattr(part, key, nn.Parameter(old.detach().clone(), requires_grad=False))
            setattr(parent, name, layer := _merged_layer(module))
            for parameter in layer.parameters():
                spool.add(parameter)

    unwrap(model)
    for key in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(key, None)
    _settle_tie(model)
    return model.eval()


def _merged_layer(module: Any) -> nn.Module:
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    module.merge()
    return module.get_base_layer()


def _settle_tie(model: PreTrainedModel) -> None:
    """An adapter that changes the head or the embeddings, and not both alike, parts them."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return
    weights: list[Tensor] = [embeddings.weight, head.weight]
    if torch.equal(*weights):
        head.weight = embeddings.weight
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft")  # of ties, Conv1D and training, which are seen to here
            yield
    except (QWorkbenchError, MemoryError):
        raise
    except ModuleNotFoundError as error:
        raise ModelError(f"{name} is an adapter, and merging it needs {error.name}.", "`pip install peft`.") from error
    except Exception as error:  # peft has no class of its own for these
        if is_out_of_memory(error):
            raise
        mismatch = next((line.strip() for line in str(error).splitlines() if "size mismatch" in line), "")
        raise ModelError(
            f"{name} cannot be merged into its base: {(mismatch or first_line(error)).split('. ')[0].rstrip('.')}.",
            f"Check that the base is the model that it was trained on. {_NAME_THE_BASE}",
        ) from error
