"""A hub id or a folder that holds a model, read through transformers, with its failures explained."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from huggingface_hub import constants, hf_hub_url, list_repo_files, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file
from transformers.utils.logging import set_tqdm_hook

from qworkbench.core.display import size
from qworkbench.core.errors import ModelError, QWorkbenchError, first_line, some
from qworkbench.core.files import expanded, is_bare_name, is_disk_full
from qworkbench.core.watching import fetched, quiet_bar
from qworkbench.models.loading.file_checks import (
    ADAPTER_CONFIG,
    WEIGHT_FILES,
    check_settings,
    check_weights,
    no_weights,
    read_index,
)
from qworkbench.models.loading.hub import UNREACHABLE, causes, is_unreachable, obstacle, refusal, remedy_for

Place = TypeVar("Place")
# While it builds a model, transformers changes process-wide settings, and then puts back what it found.
_LIBRARY = threading.RLock()
# These are asked for by name, if the hub gives no list of a repository's files.
_USUAL_FILES = (
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md", "README.md"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "chat_template.json"),
)


@dataclass(frozen=True)
class Source:
    """`location` is a folder's absolute path, or a hub id, which may end in "@" and a branch, tag or commit."""

    location: str
    trust_remote_code: bool = False
    text_only: bool = False  # whether to leave out a vision tower, where AutoModelForCausalLM does
    base: str | None = None  # if it is an adapter: where its base is, whatever its own config says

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
        if not isinstance(where, str) or where.startswith((".", "/", "~")) or where.split("@")[0].count("/") > 1:
            raise ModelError(f"There is no folder {where}.", "Check the path.")
        return cls(where.strip(), trust_remote_code)

    @property
    def folder(self) -> Path | None:
        return Path(self.location) if Path(self.location).is_absolute() else None

    @property
    def name(self) -> str:
        return self.folder.name if self.folder else self.repository

    @property
    def repository(self) -> str:
        return self.location if self.folder else self.location.partition("@")[0]

    @property
    def revision(self) -> str | None:
        return None if self.folder else self.location.partition("@")[2] or None

    def pinned(self) -> "Source":
        """At the commit that was read, so that it means the same files when its branch has moved on."""
        snapshot = self._snapshot()
        return replace(self, location=f"{self.repository}@{snapshot.name}") if snapshot else self

    def _snapshot(self) -> Path | None:
        """Its folder in the hub's cache, which is named after the commit."""
        for name in () if self.folder else ("config.json", ADAPTER_CONFIG):
            if isinstance(cached := try_to_load_from_cache(self.repository, name, revision=self.revision), str):
                return Path(cached).parent
        return None

    @cached_property
    def _obstacle(self) -> str | None:
        if self.folder:
            return None
        with self.explaining():
            return obstacle(hf_hub_url(self.repository, "config.json", revision=self.revision))

    @property
    def _fetching(self) -> dict[str, Any]:
        return {"revision": self.revision, "local_files_only": bool(self._obstacle)}

    @property
    def _options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, **self._fetching}

    def listing(self) -> tuple[list[str], bool]:
        """The names of its files, those in its folders too; and whether they are sure to be all."""
        if self.folder:
            return _files_in(self.folder), self.folder.is_dir()
        if not self._obstacle:
            with suppress(Exception):  # a mirror may serve files and nothing else
                names = list_repo_files(self.repository, revision=self.revision)
                return [name for name in names if all(map(is_bare_name, name.split("/")))], True
            with suppress(ModelError):
                for name in _USUAL_FILES:
                    self.file(name)
        return _files_in(snapshot) if (snapshot := self._snapshot()) else [], not self._obstacle

    def holds(self, path: Path) -> bool:
        """Whether a file is its own, and no link to elsewhere. The hub's cache links each to a folder of blobs."""
        if self.folder is None:
            return True
        return path.resolve().is_relative_to(self.folder if self.is_own_folder else self.folder.parents[1])

    @property
    def is_own_folder(self) -> bool:
        """Whether it is the user's, and neither a repository nor the cache's copy of one."""
        return self.folder is not None and self.folder.parent.name != "snapshots"

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be. None if it has no such file, or none is at hand offline."""
        with self.explaining():
            try:
                return self._fetch(name)
            except OSError as error:
                if is_unreachable(error) and not refusal(error):
                    return None
                raise

    def weight_files(self) -> list[Path]:
        """Downloaded if need be. Each is there, and a safetensors file is whole and has a sound header."""
        named = getattr(self.config, "transformers_weights", None)
        with self.explaining():
            for name in [named] if named else WEIGHT_FILES:
                if found := self.file(name):
                    break
            else:
                self._fetch(name)  # this raises if the hub was only out of reach
                raise no_weights(self.name)
            paths = self._shards(found) if name.endswith(".json") else [found]
            for path in paths:
                check_weights(path, self.name, pickles=True)
        return paths

    def _shards(self, index: Path) -> list[Path]:
        names, total = read_index(index, self.name)
        if not self.folder:
            held = [try_to_load_from_cache(self.repository, name, revision=self.revision) for name in names]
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
            path = fetched(name, partial(cached_file, self.repository, name, **self._fetching))
        except OSError as error:
            if self.folder or "does not appear to have" in str(error):
                return None
            raise
        return Path(path) if path else None

    @cached_property
    def config(self) -> PreTrainedConfig:
        with self.explaining():
            if (path := self._fetch("config.json")) is None:
                if self._fetch(ADAPTER_CONFIG):
                    raise ModelError(f"{self.name} is an adapter, and no whole model.", "Open it with qw.Study.")
                raise ModelError(f"{self.location} has no config.json.", "Give the folder that holds the model.")
            check_settings(path, self.name)
            return AutoConfig.from_pretrained(self.repository, **self._options)

    def skeleton(self) -> PreTrainedModel:
        """The model's modules and shapes, with no weights."""
        config = self.config
        if config.is_encoder_decoder:
            raise ModelError(f"{self.name} is an encoder-decoder model.", "Give a causal language model.")
        if not (_is_causal(config) or has_vision(config)):
            raise ModelError(
                f"{self.name} is of the family {config.model_type}, which is no causal language model.",
                "Choose a decoder, such as Llama, Qwen2 or GPT-2.",
            )
        loader = getattr(transformers, loaders_of(config)[-1 if self.text_only else 0])
        with self.explaining(), _LIBRARY, torch.device("meta"):
            return loader.from_config(config, trust_remote_code=self.trust_remote_code)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        remedy = "Copy the original's tokenizer files there."
        if settings := self.file("tokenizer_config.json"):
            check_settings(settings, self.name)
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.repository, **self._options)
        except Exception as error:
            if "trust_remote_code" in str(error) or is_unreachable(error) or any(map(is_disk_full, causes(error))):
                raise self._explained(error) from error
            raise ModelError(f"{self.name} has no readable tokenizer: {first_line(error)}.", remedy) from error
        # Given no files, transformers makes a tokenizer that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise ModelError(f"{self.name} has no tokenizer.", remedy)
        return tokenizer

    @cached_property
    def processor(self) -> Any:
        """What turns a chat with images into a vision-language model's inputs."""
        remedy = "Give the study one, as in Study(model, tokenizer=processor)."
        found = [path for name in ("preprocessor_config.json", "processor_config.json") if (path := self.file(name))]
        if not found:
            raise ModelError(f"{self.name} has no processor for images.", remedy)
        for path in found:
            check_settings(path, self.name)
        try:
            return transformers.AutoProcessor.from_pretrained(self.repository, **self._options)
        except Exception as error:
            remedy = "Install what it asks for." if isinstance(error, ImportError) else remedy
            reason = " ".join(str(error).split()).split(". ")[0]
            raise ModelError(f"The processor of {self.name} cannot be loaded: {reason}.", remedy) from error

    def generation_config(self) -> GenerationConfig | None:
        if (path := self.file("generation_config.json")) is None:
            return None
        check_settings(path, self.name)
        with self.explaining():
            return GenerationConfig.from_pretrained(self.repository, **self._fetching)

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
        if isinstance(cause, RevisionNotFoundError):
            return ModelError(
                f"{name} has no revision {self.revision!r}.", "Give a branch, a tag or a commit of that repository."
            )
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return ModelError(
                f"{name!r} is neither a folder here nor a model on the hub.",
                "Check the spelling. For a private model, run `hf auth login`.",
            )
        if problem := refusal(error) or (is_unreachable(error) and (self._obstacle or UNREACHABLE)):
            return ModelError(
                f"{problem}, and {name!r} is neither a folder here nor wholly in the cache.",
                f"{remedy_for(problem)}, or give a folder.",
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
            return str(PreTrainedConfig.get_config_dict(self.repository, **self._options)[0]["transformers_version"])
        except (OSError, KeyError, TypeError, ValueError):
            return "of an unknown version"


def source_of(model: PreTrainedModel) -> Source | None:
    """The folder, or the cached repository, that a model was loaded from."""
    with suppress(ModelError, HFValidationError):
        source = Source.at(model.name_or_path)
        return source.pinned() if source.folder or source._snapshot() else None
    return None


def at_revision(where: Place, revision: str | None) -> Place | str:
    """A hub id with its revision, as `Source.at` takes it."""
    if revision is None:
        return where
    if not isinstance(where, str) or "@" in where or expanded(where).exists() or not isinstance(revision, str):
        raise ModelError(
            f"revision={revision!r} does not go with this model.", "Give it as a string, beside a plain hub id."
        )
    owner, _, rest = where.strip().partition("/")
    repository, slash, file = rest.partition("/")
    return f"{owner}/{repository}".rstrip("/") + f"@{revision}{slash}{file}"


def _files_in(folder: Path) -> list[str]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [path.relative_to(folder).as_posix() for name in names if (path := Path(parent, name)).is_file()]
    return sorted(found)


def loaders_of(config: PreTrainedConfig) -> list[str]:
    """The classes of transformers that load such a model. The first takes all of it; the last may leave out a tower."""
    if not has_vision(config):
        return ["AutoModelForCausalLM"]
    return ["AutoModelForImageTextToText", *(["AutoModelForCausalLM"] if _is_causal(config) else [])]


def has_vision(config: PreTrainedConfig) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _is_causal(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or bool(getattr(config, "auto_map", None))


def has_own_code(architecture: type) -> bool:
    """Whether the class came with its model, and not with transformers."""
    return architecture.__module__.startswith("transformers_modules.")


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
    return model


@contextmanager
def in_library() -> Iterator[None]:
    """Load or save, one thread at a time, and without transformers' bars: a worker's land under any cell."""
    with _LIBRARY:
        previous = set_tqdm_hook(quiet_bar)
        try:
            yield
        finally:
            set_tqdm_hook(previous)
