"""One row's reply as it grows, and what ends it."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

from jax_kv.cli.text import TextStream
from jax_kv.models.tokenizer import Tokenizer, special_tokens_in


@dataclasses.dataclass(frozen=True)
class Stops:
    """What ends a reply.

    Attributes:
        texts: The arguments of `--stop`.
        tokens: The stop tokens, each with the `--stop` text that spells it, or None.
    """

    texts: Sequence[str]
    tokens: Mapping[int, str | None]

    @classmethod
    def from_texts(cls, texts: Sequence[str], tokenizer: Tokenizer) -> "Stops":
        """A reply's text leaves special tokens out, so a stop text that spells one is matched by its id."""
        tokens: dict[int, str | None] = {}
        for text in texts:
            for token, spelling in special_tokens_in(tokenizer, text).items():
                if spelling != text:
                    raise ValueError(
                        f"--stop {text!r} has the special token {spelling} among other text, and a reply's "
                        f"text leaves those tokens out. Give it alone: --stop {spelling!r}"
                    )
                tokens[token] = text
        return cls(texts, tokens)

    def with_tokens(self, tokens: Iterable[int], vocab_size: int) -> "Stops":
        """Adds stop tokens. A tokenizer may have ids that the model cannot write, which are left out."""
        merged = {**dict.fromkeys(tokens), **self.tokens}
        return Stops(self.texts, {token: text for token, text in merged.items() if 0 <= token < vocab_size})


class Reply:
    """The new tokens of one row, up to a stop.

    Attributes:
        text: What is sure to be part of the reply. It only grows. An ending that may turn out to begin a
            stop text is held back. A stop token adds nothing, even if it is not marked special.
        tokens: Every token added, including a stop token or the token that completed a stop text.
        stop_text: The stop text that ended the reply, if any.
        finished: Whether nothing more will be added.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Stops, context: Sequence[int] = ()) -> None:
        self.text = ""
        self.tokens: list[int] = []
        self.stop_text: str | None = None
        self.finished = False
        self._stream = TextStream(tokenizer, context)
        self._stops = stops
        self._held = ""

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._stops.tokens:
            self.finish()
            self.stop_text = self.stop_text or self._stops.tokens[token]
        else:
            self._extend(self._stream.add(token))

    def finish(self) -> None:
        """Ends the reply, which releases what was held back."""
        if not self.finished:
            self._extend(self._stream.finish())
            self.text = self.text + self._held
            self._held = ""
            self.finished = True

    def _extend(self, piece: str) -> None:
        pending = self._held + piece
        stops = self._stops.texts
        if stops and (match := re.search("|".join(map(re.escape, stops)), pending)):
            self.text = self.text + pending[: match.start()]
            self._held = ""
            self.stop_text = match[0]
            self.finished = True
            return
        # The first place at which a stop text may begin.
        starts = (
            start for start in range(len(pending)) for stop in stops if stop.startswith(pending[start:])
        )
        safe = next(starts, len(pending))
        self.text = self.text + pending[:safe]
        self._held = pending[safe:]
