"""A decoder's pass from tokens to logits. `Decoder` has checked the arguments.

The last section holds all that the pass does for modules that a user or qwix has changed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jax_kv.cache import KVCache
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.stepping import next_positions, seek
from jax_kv.checks import INT32_MAX, fill_nan
from jax_kv.models.config import Config
from jax_kv.models.modules import Block, Modules, blank_modules, fit_window, multiply_outputs_first
from jax_kv.models.placement import Placement
from jax_kv.nnx import CachedAttention, settings_of
from jax_kv.rope import Rotation, rotation_at

Output = TypeVar("Output")
Method = TypeVar("Method", bound=Callable[..., object])


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a decoder is, apart from its modules. It is static under `jit`."""

    config: Config
    placement: Placement
    loaded_dtype: np.dtype
    as_loaded: bool = False  # Whether `run` has found the modules unchanged, but for their arrays.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arguments:
    """The options of one call, checked, which are the same for every layer."""

    chunk: Chunk
    cu_seqlens: Array | None  # The chunk has these offsets too. A user's module takes them in this form.
    causal: bool = dataclasses.field(metadata={"static": True})
    batch_invariant: bool = dataclasses.field(metadata={"static": True})
    last_only: bool = dataclasses.field(metadata={"static": True})


def compute_logits(
    modules: Modules, setup: Setup, tokens: Array, cache: KVCache | None, arguments: Arguments
) -> tuple[Array, KVCache | None]:
    states, cache = compute_hidden(modules, setup, tokens, cache, arguments)
    logits = unembed(modules, setup, states)
    writable = logits.shape[-1]
    readable = len(modules.embedding.embedding)
    if cache is not None and writable > readable:
        raise ValueError(
            f"the model's head gives {writable} logits, but its embedding has {readable} rows, so it "
            "could write a token that it cannot read: resize both, or call hidden and then unembed"
        )
    return logits, cache


def embed(modules: Modules, setup: Setup, tokens: Array) -> Array:
    placement = setup.placement
    ids = placement.by_row(jnp.where(tokens < 0, INT32_MAX, tokens))  # A negative id gives NaN, not a wrap.
    # XLA reads a single id as a slice, for which every device would gather the whole of a split table.
    doubles = ids.size == 1 and placement.features(len(modules.embedding.embedding)) is not None
    if doubles:
        ids = jnp.pad(ids, ((0, 0), (0, 1)))
    sharding = jax.typeof(ids).sharding  # On an Explicit mesh, a gather must be told to keep the ids' split.
    x = modules.embedding(ids, out_sharding=sharding if sharding.mesh.explicit_axes else None)
    if doubles:
        x = x[:, :1]
    return x * x.shape[-1] ** 0.5 if setup.config.family.scale_embedding else x


def compute_hidden(
    modules: Modules, setup: Setup, tokens: Array, cache: KVCache | None, arguments: Arguments
) -> tuple[Array, KVCache | None]:
    """The states after the final norm. `tokens` holds ids `[B, T]` or embeddings `[B, T, features]`."""
    by_row = setup.placement.by_row
    chunk = arguments.chunk
    real = by_row(chunk.real)
    if tokens.ndim == 2:
        x = embed(modules, setup, jnp.where(real, by_row(tokens), 0))
    else:
        x = jnp.where(real[..., None], by_row(tokens), 0)

    if cache is not None and cache.ring and len(set(windows_in(modules, cache))) > 1:
        # After a rewind, a wide window can reach an evicted key that a narrow window does not. Refuse
        # such a row first, so that no layer stores its tokens.
        cache = seek(cache, None, chunk, max(windows_in(modules, cache)))
    if chunk.packing is None:
        chunk = jax.tree.map(by_row, chunk)
        arguments = dataclasses.replace(arguments, chunk=chunk)

    rotations = _share_rotations(setup, cache, chunk) if setup.as_loaded else []
    drops_tokens = arguments.last_only and x.shape[:2] != (chunk.batch, 1)
    # Unrolled: on a CPU, a scan copies each layer's weights out of their stack at every step.
    for index, block in enumerate(modules.layers):
        layer = _to_layer_array(index, cache)
        if setup.as_loaded:
            prune = drops_tokens and index == len(modules.layers) - 1
            x, cache = _run_loaded_block(block, x, cache, layer, arguments, rotations[index], prune)
        else:
            x, cache = _run_changed_block(block, x, cache, layer, arguments)
    if drops_tokens and not setup.as_loaded:
        x = chunk.last_real(x)

    if arguments.last_only:
        x = jnp.where((chunk.counts > 0)[:, None, None], x, 0)
    x = modules.final_norm(x)
    if cache is None and chunk.tokens > setup.config.max_length:  # Only a call with `segment_ids` gets here.
        too_far = (chunk.positions(None) >= setup.config.max_length)[..., None]
        x = fill_nan(x, chunk.last_real(too_far) > 0 if arguments.last_only else too_far)
    return by_row(x), cache


def unembed(modules: Modules, setup: Setup, states: Array) -> Array:
    config = setup.config
    placement = setup.placement
    if modules.head is None:
        logits = multiply_outputs_first(states, modules.embedding.embedding[...])
    else:
        logits = modules.head(states).astype(jnp.float32)
    # Without this constraint, the compiler may all-gather the head's kernel rather than the logits.
    logits = placement.by_row(logits, *[None] * (states.ndim - 2), placement.features(logits.shape[-1]))
    if config.logit_softcap is not None:
        logits = config.logit_softcap * jnp.tanh(logits / config.logit_softcap)
    return placement.by_row(logits)


@functools.partial(jax.jit, static_argnames="prune")  # Layers that are alike are traced once.
def _run_loaded_block(
    block: Block,
    x: Array,
    cache: KVCache | None,
    layer: Array | None,
    arguments: Arguments,
    rotation: Rotation | None,
    prune: bool,
) -> tuple[Array, KVCache | None]:
    """Runs `block` without checking the chunk again. With `prune`, the MLP gets each row's last token."""
    attention = fit_window(block.attention, cache)
    settings = settings_of(attention)
    settings.check_inputs(x, cache, append=True)
    attended, cache = settings.attend(
        attention,  # For its projections.
        block.attention_norm(x),
        cache,
        arguments.chunk,
        layer=layer,
        causal=arguments.causal,
        batch_invariant=arguments.batch_invariant,
        rotation=rotation,
    )
    return block.feed_forward(x, attended, arguments.chunk if prune else None), cache


def _share_rotations(setup: Setup, cache: KVCache | None, chunk: Chunk) -> list[Rotation | None]:
    """Each layer's rotation, computed once for each kind of RoPE. Every layer must store its tokens."""
    config = setup.config
    positions = chunk.positions(None) if cache is None else next_positions(cache, chunk)
    positions = setup.placement.by_row(positions)
    rotations = {
        rope: None if rope is None else rotation_at(rope, positions, config.attention.head_dim)
        for rope in dict.fromkeys(config.ropes)
    }
    return [rotations[rope] for rope in config.ropes]


def _to_layer_array(layer: int, cache: KVCache | None) -> Array | None:
    """`layer` as an array that the CPU's compiler cannot fold, so that layers share compiled kernels."""
    if cache is None:
        return None
    return jax.lax.platform_dependent(np.int32(layer), cpu=jax.lax.optimization_barrier, default=jnp.asarray)


def windows_in(modules: Modules, cache: KVCache) -> list[int]:
    """The most keys that each layer sees in this cache, if it is a ring."""
    return [min(window or cache.capacity, cache.capacity) for window in windows_of(modules)]


# Changed modules, and qwix.
#
# A user may replace, wrap or drop any module, and qwix marks every module and adds adapters as it runs. So
# the pass takes its short cuts (`jit`, the fast products, shared rotations and pruning) only while the
# modules are as they were loaded.


def run(stage: Callable[..., Output], modules: Modules, setup: Setup, *arguments: object) -> Output:
    """Runs `embed`, `compute_hidden`, `unembed` or `compute_logits`.

    Unchanged modules run under `jit`, with the fast products, which qwix cannot intercept. Changed modules
    run as they stand. A `jit` would work on copies, and so silently drop what a module changes or adds as it
    runs, such as a dropout's counter, or the adapters that qwix creates.
    """
    leaves, structure = jax.tree.flatten(modules)
    if structure == _loaded_structure_of(setup.config, setup.loaded_dtype):
        return _run_compiled(stage, dataclasses.replace(setup, as_loaded=True), leaves, *arguments)
    with setup.placement.context():
        return stage(modules, setup, *arguments)


@functools.lru_cache(maxsize=32)
def _loaded_structure_of(config: Config, dtype: np.dtype) -> PyTreeDef:
    return jax.tree.structure(blank_modules(config, dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_compiled(
    stage: Callable[..., Output], setup: Setup, leaves: list[Array], *arguments: object
) -> Output:
    blank = blank_modules(setup.config, setup.loaded_dtype, fast=True)
    modules = jax.tree.unflatten(jax.tree.structure(blank), leaves)
    with setup.placement.context():
        return stage(modules, setup, *arguments)


def _run_changed_block(
    block: Block, x: Array, cache: KVCache | None, layer: Array | None, arguments: Arguments
) -> tuple[Array, KVCache | None]:
    """Calls the block as a module, with the options that a `CachedAttention` takes."""
    arrays = {
        "mask": arguments.chunk.mask,
        "chunk_mask": arguments.chunk.chunk_mask,
        "segment_ids": arguments.chunk.segment_ids,
        "cu_seqlens": arguments.cu_seqlens,
    }
    given = {name: array for name, array in arrays.items() if array is not None}
    return block(
        x, cache, layer=layer, causal=arguments.causal, batch_invariant=arguments.batch_invariant, **given
    )


def windows_of(modules: Modules) -> list[int | None]:
    """Each layer's window, or None if it has none or a user's module hides it."""
    attentions = [getattr(block, "attention", None) for block in modules.layers]
    return [each.window if isinstance(each, CachedAttention) else None for each in attentions]


def route_through_call(method: Method) -> Method:
    """Makes a method of `Decoder` run inside `__call__`, which must have `accept_routed_calls`.

    qwix wraps a model's `__call__`, and intercepts matrix products only while that wrapper runs. Run
    directly, any other method would silently compute with the base weights alone.
    """

    @functools.wraps(method)
    def route(self: Callable[..., object], *args: object, **kwargs: object) -> object:
        return self(*args, _method=method, **kwargs)

    return cast(Method, route)


def accept_routed_calls(call: Method) -> Method:
    @functools.wraps(call)
    def accept(
        self: object, *args: object, _method: Callable[..., object] = call, **kwargs: object
    ) -> object:
        return _method(self, *args, **kwargs)

    return cast(Method, accept)
