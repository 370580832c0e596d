"""Multi-head latent attention (MLA), as in DeepSeek-V2, with its up-projections absorbed.

Each head's key and value are up-projections of one small latent, and the key ends in a part that carries
RoPE and is the same for all heads. The up-projections are linear, so they can move to the query and to the
output. What is left is attention with a single key, `[latent, rotary part]`, whose value is its own first
features. A cache with `values_in_keys` stores that vector once, and no head's key or value is ever built.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_kv

WIDTH = 128
HEADS = 8
CAPACITY = 256

# Each width has its name in DeepSeek's configuration beside it.
QUERY_RANK = 96  # q_lora_rank
LATENT = 64  # kv_lora_rank
CONTENT = 32  # qk_nope_head_dim
ROTARY = 16  # qk_rope_head_dim
VALUE = 32  # v_head_dim


class LatentAttention(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs, **options):
            return nnx.LinearGeneral(inputs, outputs, use_bias=False, rngs=rngs, **options)

        self.query_down = linear(WIDTH, QUERY_RANK)
        self.query_norm = nnx.RMSNorm(QUERY_RANK, rngs=rngs)
        self.query_up = linear(QUERY_RANK, (HEADS, CONTENT + ROTARY))
        self.latent_down = linear(WIDTH, LATENT)
        self.latent_norm = nnx.RMSNorm(LATENT, rngs=rngs)
        self.key_up = linear(LATENT, (HEADS, CONTENT))
        self.value_up = linear(LATENT, (HEADS, VALUE))
        self.key_rotary = linear(WIDTH, (1, ROTARY))
        self.out = linear((HEADS, VALUE), WIDTH, axis=(-2, -1))
        self.rope = jax_kv.RoPE()

    def init_cache(self, rows, capacity):
        return jax_kv.KVCache.create(
            batch_size=rows,
            capacity=capacity,
            num_kv_heads=1,
            head_dim=LATENT + ROTARY,
            value_dim=LATENT,
            values_in_keys=True,
            dtype=jnp.float32,
        )

    def __call__(self, x, cache):
        positions = cache.positions(x.shape[1])
        query_latent = self.query_norm(self.query_down(x))
        content, rotary = jnp.split(self.query_up(query_latent), [CONTENT], -1)
        absorbed = jnp.einsum("bthc,lhc->bthl", content, self.key_up.kernel[...])
        query = jnp.concatenate([absorbed, self.rope(rotary, positions)], -1)

        latent = self.latent_norm(self.latent_down(x))[:, :, None]
        key = jnp.concatenate([latent, self.rope(self.key_rotary(x), positions)], -1)

        # The scale is that of the heads before absorption, not the default for this wider key.
        latents, cache = jax_kv.attend(query, key, None, cache, scale=(CONTENT + ROTARY) ** -0.5)
        values = jnp.einsum("bthl,lhv->bthv", latents, self.value_up.kernel[...])
        return self.out(values), cache


@jax.jit(donate_argnames="cache")
def step(layer, x, cache):
    return layer(x, cache)


def prefill_and_decode(layer, x, prompt_length):
    """Runs the layer over `x` `[B, T, WIDTH]`: the prompt in one step, then a token at a time."""
    cache = layer.init_cache(len(x), CAPACITY)
    outputs = []
    for chunk in np.split(x, range(prompt_length, x.shape[1]), axis=1):
        y, cache = step(layer, chunk, cache)
        outputs.append(y)
    return np.concatenate(outputs, 1), cache


def main():
    x = np.random.default_rng(0).normal(size=(2, 24, WIDTH)).astype(np.float32)
    y, cache = prefill_and_decode(LatentAttention(nnx.Rngs(0)), x, prompt_length=16)
    print(f"Output of shape {y.shape}; the rows hold {cache.lengths.tolist()} tokens.")
    unabsorbed = len(x) * CAPACITY * HEADS * (CONTENT + ROTARY + VALUE) * cache.dtype.itemsize
    print(f"The cache takes {cache.nbytes:,} bytes. Each head's keys and values would take {unabsorbed:,}.")


if __name__ == "__main__":
    main()
