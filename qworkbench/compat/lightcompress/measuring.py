"""The four types of `eval`. Each gives a row of plain data for each position."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from qworkbench.compat.lightcompress.config import Measure
from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import NumericalError, TextError, warn
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.chats import has_template, templated_ids
from qworkbench.data.sources import documents, open_corpus
from qworkbench.data.tokens import chat_ids
from qworkbench.inference.decoder import cache_argument
from qworkbench.study import Study
from qworkbench.study.variant import Variant

Row = dict[str, Any]


def check_text(study: Study, measure: Measure) -> None:
    """A text that cannot be read should stop us before the work, and not after it."""
    if measure.kind in ("ppl", "token_acc"):
        if (corpus := open_corpus(measure.source, for_calibration=False, most=1000)).chats:
            chat_ids(study.original, corpus, 1)
    else:
        _documents(study, measure)


def measured(study: Study, measure: Measure, variants: Mapping[str, Variant], report: OnProgress) -> Iterator[Row]:
    """`variants` has each position but "pretrain"."""
    names = {position: variants[position].name if position in variants else ORIGINAL for position in measure.positions}
    length = study.original.window_length(measure.seq_len)
    if length < measure.seq_len:
        warn([f"eval.seq_len is cut to the {length} tokens that the model reads."])
    if measure.kind in ("ppl", "token_acc"):
        options = {"text": measure.source, "seq_len": length, "batch_size": measure.batch_size}
        scores = study.perplexity(*dict.fromkeys(names.values()), **options, protocol="papers", progress=report)
        for position, name in names.items():
            figures = {key: getattr(scores[name], key) for key in ("perplexity", "kl", "top1_agreement", "tokens")}
            yield {"position": position, "type": measure.kind, **figures, "protocol": str(scores.protocol)}
        return
    texts = _documents(study, measure)
    for position in measure.positions:
        model = variants[position].model if position in variants else study.model
        steps = _counted(texts, position, report)
        found = _decoded(model, steps) if measure.kind == "decode_ppl" else _generated(study, model, steps, measure)
        yield {"position": position, "type": measure.kind, **found}


def _documents(study: Study, measure: Measure) -> list[list[int]]:
    tokenizer, generates = study.tokenizer, measure.kind == "generate_only"
    if generates and measure.as_chats and not has_template(tokenizer):
        raise TextError(f"{study.original.name} has no chat template.", "Take apply_chat_template out of eval.")

    def tokens(text: str) -> list[int]:
        if generates and measure.as_chats:
            return templated_ids(tokenizer, [{"role": "user", "content": text}], to_answer=True)
        return tokenizer(text, verbose=False).input_ids

    room = measure.max_new_tokens if generates else 0
    length = max(1, study.original.window_length(measure.seq_len + room) - room)
    every = (tokens(text) for text in documents(measure.source, for_calibration=False) if text.strip())
    cut = (ids[-length:] if generates else ids[:length] for ids in every if len(ids) > (not generates))
    if not (chosen := list(islice(cut, measure.samples))):
        raise TextError("There is too little in the text of eval.", "Give documents of two tokens or more.")
    return chosen


def _counted(texts: list[list[int]], position: str, report: OnProgress) -> Iterator[list[int]]:
    for done, ids in enumerate(texts):
        report(Progress(f"Decoding at {position}", done, len(texts), "documents"))
        yield ids


@torch.no_grad()
def _decoded(model: Any, texts: Iterator[list[int]]) -> Row:
    """A token at a time through the KV cache, so that no range can depend on tokens that are still to come."""
    losses, count = [], 0
    for ids in texts:
        row, count = torch.tensor([ids], device=model.device), count + 1
        cache = {cache_argument(model): DynamicCache()}
        for place in range(len(ids) - 1):
            output = model(input_ids=row[:, place : place + 1], use_cache=True, **cache)
            losses.append(float(F.cross_entropy(output.logits[:, -1].float(), row[:, place + 1])))
    if not (mean := sum(losses) / len(losses)) < 700:  # never true of a NaN
        raise NumericalError("While decoding, the loss became NaN or infinite.", "Try torch_dtype: torch.float32.")
    protocol = f"the first {count} documents, each decoded a token at a time"
    return {"perplexity": math.exp(mean), "tokens": len(losses), "protocol": protocol}


@torch.no_grad()
def _generated(study: Study, model: Any, texts: Iterator[list[int]], measure: Measure) -> Row:
    replies = []
    for ids in texts:
        row = torch.tensor([ids], device=model.device)
        room = study.original.window_length(len(ids) + measure.max_new_tokens) - len(ids)
        options = {"max_new_tokens": room, "do_sample": False, "pad_token_id": study.tokenizer.eos_token_id}
        written = model.generate(input_ids=row, attention_mask=torch.ones_like(row), **options)[0, len(ids) :]
        prompt, text = (study.tokenizer.decode(part, skip_special_tokens=True) for part in (ids, written))
        replies.append({"prompt": prompt, "text": text})
    return {"replies": replies}
