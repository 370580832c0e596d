"""Layers that share a cache, as in Gemma 3n and YOCO.

Local layers, with a sliding window, alternate with global ones. Only the first of each kind stores keys and
values. The others pass `append=False`: they compute only their queries, which stand at the positions of the
tokens that were just stored, and read the cache of their own kind.
"""

import jax
import numpy as np
from flax import nnx

import jax_kv
from jax_kv.nnx import CachedAttention

VOCAB, WIDTH, CAPACITY = 64, 32, 256
WINDOWS = [4, None, 4, None, 4, None]
SOURCES = [0, 1, 0, 1, 0, 1]  # The layer whose keys and values each layer reads.
STORED_LAYERS = max(SOURCES) + 1


class Block(nnx.Module):
    def __init__(self, window, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = CachedAttention(
            WIDTH, 4, num_kv_heads=2, rope=jax_kv.RoPE(), window=window, rngs=rngs
        )
        self.mlp = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, cache, **options):
        normed = self.norm(x)
        attended, cache = self.attention(normed, cache, **options)
        return x + attended + nnx.relu(self.mlp(normed)), cache


class Model(nnx.Module):
    """A small transformer with random weights."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, embedding_init=nnx.initializers.normal(4), rngs=rngs)
        self.blocks = nnx.List(Block(window, rngs) for window in WINDOWS)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def init_cache(self, rows, capacity, num_layers=STORED_LAYERS):
        return self.blocks[0].attention.init_cache(rows, capacity, num_layers=num_layers)

    def __call__(self, tokens, cache, mask):
        x = self.embed(tokens)
        for layer, (block, source) in enumerate(zip(self.blocks, SOURCES, strict=True)):
            x, cache = block(x, cache, mask=mask, layer=source, append=source == layer)
        return self.head(x), cache


@jax.jit(donate_argnames="cache")
def step(model, cache, tokens, mask=None):
    logits, cache = model(tokens, cache, mask)
    return logits[:, -1:].argmax(-1), cache


def generate(model, prompts, count):
    """`count` tokens after each of the prompts, which are padded on the left."""
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max())[::-1] < lengths[:, None]
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = np.concatenate(prompts)

    tokens, cache = step(model, model.init_cache(len(prompts), CAPACITY), padded, mask)
    answers = [tokens]
    for _ in range(count - 1):
        tokens, cache = step(model, cache, tokens)
        answers.append(tokens)
    return np.hstack(answers).tolist()


def main():
    model, prompts = Model(nnx.Rngs(0)), [[3, 1, 4, 1, 5, 9, 2, 6], [27, 18, 28]]
    for prompt, answer in zip(prompts, generate(model, prompts, 12), strict=True):
        print(f"{prompt} -> {answer}")
    shared, apart = model.init_cache(2, CAPACITY), model.init_cache(2, CAPACITY, len(WINDOWS))
    print(f"The cache takes {shared.nbytes:,} bytes. With keys and values for each layer: {apart.nbytes:,}.")


if __name__ == "__main__":
    main()
