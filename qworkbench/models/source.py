"""A hub id or a folder that holds a model, read through transformers, with its failures explained."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file
from transformers.utils.logging import set_tqdm_hook

from qworkbench.errors import ModelError, QWorkbenchError, first_line, some, warn
from qworkbench.files import expanded, is_disk_full
from qworkbench.models.hub import causes, is_offline, is_unreachable
from qworkbench.models.model_files import INDEX, WEIGHTS, check_settings, check_weights, no_weights, read_index
from qworkbench.results.base import size

# While it builds a model, transformers changes process-wide settings, and then puts back what it found.
_LIBRARY = threading.RLock()


@dataclass(frozen=True)
class Source:
    location: str
    trust_remote_code: bool = False

    @classmethod
    def at(cls, where: str | PathLike[str], trust_remote_code: bool = False) -> "Source":
        if not isinstance(where, str | PathLike) or not fspath(where).strip():
            raise ModelError(f"{where!r} is not a model.", "Give a hub id, a folder or a transformers model.")
        if not isinstance(trust_remote_code, bool):
            raise ModelError(f"trust_remote_code cannot be {trust_remote_code!r}.", "Give True or False.")
        path = expanded(where)
        if path.is_dir():
            return cls(str(path.resolve()), trust_remote_code)
        if path.exists():
            raise ModelError(f"{where} is a file.", "Give the folder that holds config.json and the weights.")
        if not isinstance(where, str) or where.startswith((".", "/", "~")) or where.count("/") > 1:
            raise ModelError(f"There is no folder {where}.", "Check the path.")
        return cls(where.strip(), trust_remote_code)

    @property
    def folder(self) -> Path | None:
        return Path(self.location) if Path(self.location).is_absolute() else None

    @property
    def name(self) -> str:
        return self.folder.name if self.folder else self.location

    @cached_property
    def _offline(self) -> bool:
        return self.folder is None and is_offline()

    @property
    def _options(self) -> dict[str, bool]:
        return {"trust_remote_code": self.trust_remote_code, "local_files_only": self._offline}

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be. None if it has no such file, or none is at hand offline."""
        with self.explaining():
            try:
                return self._fetch(name)
            except OSError as error:
                if is_unreachable(error):
                    return None
                raise

    def weight_files(self) -> list[Path]:
        """The model's safetensors files, downloaded if need be. Each is there, whole, and has a sound header."""
        named = getattr(self.config, "transformers_weights", None)
        with self.explaining():
            for name in [named] if named else [WEIGHTS, INDEX]:
                if found := self.file(name):
                    break
            else:
                self._fetch(name)  # this raises if the hub was only out of reach
                raise no_weights(self.name, self.folder)
            paths = self._shards(found) if name.endswith(".json") else [found]
            for path in paths:
                check_weights(path, self.name)
        return paths

    def _shards(self, index: Path) -> list[Path]:
        names, total = read_index(index, self.name)
        if not self.folder:
            held = [try_to_load_from_cache(self.location, name) for name in names]
            needed = total - sum(Path(path).stat().st_size for path in held if isinstance(path, str))
            if not all(held) and needed > (free := shutil.disk_usage(index).free):
                raise _disk_full(f"{self.name} needs {size(needed)} more, and {size(free)} is free")
        paths = []
        for name in names:
            if (path := self._fetch(name)) is None:
                raise ModelError(f"{self.name} has no file {name}, which its index lists.", "Fetch the model again.")
            paths.append(path)
        return paths

    def _fetch(self, name: str) -> Path | None:
        try:
            path = cached_file(self.location, name, local_files_only=self._offline)
        except OSError as error:
            if self.folder or "does not appear to have" in str(error):
                return None
            raise
        return Path(path) if path else None

    @cached_property
    def config(self) -> PreTrainedConfig:
        with self.explaining():
            if (path := self._fetch("config.json")) is None:
                raise ModelError(f"{self.location} has no config.json.", "Give the folder that holds the model.")
            check_settings(path, self.name)
            return AutoConfig.from_pretrained(self.location, **self._options)

    def skeleton(self) -> PreTrainedModel:
        """The model's modules and shapes, with no weights."""
        config = self.config
        if config.is_encoder_decoder:
            raise ModelError(f"{self.name} is an encoder-decoder model.", "Give a causal language model.")
        with self.explaining(), _LIBRARY, torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=self.trust_remote_code)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        remedy = "Copy the original's tokenizer files there."
        if settings := self.file("tokenizer_config.json"):
            check_settings(settings, self.name)
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.location, **self._options)
        except Exception as error:
            if "trust_remote_code" in str(error) or is_unreachable(error) or any(map(is_disk_full, causes(error))):
                raise self._explained(error) from error
            raise ModelError(f"{self.name} has no readable tokenizer: {first_line(error)}.", remedy) from error
        # Given no files, transformers makes a tokenizer that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise ModelError(f"{self.name} has no tokenizer.", remedy)
        return tokenizer

    def generation_config(self) -> GenerationConfig | None:
        if (path := self.file("generation_config.json")) is None:
            return None
        check_settings(path, self.name)
        with self.explaining():
            return GenerationConfig.from_pretrained(self.location, local_files_only=self._offline)

    def float_model(self) -> PreTrainedModel:
        self.generation_config()  # transformers would pass over a damaged one, and lose the stop tokens
        self.weight_files()
        with self.explaining():
            return complete_model(AutoModelForCausalLM, self.name, self.location, **self._options)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Within this, what transformers and the hub raise becomes an error of ours."""
        try:
            yield
        except QWorkbenchError:
            raise
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> ModelError:
        name, cause = self.name, error.__cause__ or error
        if "trust_remote_code" in str(error):
            return ModelError(
                f"{name} comes with Python code of its own, which has not been run.",
                "If you trust its authors, pass trust_remote_code=True (--trust-remote-code).",
            )
        if any(map(is_disk_full, causes(error))):
            return _disk_full(f"{name} could not be downloaded")
        if isinstance(cause, GatedRepoError):
            return ModelError(f"{name} is gated.", "Accept its terms on the hub, then run `hf auth login`.")
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return ModelError(
                f"{name!r} is neither a folder here nor a model on the hub.",
                "Check the spelling. For a private model, run `hf auth login`.",
            )
        if is_unreachable(error):
            return ModelError(
                f"The hub cannot be reached, and {name!r} is neither a folder here nor wholly in the cache.",
                "Unset HF_HUB_OFFLINE, or give a folder."
                if constants.HF_HUB_OFFLINE
                else "Connect to the network, or give a folder.",
            )
        if "Consistency check failed" in str(error):
            return ModelError(f"The download of {name} was cut short.", "Try again.")
        if isinstance(cause, SafetensorError):
            return ModelError(f"A weights file of {name} is damaged: {first_line(error)}.", "Fetch it again.")
        if isinstance(error, OSError):
            if self.folder:
                return ModelError(f"{name} cannot be read: {first_line(error)}.", "Fetch the model again.")
            return ModelError(
                f"{name!r} is no folder here, and the hub did not supply it: {first_line(error)}.",
                "Check the spelling and the connection, or give a folder.",
            )
        return ModelError(
            f"transformers cannot build {name} as a causal language model: {first_line(error).split('. ')[0]}. "
            f"Its config is from transformers {self._written_by()}, and {transformers.__version__} is installed.",
            "If the model is the newer, run `pip install --upgrade transformers`.",
        )

    def _written_by(self) -> str:
        try:
            return str(PreTrainedConfig.get_config_dict(self.location, **self._options)[0]["transformers_version"])
        except (OSError, KeyError, TypeError, ValueError):
            return "of an unknown version"


def _disk_full(what: str) -> ModelError:
    return ModelError(
        f"The disk that holds {constants.HF_HUB_CACHE} is full: {what}.", "Make room, or set HF_HOME to another disk."
    )


def complete_model(model_class: Any, name: str, location: str | None, **options: Any) -> PreTrainedModel:
    """`from_pretrained`, except that it stops at a missing weight where transformers would invent one."""
    with in_library():
        options = {"dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True, **options}
        if location is not None:
            options["use_safetensors"] = True  # or else transformers would unpickle a .bin file
        model, report = model_class.from_pretrained(location, **options)
    remedy = "Fetch the model again: a file is missing, or belongs to another model."
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} has no weights for {some(missing)}.", remedy)
    if mismatched := sorted(entry[0] for entry in report["mismatched_keys"]):
        raise ModelError(f"In {name}, the shape of {some(mismatched)} is not the one in its config.", remedy)
    if unused := sorted(report["unexpected_keys"]):
        warn([f"{name} holds weights that its config has no place for, and they are left out: {some(unused)}."])
    return model


@contextmanager
def in_library() -> Iterator[None]:
    """Load or save, one thread at a time, and without transformers' bars: a worker's land under any cell."""
    with _LIBRARY:
        previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
        try:
            yield
        finally:
            set_tqdm_hook(previous)
