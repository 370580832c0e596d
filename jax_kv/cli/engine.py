"""What `generate` and `chat` share: the model that the options name, run as they say."""

import argparse
import itertools
import secrets
import time
from collections.abc import Iterator

import jax

import jax_kv
from jax_kv.attention.attend import choose_backend
from jax_kv.cache import KVCache
from jax_kv.cli import advice, terminal
from jax_kv.cli.reply import Reply, Stops
from jax_kv.generation.generate import Result, Step, Stream, stop_rows
from jax_kv.models.tokenizer import Tokenizer


def load_tokenizer(options: argparse.Namespace) -> Tokenizer:
    """Call this before loading the weights, so that a mistake in the text costs no long download."""
    terminal.note(f"Loading {options.model}")  # No spinner: a download draws its own bar.
    return jax_kv.load_tokenizer(options.model, revision=options.revision)


class Engine:
    """A loaded model, with the command line's cache and sampling settings."""

    def __init__(self, options: argparse.Namespace, tokenizer: Tokenizer) -> None:
        self._options = options
        self._tokenizer = tokenizer
        stops = Stops.from_texts(options.stop, tokenizer)
        self.model = jax_kv.load_model(
            options.model,
            revision=options.revision,
            dtype=options.dtype,
            implementation=options.implementation,
        )
        if line := advice.on_sampling(self.model.sampling_defaults, options):
            terminal.note(line, style="yellow")
        self._stops = stops.with_tokens(self.model.stop_tokens, self.model.vocab_size)
        self.seed: int | None = None
        if options.temperature:
            self.seed = secrets.randbelow(2**31) if options.seed is None else options.seed

    def new_cache(self, batch_size: int, capacity: int) -> KVCache:
        options = self._options
        return self.model.init_cache(
            batch_size,
            capacity,
            ring=options.ring,
            quantize=options.quantize,
            page_size=options.page_size,
            num_pages=options.num_pages,
        )

    def backend(self, cache: KVCache) -> str:
        return choose_backend(cache, self._options.implementation).backend.name

    def start(
        self,
        prompts: list[list[int]],
        cache: KVCache,
        max_new_tokens: int,
        turn: int = 0,
        history: list[list[int]] | None = None,
    ) -> "Generation":
        """Reads the prompts into the cache.

        In a chat, each `turn` draws its own random numbers, and `history` has the ids that the cache holds.
        """
        options = self._options
        key = None if self.seed is None else jax.random.key(self.seed)
        with terminal.busy(f"Compiling, and reading {sum(map(len, prompts))} prompt tokens"):
            steps = jax_kv.stream(
                self.model,
                prompts,
                max_new_tokens=max_new_tokens,
                temperature=options.temperature or 0.0,
                top_k=options.top_k,
                top_p=options.top_p,
                key=key if key is None or turn == 0 else jax.random.fold_in(key, turn),
                repetition_penalty=options.repetition_penalty,
                stop_tokens=list(self._stops.tokens),
                cache=cache,
                history=history,
            )
            first = list(itertools.islice(steps, 1))
        # A continuation keeps its leading space, and a reply in a chat is a text of its own.
        contexts = prompts if options.command == "generate" else [[]]
        return Generation(
            steps, first, [Reply(self._tokenizer, self._stops, context) for context in contexts]
        )


class Generation:
    """One generation, with a reply for each row. Timing starts after the first step has compiled."""

    def __init__(self, steps: Stream, first: list[Step], replies: list[Reply]) -> None:
        self.replies = replies
        self.tokens_per_second: float | None = None
        self._steps = steps
        self._first = first

    def __iter__(self) -> Iterator[None]:
        """Adds one step to the replies in each iteration, until all have finished."""
        start = time.perf_counter()
        tokens = 0
        for index, step in enumerate(itertools.chain(self._first, self._steps)):
            self._add(step)
            if index:
                tokens += sum(token is not None for token in step.tokens)
                self.tokens_per_second = tokens / (time.perf_counter() - start)
            yield

    def finish(self) -> Result:
        """Ends the replies, and gives the stream's result."""
        for reply in self.replies:
            reply.finish()
        self._stop_at_texts()
        return self._steps.result()

    def summary(self) -> str:
        tokens = sum(len(reply.tokens) for reply in self.replies)
        rate = "" if self.tokens_per_second is None else f" at {self.tokens_per_second:.1f} tokens/s"
        return f"{tokens} new token{'s' * (tokens != 1)}{rate}"

    def _add(self, step: Step) -> None:
        for reply, token in zip(self.replies, step.tokens, strict=True):
            if token is None:
                reply.finish()
            else:
                reply.add(token)
        self._stop_at_texts()

    def _stop_at_texts(self) -> None:
        stop_rows(self._steps, [reply.stop_text is not None for reply in self.replies])
