"""The lines that load a checkpoint elsewhere. They show only ways that are known to work."""

import shlex

from qworkbench.formats.common.format import Format
from qworkbench.formats.common.runtimes import readers_of
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.common.trial import try_in_transformers
from qworkbench.models.loading.source import has_own_code


def usage(folder: str, format: Format, spec: CheckpointSpec) -> str:
    """Python, without qworkbench where that can be done. Commands for other runtimes go before it, as comments."""
    runs_in, comments = readers_of(format, spec).runs_in, format.commands(folder, spec)
    trust = ", trust_remote_code=True" if has_own_code(spec.architecture) else ""
    if "vllm" in runs_in:
        comments.append(f"In vLLM: vllm serve {shlex.quote(folder)}{' --trust-remote-code' if trust else ''}")
    if "transformers" in runs_in:
        loader = try_in_transformers(format, spec).loader
        file = "".join(f", {name}={value!r}" for name, value in format.in_transformers(spec).items())
        comments.append(" ".join(["pip install transformers", *format.readers]))
        code = (
            f"from transformers import {loader}, AutoTokenizer\n\n"
            f"model = {loader}.from_pretrained({folder!r}{file}{trust})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({folder!r}{trust})"
        )
    else:
        code = f"import qworkbench as qw\n\nmodel = qw.load({folder!r}{trust}).model"
    return "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments) + code
