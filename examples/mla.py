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

WIDTH, HEADS, CAPACITY = 128, 8, 256
QUERY_RANK, LATENT = 96, 64  # q_lora_rank and kv_lora_rank, in DeepSeek's configuration
CONTENT, ROTARY, VALUE = 32, 16, 32  # qk_nope_head_dim, qk_rope_head_dim and v_head_dim


class LatentAttention(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs, **options):
            return nnx.LinearGeneral(inputs, outputs, use_bias=False, rngs=rngs, **options)

        self.query_down, self.query_norm = linear(WIDTH, QUERY_RANK), nnx.RMSNorm(QUERY_RANK, rngs=rngs)
        self.query_up = linear(QUERY_RANK, (HEADS, CONTENT + ROTARY))
        self.latent_down, self.latent_norm = linear(WIDTH, LATENT), nnx.RMSNorm(LATENT, rngs=rngs)
        self.key_up, self.value_up = linear(LATENT, (HEADS, CONTENT)), linear(LATENT, (HEADS, VALUE))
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
        content, rotary = jnp.split(self.query_up(self.query_norm(self.query_down(x))), [CONTENT], -1)
        absorbed = jnp.einsum("bthc,lhc->bthl", content, self.key_up.kernel[...])
        query = jnp.concatenate([absorbed, self.rope(rotary, positions)], -1)

        latent = self.latent_norm(self.latent_down(x))[:, :, None]
        key = jnp.concatenate([latent, self.rope(self.key_rotary(x), positions)], -1)

        # The scale is that of the heads before absorption, not the default for this wider key.
        latents, cache = jax_kv.attend(query, key, None, cache, scale=(CONTENT + ROTARY) ** -0.5)
        return self.out(jnp.einsum("bthl,lhv->bthv", latents, self.value_up.kernel[...])), cache


@jax.jit(donate_argnames="cache")
def step(layer, x, cache):
    return layer(x, cache)


def prefill_and_decode(layer, x, prompt_length):
    """The layer's output for `x` `[B, T, WIDTH]`: the prompt in one step, then a token at a time."""
    cache, outputs = layer.init_cache(len(x), CAPACITY), []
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
