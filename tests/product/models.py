"""Small models such as users write, and the check that generation gave what they would."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

import jax_kv
from jax_kv.nnx import CachedAttention

VOCAB, WIDTH, LAYERS = 61, 32, 2


def last_real(x, mask):
    last = jnp.where(mask, jnp.arange(x.shape[1], dtype=jnp.int32), 0).max(axis=1)
    return jnp.take_along_axis(x, last[:, None, None], axis=1)


class Listed(nnx.Module):
    """Has a list of caches, one for each layer."""

    def __init__(self, seed=0, window=None):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)
        self.layers = nnx.List(self.make_layer(rngs, window) for _ in range(LAYERS))

    @staticmethod
    def make_layer(rngs, window):
        return CachedAttention(WIDTH, 4, num_kv_heads=2, rope=jax_kv.RoPE(), window=window, rngs=rngs)

    def init_cache(self, batch_size, capacity, **options):
        return [layer.init_cache(batch_size, capacity, **options) for layer in self.layers]

    def __call__(self, tokens, cache, *, mask=None, last_only=False):
        x, cache = self.attend(6 * self.embed(tokens), cache, mask)
        return self.head(last_real(x, mask) if last_only else x), cache

    def attend(self, x, caches, mask):
        updated = []
        for layer, cache in zip(self.layers, caches or [None] * LAYERS, strict=True):
            y, cache = layer(x, cache, mask=mask)
            x = jnp.tanh(x + 3 * y)
            updated.append(cache)
        return x, updated


class Scanned(Listed):
    """Scans over stacked layers, carrying one cache."""

    def __init__(self, seed=0, window=None):
        super().__init__(seed, window)
        self.layers = jax.tree.map(lambda *arrays: jnp.stack(arrays), *self.layers)

    def init_cache(self, batch_size, capacity, **options):
        return self.layers.init_cache(batch_size, capacity, num_layers=LAYERS, **options)

    def attend(self, x, cache, mask):
        def block(carry, scanned):
            (x, cache), (index, layer) = carry, scanned
            y, cache = layer(x, cache, mask=mask, layer=None if cache is None else index)
            return (jnp.tanh(x + 3 * y), cache), None

        return jax.lax.scan(block, (x, cache), (jnp.arange(LAYERS, dtype=jnp.int32), self.layers))[0]


@struct.dataclass
class Table:
    """The logits after token `t` are `logits[t]`. Its cache, in a dict, stores the tokens as values."""

    logits: jax.Array

    @classmethod
    def counting(cls):
        """Each token is followed by the next."""
        return cls(jnp.roll(5 * jnp.eye(VOCAB, dtype=jnp.float32), 1, axis=1))

    def init_cache(self, batch_size, capacity, **options):
        shape = {"batch_size": batch_size, "capacity": capacity, "num_kv_heads": 1, "head_dim": 8}
        return {"kv": jax_kv.KVCache.create(**shape, dtype=jnp.float32, **options)}

    def __call__(self, tokens, cache, *, mask=None, last_only=False):
        x = jnp.broadcast_to(tokens.astype(jnp.float32)[..., None, None], (*tokens.shape, 1, 8))
        _, kv = jax_kv.attend(x, x, x, cache["kv"], mask=mask)
        logits = self.logits[tokens]
        return last_real(logits, mask) if last_only else logits, {"kv": kv}


@struct.dataclass
class Careless(Table):
    """Stores its padding."""

    def __call__(self, tokens, cache, *, mask, last_only):
        return Table.__call__(self, tokens, cache, mask=jnp.ones_like(mask), last_only=last_only)


@struct.dataclass
class Recurrent(Table):
    """Also has a state, `[layers, B]`: the sum of the tokens that each row has read."""

    def init_cache(self, batch_size, capacity, **options):
        sums = jnp.zeros((LAYERS, batch_size), jnp.int32)
        return Table.init_cache(self, batch_size, capacity, **options) | {"sums": sums}

    def __call__(self, tokens, cache, *, mask, last_only):
        logits, updated = Table.__call__(self, tokens, cache, mask=mask, last_only=last_only)
        return logits, updated | {"sums": cache["sums"] + (tokens * mask).sum(axis=1)[None]}


def stored_tokens(cache):
    """What each row of a `Table`'s cache holds."""
    values = np.asarray(cache["kv"].read()[1])[:, :, 0, 0].astype(int)
    return [row[:length].tolist() for row, length in zip(values, cache["kv"].lengths.tolist(), strict=True)]


def random_prompts(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCAB, size=size).tolist() for size in sizes]


@jax.jit
def _uncached_logprobs(model, tokens):
    return jax.nn.log_softmax(model(tokens, None)[0])


def assert_follows_model(model, prompts, result, *, greedy=True, atol=1e-4):
    """Checks a result against one pass without a cache over each whole text."""
    for prompt, tokens, logprobs in zip(prompts, result.tokens, result.logprobs, strict=True):
        text = np.array(prompt + tokens, np.int32)
        padded = np.pad(text, (0, -len(text) % 128))[None]
        expected = np.asarray(_uncached_logprobs(model, padded))[0, len(prompt) - 1 : len(text) - 1]
        np.testing.assert_allclose(logprobs, expected[np.arange(len(tokens)), tokens], atol=atol)
        if greedy:
            assert tokens == expected.argmax(axis=1).tolist()


listed, scanned = functools.cache(Listed), functools.cache(Scanned)


def padded(prompts, width=None, fill=-7):
    """The prompts as `(tokens, mask)`, with padding before, between and after their tokens."""
    width = width or max(map(len, prompts)) + 3
    rng = np.random.default_rng(0)
    tokens, mask = np.full((len(prompts), width), fill, np.int32), np.zeros((len(prompts), width), bool)
    for row, prompt in enumerate(prompts):
        places = np.sort(rng.choice(width, len(prompt), replace=False))
        tokens[row, places], mask[row, places] = prompt, True
    return tokens, mask


def rows(table, lengths):
    """A rollout's tokens or logprobs as lists, once it is checked that zeros follow each row's end."""
    table, lengths = np.asarray(table), np.asarray(lengths)
    assert not table[np.arange(table.shape[1]) >= lengths[:, None]].any()
    return [row[:length].tolist() for row, length in zip(table, lengths, strict=True)]


def assert_same(out, result):
    """Checks a rollout against what `generate` gave."""
    assert rows(out.tokens, out.lengths) == result.tokens
    for ours, theirs in zip(rows(out.logprobs, out.lengths), result.logprobs, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, equal_nan=False)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that is compiled."""
    compiled = []

    def listen(event, _, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
