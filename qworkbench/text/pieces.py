"""What each token adds to a text.

Tokens cannot be decoded one by one: a character may take several, and some tokenizers drop the space before the first.
"""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

LEAD = 4


class Pieces:
    """A text that grows by a token at a time. If it goes on from a prompt, that prompt's ids are `after`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, after: Sequence[int] = (), *, special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._ids = list(after[-LEAD:])
        self._shown = len(self._text())

    def add(self, token: int, *, last: bool = False) -> str:
        """A character that takes several tokens goes to the one that completes it."""
        self._ids.append(token)
        return self.rest() if last else self._new(self._text().rstrip("\ufffd"))

    def rest(self) -> str:
        """Whatever was held back, now that no token will complete it."""
        return self._new(self._text())

    def _new(self, text: str) -> str:
        piece = text[self._shown :]
        self._shown += len(piece)
        return piece

    def _text(self) -> str:
        return self._tokenizer.decode(
            self._ids, skip_special_tokens=not self._special, clean_up_tokenization_spaces=False
        )
