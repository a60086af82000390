"""Find out whether stock transformers reads a layout: save a small stand-in, load it there, and compare logits."""

import io
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.errors import first_line
from qworkbench.formats.common.format import Format
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.spec import CheckpointSpec, spec_of
from qworkbench.formats.common.stand_in import VOCABULARY, StandIn
from qworkbench.models.hooks import moved
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.source import has_own_code, in_library, loaders_of
from qworkbench.models.structure.experts import is_expert, loads_experts_apart

TOKENS = 32
FURTHEST = 32768
# The most that a token's logits may differ by, relatively. One misread layer gives some tens of per cent.
AGREEMENT = 0.01
ROUGH_AGREEMENT = 0.06  # with rounded activations, whose scales each reader chooses a little differently


@dataclass(frozen=True)
class Verdict:
    """runs: None if it could not be checked. misread: it would load with no error, as another model.

    loader: the class of transformers that loads it.
    """

    runs: bool | None
    reason: str = ""
    misread: bool = False
    loader: str = "AutoModelForCausalLM"


_verdicts: dict[Hashable, Verdict] = {}


def try_in_transformers(format: Format, spec: CheckpointSpec) -> Verdict:
    if missing := [package for package in format.readers if not is_installed(package)]:
        return _unchecked(f"{' and '.join(missing)} would have to be installed", format, spec)
    try:
        stand_in = StandIn.of(spec)
        if (key := (format.name, stand_in.key)) not in _verdicts:
            _verdicts[key] = _trial(stand_in, format, spec)
        return _verdicts[key]
    except Exception as error:  # a family's own code raises what it likes at sizes that it does not expect
        return _unchecked(f"no small {spec.config.model_type} could be saved ({first_line(error)})", format, spec)


def _unchecked(why: str, format: Format, spec: CheckpointSpec) -> Verdict:
    """One kind of misreading is known without a reader: experts that transformers does not look for are left random."""
    apart = isinstance(format, PackedFormat) and any(is_expert(layer.name) for layer in spec.layers)
    if apart and not loads_experts_apart(spec.architecture, spec.config):
        return Verdict(False, f"transformers does not find the packed experts of {spec.config.model_type}.", True)
    return Verdict(None, f"transformers was not checked: {why}.")


def is_installed(package: str) -> bool:
    try:
        import_module(package.replace("-", "_"))
    except ImportError:
        return False
    return True


def _trial(stand_in: StandIn, format: Format, spec: CheckpointSpec) -> Verdict:
    with _quietly(), TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        packed, rounded = stand_in.build()
        loaded = LoadedModel(packed, spec.tokenizer, "stand-in", stand_in.dtype)
        format.write_weights(loaded, spec_of(loaded), Path(folder))
        inputs = _spread_tokens(loaded)
        expected, most = _logits(rounded, inputs), ROUGH_AGREEMENT if spec.roundings else AGREEMENT
        options = {"trust_remote_code": has_own_code(spec.architecture), **format.in_transformers(spec_of(loaded))}
        verdicts = [_load(loader, folder, options, inputs, expected, most) for loader in loaders_of(spec.config)]
        if not any(verdict.runs for verdict in verdicts) and (other := format.second_try(folder, options)):
            expanded = _load(loaders_of(spec.config)[0], folder, other, inputs, expected, most)
            verdicts += [expanded] if expanded.misread else []
    # One wrong way to load it is one too many, and one right way is enough.
    return min(verdicts, key=lambda verdict: (not verdict.misread, not verdict.runs))


def _spread_tokens(loaded: LoadedModel) -> dict[str, Tensor]:
    """They stand far apart, since a wrong rope barely shows between neighbours."""
    ids = torch.randint(3, min(VOCABULARY, loaded.vocabulary), (1, loaded.window_length(TOKENS)))
    rope = getattr(loaded.model.config.get_text_config(), "rope_parameters", None)
    positions = torch.arange(ids.shape[1])[None] * (FURTHEST // TOKENS if rope else 1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}


def _load(
    loader: str, folder: str, options: Mapping[str, Any], inputs: dict[str, Tensor], expected: Tensor, most: float
) -> Verdict:
    try:
        model, report = getattr(transformers, loader).from_pretrained(folder, output_loading_info=True, **options)
        _logits(model, inputs)  # as a user runs it; some readers expand their weights only now
        found = _logits(nn.Module.float(model), inputs)
    except Exception as error:
        reason = f"{type(error).__name__}: {first_line(error).split('. ')[0]}"
        return Verdict(False, f"transformers stops with an error at this layout ({reason}).")
    # The median, since a token may go to another expert by a hair.
    gap = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
    if report["missing_keys"] or not gap <= most:
        return Verdict(False, "transformers would load this layout as another model, with no error.", True)
    return Verdict(True, loader=loader)


@torch.no_grad()
def _logits(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    return model(**moved(inputs, model.device), use_cache=False).logits.float().cpu()


@contextmanager
def _quietly() -> Iterator[None]:
    """Reports and progress bars about a model that the user has never seen would only alarm."""
    with in_library(), redirect_stderr(io.StringIO()):
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        try:
            yield
        finally:
            transformers.logging.set_verbosity(verbosity)
