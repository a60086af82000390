"""The words on screen: what each term means, what each method is called, and controls in place of arguments."""

import re
from html import escape

from qworkbench.methods.common.method import METHODS

# By the pattern that finds each term.
GLOSSARY = {
    "KL": "How far a variant's predictions are from the original's. 0 is no difference, under 0.1 is close, and over "
    "0.25 is damaged.",
    "[Pp]erplexity": "How surprised a model is by real text. Lower is better.",
    "[Tt]op-1": "How often the variant and the original would choose the same next token.",
    "worst 1%": "One token in a hundred has a KL over this.",
    "[Tt]okens?": "A word or a part of one. Models read and write a token at a time.",
    "[Vv]ariants?": "A quantized copy of the model.",
    "[Cc]alibration": "Sample text that a method runs through the model, to learn which weights matter most.",
    "[Hh]eld[- ]out": "Text that no method has learnt from, so a score on it is fair.",
    "(?:[Ii]nput )?channels?": "One of the numbers that a layer reads for each token. Each has a column of weights.",
    "[Oo]utliers?": "An input channel that is far larger than the rest.",
    "[Aa]ctivations": "The numbers that flow from layer to layer as the model reads.",
    "Hessian": "A table of which of a layer's inputs are large, and which move together. It says what an error in "
    "each weight costs.",
    "[Bb]its per weight": "The room that one weight takes on average, with its share of the scales. The original has "
    "16 or 32.",
    "[Bb]locks?": "One repeat of the model's attention and feed-forward layers.",
    "[Gg]rid": "The few values, or levels, that a weight may be rounded to.",
    "[Ww]indows?": "A stretch of text that the model reads in one go.",
    "residual stream": "The vector for each token that every block reads and adds to.",
    "95% interval": "The range in which the figure would probably lie with much more text.",
    "[Rr]ecipe": "All the settings by which a variant is made.",
    "[Cc]heckpoint": "The files of a model.",
    "GGUF": "The single-file format that llama.cpp, Ollama and LM Studio read.",
    "GPTQ": "A method that rounds a layer column by column, and lets later columns make up for the error.",
    "AWQ": "A method that scales up the weights that meet large inputs, so that they are rounded more finely.",
    "KV cache": "What a model remembers of the conversation so far. It grows with every token.",
    "BOS": "A token that marks the beginning of a text.",
    "hash": "A fingerprint of the text. Figures with the same one are from the same text.",
    "[Dd]ecoding": "Writing a reply, one token after another.",
}
_MEANINGS = [*GLOSSARY.values()]
_TERM = re.compile(rf"(?<![\w./-])(?:{'|'.join(f'({term})' for term in GLOSSARY)})(?![\w/-]|\.\w)")

# A method that is not here goes by its own name and summary.
_METHOD_WORDS = {
    "corrected": ("Corrected GPTQ", "Each layer is rounded so as to cancel the error of those before it"),
    "guided": ("Guided GPTQ", "As Corrected GPTQ, with most care where the model's answers are most affected"),
    "rtn": ("Round to nearest", "Each weight goes to the nearest level: quick, and the least accurate"),
    "gptq": ("GPTQ", "Weights are rounded in turn, and those still to come make up for the error"),
    "awq": ("AWQ", "The weights that meet large inputs are scaled up, so they are rounded more finely"),
    "hqq": ("HQQ", "Each group's levels are shifted to suit its weights. It needs no text"),
    "clip": ("Clipping", "The few largest weights are cut short, so the rest get finer levels"),
    "descent": ("Coordinate descent", "Each rounded weight is looked at again, and changed if that helps"),
    "autoround": ("AutoRound", "It learns whether to round each weight up or down. It is slow"),
    "omniquant": ("OmniQuant", "It learns how far to clip and scale the weights. It is slow"),
    "smoothquant": ("SmoothQuant", "Large inputs are shrunk and their weights enlarged, for rounding the inputs too"),
    "quarot": ("QuaRot", "The model is rotated, which spreads its few large numbers evenly"),
    "float": ("No rounding", "Nothing is rounded, to see what scaling or rotating does by itself"),
}

# The library's messages name arguments. These are the controls that stand for them.
_TICKS = {
    "overwrite": "Overwrite",
    "trust_remote_code": "Run the model's own code",
    "static_activations": "Static scales",
    "fused_alike": "Fit for vLLM",
}
_FIELDS = {
    "model": "Its original",
    "base": "Its base model",
    "group_size": "Group size",
    "activations": "Activations",
    "head_bits": "Head",
    "method": "Method",
    "memory": "Memory",
    "size": "Size",
    "device": "Device",
}
_FLAG = r"(?: \(--[\w-]+\))?"
_REWORDINGS = [
    (rf"\b([Pp]ass|[Ss]et|[Aa]dd) ({'|'.join(_TICKS)})=True{_FLAG}", lambda m: _as(m[1], f"tick “{_TICKS[m[2]]}”")),
    (
        rf"\b([Ss]et|[Aa]dd|use) ({'|'.join(_FIELDS)})='?(\w+)'?",
        lambda m: _as(m[1], f"set “{_FIELDS[m[2]]}” to {m[3]}"),
    ),
    (rf"\bwith ({'|'.join(_FIELDS)})=(?![\w']){_FLAG}", lambda m: f"in “{_FIELDS[m[1]]}”"),
    (r"\bwith study\.quantize\(\)", "in the Goal or the Quantize step"),
    (r"\b(Raise|Lower) seq_len\b", r"\1 the length"),
    (r"^size (is|cannot)\b", r"The size \1"),
    (r"^memory (is|cannot)\b", r"The memory \1"),
]


def explained(html: str) -> str:
    """Escaped text, in which each term says what it means the first time that it appears."""
    seen = set()

    def explain(found: re.Match[str]) -> str:
        if (place := found.lastindex or 0) in seen:
            return found[0]
        seen.add(place)
        return f'<abbr title="{escape(_MEANINGS[place - 1])}">{found[0]}</abbr>'

    return _TERM.sub(explain, html)


def method_title(name: str) -> str:
    return _METHOD_WORDS.get(name, (name, ""))[0]


def method_line(name: str) -> str:
    return _METHOD_WORDS.get(name, ("", METHODS[name].summary))[1]


def for_the_screen(message: str) -> str:
    """A message of the library's, naming the control where it names an argument."""
    for pattern, replacement in _REWORDINGS:
        message = re.sub(pattern, replacement, message)  # type: ignore[call-overload]
    return message


def _as(verb: str, words: str) -> str:
    return words[0].upper() + words[1:] if verb[0].isupper() else words
