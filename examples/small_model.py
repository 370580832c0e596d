"""The small transformer with random weights that several of the scripts import. Copy it along with them."""

import jax
import numpy as np
from flax import nnx

import jax_kv
from jax_kv.nnx import CachedAttention

VOCAB = 64
WIDTH = 32


class Block(nnx.Module):
    def __init__(self, window, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = CachedAttention(
            WIDTH, num_heads=4, num_kv_heads=2, rope=jax_kv.RoPE(), window=window, rngs=rngs
        )
        self.mlp = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, cache, **options):
        normed = self.norm(x)
        attended, cache = self.attention(normed, cache, **options)
        return x + attended + nnx.relu(self.mlp(normed)), cache


class Model(nnx.Module):
    """The model has a layer for each entry of `windows`: a sliding window, or None for global attention."""

    def __init__(self, rngs, windows=(None, None), embedding_std=1):
        self.embed = nnx.Embed(VOCAB, WIDTH, embedding_init=nnx.initializers.normal(embedding_std), rngs=rngs)
        self.blocks = nnx.List(Block(window, rngs) for window in windows)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def init_cache(self, rows, capacity, **options):
        """One cache holds all the layers."""
        options.setdefault("num_layers", len(self.blocks))
        return self.blocks[0].attention.init_cache(rows, capacity, **options)

    def hidden(self, x, cache, **options):
        """Takes embeddings `[B, T, WIDTH]` through the layers. The options go to each layer's attention."""
        for layer, block in enumerate(self.blocks):
            x, cache = block(x, cache, layer=layer, **options)
        return x, cache

    def __call__(self, tokens, cache, **options):
        x, cache = self.hidden(self.embed(tokens), cache, **options)
        return self.head(x), cache


@jax.jit(donate_argnames="cache")
def pick_next_token(model, cache, tokens, mask=None):
    """Reads tokens `[B, T]`, and picks each row's next token, `[B, 1]`."""
    logits, cache = model(tokens, cache, mask=mask)
    return logits[:, -1:].argmax(-1), cache


def generate_greedily(model, cache, prompts, count):
    """Gives `count` tokens after each of the prompts, whose lengths may differ, and the cache."""
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max())[::-1] < lengths[:, None]  # Padding goes on the left.
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = np.concatenate(prompts)

    tokens, cache = pick_next_token(model, cache, padded, mask)
    answers = [tokens]
    for _ in range(count - 1):
        tokens, cache = pick_next_token(model, cache, tokens)
        answers.append(tokens)
    if cache.overflowed.any():
        raise jax_kv.CacheOverflowError("The answers need a larger capacity, or more pages.")
    return np.hstack(answers).tolist(), cache
