"""The one decoder behind every model family."""

import dataclasses
import functools
from collections.abc import Sized
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.cache import CacheOptions, KVCache, spec_of
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.kv_cache import raise_if_refused
from jax_kv.cache.stepping import seek, token_mask
from jax_kv.layers.attention import check_cache
from jax_kv.layers.rope import Rotation
from jax_kv.models.config import ACTIVATIONS, Config
from jax_kv.models.placement import Placement
from jax_kv.models.weights import Block, Linear, Weights


class Decoder(nnx.Module):
    """A causal language model, as `load_model` returns it. Pass it to `jax.jit` as an argument.

    Attributes:
        vocab_size: The number of token ids.
        max_length: The longest context.
        stop_tokens: The ids that end a text.
    """

    def __init__(
        self, config: Config, weights: Weights, placement: Placement, stop_tokens: tuple[int, ...]
    ) -> None:
        self._config, self._placement = config, placement
        self._weights = nnx.Param(weights)  # One variable, since each costs time whenever jit is called.
        self.stop_tokens = stop_tokens

    @property
    def vocab_size(self) -> int:
        return self._config.vocab_size

    @property
    def max_length(self) -> int:
        return self._config.max_length

    def init_cache(self, batch_size: int, capacity: int, **create_options: Unpack[CacheOptions]) -> KVCache:
        """An empty cache for all layers, in the model's dtype and on its mesh by default.

        The options are `KVCache.create`'s. In a ring, no layer sees more than `capacity` tokens.
        """
        checks.size("batch_size", batch_size)
        checks.size("capacity", capacity)
        self._check_capacity(capacity)
        config, placement = self._config, self._placement
        layers = len(config.windows)
        if create_options.get("num_layers", layers) != layers:
            raise ValueError(f"num_layers is the model's own ({layers}): leave it out")
        heads = placement.features(config.attention.num_kv_heads)
        sharding = placement.sharding(placement.rows(batch_size), None, heads, None)
        options: CacheOptions = {"num_layers": layers, "sharding": sharding, **create_options}
        dtype = self._weights.get_value().embedding.dtype
        return config.attention.init_cache(batch_size, capacity, dtype, options)

    def __call__(
        self,
        tokens: checks.Values,
        cache: KVCache | None,
        *,
        mask: ArrayLike | None = None,
        input_pos: ArrayLike | None = None,
        last_only: bool = False,
    ) -> tuple[jax.Array, KVCache | None]:
        """The logits after each of `tokens`, and the cache with those tokens added.

        Args:
            tokens: Token ids `[B, T]`. A real one outside the vocabulary is an error, or NaN under `jit`.
            cache: From `init_cache`, or None for a plain causal pass, which is differentiable.
            mask: `[B, T]`, true at real tokens. Padding may stand anywhere and hold any id.
            input_pos: The real tokens' consecutive positions, `[T]` or `[B, T]`. A row that is past its
                first one is rewound to it. Default: each row goes on from its length.
            last_only: Computes the logits after each row's last real token only.

        Returns:
            float32 `[B, T, vocab]`, or `[B, 1, vocab]` with `last_only`; and the cache.
        """
        ids, mask = self._checked_tokens(tokens, mask)
        self._check_fit(ids.shape, cache, explicit=input_pos is not None)
        real: Any = np.ones(ids.shape, bool) if mask is None else mask
        if cache is not None and input_pos is not None:
            cache = seek(cache, input_pos, real, _widest(_windows(self._config, cache), cache))
        logits, after = _forward(
            self._config, self._placement, self._weights.get_value(), ids, cache, mask, bool(last_only)
        )
        if cache is not None:
            raise_if_refused(cache, after, Chunk.padded(real))
        return logits, after

    def _checked_tokens(self, tokens: Any, mask: Any) -> tuple[jax.Array, jax.Array | None]:
        if isinstance(tokens, list) and len({len(row) for row in tokens if isinstance(row, Sized)}) > 1:
            raise ValueError("tokens has rows of different lengths: pad them, and pass mask")
        tokens = checks.array("tokens", tokens, "int", ("B", "T"))
        if not tokens.size:
            raise ValueError(f"tokens must hold at least one token, got shape {tokens.shape}")
        if mask is not None:
            mask = checks.mask(mask, *tokens.shape)
        ids, real = checks.concrete(tokens), checks.concrete(True if mask is None else mask)
        if ids is not None and real is not None:
            ids = np.where(real, ids, 0)
            if len(wrong := np.argwhere((ids < 0) | (ids >= self.vocab_size))):
                row, column = wrong[0]
                raise ValueError(
                    f"tokens[{row}, {column}] is {ids[row, column]}, but this model's ids are 0 to "
                    f"{self.vocab_size - 1}. Use its own tokenizer, and mark padding with mask"
                )
        return checks.integers("tokens", tokens, tokens.shape), mask

    def _check_fit(self, shape: tuple[int, ...], cache: KVCache | None, *, explicit: bool) -> None:
        batch, count = shape
        check_cache(cache, batch)
        # Otherwise padding may make T longer, and it is the cache that bounds the real tokens.
        if (cache is None or explicit) and count > self.max_length:
            raise ValueError(f"got {count} tokens, but the model's context is {self.max_length}: pass fewer")
        if cache is None:
            if explicit:
                raise ValueError("input_pos needs a cache: pass one from init_cache, or leave input_pos out")
            return
        if spec_of(cache).num_layers != (layers := len(self._config.windows)):
            raise ValueError(
                f"the cache has num_layers={spec_of(cache).num_layers}, but the model has {layers} layers: "
                "make it with the model's init_cache"
            )
        self._check_capacity(cache.capacity)
        if explicit and count > cache.capacity and not spec_of(cache).ring:
            raise ValueError(
                f"got {count} tokens with input_pos, but the cache's capacity is {cache.capacity}: pass "
                "fewer, or use a larger cache or a ring"
            )

    def _check_capacity(self, capacity: int) -> None:
        if capacity > self.max_length:
            raise ValueError(
                f"capacity is {capacity}, but the model's context is {self.max_length}: ask for at most that"
            )


@functools.partial(jax.jit, static_argnames=("config", "placement", "last_only"))
def _forward(
    config: Config,
    placement: Placement,
    weights: Weights,
    tokens: jax.Array,
    cache: KVCache | None,
    mask: jax.Array | None,
    last_only: bool,
) -> tuple[jax.Array, Any]:
    with placement.context():
        real = placement.by_row(token_mask(mask, *tokens.shape))
        x = weights.embedding.at[jnp.where(real, placement.by_row(tokens), 0)].get(
            mode="fill",
            wrap_negative_indices=False,
            out_sharding=placement.explicit(placement.rows(len(tokens))),
        )
        if config.family.scale_embedding:
            x *= x.shape[-1] ** 0.5
        positions = Chunk.padded(real).positions(None if cache is None else cache.lengths)
        rotation = config.attention.rotation(positions)
        windows = _windows(config, cache)
        if cache is not None and spec_of(cache).ring and len(set(windows)) > 1:
            # After a rewind, a wide window can reach an evicted key that a narrow one does not.
            cache = seek(cache, None, real, _widest(windows, cache))

        # Unrolled: on a CPU, a scan copies each layer's weights out of their stack at every step.
        for layer, (block, window) in enumerate(zip(weights.blocks, windows, strict=True)):
            index = None if cache is None else _layer_index(layer)
            # No later layer reads the last one's MLP, so it is computed for the wanted tokens alone.
            narrows = last_only and tokens.shape[1] > 1 and layer == len(windows) - 1
            wanted = real if narrows else None
            x, cache = _block(config, window, block, x, cache, mask, index, rotation, wanted)

        if last_only:
            x = jnp.where(real.any(axis=1)[:, None, None], x, 0)
        logits = (weights.head or Linear(weights.embedding))(weights.final_norm(x), jnp.float32)
        # Or the compiler may gather the head in order to have whole logits.
        logits = placement.by_row(logits, None, placement.features(config.vocab_size))
        if config.logit_softcap is not None:
            logits = config.logit_softcap * jnp.tanh(logits / config.logit_softcap)
        return placement.by_row(logits), cache


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that layers that are alike are traced once.
def _block(
    config: Config,
    window: int | None,
    block: Block,
    x: jax.Array,
    cache: KVCache | None,
    mask: jax.Array | None,
    layer: ArrayLike | None,
    rotation: Rotation | None,
    last_of: jax.Array | None,
) -> tuple[jax.Array, KVCache | None]:
    """One layer. Given a mask as `last_of`, its output is that of each row's last real token."""
    attention = dataclasses.replace(config.attention, window=window)
    attended, cache = attention(
        block, block.attention_norm(x), cache, mask=mask, layer=layer, rotation=rotation
    )
    if block.attention_post_norm is not None:
        attended = block.attention_post_norm(attended)
    attended += x
    if last_of is not None:
        x, attended = _last_real(x, last_of), _last_real(attended, last_of)

    y = block.mlp_norm(x if config.parallel_residual else attended)
    activation = ACTIVATIONS[config.activation]
    y = block.down(activation(block.up(y)) if block.gate is None else activation(block.gate(y)) * block.up(y))
    if block.mlp_post_norm is not None:
        y = block.mlp_post_norm(y)
    return attended + y, cache


def _windows(config: Config, cache: KVCache | None) -> tuple[int | None, ...]:
    """Each layer's window, which a ring narrows to its capacity."""
    if cache is None or not spec_of(cache).ring:
        return config.windows
    return tuple(min(window or cache.capacity, cache.capacity) for window in config.windows)


def _widest(windows: tuple[int | None, ...], cache: KVCache) -> int:
    return max(window or cache.capacity for window in windows)


def _layer_index(layer: int) -> jax.Array:
    """Hidden from the CPU's compiler, which then builds each kernel once and not once for each layer."""
    return jax.lax.platform_dependent(np.int32(layer), cpu=jax.lax.optimization_barrier, default=jnp.asarray)


def _last_real(x: jax.Array, real: jax.Array) -> jax.Array:
    """`[B, 1, features]`: each row's last real token, or zeros if it has none."""
    columns = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    last = jnp.where(real, columns, -1).max(axis=1, keepdims=True)
    return jnp.where((columns == last)[..., None], x, 0).sum(axis=1, keepdims=True)
