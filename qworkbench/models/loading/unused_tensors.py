"""The tensors of a checkpoint that its model does not run: they are kept for a save, or show that it would be cut."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from qworkbench.core.errors import ModelError, some
from qworkbench.models.structure.catcher import block_paths

# Older checkpoints hold rope's frequencies and the causal mask, which every reader now computes.
_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|causal_mask|position_ids|(attn|attention)\.bias)$")


def unused_tensors(skeleton: PreTrainedModel, tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """Those of a part that transformers never builds, such as the blocks that predict further tokens.

    Weights of the model proper that its config has no place for are an error: without them it is another model.
    """
    unplaced = {key: own for key, own in _unplaced(skeleton, tensors).items() if not _COMPUTED.search(key)}
    if cut := sorted(key for key, own in unplaced.items() if _is_needed(own, skeleton)):
        raise ModelError(
            f"{name} holds weights that its config has no place for: {some(cut)}. Without them it is another model.",
            "Use the config.json that these weights were saved with.",
        )
    return {key: tensors[key] for key in unplaced}


def _unplaced(skeleton: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """Each key that fills nothing, with the name that transformers would give it."""
    steps, places = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings, converters = ([s for s in steps if isinstance(s, kind)] for kind in (WeightRenaming, WeightConverter))
    names = {
        key: rename_source_key(key, renamings, converters, skeleton.base_model_prefix, places)[0]
        for key in sorted(keys)
        if key not in places
    }
    return {key: own for key, own in names.items() if own not in places}


def _is_needed(key: str, skeleton: PreTrainedModel) -> bool:
    spare = skeleton._keys_to_ignore_on_load_unexpected or ()
    if not key.endswith((".weight", ".bias")) or any(re.search(pattern, key) for pattern in spare):
        return False
    paths, modules = block_paths(skeleton), dict(skeleton.named_modules())
    predicting = getattr(skeleton.config.get_text_config(), "num_nextn_predict_layers", None) or 0
    for name in (key, f"{skeleton.base_model_prefix}.{key}"):
        if block := re.match(rf"{re.escape(paths[0].removesuffix('0'))}(\d+)\.", name):
            return not len(paths) <= int(block[1]) < len(paths) + predicting
        if name.rpartition(".")[0] in modules:
            return True
    return False
