"""Images in a prompt, as in Gemma 3 and PaliGemma: an image's patches all see each other, and text is causal.

`chunk_mask` says so for the one call that reads the prompt. Once the prompt is in the cache, decoding is as
usual. If nothing but an image is read in a call, `causal=False` does the same.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_kv
from jax_kv.nnx import CachedAttention

VOCAB, WIDTH, LAYERS, CAPACITY = 64, 32, 2, 64
PATCH = 4  # Pixels a side.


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
        self.embed_patches = nnx.Linear(PATCH * PATCH * 3, WIDTH, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def init_cache(self, rows, capacity, **options):
        return self.blocks[0].attention.init_cache(rows, capacity, num_layers=LAYERS, **options)

    def embed_image(self, image):
        """From `[height, width, 3]` to `[patches, WIDTH]`."""
        grid = image.reshape(len(image) // PATCH, PATCH, -1, PATCH, 3).swapaxes(1, 2)
        return self.embed_patches(grid.reshape(-1, PATCH * PATCH * 3))

    def __call__(self, x, cache, **options):
        """From embeddings `[B, T, WIDTH]` to the logits after the last, `[B, VOCAB]`."""
        for layer, block in enumerate(self.blocks):
            x, cache = block(x, cache, layer=layer, **options)
        return self.head(x[:, -1]), cache


def embed_prompt(model, parts):
    """The embeddings of a list of texts (ids) and images, and bool `[T, T]`: which of them sees which."""
    embedded = [model.embed(part) if part.ndim == 1 else model.embed_image(part) for part in parts]
    part_of = np.repeat(range(len(parts)), [len(each) for each in embedded])
    in_image = np.array([part.ndim > 1 for part in parts])[part_of]
    same_image = in_image & (part_of[:, None] == part_of)
    return jnp.concatenate(embedded), np.tri(len(part_of), dtype=bool) | same_image


@jax.jit(donate_argnames="cache")
def prefill(model, cache, parts):
    x, sees = embed_prompt(model, parts)
    logits, cache = model(x[None], cache, chunk_mask=sees[None])
    return logits.argmax(-1), cache


@jax.jit(donate_argnames="cache")
def decode(model, cache, token):
    logits, cache = model(model.embed(token[:, None]), cache)
    return logits.argmax(-1), cache


def describe(model, parts, count):
    token, cache = prefill(model, model.init_cache(1, CAPACITY), parts)
    tokens = [token]
    for _ in range(count - 1):
        token, cache = decode(model, cache, token)
        tokens.append(token)
    return np.concatenate(tokens).tolist()


def main():
    model = Model(nnx.Rngs(0))
    first, second = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    parts = [np.array([3, 1]), first, np.array([4]), second, np.array([1, 5])]
    print("What each token of the prompt (text, image, text, image, text) sees:")
    for row in embed_prompt(model, parts)[1]:
        print("   ", *np.where(row, "#", "."))
    print("The answer:", describe(model, parts, 12))


if __name__ == "__main__":
    main()
