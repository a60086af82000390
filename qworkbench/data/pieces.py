"""What each token adds to a text.

Tokens cannot be decoded one by one: a character may take several, and some tokenizers drop the space before the first.
"""

from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

LEAD = 8  # tokens: enough for one whole character, and a few special ones after it


class Pieces:
    """A text that grows by a token at a time. If it goes on from a prompt, that prompt's ids are `after`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, after: Sequence[int] = (), *, special: bool = False) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        # With byte fallback, one stray byte spoils its whole run. So decoding always starts where a character does.
        tails = [list(after[-count:]) for count in range(1, LEAD + 1)]
        self._shown = next((ids for ids in tails if (text := self._decode(ids)) and "\ufffd" not in text), tails[-1])
        self._held: list[int] = []

    def add(self, token: int, *, last: bool = False) -> str:
        """A character that takes several tokens goes to the one that completes it."""
        self._held.append(token)
        return self.rest() if last or not self._decode(self._held).endswith("\ufffd") else ""

    def rest(self) -> str:
        """Whatever was held back, now that no token will complete it."""
        before, text = self._decode(self._shown), self._decode(self._shown + self._held)
        piece = text[len(before) :] if text.startswith(before) else self._decode(self._held)
        self._shown, self._held = self._held if piece else self._shown + self._held, []
        return piece
