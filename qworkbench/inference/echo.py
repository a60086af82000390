"""Repeat a prompt before its reply, with the odds that the model gave each of its tokens."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

import torch

from qworkbench.data.pieces import Pieces
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.inference.completion import Completion, Token
from qworkbench.inference.request import LEAST_LOGPROB
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.catcher import BlockInputCatcher

# The logits of a whole prompt can outweigh a small model, so only this many exist at a time.
LOGITS_PER_SLICE = 2**23


@dataclass(frozen=True)
class Echo(Completion):
    """A completion whose first tokens are the prompt's own.

    With `rivals`, those have their odds too. The very first never has, since nothing comes before it.
    goes_on: whether a reply follows them.
    """

    goes_on: bool = True


class Echoer:
    """One model's echoes. It keeps the copy of the model that scores prompts, from one to the next."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._catcher: BlockInputCatcher | None = None

    def tokens(self, asked: Echo) -> Generator[Token, None, None]:
        """Those of the prompt."""
        ids, pieces = asked.prompt_ids, Pieces(self._loaded.tokenizer)
        odds: Iterator[dict[str, Any]] = (
            repeat({}) if asked.rivals is None else chain([{}], self._odds(ids, asked.rivals))
        )
        for place, (token, own) in enumerate(zip(ids, odds, strict=False), 1):
            last = place == len(ids)
            plain = Token(token, pieces.add(token, last=last), "length" if last and not asked.goes_on else None)
            yield replace(plain, **own)

    def _odds(self, prompt: Sequence[int], rivals: int) -> Iterator[dict[str, Any]]:
        """A `Token`'s `logprob` and `rivals`, from the second token on."""
        loaded, step = self._loaded, max(1, LOGITS_PER_SLICE // self._loaded.vocabulary)
        ids = torch.tensor([prompt], device=loaded.model.device)
        with explaining_memory_errors("Shorten the prompt."):
            catcher = self._catcher = self._catcher or BlockInputCatcher(loaded.model)
            stream = catcher.final_stream(ids)[:, :-1]  # the stream at one position predicts the token at the next
            for part, targets in zip(stream.split(step, 1), ids[0, 1:].split(step), strict=True):
                log_odds = catcher.logits(part)[0].float().log_softmax(-1).clamp_(min=LEAST_LOGPROB)
                if log_odds.isnan().any():
                    raise non_finite_error(loaded.name, loaded.model, ids)
                own = log_odds.gather(1, targets[:, None].to(log_odds.device))[:, 0].tolist()
                tops, likeliest = (each.tolist() for each in log_odds.topk(rivals))
                for logprob, top, tokens in zip(own, tops, likeliest, strict=True):
                    yield {"logprob": logprob, "rivals": tuple(zip(tokens, top, strict=True))}
