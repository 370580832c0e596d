"""Images in a prompt, as in Gemma 3 and PaliGemma: an image's patches all see each other, and text is causal.

`chunk_mask` says so for the one call that reads the prompt. Once the prompt is in the cache, decoding is as
usual. If nothing but an image is read in a call, `causal=False` does the same.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from small_model import WIDTH, Model, pick_next_token

CAPACITY = 64
PATCH = 4  # Pixels a side.


class ImageModel(Model):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.embed_patches = nnx.Linear(PATCH * PATCH * 3, WIDTH, rngs=rngs)

    def embed_image(self, image):
        """Turns pixels `[height, width, 3]` into embeddings `[patches, WIDTH]`."""
        grid = image.reshape(len(image) // PATCH, PATCH, -1, PATCH, 3).swapaxes(1, 2)
        return self.embed_patches(grid.reshape(-1, PATCH * PATCH * 3))


def embed_prompt(model, parts):
    """Gives the embeddings of a list of texts (ids) and images, and their attention mask, bool `[T, T]`."""
    embedded = [model.embed(part) if part.ndim == 1 else model.embed_image(part) for part in parts]
    part_of = np.repeat(range(len(parts)), [len(each) for each in embedded])
    in_image = np.array([part.ndim > 1 for part in parts])[part_of]
    same_image = in_image & (part_of[:, None] == part_of)
    return jnp.concatenate(embedded), np.tri(len(part_of), dtype=bool) | same_image


@jax.jit(donate_argnames="cache")
def prefill(model, cache, parts):
    x, sees = embed_prompt(model, parts)
    x, cache = model.hidden(x[None], cache, chunk_mask=sees[None])
    return model.head(x[:, -1:]).argmax(-1), cache


def describe(model, parts, count):
    token, cache = prefill(model, model.init_cache(1, CAPACITY), parts)
    tokens = [token]
    for _ in range(count - 1):
        token, cache = pick_next_token(model, cache, token)
        tokens.append(token)
    return np.hstack(tokens)[0].tolist()


def main():
    model = ImageModel(nnx.Rngs(0))
    first, second = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    parts = [np.array([3, 1]), first, np.array([4]), second, np.array([1, 5])]
    print("What each token of the prompt (text, image, text, image, text) sees:")
    _, sees = embed_prompt(model, parts)
    for row in sees:
        print("   ", *np.where(row, "#", "."))
    print("The answer:", describe(model, parts, 12))


if __name__ == "__main__":
    main()
