"""The sampling step as a program of its own, for the loop on the host."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jax_kv.generation import meshes, sampling
from jax_kv.generation.logits_fn import StaticLogitsFn, split
from jax_kv.generation.request import Request, check_budget
from jax_kv.generation.runner import Runner
from jax_kv.generation.sampling import History, LogitsFn, Sampler


class Chooser:
    """Keeps one call's settings, history and step on the device. The constructor checks `logits_fn`."""

    def __init__(
        self, runner: Runner, request: Request, sampler: Sampler, logits_fn: LogitsFn | None
    ) -> None:
        batch, replicated = len(request.prompts), runner.programs.replicated
        vocab_size = runner.vocab_size(batch)
        static_fn, arrays = split(logits_fn)
        seen: Any = request.seen(vocab_size) if (sampler.repetition_penalty != 1).any() else None
        tokens: Any = None
        if logits_fn is not None:  # Only `logits_fn` reads the tokens, and each budget then compiles anew.
            check_budget(request.budget)
            tokens = np.zeros((batch, request.budget), np.int32)
        self._logits_fn = logits_fn  # `static_fn` refers to the function only weakly.
        self._place, self._program = runner.place, static_fn.program(_compile, replicated)
        self._settings = runner.place(sampler), runner.commit(arrays)
        self._state = runner.place((History(seen, tokens), np.int32(0)))
        self._live = np.ones(batch, bool)
        self._placed_live = runner.place(self._live)
        if logits_fn is not None and request.budget:
            logits = jax.ShapeDtypeStruct((batch, vocab_size), np.float32, sharding=replicated)
            self._program.eval_shape(self._state, *self._settings, logits, self._placed_live)

    def choose(self, logits: Array, live: np.ndarray) -> tuple[Array, Array, Array]:
        """Gives the next tokens and their mask, each `[B, 1]`, and the logprobs, without waiting.

        `live` marks the rows that have not finished.
        """
        if (live != self._live).any():
            self._live, self._placed_live = live, self._place(live)
        outcome, self._state = self._program(self._state, *self._settings, logits, self._placed_live)
        return outcome


def _compile(static_fn: StaticLogitsFn, replicated: Sharding) -> Any:
    def choose(
        state: tuple[History, Array], sampler: Sampler, arrays: list, logits: Array, live: Array
    ) -> Any:
        def run(sampler: Sampler, arrays: list, *inputs: Any) -> sampling.Choice:
            return sampling.choose(sampler, static_fn.with_arrays(arrays), *inputs)

        history, step = state
        choice = meshes.by_row(run, logits)(sampler, arrays, logits, history, step, live)
        return (choice.tokens[:, None], choice.taken[:, None], choice.logprobs), (choice.history, step + 1)

    return jax.jit(
        choose, in_shardings=(replicated, replicated, None, replicated, replicated), out_shardings=replicated
    )
