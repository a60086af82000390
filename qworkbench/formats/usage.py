"""The lines that load a checkpoint elsewhere. They show only ways that are known to work."""

import re
import shlex
from pathlib import Path

from qworkbench.formats.format import Format
from qworkbench.formats.gguf import GGUF, GGUF_FILE
from qworkbench.formats.runtimes import readers_of
from qworkbench.formats.spec import CheckpointSpec
from qworkbench.formats.trial import try_in_transformers
from qworkbench.models.loading.source import has_own_code


def usage(folder: str, format: Format, spec: CheckpointSpec) -> str:
    """Python, without qworkbench where that can be done. Commands for other runtimes go before it, as comments."""
    runs_in, comments = readers_of(format, spec).runs_in, []
    trust = ", trust_remote_code=True" if has_own_code(spec.architecture) else ""
    if "llama.cpp" in runs_in:
        name = re.sub(r"[^a-z0-9]+", "-", Path(folder).name.lower()).strip("-") or "model"
        comments.append(f"In llama.cpp: llama-cli -m {shlex.quote(f'{folder}/{GGUF_FILE}')}")
        comments.append(f"In Ollama: ollama create {name} -f {shlex.quote(f'{folder}/Modelfile')}")
    if "vllm" in runs_in:
        comments.append(f"In vLLM: vllm serve {shlex.quote(folder)}{' --trust-remote-code' if trust else ''}")
    if "transformers" in runs_in:
        loader, file = try_in_transformers(format, spec).loader, f", gguf_file={GGUF_FILE!r}" if format is GGUF else ""
        comments.append(" ".join(["pip install transformers", *format.readers]))
        code = (
            f"from transformers import {loader}, AutoTokenizer\n\n"
            f"model = {loader}.from_pretrained({folder!r}{file}{trust})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({folder!r}{trust})"
        )
    else:
        code = f"import qworkbench as qw\n\nmodel = qw.load({folder!r}{trust}).model"
    return "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments) + code
