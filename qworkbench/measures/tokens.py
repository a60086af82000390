"""Which tokens of a text a variant gets wrong, and which of its layers are to blame for one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import TextError
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.chats import bos_ids, has_template, templated_ids
from qworkbench.data.conversations import Replies, Reply
from qworkbench.data.pieces import Pieces
from qworkbench.data.tokens import check_ids, encode
from qworkbench.inference.prompts import as_chat, prompt_ids
from qworkbench.measures.perplexity import log_probabilities
from qworkbench.measures.sensitivity import swappable
from qworkbench.measures.swapping import Judge, run_trials, token_kl
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.results.tokens import Blame, Guess, TokenDamage

GUESSES = 5
LONGEST = 2048  # each token brings ten guesses to the page


def read_text(text: Any, loaded: LoadedModel) -> tuple[list[int], int]:
    """Its tokens, and the first that is scored: a chat answer's own first, or else the text's second, BOS counted."""
    text = text[ORIGINAL] if isinstance(text, Replies) else text
    if isinstance(text, TokenDamage):
        ids, first = list(text.ids), text.first
    elif isinstance(text, Reply):
        ids, first = [*text.prompt_ids, *text.token_ids], len(text.prompt_ids)
    elif isinstance(text, str):
        bos, ids = bos_ids(loaded.tokenizer), encode(loaded, text)
        ids, first = ids if ids[: len(bos)] == bos else [*bos, *ids], max(1, len(bos))
    elif has_template(loaded.tokenizer):
        ids, first = templated_ids(loaded.tokenizer, as_chat(text), to_answer=False), 1
    else:
        ids, first = prompt_ids(loaded.tokenizer, as_chat(text)), 1
    if len(ids) <= first:
        raise TextError("There is no token to predict.", "Give a text of two tokens or more.")
    if len(ids) > (most := loaded.window_length(LONGEST)):
        raise TextError(
            f"The text has {len(ids):,} tokens, and this view shows at most {most:,}.", "Give a part of it."
        )
    check_ids(loaded, [ids], "the text")
    return ids, first


@torch.no_grad()
def token_damage(original: LoadedModel, variant: PreTrainedModel, text: Any, name: str, colour: int) -> TokenDamage:
    ids, first = read_text(text, original)
    given, shells = torch.tensor([ids]), (BlockInputCatcher(original.model), BlockInputCatcher(variant))
    # The stream at one position predicts the token at the next.
    predictions = (log_probabilities(catcher, catcher.final_stream(given)[0, first - 1 : -1]) for catcher in shells)
    kl: list[float] = [0.0] * first
    guesses: tuple[list[tuple[Guess, ...]], ...] = ([()] * first, [()] * first)
    for pair in zip(*predictions, strict=True):
        for whose, catcher, log_odds, own in zip((ORIGINAL, name), shells, pair, guesses, strict=True):
            if log_odds.isnan().any():
                raise non_finite_error(whose, catcher.model, given, original.model)
            own += _likeliest(original, log_odds)
        kl += token_kl(*pair).tolist()
    whole = Pieces(original.tokenizer, special=True)
    pieces = tuple(whole.add(token, last=count == len(ids)) for count, token in enumerate(ids, 1))
    return TokenDamage(name, colour, tuple(ids), pieces, first, np.array(kl), *map(tuple, guesses))


def _likeliest(loaded: LoadedModel, log_odds: Tensor) -> list[tuple[Guess, ...]]:
    top, tokens = log_odds.topk(min(GUESSES, log_odds.shape[-1]))
    return [
        tuple((loaded.tokenizer.decode([token]), odds) for token, odds in zip(*row, strict=True))
        for row in zip(tokens.tolist(), top.exp().tolist(), strict=True)
    ]


def blame_layers(
    original: PreTrainedModel,
    variant: LoadedModel,
    structure: Structure,
    damage: TokenDamage,
    token: int,
    report: OnProgress,
) -> Blame:
    """Restore each layer in turn, and see what is left of the token's KL. Only the text before it is run."""
    name, layers = damage.variant, list(structure.dense_layers)
    report(Progress("Restoring layers", 0, len(layers), "layers"))
    bases, judge = swappable(variant, name, structure), Judge(original, [damage.ids[:token]], slice(-1, None))
    trials = [{layer: bases.in_variant_terms(layer, original)} for layer in layers]
    found = run_trials(name, variant.model, structure, judge, [{}, *trials])
    kl, repairs = next(found), {}
    for done, (layer, left) in enumerate(zip(layers, found, strict=True), 1):
        repairs[layer] = kl - left
        report(Progress("Restoring layers", done, len(layers), "layers"))
    return Blame(name, damage.colour, damage, token, structure.layout, kl, repairs)
