"""A checkpoint's config.json, written so that older readers take it for the same model.

transformers 5 has moved some settings, rope's among them. An older reader does not know their new places, and takes
its own defaults without a word. So they stand in their old places too.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from qworkbench.core.errors import ModelError, TextError
from qworkbench.core.files import read_json
from qworkbench.models.loading.source import Source

Settings = dict[str, Any]
_NOT_CARRIED = ("quantization_config", "compression_config", "transformers_weights", "_name_or_path", "torch_dtype")


def keep_older_settings(config: PreTrainedConfig, source: Source | None, folder: Path) -> None:
    """Add to the config.json in `folder`. A setting is added only if today's reader makes the same of it."""
    path = folder / "config.json"
    written, original = json.loads(path.read_bytes()), {}
    with suppress(ModelError, TextError):
        if source and (file := source.file("config.json")):
            original = read_json(file)

    def rewritten() -> Settings:
        path.write_text(json.dumps(written, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        return type(config).from_json_file(path).to_dict()

    meant, spellings = (
        rewritten(),
        {key for part in (written, written.get("text_config") or {}) for key in _older_spellings(part)},
    )
    parts = [(written[key], original.get(key) or {}) for key in config.sub_configs if written.get(key)]
    for settings, theirs in [(written, original), *parts]:
        carried = {key: value for key, value in theirs.items() if key not in _NOT_CARRIED}
        for key, value in (*_older_spellings(settings).items(), *carried.items()):
            if key not in settings:
                settings[key] = value
                # The model, or its source, may have been changed since it was loaded.
                if not _alike(rewritten(), meant, spellings):
                    del settings[key]
    rewritten()


def _older_spellings(settings: Settings) -> Settings:
    older = {"torch_dtype": settings["dtype"]} if settings.get("dtype") else {}
    rope = settings.get("rope_parameters") or {}
    if "full_attention" in rope:  # each kind of block has its own
        if local := (rope.get("sliding_attention") or {}).get("rope_theta"):
            older["rope_local_base_freq"] = local
        rope = rope["full_attention"] or {}
    if "rope_theta" in rope:
        scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
        older |= {key: rope[key] for key in rope.keys() - scaling.keys()}
        older |= {"rope_scaling": scaling} if scaling.keys() - {"rope_type", "type"} else {}
        if settings.get("model_type") == "gpt_neox":
            older |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    return older


def _alike(found: Any, meant: Any, but_for: Collection[str]) -> bool:
    if isinstance(meant, dict) and isinstance(found, dict):
        keys = meant.keys() | (found.keys() - {*but_for})
        return all(_alike(found.get(key), meant.get(key), but_for) for key in keys)
    return bool(found == meant)
