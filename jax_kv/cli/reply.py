"""From a stream of tokens to each row's text: in whole characters, as it grows, and up to a stop."""

import dataclasses
import re
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from jax_kv.cli import terminal
from jax_kv.generation.generate import Result, Step, Stream, stop_rows
from jax_kv.models.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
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
        piece = self._decode_pending()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._context = self._pending
        self._pending = []
        return piece

    def finish(self) -> str:
        """Gives what was held back, without a last character that was cut short."""
        piece = self._decode_pending().rstrip(_INCOMPLETE)
        self._pending = []
        return piece

    def _decode_pending(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        return after.removeprefix(before) if after.startswith(before) else self._decode(self._pending)


@dataclasses.dataclass(frozen=True)
class Stops:
    """What ends a reply.

    Attributes:
        texts: The arguments of `--stop`. They are matched as they stand, backslashes included.
        tokens: The stop tokens, each with the `--stop` text that spells it, or None.
    """

    texts: Sequence[str]
    tokens: Mapping[int, str | None]

    @classmethod
    def from_texts(cls, texts: Sequence[str], tokenizer: Tokenizer) -> "Stops":
        """A reply's text leaves special tokens out, so a stop text that spells one is matched by its id."""
        tokens: dict[int, str | None] = {}
        for text in texts:
            for token in tokenizer.encode(text, add_special_tokens=False):
                spelling = tokenizer.decode([token], skip_special_tokens=False).strip()
                is_special = spelling and spelling in text and not tokenizer.decode([token])
                if not is_special:
                    continue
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
        is_finished: Whether nothing more will be added.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Stops, context: Sequence[int] = ()) -> None:
        self.text = ""
        self.tokens: list[int] = []
        self.stop_text: str | None = None
        self.is_finished = False
        self._detokenizer = Detokenizer(tokenizer, context)
        self._stops = stops
        self._held = ""

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._stops.tokens:
            self.finish()
            self.stop_text = self.stop_text or self._stops.tokens[token]
        else:
            self._extend(self._detokenizer.add(token))

    def finish(self) -> None:
        """Ends the reply, which releases what was held back."""
        if not self.is_finished:
            self._extend(self._detokenizer.finish())
            self.text += self._held
            self._held = ""
            self.is_finished = True

    def _extend(self, piece: str) -> None:
        pending = self._held + piece
        stops = self._stops.texts
        if stops and (match := re.search("|".join(map(re.escape, stops)), pending)):
            self.text += pending[: match.start()]
            self._held = ""
            self.stop_text = match[0]
            self.is_finished = True
            return
        # The first place at which a stop text may begin.
        starts = (
            start for start in range(len(pending)) for stop in stops if stop.startswith(pending[start:])
        )
        safe = next(starts, len(pending))
        self.text += pending[:safe]
        self._held = pending[safe:]


class Generation:
    """A stream and the replies that it writes. It ends between two steps once `interrupted` is set.

    Attributes:
        tokens_per_second: Of all rows, from the first new token on, which leaves out compiling and reading
            the prompts. None until the second step.
    """

    def __init__(self, steps: Stream, replies: list[Reply], interrupted: threading.Event | None) -> None:
        self.replies = replies
        self.tokens_per_second: float | None = None
        self._steps = steps
        self._interrupted = interrupted
        self._timed_tokens = 0
        self._add_step(next(steps, None))
        self._start = time.perf_counter()

    def print_reply(self, row: int) -> None:
        """Prints one row's reply as it is written, and advances all rows meanwhile."""
        reply = self.replies[row]
        terminal.write(reply.text)
        while not reply.is_finished:
            printed = len(reply.text)
            self._advance()
            terminal.write(reply.text[printed:])

    def finish(self) -> Result:
        """Runs the remaining steps, and gives the stream's result."""
        while self._advance():
            pass
        return self._steps.result()

    def summarize(self) -> str:
        tokens = sum(len(reply.tokens) for reply in self.replies)
        rate = "" if self.tokens_per_second is None else f" at {self.tokens_per_second:.1f} tokens/s"
        return f"{tokens} new token{'' if tokens == 1 else 's'}{rate}"

    def _advance(self) -> bool:
        """Takes the next step, and says whether there was one."""
        is_interrupted = self._interrupted is not None and self._interrupted.is_set()
        step = None if is_interrupted else next(self._steps, None)
        self._add_step(step)
        if step is not None:
            self._timed_tokens += sum(token is not None for token in step.tokens)
            self.tokens_per_second = self._timed_tokens / (time.perf_counter() - self._start)
        return step is not None

    def _add_step(self, step: Step | None) -> None:
        for row, reply in enumerate(self.replies):
            token = None if step is None else step.tokens[row]
            if token is None:
                reply.finish()
            else:
                reply.add(token)
        stop_rows(self._steps, [reply.stop_text is not None for reply in self.replies])
