"""The sampling step as a program of its own, for the loop on the host."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jax_kv import sharding
from jax_kv.generation import sampling
from jax_kv.generation.logits_fn import KEPT_PROGRAMS, Binder
from jax_kv.generation.request import Request
from jax_kv.generation.runner import Runner
from jax_kv.generation.sampling import History, Sampler


class Chooser:
    """Keeps one call's settings, history and step on the device. `bind(arrays)` is its `logits_fn`."""

    def __init__(
        self, runner: Runner, request: Request, sampler: Sampler, bind: Binder | None, arrays: list
    ) -> None:
        batch = len(request.prompts)
        seen: Any = None
        if (sampler.repetition_penalty != 1).any():
            seen = request.seen(runner.vocab_size(batch))
        # Only `logits_fn` reads the tokens, and each budget then compiles anew.
        tokens: Any = None if bind is None else np.zeros((batch, request.budget), np.int32)
        self._place = runner.place
        self._program = _compile(bind, runner.programs.replicated)
        self._settings = runner.place(sampler), runner.bring(arrays)
        self._state = runner.place((History(seen, tokens), np.int32(0)))
        self._live = np.ones(batch, bool)
        self._placed_live = runner.place(self._live)

    def choose(self, logits: Array, live: np.ndarray) -> tuple[Array, Array, Array]:
        """Gives the next tokens and their mask, each `[B, 1]`, and the logprobs, without waiting.

        `live` marks the rows that have not finished. If one of them has no token to draw, the mask is empty,
        so that the step which fails leaves the cache as it was.
        """
        if (live != self._live).any():
            self._live = live
            self._placed_live = self._place(live)
        outcome, self._state = self._program(self._state, *self._settings, logits, self._placed_live)
        return outcome


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _compile(bind: Binder | None, replicated: Sharding) -> Any:
    def choose(
        state: tuple[History, Array], sampler: Sampler, arrays: list, logits: Array, live: Array
    ) -> Any:
        def run(sampler: Sampler, arrays: list, *inputs: Any) -> sampling.Choice:
            return sampling.choose(sampler, None if bind is None else bind(arrays), *inputs)

        history, step = state
        choice = sharding.auto_partition(run, sharding.row_split_of(logits))(
            sampler, arrays, logits, history, step, live
        )
        mask = choice.taken & (choice.taken == live).all()
        return (choice.tokens[:, None], mask[:, None], choice.logprobs), (choice.history, step + 1)

    return jax.jit(
        choose,
        donate_argnums=0,
        in_shardings=(replicated, replicated, None, replicated, replicated),
        out_shardings=replicated,
    )
