"""What `generate` and `chat` share: the model that the options name, run as they say."""

import argparse
import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_kv
from jax_kv.attention.api import backend_for
from jax_kv.cli import terminal
from jax_kv.generation.loop import Result, Step, Stream
from jax_kv.generation.runner import kv_caches
from jax_kv.models.tokenizer import Tokenizer


def load_tokenizer(options: argparse.Namespace) -> Tokenizer:
    """Comes before the weights, so that a mistake in the text costs no long download."""
    terminal.note(f"Loading {options.model}")  # No spinner: a download draws its own bar.
    return jax_kv.load_tokenizer(options.model, revision=options.revision)


class Engine:
    """A loaded model, with the command line's cache and sampling settings."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.model = jax_kv.load_model(
            options.model,
            revision=options.revision,
            dtype=options.dtype and jnp.dtype(options.dtype),
            implementation=options.implementation,
        )
        self.seed: int | None = None
        if options.temperature:
            self.seed = secrets.randbelow(2**31) if options.seed is None else options.seed

    def new_cache(self, batch_size: int, default_capacity: int) -> Any:
        options = self._options
        return self.model.init_cache(
            batch_size,
            options.capacity or default_capacity,
            ring=options.ring,
            quantize=options.quantize,
            page_size=options.page_size,
            num_pages=options.num_pages,
        )

    def backend(self, cache: Any) -> str:
        return backend_for(kv_caches(cache)[0], self._options.implementation).backend.name

    def start(self, prompts: list[list[int]], cache: Any, max_new_tokens: int, turn: int = 0) -> "Run":
        """Reads the prompts into the cache. Each turn of a chat draws its own random numbers."""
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
                cache=cache,
            )
            return Run(steps, list(itertools.islice(steps, 1)))


class Run:
    """The steps of one generation, timed from the first, by when everything is compiled."""

    def __init__(self, steps: Stream, first: list[Step]) -> None:
        self.tokens_per_second: float | None = None
        self._steps = steps
        self._first = first

    def __iter__(self) -> Iterator[Step]:
        start, tokens = time.perf_counter(), 0
        yield from self._first
        for step in self._steps:
            tokens += sum(token is not None for token in step.tokens)
            self.tokens_per_second = tokens / (time.perf_counter() - start)
            yield step

    def result(self) -> Result:
        return self._steps.result()

    def summary(self) -> str:
        tokens = sum(map(len, self.result().tokens))
        rate = "" if self.tokens_per_second is None else f" at {self.tokens_per_second:.1f} tokens/s"
        return f"{tokens} new token{'s' * (tokens != 1)}{rate}"
