"""Turning tokens into text as they arrive."""

from collections.abc import Sequence

from jax_kv.models.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """One row's text, in whole characters.

    A token's text depends on the tokens before it (a leading space, the rest of a character), so new tokens
    are decoded together with the last tokens that gave text. tokenizers' own `DecodeStream` does that too,
    but it cannot be flushed, and it raises where a model writes invalid bytes.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._context = list(context)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Gives the text that this token completes, if any."""
        self._pending.append(token)
        piece = self._pending_text()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._context = self._pending
        self._pending = []
        return piece

    def finish(self) -> str:
        """Gives what was held back, without a last character that was cut short."""
        piece = self._pending_text().rstrip(_INCOMPLETE)
        self._pending = []
        return piece

    def _pending_text(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        return after.removeprefix(before) if after.startswith(before) else self._decode(self._pending)
