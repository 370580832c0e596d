"""`rollout` against `generate` on a real model, and against itself when every row stops early."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from benchmarks.pretrained import SMOLLM2
from benchmarks.race import Bound, Race, Wanted
from benchmarks.timing import medians, seconds_of

ROLLOUT, GENERATE, EARLY = "rollout", "generate", "rollout, every row stops after an eighth"
_PROMPT_LENGTH = 16


def _stop_at(last: jax.Array, logits: jax.Array, _: jax.Array, step: jax.Array) -> jax.Array:
    """Token 0 ends a row. It is forced at the step `last`, and forbidden before."""
    return jnp.where((jnp.arange(logits.shape[1]) == 0)[None] == (step == last), logits, -jnp.inf)


def race(title: str, model: jax_kv.Decoder, batch: int, new_tokens: int, repeats: int) -> Race:
    """Whole calls, prefill included, that sample and end with their tokens on the host."""
    prompts = np.random.default_rng(0).integers(1, model.vocab_size, (batch, _PROMPT_LENGTH))
    settings = {
        "max_new_tokens": new_tokens,
        "temperature": 1.0,
        "key": jax.random.key(0),
        "stop_tokens": [0],
    }

    def tokens(function: Callable, count: int) -> list[list[int]]:
        logits_fn = jax.tree_util.Partial(_stop_at, np.int32(count - 1))
        result = function(model, prompts, logits_fn=logits_fn, **settings)
        return np.asarray(result.tokens)[:, :count].tolist()

    calls = {
        ROLLOUT: functools.partial(tokens, jax_kv.rollout, new_tokens),
        GENERATE: functools.partial(tokens, jax_kv.generate, new_tokens),
        EARLY: functools.partial(tokens, jax_kv.rollout, new_tokens // 8),
    }
    if calls[ROLLOUT]() != calls[GENERATE]():
        return Race(title, {}, absent={ROLLOUT: "its tokens differ from generate's"}, failed=True)
    seconds = medians({name: functools.partial(seconds_of, call) for name, call in calls.items()}, repeats)
    return Race(title, seconds, [Bound(GENERATE, ROLLOUT, at_least=1), Bound(EARLY, ROLLOUT, at_most=0.25)])


def races(repeats: int, wanted: Wanted) -> Iterator[Race]:
    load = functools.cache(lambda: jax_kv.load_model(SMOLLM2, dtype="float32"))
    for batch in (1, 8):
        if wanted(title := f"SmolLM2-135M, float32, a rollout of 64 tokens in batch {batch}"):
            yield race(title, load(), batch, 64, repeats)
