"""Open and save models as transformers' users expect to: with its arguments, and with or without a tokenizer."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from qworkbench.compat.arguments import device_of, dtype_of, ignore, refuse_the_rest
from qworkbench.core.errors import ModelError, warn
from qworkbench.core.files import expanded
from qworkbench.formats.common.folder import check_place, claimed, staged
from qworkbench.formats.common.load import read_packed
from qworkbench.formats.common.provenance import PROVENANCE_FILE, Provenance
from qworkbench.models.loading.original import open_source
from qworkbench.models.loading.placement import LoadOptions
from qworkbench.models.loading.source import Source, complete_model, loaders_of
from qworkbench.study import Study
from qworkbench.study.variant import Variant

Where = str | PathLike[str]
HUB_ARGUMENTS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
MODEL_FILES = [
    "*.json",
    "*.safetensors",
    "*.model",
    "*.txt",
    "*.jinja",
    "*.tiktoken",
    "*.py",
    "*.md",
    "LICENSE*",
    "NOTICE*",
]
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
# A study needs a tokenizer, but these callers bring their own token ids. This one never outlasts a save.
STAND_IN = {letter: token for token, letter in enumerate("aeist")}


class Pretrained(Source):
    """A model whose folder may have no tokenizer, since AutoGPTQ and ipex-llm save none."""

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return super().tokenizer() if any(map(self.file, TOKENIZER_FILES)) else _stand_in()


def source_of(where: Where, given: dict[str, Any]) -> Source:
    """Takes `trust_remote_code`, and the arguments that say how to fetch a model, out of `given`."""
    source = Pretrained.at(where, given.pop("trust_remote_code", None) or False)
    given["token"] = given.pop("use_auth_token", None) or given.get("token")
    hub = {name: value for name in HUB_ARGUMENTS if (value := given.pop(name, None))}
    inner = given.pop("subfolder", None)
    if not source.folder and (hub or inner):
        with source.explaining():
            folder = snapshot_download(
                source.repository, allow_patterns=MODEL_FILES, **{"revision": source.revision, **hub}
            )
        source = Pretrained.at(folder, source.trust_remote_code)
    return Pretrained.at(Path(source.location, inner), source.trust_remote_code) if inner else source


def float_study(source: Source, given: dict[str, Any], device: str | None = None) -> Study:
    """Whatever is left of `given` goes to transformers."""
    options = {"device": device_of(given, device), "dtype": dtype_of(given), "tokenizer": source.tokenizer()}
    ignore(given, {"low_cpu_mem_usage": True, "use_safetensors": True, "max_memory": None})
    if not given or getattr(source.config, "quantization_config", None):  # the study refuses that
        return Study(source.location, trust_remote_code=source.trust_remote_code, **options)
    source.weight_files()
    loader = getattr(transformers, loaders_of(source.config)[0])
    with source.explaining():
        try:
            model = complete_model(
                loader,
                source.name,
                source.repository,
                revision=source.revision,
                trust_remote_code=source.trust_remote_code,
                **given,
            )
        except TypeError as error:
            refuse_the_rest({name: None for name in given if repr(name) in str(error)}, "transformers")
            raise
    return Study(model, **options)


def study_of(model: PreTrainedModel) -> Study:
    """The model stays where it is, as it is. Its tokenizer is looked for where it came from."""
    try:
        tokenizer = Pretrained.at(getattr(model, "name_or_path", "")).tokenizer()
    except ModelError:
        tokenizer = _stand_in()  # a save will say so
    return Study(model, tokenizer=tokenizer, device=getattr(model, "device", None), dtype=getattr(model, "dtype", None))


def saved_variant(
    source: Source, quantization: Mapping[str, Any], given: dict[str, Any], device: str | None = None
) -> Variant:
    """`qw.load`, with the caller's word for how the checkpoint is quantized."""
    where, dtype = device_of(given, device), dtype_of(given)
    usual = {"low_cpu_mem_usage": True, "use_safetensors": True, "use_cache": True}
    ignore(given, {**usual, "max_memory": None, "attn_implementation": None})
    refuse_the_rest(given, "Loading a saved model")
    if quantization:
        loaded = read_packed(source, dict(quantization), LoadOptions(where, dtype))
    else:
        loaded, _ = open_source(source, None, LoadOptions(where, dtype))
    return Variant(source.name, loaded, Provenance.read(source))


def save(variant: Variant, where: Where, format: str | None = None) -> None:
    """To these callers, saving means replacing, and they may have saved their tokenizer there first."""
    with claimed(check_place(expanded(where), variant.loaded.folder)):
        _save(variant, where, format)


def _save(variant: Variant, where: Where, format: str | None) -> None:
    folder = expanded(where)
    there = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    if _is_stand_in(variant.tokenizer) and there:
        loaded = replace(variant.loaded, tokenizer=Pretrained.at(folder).tokenizer())
        variant = Variant(variant.name, loaded, variant.provenance)
    if there and there <= {*TOKENIZER_FILES}:
        _save_beside(variant, folder, format)
    else:
        variant.save(folder, format=format, overwrite=True)
    if PROVENANCE_FILE in there:
        warn([f"The checkpoint that was in {where} has been replaced."])
    if _is_stand_in(variant.tokenizer):
        for name in TOKENIZER_FILES:
            (folder / name).unlink(missing_ok=True)
        warn([f"No tokenizer was found with this model. For {where} to stand alone, save yours there too."])


def _save_beside(variant: Variant, folder: Path, format: str | None) -> None:
    """Their tokenizer takes the place of ours."""
    with staged(real := folder.resolve(), overwrite=False) as stage:
        inner = variant.save(stage / "whole" / real.name, format=format).path  # the card has the folder's name
        for entry in inner.iterdir():
            theirs = real / entry.name
            if not theirs.exists() or theirs.read_bytes() == entry.read_bytes():
                entry.rename(stage / entry.name)
        shutil.rmtree(inner.parent)


def _stand_in() -> PreTrainedTokenizerBase:
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(STAND_IN, [])))


def _is_stand_in(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.get_vocab() == STAND_IN
