"""From a back end's operands to the kernels' and back, on a GPU or in the interpreter."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.mosaic import interpreter, kernel, schedule, tiles
from jax_kv.backends.mosaic.tiles import KEYS, Gpu, Tiles
from jax_kv.backends.operands import FLOOR, Attended, KeyRange, Scoring, Store


def interpreted(gpu: Gpu, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
    # Behind a callback the interpreter is compiled once for all layers, and works under vmap and shard_map.
    callback = functools.partial(interpreter.run, functools.partial(_compiled, gpu, None))
    shapes = ShapeDtypeStruct(query.shape, query.dtype), ShapeDtypeStruct(query.shape[:3], jnp.float32)
    out, lse = jax.pure_callback(callback, shapes, query, store, key_range, scoring, vmap_method="sequential")
    return Attended(out, lse)


def on_gpu(
    gpu: Gpu, sizes: Tiles | None, query: Array, store: Store, key_range: KeyRange, scoring: Scoring
) -> Attended:
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        store = _padded(store)
        launch, dim = schedule.plan(gpu, query, store, sizes), store.keys.shape[-1]
        ends = None if launch.scans_itself else schedule.item_ends(launch, key_range)
        if scoring.slopes is not None:
            slopes = jnp.broadcast_to(scoring.slopes[:, None, :, None], (*query.shape[:3], 1))
            scoring = scoring._replace(slopes=_pack(launch, slopes, 1)[..., 0])

        def results(count: int, dtype: Any) -> Any:
            rows = (count, launch.tiles.block_q)
            return kernel.Results(ShapeDtypeStruct((*rows, dim), dtype), ShapeDtypeStruct(rows, jnp.float32))

        partials = _launch(
            gpu,
            functools.partial(kernel.partial_attention, gpu, launch, store),
            {"block": launch.blocks},
            (_pack(launch, query, dim), _flattened(store), key_range, scoring, ends),
            results(launch.blocks + launch.segments, jnp.float32),
            kernel.scratch(gpu, launch, store, query.dtype),
        )
        out, lse = _launch(
            gpu,
            functools.partial(kernel.merge_partials, gpu, launch),
            {"segment": launch.segments, "strip": dim // kernel.merged_columns(launch, dim)},
            (key_range, ends, partials),
            results(launch.segments, query.dtype),
            kernel.merge_scratch(launch),
        )
        lse = _unpack(launch, lse[..., None], (*query.shape[:3], 1))[..., 0]
        return Attended(_unpack(launch, out, query.shape), jnp.where(lse <= FLOOR / 2, -jnp.inf, lse))


_compiled = jax.jit(on_gpu, static_argnums=(0, 1))


def _launch(
    gpu: Gpu, body: Any, grid: dict[str, int], inputs: Any, outputs: kernel.Results, scratch: Any
) -> kernel.Results:
    leaves, structure = jax.tree.flatten(inputs)

    def flat_body(*refs: Any, **buffers: Any) -> None:
        body(jax.tree.unflatten(structure, refs[:-2]), kernel.Results(*refs[-2:]), **buffers)

    call = plgpu.kernel(
        flat_body,
        out_type=tuple(outputs),
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=f"jax_kv_{body.func.__name__}",
        interpret=plgpu.InterpretGPUParams(detect_races=True) if gpu.interpreted else None,
    )
    return kernel.Results(*call(*leaves))


def _pack(launch: schedule.LaunchShape, array: Array, dim: int) -> Array:
    """`[B, T, H, D]` as `[segments, queries, dim]`."""
    batch, tokens, _, features = array.shape
    array = array.reshape(batch, tokens, launch.kv_heads, -1).transpose(2, 0, 1, 3)
    array = array.reshape(launch.kv_heads, batch, -1, features)
    rows = launch.query_tiles * launch.tiles.block_q
    array = jnp.pad(array, ((0, 0), (0, 0), (0, rows - array.shape[2]), (0, dim - features)))
    return array.reshape(launch.segments, launch.tiles.block_q, dim)


def _unpack(launch: schedule.LaunchShape, array: Array, shape: tuple[int, ...]) -> Array:
    batch, tokens, _, features = shape
    array = array.reshape(launch.kv_heads, batch, -1, array.shape[-1])[
        :, :, : tokens * launch.group, :features
    ]
    return array.reshape(launch.kv_heads, batch, tokens, -1).transpose(1, 2, 0, 3).reshape(shape)


def _flattened(store: Store) -> Store:
    """The store as stacks of matrices with slots for rows, at no cost. `Pipeline` addresses these."""
    if store.layer is None:
        keys, values = (array.reshape(len(array), store.slots, -1) for array in (store.keys, store.values))
        return Store(keys, values, table=store.table)
    matrices = store.keys.reshape(-1, *store.keys.shape[3:])
    scales = None if store.scales is None else store.scales.reshape(-1, store.slots)
    return Store(matrices, matrices, scales, store.layer[None], store.table)


def _padded(store: Store) -> Store:
    """A copy that the kernel can read, of a ring's long chunk or of flash-attn's caches in odd sizes."""
    if not tiles.needs_padding(store):
        return store

    def pad(array: Array, features: int) -> Array:
        widths = [(0, 0)] * (array.ndim - 1) + [(0, features)]
        widths[1 if store.slot_major else 3] = (0, -store.slots % KEYS if store.pages_a_row == 1 else 0)
        return jnp.pad(array, widths)

    keys, values = (pad(array, -array.shape[-1] % 16) for array in (store.keys, store.values))
    return dataclasses.replace(
        store, keys=keys, values=values, scales=None if store.scales is None else pad(store.scales, 0)
    )
