"""A decoder's pass from tokens to logits, and how it is compiled. Its arguments are checked already."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_kv.cache import KVCache, spec_of
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.stepping import next_positions, seek
from jax_kv.checks import INT32_MAX, fill_nan
from jax_kv.models import products
from jax_kv.models.config import Config
from jax_kv.models.modules import Block, Linear, Modules, blank_modules, window_of
from jax_kv.models.placement import Placement
from jax_kv.nnx import settings_of, with_settings
from jax_kv.rope import Rotation

Output = TypeVar("Output")


@dataclasses.dataclass(frozen=True)
class Setup:
    """The static settings of a pass. With the modules and the shapes, they decide the compiled program."""

    config: Config
    placement: Placement
    loaded_dtype: np.dtype
    causal: bool = True
    batch_invariant: bool = False
    last_only: bool = False
    as_loaded: bool = False  # Whether the modules are known to differ from a loaded model's only in arrays.


class Inputs(NamedTuple):
    tokens: Array  # Ids [B, T], or embeddings [B, T, features]
    chunk: Chunk
    cu_seqlens: Array | None


def run(stage: Callable[..., Output], modules: Modules, setup: Setup, *arguments: Any) -> Output:
    """Runs `embed`, `hidden`, `unembed` or `logits`, compiled if the modules are as they were loaded.

    Modules that a user has changed run without `jit`. A `jit` would work on copies, and so silently drop what
    a module changes or adds as it runs, such as a dropout's counter, or the adapters that qwix creates.
    """
    leaves, structure = jax.tree.flatten(modules)
    if structure == _loaded_structure(setup.config, setup.loaded_dtype):
        return _compiled(stage, dataclasses.replace(setup, as_loaded=True), leaves, *arguments)
    with setup.placement.context():
        return stage(modules, setup, *arguments)


@functools.lru_cache(maxsize=32)
def _loaded_structure(config: Config, dtype: np.dtype) -> Any:
    return jax.tree.structure(blank_modules(config, dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(stage: Callable[..., Output], setup: Setup, leaves: list[Array], *arguments: Any) -> Output:
    modules = _loaded_structure(setup.config, setup.loaded_dtype).unflatten(leaves)
    # Only these copies get the faster products, which qwix could not intercept.
    for _, module in nnx.iter_graph(modules):
        if isinstance(module, nnx.LinearGeneral):
            vars(module)["dot_general"] = products.inputs_first
        elif isinstance(module, Linear):
            vars(module)["product"] = products.outputs_first
    with setup.placement.context():
        return stage(modules, setup, *arguments)


def embed(modules: Modules, setup: Setup, tokens: Array) -> Array:
    placement = setup.placement
    ids = placement.by_row(jnp.where(tokens < 0, INT32_MAX, tokens))  # A negative id gives NaN, not a wrap.
    sharding = jax.typeof(ids).sharding  # On an Explicit mesh, a gather must be told to keep the ids' split.
    x = modules.embedding(ids, out_sharding=sharding if sharding.mesh.explicit_axes else None)
    return x * x.shape[-1] ** 0.5 if setup.config.family.scale_embedding else x


def hidden(
    modules: Modules, setup: Setup, inputs: Inputs, cache: KVCache | None
) -> tuple[Array, KVCache | None]:
    placement = setup.placement
    chunk = inputs.chunk
    layers = list(modules.layers)
    real = placement.by_row(chunk.real)
    x = placement.by_row(inputs.tokens)
    x = embed(modules, setup, jnp.where(real, x, 0)) if x.ndim == 2 else jnp.where(real[..., None], x, 0)
    if cache is not None and spec_of(cache).ring and len({window_of(each, cache) for each in layers}) > 1:
        # After a rewind, a wide window can reach an evicted key that a narrow window does not. Refuse
        # such a row now, so that no layer stores its tokens.
        cache = seek(cache, None, chunk, widest_window(modules, cache))
    if chunk.packing is None:
        chunk = jax.tree.map(placement.by_row, chunk)
    arrays = {"mask": chunk.mask, "chunk_mask": chunk.chunk_mask, "segment_ids": chunk.segment_ids}
    # `form` is the options of `attend` that say which tokens are real, and which tokens each query sees.
    form = {name: array for name, array in arrays.items() if array is not None}
    if inputs.cu_seqlens is not None:
        form["cu_seqlens"] = inputs.cu_seqlens

    run_layers = _through_loaded_layers if setup.as_loaded else _through_layers
    x, cache = run_layers(layers, setup, x, cache, chunk, form)
    if setup.last_only:
        x = jnp.where((chunk.counts > 0)[:, None, None], x, 0)
    x = modules.final_norm(x)
    if cache is None and chunk.tokens > setup.config.max_length:  # Only packed segments get here.
        too_far = (chunk.positions(None) >= setup.config.max_length)[..., None]
        x = fill_nan(x, chunk.last_real(too_far) > 0 if setup.last_only else too_far)
    return placement.by_row(x), cache


def unembed(modules: Modules, setup: Setup, states: Array) -> Array:
    config = setup.config
    placement = setup.placement
    if modules.head is None:
        logits = products.outputs_first(states, modules.embedding.embedding[...])
    else:
        logits = modules.head(states).astype(jnp.float32)
    # Without this constraint, the compiler may all-gather the head's kernel rather than the logits.
    logits = placement.by_row(logits, *[None] * (states.ndim - 2), placement.features(logits.shape[-1]))
    if config.logit_softcap is not None:
        logits = config.logit_softcap * jnp.tanh(logits / config.logit_softcap)
    return placement.by_row(logits)


def logits(
    modules: Modules, setup: Setup, inputs: Inputs, cache: KVCache | None
) -> tuple[Array, KVCache | None]:
    states, cache = hidden(modules, setup, inputs, cache)
    scores = unembed(modules, setup, states)
    if cache is not None and scores.shape[-1] > (readable := len(modules.embedding.embedding)):
        raise ValueError(
            f"the model's head gives {scores.shape[-1]} logits, but its embedding has {readable} rows, so it "
            "could write a token that it cannot read: resize both, or call hidden and then unembed"
        )
    return scores, cache


def widest_window(modules: Modules, cache: KVCache) -> int:
    return max(window_of(block, cache) or cache.capacity for block in modules.layers)


def _through_layers(
    layers: list[Block], setup: Setup, x: Array, cache: KVCache | None, chunk: Chunk, form: dict[str, Array]
) -> tuple[Array, KVCache | None]:
    for layer, block in enumerate(layers):
        x, cache = block(x, cache, layer=_layer_index(layer, cache), **form, **_flags(setup))
    return chunk.last_real(x) if setup.last_only else x, cache


def _through_loaded_layers(
    layers: list[Block], setup: Setup, x: Array, cache: KVCache | None, chunk: Chunk, form: dict[str, Array]
) -> tuple[Array, KVCache | None]:
    """As `_through_layers`, for unmodified layers: they can share RoPE's rotations and one traced block."""
    positions = setup.placement.by_row(
        chunk.positions(None) if cache is None else next_positions(cache, chunk)
    )
    ropes = dict.fromkeys(block.attention.rope for block in layers)
    rotations = {
        rope: dataclasses.replace(setup.config.attention, rope=rope).rotation(positions) for rope in ropes
    }
    # Unrolled: on a CPU, a scan copies each layer's weights out of their stack at every step.
    for layer, block in enumerate(layers):
        # With `last_only`, the final layer's MLP is needed only for each row's last token.
        prunes = setup.last_only and layer == len(layers) - 1 and x.shape[:2] != (chunk.batch, 1)
        rotation = rotations[block.attention.rope]
        index = _layer_index(layer, cache)
        x, cache = _loaded_block(setup, block, x, cache, index, rotation, form, chunk if prunes else None)
    return x, cache


@functools.partial(jax.jit, static_argnums=0)  # So that layers that are alike are traced once.
def _loaded_block(
    setup: Setup,
    block: Block,
    x: Array,
    cache: KVCache | None,
    layer: Array | None,
    rotation: Rotation | None,
    form: dict[str, Array],
    last_of: Chunk | None,
) -> tuple[Array, KVCache | None]:
    """Given a chunk as `last_of`, the output is that of each row's last real token."""
    settings = dataclasses.replace(settings_of(block.attention), rotation_ahead=rotation)
    vars(block)["attention"] = with_settings(block.attention, settings)
    attended, cache = block.attend(x, cache, layer=layer, **form, **_flags(setup))
    if last_of is not None:
        x = last_of.last_real(x)
        attended = last_of.last_real(attended)
    return block.feed_forward(x, attended), cache


def _flags(setup: Setup) -> dict[str, Any]:
    return {"causal": setup.causal, "batch_invariant": setup.batch_invariant}


def _layer_index(layer: int, cache: KVCache | None) -> Array | None:
    """`layer` as an array that the CPU's compiler cannot fold, so that layers share compiled kernels."""
    if cache is None:
        return None
    return jax.lax.platform_dependent(np.int32(layer), cpu=jax.lax.optimization_barrier, default=jnp.asarray)
