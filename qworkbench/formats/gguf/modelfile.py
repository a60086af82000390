"""Ollama's Modelfile. Ollama takes neither the chat template nor the sampling settings from a GGUF file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from qworkbench.formats.gguf.generation import ALL_STOPS_KEY, SAMPLING
from qworkbench.formats.gguf.go_template import UNWRITTEN, go_template
from qworkbench.formats.gguf.vocabulary import TEMPLATE_KEY
from qworkbench.models.loaded import LoadedModel

MODELFILE = "Modelfile"
# Ollama's names for GGUF's sampling keys.
PARAMETERS = {"temp": "temperature", "penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}
PARAMETERS |= {name: name for name in ("top_k", "top_p", "min_p")}


def write_modelfile(loaded: LoadedModel, keys: Mapping[str, Any], path: Path) -> list[str]:
    """`keys` are those of the GGUF file at `path`. Returns notices of what the Modelfile does not carry."""
    template, notices = _template(loaded.tokenizer, keys)
    generation = loaded.model.generation_config
    parameters = {"repeat_penalty": 1.0}  # Ollama's default is a penalty of 1.1
    parameters |= {name: keys[SAMPLING + key] for key, name in PARAMETERS.items() if SAMPLING + key in keys}
    parameters |= {"typical_p": generation.typical_p, "num_predict": generation.max_new_tokens}
    # The file's own keys stop it too. An ordinary token is left to them, as its text may be part of others.
    added, strings = loaded.tokenizer.added_tokens_decoder, generation.stop_strings or []
    stops = [added[stop].content for stop in keys.get(ALL_STOPS_KEY, ()) if stop in added]
    stops += [strings] if isinstance(strings, str) else strings
    lines = [
        "# For Ollama. In this folder: ollama create NAME, and then: ollama run NAME",
        f"FROM ./{path.name}",
        f'TEMPLATE """{template}"""',
        *(f"PARAMETER {name} {value}" for name, value in parameters.items() if value is not None),
        *(f'PARAMETER stop "{stop}"' for stop in stops if '"' not in stop and stop.replace("\n", "").isprintable()),
    ]
    path.with_name(MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
    return notices


def _template(tokenizer: PreTrainedTokenizerBase, keys: Mapping[str, Any]) -> tuple[str, list[str]]:
    own: Any = tokenizer.chat_template
    if not own:
        return "{{ .Prompt }}", []
    templates = own if isinstance(own, Mapping) else {"default": own}
    opening = " " if keys.get(TEMPLATE_KEY) != templates.get("default") else ""  # see `fitting`
    bos = str(tokenizer.bos_token) if keys["tokenizer.ggml.add_bos_token"] else ""
    if (template := go_template(tokenizer, opening, bos)) is None:
        return UNWRITTEN, [
            "The chat template could not be put into Ollama's language, so in Ollama a chat stops with an error until "
            f"you write a TEMPLATE in the {MODELFILE}. llama.cpp runs the model's own template."
        ]
    if any(re.search(r"\btools\b", source) for source in templates.values()):
        return template, [
            f"The {MODELFILE} has the chat template without its tools, so Ollama refuses a request that has any. "
            "llama.cpp runs the whole template."
        ]
    return template, []
