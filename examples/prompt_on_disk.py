"""A long prompt that is read once, and kept on disk for later processes.

`save_cache` writes only the tokens that the cache holds, so the reader chooses its own capacity and kind.
Here it loads them into pages, and forks the row with `take`: several questions share one copy of the prompt.
The file does not say which model wrote it, so keep it with the weights that did.
"""

import pathlib
import tempfile

import jax
import numpy as np
from flax import nnx

import jax_kv
from jax_kv.nnx import CachedAttention

VOCAB, WIDTH, LAYERS = 64, 32, 2
CAPACITY, PAGE_SIZE, NUM_PAGES = 256, 16, 24


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = CachedAttention(WIDTH, 4, num_kv_heads=2, rope=jax_kv.RoPE(), rngs=rngs)
        self.mlp = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, cache, **options):
        normed = self.norm(x)
        attended, cache = self.attention(normed, cache, **options)
        return x + attended + nnx.relu(self.mlp(normed)), cache


class Model(nnx.Module):
    """A small transformer with random weights."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def init_cache(self, rows, capacity, **options):
        return self.blocks[0].attention.init_cache(rows, capacity, num_layers=LAYERS, **options)

    def __call__(self, tokens, cache, **options):
        x = self.embed(tokens)
        for layer, block in enumerate(self.blocks):
            x, cache = block(x, cache, layer=layer, **options)
        return self.head(x), cache


@jax.jit(donate_argnames="cache")
def step(model, cache, tokens, mask=None):
    logits, cache = model(tokens, cache, mask=mask)
    return logits[:, -1:].argmax(-1), cache


def save_prompt(model, prompt, path):
    _, cache = step(model, model.init_cache(1, len(prompt)), np.array([prompt]))
    jax_kv.save_cache(path, cache)


def answer(model, path, questions, count):
    """`count` tokens after the saved prompt and each of the questions; and the cache."""
    cache = jax_kv.load_cache(path, capacity=CAPACITY, page_size=PAGE_SIZE, num_pages=NUM_PAGES)
    cache = cache.take([0] * len(questions))

    lengths = np.array([len(question) for question in questions])
    mask = np.arange(lengths.max())[::-1] < lengths[:, None]  # Padding goes on the left.
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = np.concatenate(questions)

    tokens, cache = step(model, cache, padded, mask)
    answers = [tokens]
    for _ in range(count - 1):
        tokens, cache = step(model, cache, tokens)
        answers.append(tokens)
    if cache.overflowed.any():
        raise jax_kv.CacheOverflowError("The answers need a larger CAPACITY or NUM_PAGES.")
    return np.hstack(answers).tolist(), cache


def main():
    model, prompt = Model(nnx.Rngs(0)), np.random.default_rng(0).integers(VOCAB, size=200).tolist()
    questions = [[3, 1, 4, 1, 5], [27, 18], [16, 18, 3]]
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "prompt.safetensors")
        save_prompt(model, prompt, path)
        print(f"Saved {len(prompt)} tokens in {path.stat().st_size:,} bytes.")
        answers, cache = answer(model, path, questions, 8)
    for question, tokens in zip(questions, answers, strict=True):
        print(f"prompt + {question} -> {tokens}")
    used = NUM_PAGES - int(cache.free_pages)
    print(f"Rows of {cache.lengths.tolist()} tokens lie on {used} pages of {PAGE_SIZE}.")


if __name__ == "__main__":
    main()
