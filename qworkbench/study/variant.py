"""A variant: a quantized model, and the record of where it came from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from uuid import uuid4

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.display import Shown, Table, size
from qworkbench.core.errors import CheckpointError, QWorkbenchError, SettingError, warn
from qworkbench.core.files import expanded
from qworkbench.core.progress import OnProgress, reporting, silent
from qworkbench.data.conversations import Reply
from qworkbench.formats.common.load import read_checkpoint
from qworkbench.formats.common.provenance import Provenance
from qworkbench.formats.common.save import write_checkpoint
from qworkbench.formats.common.saved import Saved
from qworkbench.formats.gguf.header import GGUF_FILE
from qworkbench.formats.gguf.parts import whole_name
from qworkbench.hardware.devices import release_memory
from qworkbench.hardware.memory_maps import explaining_scratch, scratch_folder
from qworkbench.inference.chat import converse
from qworkbench.inference.generation import Sampling
from qworkbench.inference.harness import harness_model
from qworkbench.inference.prompts import Prompt, as_chat, template_kwargs_of
from qworkbench.layers.embeddings import half_bytes
from qworkbench.layers.packed_linear import bits_per_weight, packed_layers
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.source import at_revision
from qworkbench.recipe import Recipe
from qworkbench.study.publishing import Push, Repository, push_to


class Variant(Shown):
    """Made by `Study.quantize` or `qw.load`. It works with or without a study.

    Its `id` is the same after a rename, and in a saved study.
    """

    def __init__(self, name: str, loaded: LoadedModel, provenance: Provenance) -> None:
        self._name = name
        self.id = new_id()
        self.loaded = loaded
        self.provenance = provenance
        if packed_layers(loaded.model) or (self.recipe and self.recipe.simulations):
            loaded.model.save_pretrained = _refuse_save_pretrained

    @property
    def name(self) -> str:
        """Change it with `Study.rename`."""
        return self._name

    @property
    def model(self) -> PreTrainedModel:
        """An ordinary transformers model, whose quantized layers are packed."""
        return self.loaded.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer that goes with `model`."""
        return self.loaded.tokenizer

    @property
    def recipe(self) -> Recipe | None:
        """With every setting spelt out. None for a checkpoint that qworkbench did not make."""
        return self.provenance.recipe

    @property
    def notices(self) -> tuple[str, ...]:
        """What should be known about how it was made, such as any fallback."""
        return self.provenance.notices

    @property
    def kind(self) -> str:
        """One of four.

        "packed": real low-bit weights. "simulated": rounded weights held in float, or rounded activations.
        "transformed": scaled or rotated, with nothing rounded. "float": a model that was never changed.
        """
        return self.provenance.kind(packed=bool(packed_layers(self.model)))

    @property
    def bits_per_weight(self) -> float:
        """Over the quantized layers, scales and zero points included. Float layers count in full."""
        return bits_per_weight(self.model) or float(torch.finfo(self.loaded.stored_dtype).bits)

    @property
    def share(self) -> float:
        """The fraction of the model's parameters that is packed."""
        packed = sum(layer.out_features * layer.in_features for layer in packed_layers(self.model).values())
        return packed / (packed + sum(p.numel() for p in self.model.parameters()) + half_bytes(self.model) // 2)

    @property
    def bytes(self) -> int:
        """The whole model's tensors as a checkpoint holds them, embeddings included."""
        packed = sum(layer.stored_bits for layer in packed_layers(self.model).values()) // 8
        return self.loaded.stored_bytes + half_bytes(self.model) + packed

    @property
    def file_bytes(self) -> int:
        """What its weight files take, where that is known: it was loaded, or made to fit a size. Otherwise `bytes`."""
        return self.provenance.file_bytes or self.bytes

    def chat(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Any] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        seed: int = Sampling.seed,
        progress: OnProgress | None = None,
    ) -> Reply:
        """This model's reply alone. `Study.chat` puts it beside the original's."""
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        chat = as_chat(prompt, template_kwargs_of(tools, enable_thinking, chat_template_kwargs))
        with reporting(progress) as report:
            replies = converse({self.name: self.loaded}, chat, None, sampling, {}, report)
        warn(replies.notices)
        return replies[self.name]

    def lm_eval(self, *, batch_size: int = 1) -> Any:
        """This model for `lm_eval.simple_evaluate(model=...)`. It needs the `tasks` extra, and shares the weights."""
        return harness_model(self.loaded, batch_size)

    def save(
        self,
        folder: str | PathLike[str],
        *,
        format: str | None = None,
        runtime: str | None = None,
        overwrite: bool = False,
        file_name: str = "model",
        progress: OnProgress | None = None,
    ) -> Saved:
        """Write a checkpoint that stands alone. The folder appears only once it has been reloaded and checked.

        format: "compressed-tensors", "gptq", "awq", "gguf", "qworkbench" or "dense". By default, GGUF for its own
        grids, and otherwise the first of compressed-tensors, the GPTQ layout and our own that holds the variant.
        runtime: "transformers", "vllm" or "llama.cpp". It picks the format, and refuses what would not run there.
        file_name: what to call a GGUF file. Other formats' readers look for fixed names.
        """
        if not (isinstance(file_name, str) and re.fullmatch(r"\w[\w.+-]{0,199}", file_name)):
            raise SettingError(f"file_name cannot be {file_name!r}.", "Use letters, digits, dots and dashes.")
        stem = file_name.removesuffix(".gguf")
        with reporting(silent if progress is None else progress) as report:
            saved = write_checkpoint(
                self.loaded, self.provenance, expanded(folder), format, overwrite, runtime, stem, report
            )
        warn(saved.notices)
        return saved

    def push(
        self,
        repo: str,
        *,
        format: str | None = None,
        runtime: str | None = None,
        public: bool = False,
        overwrite: bool = False,
        dry_run: bool = False,
    ) -> Push:
        """Save it to a temporary folder as `save` would, and upload that to the hub as `qw.push` does."""
        repository = Repository(repo, public, overwrite)
        name = repo.partition("/")[2]
        with explaining_scratch():
            scratch_folder().mkdir(parents=True, exist_ok=True)
            scratch = TemporaryDirectory(dir=scratch_folder())
        with scratch as folder:
            saved = self.save(Path(folder) / name, format=format, runtime=runtime, file_name=name)
            return push_to(repository, saved.path, dry_run)

    def time_loading(self) -> list[str]:
        """A variant that was made here is saved to a temporary folder, once, to time its load. Returns any notice."""
        loaded, model = self.loaded, self.model
        if loaded.load_seconds is None:
            try:
                with TemporaryDirectory() as folder:
                    path = write_checkpoint(loaded, self.provenance, Path(folder) / "timed", None, False).path
                    release_memory()  # the copy that the save checked
                    seconds = read_checkpoint(path, model.device, model.dtype, loaded.trusted)[0].load_seconds
            except QWorkbenchError as error:
                return [f"{self.name} has no load time. {error.cause}"]
            release_memory()
            self.loaded = replace(loaded, load_seconds=seconds)
        return []

    def table(self) -> Table:
        rows = [
            ("variant", f"{self.name} ({self.kind})"),
            ("size", f"{size(self.file_bytes)}, {self.bits_per_weight:.2f} bits per weight"),
        ]
        if self.share:
            rows.append(("parameters", f"{self.share:.0%} quantized"))
        if self.recipe:
            rows.append(("recipe", self.recipe.brief()))
        return Table((), rows, self.notices)


def new_id() -> str:
    return uuid4().hex[:12]


def load(
    checkpoint: str | PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Variant:
    """Open a checkpoint as a variant, from a folder, a GGUF file or the hub. Packed layers stay packed.

    revision: a branch, tag or commit of a hub id.
    """
    loaded, provenance = read_checkpoint(at_revision(checkpoint, revision), device, dtype, trust_remote_code)
    if provenance.recipe and provenance.recipe.transforms:
        loaded = replace(loaded, bases=None)
    is_pinned = "@" in str(checkpoint) and not expanded(checkpoint).exists()
    path = Path(re.sub("@[^/]*", "", str(checkpoint)) if is_pinned else checkpoint).resolve()
    path = path.with_name(whole_name(path.name)) if path.name else path
    if path.name == GGUF_FILE:  # which says nothing of the model
        path = path.parent
    given = str(expanded(checkpoint).resolve() if expanded(checkpoint).exists() else at_revision(checkpoint, revision))
    return Variant(path.name.removesuffix(".gguf"), loaded, replace(provenance, loaded_from=given))


def _refuse_save_pretrained(*args: object, **kwargs: object) -> NoReturn:
    raise CheckpointError(
        "save_pretrained does not know packed layers, and its checkpoint would reload with random weights.",
        "Use variant.save(folder).",
    )
